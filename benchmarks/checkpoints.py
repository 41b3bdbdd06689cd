"""The pause for a save of BERT-base beside the stock Trainer's, and what the save costs the updates after it.

python benchmarks/checkpoints.py [--model NAME] [--batch-size 32] [--folder DIR]
python benchmarks/checkpoints.py --resume    # The time to resume, early and late in a run.

The two sides take turns, each time in a fresh process, so no memory is warm from an earlier save. Both make the same
updates, on rows of TNEWS's mean length, and save once with the disk at rest.
"""

import argparse
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from common import isolated, machine, spread, table, updates

import trainnb
from trainnb.rundir.checkpoints import checkpoint_name, commit, list_checkpoints, partial_folder
from trainnb.rundir.files import RunDir

ROUNDS, SAVE_AT, UPDATES = 3, 3, 5
SENTENCE = "今天的新闻很多人说球队比赛冠军股票银行市场好"


class Done(Exception):
    """Ends a run where its last save would begin."""


def timed(function: Callable[..., Any], seconds: list[float]) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        start = time.perf_counter()
        result = function(*arguments, **options)
        seconds.append(time.perf_counter() - start)
        return result

    return call


def outcome(pauses: list[float], steps: list[float]) -> dict[str, float]:
    """`steps` are the updates' times without the pauses. The first is left out, as it makes the optimizer's state."""
    usual = min(steps[1:SAVE_AT])
    slower = sum(seconds - usual for seconds in steps[SAVE_AT:])
    return {"pause": sum(pauses), "update": usual, f"next {UPDATES - SAVE_AT} updates slower by": slower}


def trainnb_save(model: str, batch_size: int, folder: Path) -> dict[str, float]:
    """The real trainer. Its pause is the save, and the copy that it makes before the next optimizer step."""
    from trainnb.training import trainer as loop
    from trainnb.training.checkpoint.manager import CheckpointManager
    from trainnb.training.engines.ddp import TorchEngine
    from trainnb.training.metrics.logger import MetricsLogger
    from trainnb.training.metrics.timing import Timer
    from trainnb.training.runtime.cpu import tune_cpu
    from trainnb.training.runtime.devices import select_device, settle
    from trainnb.training.runtime.distributed import DistContext
    from trainnb.training.setup import make_phases
    from trainnb.training.state import TrainState

    tune_cpu()
    run, data, dist, device = RunDir(folder), folder / "train.jsonl", DistContext(), select_device("cpu", 0)
    run.checkpoints.mkdir(parents=True)
    rows = ({"sentence": SENTENCE, "label": str(row % 15)} for row in range(batch_size * UPDATES))
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    job = trainnb.preset("tnews", model=model, data=data, global_batch_size=batch_size, max_steps=UPDATES)
    job = settle(trainnb.change(job, checkpoint_every=SAVE_AT, eval_every=0, final_evaluation=False), device)
    trainnb.save_job(job, run.config)
    run.data.write_text("{}")
    (phase,) = make_phases(job, folder, 1)
    engine = TorchEngine(phase.task, job, device, phase.task.initial_weight)
    engine.create_moments()
    logger = MetricsLogger(run, job, [phase.plan], 0, is_main=True, alive=lambda: None)
    saver, pauses = CheckpointManager(run, job, engine, dist, logger.heartbeat), []
    parts = dict(engine=engine, dist=dist, checkpoints=saver, logger=logger, timer=Timer(job, run, dist, device, 0))
    trainer = loop.Trainer([phase], TrainState(), watchdog=SimpleNamespace(stop_reason=None), saved=False, **parts)
    save = timed(loop._save, pauses)

    def save_once(*arguments: Any, **options: Any) -> bool:
        if trainer.state.step == UPDATES:
            trainer.backlog.flush()
            raise Done
        os.sync()
        return save(*arguments, **options)

    loop._save, saver.before_update = save_once, timed(saver.before_update, pauses)
    with suppress(Done):
        trainer.train()
    saver.wait()
    (saved,) = list_checkpoints(run.checkpoints)
    assert saved.resumable and saved.damage() is None
    return outcome(pauses, [line["step_seconds"] for line in updates(folder, warmup=0)])


def trainer_save(model: str, batch_size: int, folder: Path) -> dict[str, float]:
    from transformers import (
        AutoModelForSequenceClassification,
        AutoTokenizer,
        Trainer,
        TrainerCallback,
        TrainingArguments,
    )

    pauses, steps = [], []

    class Steps(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.start = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            steps.append(time.perf_counter() - self.start)
            if len(steps) == SAVE_AT:
                os.sync()
            if len(steps) == UPDATES:
                raise Done

    sizes = {"max_steps": UPDATES, "save_steps": SAVE_AT, "per_device_train_batch_size": batch_size}
    settings = TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **sizes)
    classifier = AutoModelForSequenceClassification.from_pretrained(model, num_labels=15)
    row = {"input_ids": AutoTokenizer.from_pretrained(model)(SENTENCE)["input_ids"], "labels": 0}
    trainer = Trainer(classifier, settings, train_dataset=[row] * batch_size * UPDATES, callbacks=[Steps()])
    trainer._save_checkpoint = timed(trainer._save_checkpoint, pauses)
    with suppress(Done):
        trainer.train()
    return outcome(pauses, steps)


def compare_saves(model: str, batch_size: int, folder: Path) -> None:
    sides, rounds = {"trainnb": trainnb_save, "Trainer": trainer_save}, {"trainnb": [], "Trainer": []}
    for _ in range(ROUNDS):
        for who, function in sides.items():
            measured = isolated(function, model, batch_size, folder / who)
            shutil.rmtree(folder / who)
            rounds[who].append({f"{key}, s": value for key, value in measured.value.items()})
            rounds[who][-1]["peak memory, GB"] = measured.peak_mb / 1024
    print(
        table([{"": who} | {key: spread([one[key] for one in its]) for key in its[0]} for who, its in rounds.items()])
    )
    ratios = [ours["pause, s"] / theirs["pause, s"] for ours, theirs in zip(*rounds.values(), strict=True)]
    print(f"\ntrainnb's pause over the Trainer's, round by round: {spread(ratios)}")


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


def compare_resumes(model: str, folder: Path) -> None:
    job = trainnb.preset("tnews", model=model, global_batch_size=1, eval_every=0, final_evaluation=False)
    begun = trainnb.train(trainnb.change(job, run_dir=folder / "begun", max_steps=1)).path
    resumes = {step: seconds_to_resume(job, begun, step) for step in (10, 1_000_000)}
    print(table([{"resume at": f"{step:,}", "s": took, "ratio": took / resumes[10]} for step, took in resumes.items()]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="google-bert/bert-base-chinese")
    parser.add_argument("--batch-size", type=int, default=32, help="a shorter update leaves more to be copied")
    parser.add_argument("--folder", help="where to save; default: the temporary folder")
    parser.add_argument("--resume", action="store_true", help="time resumes in place of saves")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        if options.resume:
            compare_resumes(options.model, Path(name))
        else:
            compare_saves(options.model, options.batch_size, Path(name))
    print(machine())


if __name__ == "__main__":
    main()
