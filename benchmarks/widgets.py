"""The kernel's CPU time for an edit in the form, and for the monitor of a run with a million logged updates.

python benchmarks/widgets.py [--data TNEWS_FOLDER] [--steps 1000000]

An edit is timed until its full check is shown, in all threads. The browser's share is not included.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial

import trainnb
from trainnb.config.job import Job
from trainnb.config.registry import preset_files
from trainnb.rundir.files import RunDir
from trainnb.rundir.metrics import LogTail
from trainnb.widgets.editor.editor import Editor, edit
from trainnb.widgets.monitor import Monitor

LINE = (
    '{{"step": {}, "loss": {}, "learning_rate": 4.9871e-05, "grad_norm": 1.2837461233139038, '
    '"step_seconds": 0.68512034, "samples": 64, "tokens": 8192}}\n'
)


def milliseconds(action: Callable[[], object]) -> float:
    start = time.process_time()
    action()
    return 1000 * (time.process_time() - start)


class NowhereShown:
    """Stands for a cell's output, so that the static form is made too."""

    def update(self, content: dict[str, str], *, raw: bool) -> None:
        pass


def settle(editor: Editor) -> None:
    """Wait until the form shows the full check."""
    assert editor.widget and editor._preview
    editor._preview.done.wait()


def type_batch(editor: Editor, size: int) -> None:
    editor.form.boxes["global_batch_size"].value = str(size)
    settle(editor)


def first_view(monitor: Monitor) -> None:
    assert monitor.widget
    monitor.refresh()


def time_edits(label: str, job: Job) -> None:
    editor = edit(job)
    opening = milliseconds(partial(settle, editor))
    editor._outputs.append(NowhereShown())
    times = [milliseconds(partial(type_batch, editor, job.global_batch_size + 32 * more)) for more in range(1, 8)]
    print(f"{label:<26} open {opening:5.0f}, edit {statistics.median(times):3.0f}, worst {max(times):3.0f} ms")


def log_updates(files: RunDir, steps: range) -> None:
    generator = random.Random(0)
    with files.metrics.open("a") as file:
        for step in steps:
            file.write(LINE.format(step, generator.random()))
            if step % 1000 == 0:
                file.write(json.dumps({"step": step, "eval": {"loss": 0.5, "accuracy": 0.5}}) + "\n")
    files.update_status(state="stopped", step=steps[-1], total_steps=steps[-1])


def time_monitor(steps: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        files = RunDir(folder)
        log_updates(files, range(1, steps + 1))
        monitor = Monitor(trainnb.Run(folder))
        first = milliseconds(partial(first_view, monitor))
        times: list[float] = []
        for start in range(steps + 1, steps + 71, 10):
            log_updates(files, range(start, start + 10))
            times.append(milliseconds(monitor.refresh))
        assert f"update {steps + 70:,}" in monitor.progress.value
        peer = milliseconds(LogTail(files.metrics).records)
        print(
            f"monitor, {steps:,} updates ({files.metrics.stat().st_size / 1e6:.0f} MB): first view {first:.0f} ms, ",
            end="",
        )
        print(f"refresh {statistics.median(times):.0f} ms; json.loads of every line {peer:.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="the TNEWS folder, to time edits of a job with real data too")
    parser.add_argument("--steps", type=int, default=1_000_000)
    arguments = parser.parse_args()
    for name in preset_files():
        time_edits(name, trainnb.preset(name))
    if arguments.data:
        time_edits("tnews with its data", trainnb.preset("tnews", data=arguments.data))
    time_monitor(arguments.steps)


if __name__ == "__main__":
    main()
