"""One run of trainnb, killed and resumed. The updates that it repeats prove the resume, and the rest give its speed."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
from common import rate, updates

import trainnb

from .runner import Figures
from .workload import EPOCHS, release_gpu_memory

SAVE_EVERY, REPEATED = 10, 3
"""The first repeated loss shows that weights, data and dropout came back, and later ones that the optimizer did."""
LIMITS = {"cpu": 0.0, "cuda": 2e-3}
"""On the relative change of a repeated loss. A GPU has kernels that are not deterministic."""


def _unsaved_losses(run_dir: Path) -> dict[int, float]:
    """The losses that are logged beyond the newest checkpoint, by step."""
    with suppress(trainnb.TrainnbError, OSError, IndexError, ValueError):  # Not written yet, or only in part.
        saved = int(trainnb.Run(run_dir).checkpoints[0].name.rpartition("-")[2])
        return {line["step"]: line["loss"] for line in updates(run_dir, warmup=saved)}
    return {}


def _train_until_killed(job: trainnb.Job) -> dict[int, float]:
    """Kill the worker with SIGKILL some updates after a checkpoint, and give the losses of those updates."""
    run_dir = Path(job.run_dir)
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(trainnb.train, trainnb.change(job, checkpoint_every=SAVE_EVERY))
        while not training.done():
            time.sleep(0.01)
            if len(_unsaved_losses(run_dir)) < REPEATED:
                continue
            commands = {child: child.as_dict(["cmdline"], ())["cmdline"] for child in psutil.Process().children()}
            (worker,) = (child for child, command in commands.items() if "trainnb.training.worker" in command)
            worker.suspend()  # So that no checkpoint appears between the look and the kill.
            if len(lost := _unsaved_losses(run_dir)) >= REPEATED:
                for process in [worker, *worker.children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
                with suppress(trainnb.RunFailed):
                    training.result()
                return lost
            worker.resume()
        training.result()
    raise RuntimeError("The run finished before it could be killed.")


def kill_and_resume(job: trainnb.Job) -> Figures:
    release_gpu_memory()
    check = trainnb.check(job)
    check.require()
    lost = _train_until_killed(job)
    saved, run = min(lost) - 1, trainnb.train(job)
    lines, timing = updates(run.path, warmup=0), run.summary["timing"]
    change = max(abs(line["loss"] / lost[line["step"]] - 1) for line in lines[saved : saved + REPEATED])
    whole = [line["step"] for line in lines] == list(range(1, check.total_steps + 1))
    resumed = timing["updates"] <= check.total_steps - saved  # A run that began again would repeat its losses too.
    timed = lines[max(check.total_steps // EPOCHS, saved + REPEATED) :]
    memory = check.memory  # A task may have no forecast.
    if job.device == "cpu":
        peak, forecast = timing["peak_host_bytes"], memory and memory.host_bytes
    else:  # Both are of tensors alone, without CUDA's context.
        peak, forecast = timing["peak_device_bytes"], memory and memory.need.device.total
    return {
        "passed": whole and resumed and change <= LIMITS[job.device],
        "killed_at": max(lost),
        "resumed_from": saved,
        "resumed": resumed,
        "every_update_logged_once": whole,
        "repeated_loss_change": change,
        "limit": LIMITS[job.device],
        "parameters": memory and memory.need.parameters,
        "batch": job.global_batch_size,
        "micro_batch": check.plan.micro_batch_size,
        "timed_updates": len(timed),
        "samples_per_second": rate(timed),
        "utilisation": timing["utilisation"],
        "peak_bytes": peak,
        "forecast_bytes": forecast,
        "forecast_error": forecast and forecast / peak - 1,
        "timing": timing,
    }
