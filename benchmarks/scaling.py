"""Scaling efficiency from one CPU worker to two, and what trainnb's own measuring costs.

    python benchmarks/scaling.py TNEWS_FOLDER [--rounds 2]

Each worker has one thread and 32 headlines an update. The ceiling is two independent runs at the same time, which
share the machine as two ranks do but never communicate.
"""

import argparse
import json
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from common import machine

import trainnb
from trainnb.data.hub import model_folder

SIZES = {"num_hidden_layers": 4, "hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 1024}


def make_job(scratch: Path, tnews: Path) -> trainnb.Job:
    (scratch / "config.json").write_text(json.dumps({"model_type": "bert", "vocab_size": 21128, **SIZES}))
    vocabulary = model_folder("google-bert/bert-base-chinese", weights=False) / "vocab.txt"
    (scratch / "vocab.txt").write_bytes(vocabulary.read_bytes())
    job = trainnb.preset("tnews", data=tnews, model=scratch / "config.json", max_train_examples=4096, max_steps=30)
    return trainnb.change(job, {"final_evaluation": False, "device": "cpu", "eval_every": 0})


def measuring_seconds(job: trainnb.Job, scratch: Path) -> tuple[float, float]:
    """What the timer adds to every update, and what counting FLOPs adds to one in 64."""
    import numpy as np
    import torch
    from transformers import BertConfig, BertForSequenceClassification

    from trainnb.models.bert import PackedClassifier
    from trainnb.rundir.files import RunDir
    from trainnb.training.metrics.flops import FlopCounter
    from trainnb.training.metrics.timing import Timer
    from trainnb.training.runtime.devices import select_device
    from trainnb.training.runtime.distributed import DistContext

    (run := RunDir(scratch / "timer")).logs.mkdir(parents=True)
    timer, start = Timer(job, run, DistContext(), select_device("cpu", 0), 0), time.perf_counter()
    for step in range(1, 10_001):
        for part in ("data", "forward", "backward", "optimizer"):
            with timer.part(part):
                pass
        timer.step_done(step, 1)
    timing = (time.perf_counter() - start) / 10_000
    # The counter's cost is per call, so it is timed on a narrow model of the same depth, where it is not lost in noise.
    narrow = BertConfig(vocab_size=8, **SIZES | {"hidden_size": 8, "intermediate_size": 8})
    model, lengths = PackedClassifier(BertForSequenceClassification(narrow)), np.arange(8, 40)
    ids, extra = torch.ones(int(lengths.sum()), dtype=torch.long), []
    for _ in range(20):
        start = time.perf_counter()
        model(ids, lengths)
        middle = time.perf_counter()
        with FlopCounter():
            model(ids, lengths)
        extra.append(time.perf_counter() - 2 * middle + start)
    return timing, median(extra)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tnews", type=Path)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--plot", type=Path, help="Save the last round's comparison here.")
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        job = make_job(Path(folder), arguments.tnews)

        def train(name: str, workers: int) -> trainnb.Run:
            layout = {"processes": workers, "global_batch_size": 32 * workers, "run_dir": Path(folder, name)}
            return trainnb.train(trainnb.change(job, layout))

        for turn in range(arguments.rounds):
            comparison = trainnb.throughput([train(f"one-{turn}", 1), train(f"two-{turn}", 2)], "6:30")
            with ThreadPoolExecutor(2) as pool:
                apart = list(pool.map(train, [f"left-{turn}", f"right-{turn}"], [1, 1]))
            one, two = comparison.runs
            ceiling = (
                sum(trainnb.throughput(run, "6:30").samples_per_second for run in apart) / 2 / one.samples_per_second
            )
            print(f"\n{comparison}\nTwo independent runs reach {ceiling:.1%}.\n")
        print(two)
        if arguments.plot:
            comparison.plot().savefig(arguments.plot)
        timing, counting = measuring_seconds(job, Path(folder))
    share = (timing + counting / 64) / one.step_seconds
    print(f"\nMeasuring: {timing * 1e6:.0f} us an update, and {counting * 1e3:.1f} ms in one of 64: {share:.3%}")
    print(machine())


if __name__ == "__main__":
    main()
