"""Print docs/fields.md from the job's schema. `make export` writes it, and `make lint` compares it."""

import json
from collections.abc import Iterator
from typing import Literal, get_args, get_origin

from trainnb.config.fields import Section, marks
from trainnb.config.job import Job
from trainnb.config.presets import PARAMETERS
from trainnb.config.registry import task_kinds
from trainnb.config.sections import task_settings

INTRODUCTION = """# The job's fields

This page is generated from the schema. A preset changes some defaults, and a run's `config.yaml` has every value.

| Where | How to set a field |
|---|---|
| `trainnb` commands | Any field by its path: `-p epochs 3 -p task.max_length 64` |
| papermill | Those in bold as `-p epochs 3`, and the others with `-p overrides '{task.max_length: 64}'` |
| Python | `trainnb.change(job, {"task.max_length": 64}, epochs=3)` |
| A job's YAML | Nested or by path. Only `true`, `false`, `null` and plain decimal numbers are not text |

With `-p`, `None` keeps the preset's value of a field in bold, and makes any other null. A list or a mapping may be
given as text anywhere: `"[0.8, 0.9]"`. A count such as `10.000` is refused, since it could mean ten or ten thousand.

A field's role says what changing it does to an existing run: `identity` makes it another run, `length` lengthens it,
and `execution` changes only how it runs."""


def tables(section: type[Section], title: str, prefix: str) -> Iterator[str]:
    lines, inner = [], []
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            inner.append((type(field.default), f"{title.partition(': ')[0]}: {name}" if prefix else name, name))
        elif not field.is_required():
            path = f"**`{name}`**" if not prefix and name in PARAMETERS else f"`{prefix}{name}`"
            choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
            among = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if len(choices) > 1 else ""
            default = "" if field.default is None else f"`{json.dumps(field.default)}`"
            cells = (path, default, marks(field)["role"], f"{field.description}{among}")
            lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    yield "\n".join([f"## {title}\n", "| Field | Default | Role | Meaning |", "|---|---|---|---|", *lines])
    for part, its_title, name in inner:
        yield from tables(part, its_title, f"{prefix}{name}.")


if __name__ == "__main__":
    parts = [INTRODUCTION, *tables(Job, "The job", "")]
    for kind in task_kinds():
        parts += tables(task_settings(kind), f"Task {kind}", "task.")
    print("\n\n".join(parts))
