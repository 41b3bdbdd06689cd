"""The same run again with `compile`: its speed, what compiling costs, and whether it learns the same."""

import os
from collections.abc import Mapping
from pathlib import Path
from statistics import mean
from unittest.mock import patch

from common import rate, updates

import trainnb

from .runner import Figures
from .workload import EPOCHS, release_gpu_memory

LIMIT = 0.05
"""On the relative change of the last epoch's mean loss. Compiled dropout draws other numbers, so it cannot be tight."""


def time_compiled(job: trainnb.Job, folder: Path, done: Mapping[str, Figures]) -> Figures:
    """`done` has the figures of the plain run of `job`, and of the Trainer."""
    release_gpu_memory()
    with patch.dict(os.environ, TORCH_LOGS="recompiles"):
        run = trainnb.train(trainnb.change(job, compile=True, run_dir=folder / "compiled"))
    lines = updates(run.path, warmup=0)
    warm = len(lines) // EPOCHS
    last, plain = lines[warm:], updates(job.run_dir, warmup=warm)
    change = abs(mean(line["loss"] for line in last) / mean(line["loss"] for line in plain) - 1)
    speed, theirs = rate(last), done["trainer"].get("samples_per_second")
    return {
        "passed": change <= LIMIT,
        "loss_change": change,
        "limit": LIMIT,
        "samples_per_second": speed,
        "trainnb_ratio": speed / theirs if theirs else None,
        "compile_seconds": sum(line["step_seconds"] - line["samples"] / speed for line in lines[:warm]),
        "recompiles": run.logs(lines=10**6).count("Recompiling function"),
        "timing": run.summary["timing"],
    }
