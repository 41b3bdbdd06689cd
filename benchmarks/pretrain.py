"""BERT pretraining beside transformers' Trainer with BertForPreTraining, on the same shards.

    python benchmarks/pretrain.py [--shards FOLDER]

Without --shards it writes some in NVIDIA's form: 128 tokens and at most 20 masks a row, a tenth of the rows short, ids
drawn by Zipf's law. Both sides use fp32, dropout 0.1, clipping and fused AdamW, since the Trainer has no LAMB. The
Trainer gets its rows from memory.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np
from common import in_turn, isolated, machine, side_by_side, table, with_trainnb
from matmuls import share_of_matmuls

if TYPE_CHECKING:
    from trainnb import Job

SMALL = {"num_hidden_layers": 4, "hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 1024}
MODELS = {"small": (SMALL, 16), "base": ({"num_hidden_layers": 12}, 8)}
"""Each model's sizes and its batch."""
VOCABULARY, UPDATES = 30522, 50


def write_shard(path: Path, rows: int = 16384, width: int = 128, predictions: int = 20) -> None:
    random = np.random.default_rng(list(path.name.encode()))
    lengths = np.where(random.random(rows) < 0.1, random.integers(5, width + 1, rows), width)
    real = np.arange(width) < lengths[:, None]
    ids = (random.zipf(1.1, (rows, width)) % (VOCABULARY - 1) + 1) * real
    positions = np.zeros((rows, predictions), np.int32)
    for row, length in zip(positions, lengths, strict=True):
        count = min(predictions, max(1, round(0.15 * length)))
        row[:count] = np.sort(random.permutation(length - 2)[:count] + 1)
    columns = {
        "input_ids": ids.astype(np.int32),
        "input_mask": real.astype(np.int8),
        "segment_ids": (real & (np.arange(width) > lengths[:, None] // 2)).astype(np.int8),
        "masked_lm_positions": positions,
        "masked_lm_ids": (np.take_along_axis(ids, positions, 1) * (positions > 0)).astype(np.int32),
        "next_sentence_labels": random.integers(0, 2, rows).astype(np.int8),
    }
    with h5py.File(path, "w") as file:
        for name, values in columns.items():
            file.create_dataset(name, data=values, compression="gzip")


def stock_trainer(shards: Path, sizes: dict[str, int], batch: int, steps: int, folder: str) -> dict[str, float]:
    import torch
    from transformers import BertConfig, BertForPreTraining, Trainer, TrainerCallback, TrainingArguments

    with h5py.File(min(shards.glob("*training*"))) as file:
        data = {name: torch.from_numpy(values[: batch * steps]).long() for name, values in file.items()}
    labels = torch.full_like(data["input_ids"], -100).scatter(1, data["masked_lm_positions"], data["masked_lm_ids"])
    labels[:, 0] = -100
    names = ("input_ids", "attention_mask", "token_type_ids", "next_sentence_label", "labels")
    columns = [data[name] for name in ("input_ids", "input_mask", "segment_ids", "next_sentence_labels")]
    rows = [dict(zip(names, row, strict=True)) for row in zip(*columns, labels, strict=True)]
    ends: list[float] = []

    class Clock(TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append(time.perf_counter())

        on_train_begin = on_step_end

    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
    arguments = TrainingArguments(folder, per_device_train_batch_size=batch, max_steps=steps, use_cpu=True, **quiet)
    model = BertForPreTraining(BertConfig(vocab_size=VOCABULARY, **sizes))
    Trainer(model, arguments, train_dataset=rows, callbacks=[Clock()]).train()
    return {"rate": batch * steps / (ends[-1] - ends[0])}


def job_for(shards: Path, sizes: dict[str, int], **parameters: Any) -> "Job":
    import trainnb

    changes = {"task.max_length": 128, "optimizer.name": "adamw", "architecture": {"vocab_size": VOCABULARY, **sizes}}
    fixed: dict[str, Any] = {"learning_rate": 5e-5, "processes": 1, "device": "cpu", "final_evaluation": False}
    return trainnb.preset("bert-tiny", data=shards, overrides=changes, **fixed, **parameters)


def read_epoch(shards: Path, batch: int = 16) -> float:
    """Make every batch of an epoch as a worker does, and give the seconds that one takes."""
    from trainnb.tasks.base import BatchSeed
    from trainnb.tasks.pretrain.task import make_task

    with tempfile.TemporaryDirectory() as folder:
        rows = make_task(job_for(shards, SMALL), Path(folder)).splits["train"]
    start = time.perf_counter()
    for first in range(0, len(rows), batch):
        rows.batch(rows.order(np.arange(first, min(first + batch, len(rows))), seed=0, epoch=0), BatchSeed(0, 0, 0))
    return (time.perf_counter() - start) * batch / len(rows)


def compare(shards: Path, name: str, rounds: int, scratch: Path) -> float:
    """Print the table, and give trainnb's rows a second."""
    sizes, batch = MODELS[name]
    job = job_for(shards, sizes, global_batch_size=batch, max_steps=UPDATES)
    peer = partial(stock_trainer, shards, sizes, batch, UPDATES, str(scratch / "run"))
    results = in_turn({"trainnb": partial(with_trainnb, job), "Trainer": peer}, rounds)
    rows = side_by_side(results, share_of_matmuls(job, results["trainnb"]))
    print(f"{name}, batch {batch}", table(rows), sep="\n\n", end="\n\n", flush=True)
    return median(run.rate for run in results["trainnb"])


def reading(shards: Path, rows_per_second: float, scratch: Path) -> Iterator[dict[str, float]]:
    """The cost of the data alone, for the shards and for ten times as many."""
    import trainnb

    (many := scratch / "many").mkdir()
    for copy in range(10):
        for shard in shards.glob("*.h*5"):
            (many / f"{copy}_{shard.name}").symlink_to(shard.absolute())
    for folder in (shards, many):
        trainnb.check(job_for(folder, SMALL)).require()
        result = isolated(read_epoch, folder)
        cost = {"ms a batch": 1000 * result.value, "% of a step": 100 * result.value * rows_per_second / 16}
        yield {"Training shards": len(list(folder.glob("*training*"))), **cost, "Peak MB": result.peak_mb}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shards", type=Path, help="a folder with a few *training* shards of width 128")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch, shards = Path(name), arguments.shards
        os.environ["TRAINNB_CACHE"] = str(scratch / "cache")
        if shards is None:
            (shards := scratch / "shards").mkdir()
            for number in range(2):
                write_shard(shards / f"training_{number}.hdf5")
        print(machine(), end="\n\n")
        rates = [compare(shards, model, arguments.rounds, scratch) for model in arguments.models]
        print(table(list(reading(shards, rates[0], scratch))))


if __name__ == "__main__":
    main()
