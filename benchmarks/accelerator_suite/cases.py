"""The cases. Their modules import torch, so each is loaded only in the case's own process."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

from .runner import Case, Stage


@dataclass(frozen=True)
class TaskCase:
    """The four stages of a task. A variant is the same task with other settings on either side."""

    task: str
    """A module of `tasks`, whose `make(folder, small)` gives a `Workload`."""
    overrides: dict[str, Any] = field(default_factory=dict)
    """Of trainnb's job."""
    trainer: dict[str, Any] = field(default_factory=dict)
    """Of the Trainer's arguments."""

    def __call__(self, folder: Path, small: bool) -> Mapping[str, Stage]:
        import trainnb

        from .compiled import time_compiled
        from .gradients import compare_gradients
        from .resume import kill_and_resume
        from .stock_trainer import time_trainer

        workload = import_module(f"{__package__}.tasks.{self.task}").make(folder, small)
        job = trainnb.change(workload.job, self.overrides)
        return {
            "gradients": lambda _: compare_gradients(job, workload.stock, folder),
            "trainnb": lambda _: kill_and_resume(job),
            "trainer": lambda done: time_trainer(job, workload.stock, folder, self.trainer, done["trainnb"]),
            "compiled": lambda done: time_compiled(job, folder, done),  # Last, since its time is the least certain.
        }


CASES: dict[str, Case] = {
    "classify": TaskCase("classify"),
    "pretrain": TaskCase("pretrain"),
    "causal_lm": TaskCase("causal_lm"),
    "asr": TaskCase("asr"),
    "whisper": TaskCase("whisper"),  # The longest is last, where it gets the time that the others left.
}
