"""Run directories written without training, for the views that only read them."""

import json
import math

import trainnb
from trainnb.rundir.files import RunDir, write_json

MARKUP = "<img src=x onerror=alert(1)>"


def log_updates(files, steps, pace=0.01):
    """Add the lines of `steps`, with a loss that falls at `pace`."""
    with open(files.metrics, "a") as file:
        for step in steps:
            loss = 0.3 + 2.4 * math.exp(-pace * step) + 0.08 * math.sin(step**2 + 1000 * pace)
            line = {"step": step, "loss": loss, "learning_rate": 1e-4, "step_seconds": 0.5, "samples": 8}
            file.write(json.dumps(line) + "\n")


def fake_run(path, job, steps=3, state="stopped", accuracy=0.5, kept=None, **status):
    """`accuracy` is the last. A finished run has `kept` another, from half-way, if that is given."""
    files = RunDir(path)
    files.logs.mkdir(parents=True)
    files.control.mkdir()
    trainnb.save_job(job, files.config)
    scores = {steps // 2: kept or accuracy / 2, steps: accuracy}
    for start, (step, value) in zip((0, steps // 2), scores.items(), strict=True):
        log_updates(files, range(start + 1, step + 1), accuracy**2 / 20)
        with open(files.metrics, "a") as file:
            file.write(
                json.dumps({"step": step, "eval": {"examples": 9, "accuracy": value, "loss": 1.5 - value}}) + "\n"
            )
    if state == "finished":
        step = steps // 2 if kept else steps
        scored = {"examples": 9, "accuracy": scores[step], "loss": 1.5 - scores[step]}
        speed = {"samples_per_second": 16.0, "world_size": 1, "device": "cpu"}
        write_json(files.summary, {"steps": steps, "model_step": step, "eval": scored, **speed})
    files.update_status(**{"state": state, "step": steps, "total_steps": steps, **status})
    return files
