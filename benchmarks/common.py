"""What the benchmarks share: a fresh process for each contender, its peak memory, and the report. Linux only."""

import json
import multiprocessing
import os
import platform
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil


def memory_mb(field: str, pid: int | str = "self") -> float:
    """A figure from the kernel's status of a process: `VmHWM` is its peak, `RssAnon` what no file backs."""
    found = re.search(rf"^{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text(), re.MULTILINE)
    return int(found[1]) / 1024 if found else 0.0


@dataclass(frozen=True)
class Measured:
    value: Any
    """What the function returned."""
    peak_mb: float
    """The peak resident memory of its process, plus those of the processes that it started."""


def _tree_peak_mb(pid: int) -> float:
    total = 0.0
    for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
        with suppress(OSError):  # It has just ended.
            total += memory_mb("VmHWM", process.pid)
    return total


def isolated(function: Callable[..., Any], *args: Any, env: Mapping[str, str] | None = None) -> Measured:
    """Call a module-level function in a fresh interpreter. Import torch inside it, or every contender pays for that."""
    with patch.dict(os.environ, env or {}), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pid, peak = pool.submit(os.getpid).result(), 0.0
        future = pool.submit(function, *args)
        while not future.done():
            wait([future], timeout=0.5)
            peak = max(peak, _tree_peak_mb(pid))
        return Measured(future.result(), peak)


def updates(run_dir: str | Path, *, warmup: int) -> list[dict[str, Any]]:
    """The lines of a run's `metrics.jsonl` for the updates after the first `warmup`."""
    lines = map(json.loads, (Path(run_dir) / "metrics.jsonl").read_text(encoding="utf-8").splitlines())
    return [line for line in lines if "step_seconds" in line and line["step"] > warmup]


def rate(steps: Sequence[Mapping[str, Any]], unit: str = "samples") -> float:
    """Samples or tokens a second over these updates."""
    return sum(step[unit] for step in steps) / sum(step["step_seconds"] for step in steps)


def matmul_seconds(
    shapes: Iterable[tuple[int, int, int]], precision: str = "fp32", repeats: int = 5, onednn: bool = True
) -> float:
    """The time of the bare matmuls of linear layers, given as `(rows, inputs, outputs)`, forward and backward.

    Each matmul takes its best time with the faster of MKL and oneDNN, on operands that are in cache and laid out.
    Without `onednn` it is the kernel that torch itself picks.
    """
    import torch

    def best(left: torch.Tensor, right: torch.Tensor) -> float:
        kernels = [torch.nn.functional.linear]
        if onednn and torch.backends.mkldnn.is_available():
            kernels.append(lambda x, weight: torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], ""))
        times = []
        for kernel in kernels * repeats:
            start = time.perf_counter()
            kernel(left, right)
            times.append(time.perf_counter() - start)
        return min(times)

    total, dtype = 0.0, {"fp32": torch.float32, "bf16": torch.bfloat16}[precision]
    for (rows, inputs, outputs), count in Counter(shapes).items():
        x, weight, grad = (
            torch.randn(size, dtype=dtype) for size in [(rows, inputs), (outputs, inputs), (rows, outputs)]
        )
        total += count * (best(x, weight) + best(grad, weight.T) + best(grad.T.contiguous(), x.T))
    return total


def machine() -> str:
    """The hardware and versions that a figure belongs to."""
    name = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    versions = ", ".join(f"{package} {version(package)}" for package in ("torch", "transformers"))
    return f"{len(os.sched_getaffinity(0))} CPUs of {name[1] if name else platform.machine()}; {versions}"


def table(rows: Sequence[Mapping[str, Any]]) -> str:
    """Markdown, with the first row's keys as its header."""

    def cell(value: Any) -> str:
        return (f"{value:,.0f}" if value >= 100 else f"{value:.2f}") if isinstance(value, float) else str(value)

    lines = [list(rows[0]), ["---"] * len(rows[0]), *([cell(row.get(key, "")) for key in rows[0]] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
