"""What the audit adds to a first `check` of a classification job: `python benchmarks/audit.py --rows 500000`.

The rows are random words in 77 classes, and the validation split is carved. One row in fifty repeats an earlier one,
so that there is an overlap to report. Each contender starts with an empty cache, in a process of its own.
"""

import argparse
import json
import random
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

from common import isolated, machine, memory_mb, table


def write_data(folder: Path, rows: int) -> None:
    generator, words = random.Random(0), [f"word{number}" for number in range(20_000)]
    (folder / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]))
    (folder / "config.json").write_text(json.dumps({"model_type": "bert"}))
    with open(folder / "train.csv", "w") as file:
        file.write("text,label\n")
        for row in range(rows):
            if row % 50 != 49:
                line = f"{' '.join(generator.choices(words, k=12))},class{generator.randrange(77)}\n"
            file.write(line)


def measure(folder: Path, audited: bool) -> dict[str, float]:
    import trainnb
    import trainnb.checks.report
    from trainnb.tasks.classify import prepare

    job, seconds = trainnb.preset("tnews", data=folder / "train.csv", model=folder / "config.json"), []
    with nullcontext() if audited else patch.object(prepare, "audit", return_value=[]):
        for _ in range(2):
            start = time.process_time()
            check = trainnb.check(job)
            seconds.append(time.process_time() - start)
    assert not check.errors and any("overlap" in finding.message for finding in check.findings) == audited
    return {"first, CPU s": seconds[0], "again, CPU s": seconds[1], "peak MB": memory_mb("VmHWM")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[500_000])
    results = []
    for rows in parser.parse_args().rows:
        with tempfile.TemporaryDirectory() as folder:
            write_data(Path(folder), rows)
            for name, audited in {"without the audit": False, "with it": True}.items():
                measured = isolated(measure, Path(folder), audited, env={"TRAINNB_CACHE": f"{folder}/{name}"})
                results.append({"rows": f"{rows:,}", "check": name, **measured.value})
    print(machine(), table(results), sep="\n\n")


if __name__ == "__main__":
    main()
