"""The pause for a save of BERT-base beside the stock Trainer's, and the time to resume early and late in a run.

python benchmarks/checkpoints.py [--model NAME] [--folder DIR]
"""

import argparse
import json
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from common import isolated, machine, table

import trainnb
from trainnb.rundir.checkpoints import checkpoint_name, commit, list_checkpoints, partial_folder
from trainnb.rundir.files import RunDir

ROUNDS = 3


def trainnb_pauses(model: str, folder: Path) -> list[float]:
    """Each save starts with the disk at rest, as it does when saves are minutes apart."""
    from trainnb.tasks.classify.task import make_task
    from trainnb.training.checkpoint.manager import CheckpointManager
    from trainnb.training.engines.ddp import TorchEngine
    from trainnb.training.runtime.devices import select_device
    from trainnb.training.runtime.distributed import DistContext
    from trainnb.training.state import TrainState

    job, run = trainnb.preset("tnews", model=model), RunDir(folder)
    run.checkpoints.mkdir(parents=True)
    trainnb.save_job(job, run.config)
    run.metrics.touch()
    run.data.touch()
    task = make_task(job, folder)
    engine = TorchEngine(task, job, select_device("cpu", 0), task.initial_weight)
    engine.create_moments()
    saver, pauses = CheckpointManager(run, job, engine, DistContext(), lambda: None), []
    for step in range(1, ROUNDS + 1):
        os.sync()
        start = time.perf_counter()
        saver.save(TrainState(step=step), None, resumable=True)
        pauses.append(time.perf_counter() - start)
        saver.wait()
    return pauses


def trainer_pauses(model: str, folder: Path) -> list[float]:
    from transformers import AutoModelForSequenceClassification, Trainer, TrainingArguments

    pauses = []

    class Timed(Trainer):
        def _save_checkpoint(self, *arguments: object, **options: object) -> None:
            os.sync()
            start = time.perf_counter()
            super()._save_checkpoint(*arguments, **options)
            pauses.append(time.perf_counter() - start)

    settings = TrainingArguments(
        folder, max_steps=ROUNDS, save_steps=1, per_device_train_batch_size=1, use_cpu=True, disable_tqdm=True
    )
    classifier = AutoModelForSequenceClassification.from_pretrained(model, num_labels=15)
    Timed(classifier, settings, train_dataset=[{"input_ids": [101, 102], "labels": 0}] * ROUNDS).train()
    return pauses


def seconds_to_resume(job: trainnb.Job, begun: Path, step: int) -> float:
    """From calling `train` until one more update is saved, for a copy of a run that is relabelled as at `step`."""
    run = RunDir(shutil.copytree(begun, begun.with_name(f"at-{step}-{time.time_ns()}")))
    (old,) = list_checkpoints(run.checkpoints)
    name = checkpoint_name(step, None, None, resumable=True)
    old.path.rename(partial_folder(run.checkpoints, name))
    commit(run.checkpoints, name, {**old.state, "progress": {**old.state["progress"], "step": step}})
    line = json.loads(run.metrics.read_text().splitlines()[0])
    run.metrics.write_text("".join(json.dumps({**line, "step": number}) + "\n" for number in range(1, step + 1)))
    os.sync()
    start = time.perf_counter()
    trainnb.train(trainnb.change(job, run_dir=run.path, max_steps=step + 1))
    seconds = time.perf_counter() - start
    shutil.rmtree(run.path)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google-bert/bert-base-chinese")
    parser.add_argument("--folder", help="where to save; default: the temporary folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        folder = Path(name)
        ours = isolated(trainnb_pauses, options.model, folder / "trainnb").value
        theirs = isolated(trainer_pauses, options.model, folder / "trainer").value
        job = trainnb.preset("tnews", model=options.model, global_batch_size=1, eval_every=0, final_evaluation=False)
        begun = trainnb.train(trainnb.change(job, run_dir=folder / "begun", max_steps=1)).path
        resumes = {step: seconds_to_resume(job, begun, step) for step in (10, 1_000_000)}
    print(machine())
    median = statistics.median
    rows = [
        {"save": who, "pause, s": median(pauses), "ratio": median(pauses) / median(theirs)}
        | {"each": ", ".join(f"{pause:.2f}" for pause in pauses)}
        for who, pauses in (("trainnb", ours), ("Trainer", theirs))
    ]
    print(table(rows), end="\n\n")
    print(table([{"resume at": f"{step:,}", "s": took, "ratio": took / resumes[10]} for step, took in resumes.items()]))


if __name__ == "__main__":
    main()
