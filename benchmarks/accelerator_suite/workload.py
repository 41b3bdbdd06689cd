"""What a task gives the stages: a job for trainnb, and the same work for the stock model."""

import gc
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

import trainnb
from trainnb.tasks.base import Task

EPOCHS = 2
"""The first warms up, and the second is timed. Part of an epoch that is grouped by length would not be typical."""


@dataclass(frozen=True)
class Stock:
    """The other side of the comparison."""

    model: nn.Module
    """Called with a batch as keywords, it gives the mean `loss`."""
    examples: Sequence[Any]
    """In the order of trainnb's training split."""
    collate: Callable[[list[Any]], Any]
    lengths: list[int]


@dataclass(frozen=True)
class Workload:
    job: trainnb.Job
    stock: Callable[[trainnb.Job], Stock]
    """Has the first weights and the dropout of the job that it is given."""


HELD_OUT = 2
"""Rows for validation. They are never scored, but without them trainnb would carve some out of the training rows."""


def write_splits(folder: Path, rows: list[dict[str, str]]) -> None:
    """The last `HELD_OUT` rows as `dev.jsonl`, and the others as `train.jsonl`."""
    folder.mkdir(exist_ok=True)
    for name, part in {"train": rows[:-HELD_OUT], "dev": rows[-HELD_OUT:]}.items():
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, part)), encoding="utf-8")


def make_job(preset: str, folder: Path, small: bool, overrides: dict[str, Any], **fields: Any) -> trainnb.Job:
    """A preset on one device, in bf16 with AdamW, that scores nothing."""
    shared = {
        "run_dir": folder / "run",
        "device": "cpu" if small else "cuda",
        "nodes": 1,
        "processes": 1,
        "precision": "bf16",
        "epochs": EPOCHS,
        "learning_rate": 1e-4,
        "dropout": 0.1,
        "optimizer.name": "adamw",
        "schedule.warmup_steps": 10,
        "log_every": 1,
        "eval_every": 0,
        "checkpoint_every": 0,
        "final_evaluation": False,
        "checkpoints.monitor": None,
        "checkpoints.patience": None,
    }
    return trainnb.preset(preset, overrides=shared | overrides | fields)


def make_task(job: trainnb.Job, folder: Path) -> Task:
    """The job's task, as a worker makes it."""
    from trainnb.config.registry import task_module

    return task_module(job.task.kind, "task").make_task(job, folder)


def release_gpu_memory() -> None:
    """Give back what the earlier stages left in this process."""
    gc.collect()
    torch.cuda.empty_cache()
