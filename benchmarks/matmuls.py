"""The bound that a task's matmuls set on its speed, on a CPU."""

import statistics
import tempfile
import timeit
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from common import Measured, isolated

_MATMULS = {"mm", "addmm", "addmm_", "_linear_pointwise", "convolution", "convolution_backward"}


def matmul_seconds(work: Callable[[], object], repeats: int = 3) -> float:
    """What the matmuls of the linear layers and convolutions in `work()` take alone, on a CPU. Attention is left out.

    Each shape is repeated at once, so on operands that are in cache, and counts with its best time.
    """
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    best: dict[Any, float] = {}
    calls = []

    class Clock(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if (name := func.__name__.partition(".")[0]) in _MATMULS:
                bare, operands = (torch.mm, args[-2:]) if "mm" in name else (func, args)
                calls.append(key := (bare, *((x.shape, x.stride(), x.dtype) for x in operands if torch.is_tensor(x))))
                if key not in best:
                    best[key] = min(timeit.repeat(lambda: bare(*operands), number=1, repeat=repeats))
            return func(*args, **(kwargs or {}))

    with Clock():
        work()
    return sum(best[key] for key in calls)


def matmul_rate(job: Any, unit: str = "samples", steps: int = 3) -> float:
    """Samples or tokens a second if `job`'s first updates were only their matmuls, on one CPU worker."""
    import numpy as np

    from trainnb.config.registry import task_module
    from trainnb.data.order import micro_batches
    from trainnb.tasks.base import BatchSeed
    from trainnb.training.engines.ddp import TorchEngine
    from trainnb.training.runtime.cpu import tune_cpu
    from trainnb.training.runtime.devices import select_device, settle

    tune_cpu()
    job, size = settle(job, device := select_device("cpu", 0)), job.global_batch_size
    with tempfile.TemporaryDirectory() as folder:
        task = task_module(job.task.kind, "task").make_task(job, Path(folder))
        engine, train = TorchEngine(task, job, device, task.initial_weight), task.splits["train"]
        limit, counts = job.micro_batch_size if isinstance(job.micro_batch_size, int) else size, Counter[str]()
        engine.module.train()

        def passes() -> None:
            for step, start in enumerate(range(0, min(steps * size, len(train)), size), 1):
                rows = train.order(np.arange(start, min(start + size, len(train))), seed=job.seed, epoch=0)
                for part in micro_batches(rows, train.lengths(rows), rank=0, workers=1, limit=limit):
                    batch = train.batch(part, BatchSeed(job.seed, 0, step))
                    engine.backward(sum(engine.forward(task.loss, batch.inputs).values()))
                    counts.update(samples=len(part), tokens=batch.tokens)

        seconds = matmul_seconds(passes)
    return counts[unit] / seconds


def share_of_matmuls(job: Any, runs: Sequence[Measured], unit: str = "tokens") -> float:
    """The median speed of these results of `with_trainnb`, over that of the job's bare matmuls."""
    return statistics.median(run.value[unit] for run in runs) / isolated(matmul_rate, job, unit).value
