"""`python store_release.py INPUTS FOLDER`: a release leaves behind all that later code must be able to take up.

Each default run directory is made under a working directory of its own, and
`FOLDER/stored.json` tells what the release itself made of everything.
"""

import contextlib
import json
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import transformers.modeling_utils  # noqa: F401  Loaded once, for all workers.
from release_jobs import STOP, TASKS, describe, job_that_holds, make_job, model_outputs, submit
from torch.optim.optimizer import register_optimizer_step_post_hook

import trainnb

WORKER = "trainnb.training.worker"


class ForkingPopen(subprocess.Popen):
    """Runs a worker in a fork of this process, which saves its imports, and signals it after `stop` updates."""

    stop = None

    def __init__(self, argv, **options):
        def work():
            os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # As starting a program would; Popen waits for that.
            os.environ.update(options["env"])
            sys.argv = argv[argv.index(WORKER) :]
            updates = []

            def count(*_):
                updates.append(None)
                if len(updates) == self.stop:
                    signal.raise_signal(signal.SIGUSR1)

            register_optimizer_step_post_hook(count)
            runpy.run_module(WORKER, run_name="__main__")
            os._exit(1)

        super().__init__(argv, **options, **({"preexec_fn": work} if WORKER in argv else {}))


def working_in(folder):
    folder.mkdir(parents=True)
    return contextlib.chdir(folder)


def store_run(job, folder, stop=None):
    ForkingPopen.stop = stop
    with working_in(folder), contextlib.suppress(trainnb.RunStopped):
        trainnb.train(job)
    (path,) = folder.glob("runs/*")
    return {"path": str(path), "shown": describe(trainnb.Run(path))}


def main(inputs, folder):
    subprocess.Popen = ForkingPopen
    stored = {}
    for task in TASKS:
        job = make_job(task, inputs)
        trainnb.save_job(job, folder / f"{task}.yaml")
        stored[task] = {
            "finished": store_run(job, folder / task / "finished"),
            "stopped": store_run(job, folder / task / "stopped", STOP),
        }
    for task in TASKS:
        stored[task]["outputs"] = model_outputs(task, stored[task]["finished"]["path"], inputs)
    finished = {task: stored[task]["finished"]["path"] for task in TASKS}
    trainnb.save_job(job_that_holds(finished, inputs), folder / "holding.yaml")
    stored["queued"] = {}
    for purpose in ("waiting", "own code", "present code"):
        with working_in(folder / "queued" / purpose):
            run = submit(inputs)
        stored["queued"][purpose] = {"path": str(run.path), "shown": describe(run)}
    (folder / "stored.json").write_text(json.dumps(stored))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
