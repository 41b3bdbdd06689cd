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

This page is generated from the schema. Fields in bold are also recipe parameters (`-p epochs 3`); the others are set by
their path: `-p overrides '{"optimizer.betas": [0.9, 0.95]}'`. A preset changes some defaults, and a run's `config.yaml`
has every value.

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
