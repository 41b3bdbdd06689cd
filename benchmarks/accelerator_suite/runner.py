"""Runs each case in a process of its own, within its share of the time, and records each stage as it ends."""

import json
import multiprocessing
import os
import shutil
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

Figures = dict[str, Any]
Stage = Callable[[Mapping[str, Figures]], Figures]
"""Given the figures of the stages before it, gives its own. It fails by raising, or with a false `passed` in them."""
Case = Callable[[Path, bool], Mapping[str, Stage]]
"""Given an empty folder and whether to be small, gives its stages by name. It must be picklable."""


def _work(case: Case, folder: Path, small: bool, pipe: Connection) -> None:
    os.dup2(2, 1)  # Standard output is for the summary.
    multiprocessing.set_start_method("fork", force=True)  # As in a script, or the Trainer's loaders would be spawned.
    done: dict[str, Figures] = {}
    try:
        stages = case(folder, small)
    except Exception:
        stages = {}
        pipe.send(("setup", {"passed": False, "error": traceback.format_exc()}))
    for name, stage in stages.items():
        start = time.monotonic()
        try:
            done[name] = stage(done)
        except Exception:
            done[name] = {"passed": False, "error": traceback.format_exc()}
        pipe.send((name, {**done[name], "seconds": time.monotonic() - start}))
    pipe.send(None)


def _kill_tree(pid: int) -> None:
    """trainnb's workers have sessions of their own, so killing a process group would miss them."""
    root = psutil.Process(pid)
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _stages(case: Case, folder: Path, small: bool, seconds: float) -> Iterator[tuple[str, Figures]]:
    context, deadline = multiprocessing.get_context("spawn"), time.monotonic() + seconds
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_work, args=(case, folder, small, theirs))
    process.start()
    theirs.close()
    try:
        while ours.poll(max(deadline - time.monotonic(), 0)):
            if (message := ours.recv()) is None:
                return
            yield message
        error = f"It ran out of its {seconds:.0f} s. Use --only, or raise --minutes."
    except EOFError:
        error = "Its process died."
    finally:
        _kill_tree(process.pid)
        process.join()
    yield "process", {"passed": False, "error": error, "exit_code": process.exitcode}


def run_cases(
    cases: Mapping[str, Case], file: Path, header: Figures, scratch: Path, *, small: bool, deadline: float
) -> dict[str, Figures]:
    """Each case's state and stages, also kept in `file`. The cases still to run share what is left until `deadline`."""
    results: dict[str, Figures] = {name: {"state": "waiting", "stages": {}} for name in cases}

    def save() -> None:
        partial = file.with_name(f"{file.name}.partial")
        partial.write_text(json.dumps({**header, "cases": results}, indent=1), encoding="utf-8")
        partial.replace(file)

    file.parent.mkdir(parents=True, exist_ok=True)
    for index, (name, case) in enumerate(cases.items()):
        result, start, folder = results[name], time.monotonic(), scratch / name
        result["state"] = "running"
        save()
        folder.mkdir()
        for stage, figures in _stages(case, folder, small, (deadline - start) / (len(cases) - index)):
            result["stages"][stage] = figures
            save()
            print(f"{name}, {stage}: {figures.get('error') or json.dumps(figures)}", file=sys.stderr, flush=True)
        passed = all(figures.get("passed", True) for figures in result["stages"].values())
        result.update(state="passed" if passed else "failed", seconds=time.monotonic() - start)
        save()
        shutil.rmtree(folder, ignore_errors=True)
    return results
