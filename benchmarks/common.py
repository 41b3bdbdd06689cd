"""What the benchmarks share: contenders in turn, each in a fresh process, and the report. Linux only."""

import json
import multiprocessing
import os
import platform
import re
import statistics
import sys
import tempfile
import time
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

    @property
    def rate(self) -> float:
        return float(self.value["rate"] if isinstance(self.value, Mapping) else self.value)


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


def with_trainnb(job: Any, warmup: int = 0) -> dict[str, float]:
    """The speed of a whole run of `job`, which is then thrown away."""
    import trainnb

    with tempfile.TemporaryDirectory() as folder:
        timed = updates(trainnb.train(trainnb.change(job, run_dir=f"{folder}/run")).path, warmup=warmup)
    return {"rate": rate(timed), "samples": rate(timed), "tokens": rate(timed, "tokens")}


def training_seconds(trainer: Any) -> float:
    """Train with transformers' Trainer, without its progress bar, and give the time of its epochs."""
    import transformers as hf

    stamps = []

    class Clock(hf.TrainerCallback):
        def on_epoch_begin(self, *_: object, **__: object) -> None:
            stamps.append(time.perf_counter())

        on_epoch_end = on_epoch_begin

    trainer.add_callback(Clock())
    trainer.remove_callback(hf.ProgressCallback)
    trainer.train()
    return stamps[-1] - stamps[0]


def in_turn(sides: Mapping[str, Callable[[], Any]], rounds: int = 3) -> dict[str, list[Measured]]:
    """Run the sides one after the other, `rounds` times over, so that a slow spell of the machine meets them all.

    A side is a `partial` of a module-level function. It gives its figure, or a dictionary with that under `"rate"`.
    """
    results: dict[str, list[Measured]] = {name: [] for name in sides}
    for number in range(1, rounds + 1):
        for name, side in sides.items():
            results[name].append(result := isolated(side))
            print(f"Round {number}, {name}: {result.rate:,.2f}, {result.peak_mb:,.0f} MB", file=sys.stderr, flush=True)
    return results


def spread(values: Iterable[float], form: str = ",.2f") -> str:
    """The median and the range, as in `1.25 (1.21 to 1.30)`."""
    ordered = sorted(values)
    return f"{statistics.median(ordered):{form}} ({ordered[0]:{form}} to {ordered[-1]:{form}})"


def side_by_side(results: Mapping[str, Sequence[Measured]], share: float) -> list[dict[str, Any]]:
    """The results of `in_turn` as rows for `table`, with the first side's `share` of its bare matmuls."""
    first, ours = next(iter(results.items()))
    return [
        {
            "": name,
            "Samples/s": spread(run.rate for run in runs),
            f"Ratio of {first}": spread(one.rate / run.rate for one, run in zip(ours, runs, strict=True))
            if name != first
            else "",
            "Peak MB": max(run.peak_mb for run in runs),
            "Share of bare matmuls": f"{share:.0%}" if name == first else "",
        }
        for name, runs in results.items()
    ]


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
