"""trainnb beside the stock transformers Trainer on TNEWS: the same model, data, batch size, precision and cores.

    python benchmarks/tnews.py speed DATA     samples a second, peak memory, and the bound that the matmuls set
    python benchmarks/tnews.py memory DATA    memory for the data, at once and ten times the rows

DATA is a folder with TNEWS's train.json and dev.json.
"""

import argparse
import json
import shutil
import tempfile
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from common import in_turn, isolated, machine, memory_mb, side_by_side, table, training_seconds, with_trainnb
from matmuls import share_of_matmuls

if TYPE_CHECKING:
    from trainnb import Job

BATCH, MAX_LENGTH, SEED = 32, 128, 42
PEERS = {"grouped": "grouped by length", "dynamic": "dynamic padding", "padded": "padded to 128"}


def stock_trainer(args: argparse.Namespace, peer: str) -> float:
    import transformers as hf

    hf.set_seed(SEED)
    with (args.data / "train.json").open(encoding="utf-8") as file:
        rows = [json.loads(line) for line in islice(file, args.rows)]
    labels, tokenizer = sorted({row["label"] for row in rows}), hf.AutoTokenizer.from_pretrained(args.model)
    examples = [
        {**tokenizer(row["sentence"], truncation=True, max_length=MAX_LENGTH), "label": labels.index(row["label"])}
        for row in rows
    ]
    with tempfile.TemporaryDirectory() as folder:
        settings = hf.TrainingArguments(
            folder,
            per_device_train_batch_size=BATCH,
            num_train_epochs=1,
            train_sampling_strategy="group_by_length" if peer == "grouped" else "random",
            weight_decay=0.01,
            bf16=args.precision == "bf16",
            use_cpu=True,
            save_strategy="no",
            report_to="none",
        )
        model = hf.AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=len(labels))
        collate = hf.DataCollatorWithPadding(tokenizer, *(("max_length", MAX_LENGTH) if peer == "padded" else ()))
        trainer = hf.Trainer(model, settings, collate, examples)
        seconds = training_seconds(trainer)
    return len(examples) / seconds


def make_job(args: argparse.Namespace, **more: Any) -> "Job":
    import trainnb

    settings = {"global_batch_size": BATCH, "epochs": 1, "precision": args.precision, "seed": SEED, "eval_every": 0}
    overrides = {"final_evaluation": False, "checkpoints.monitor": None, "device": "cpu"}
    files = {"data": str(args.data), "model": args.model, "max_train_examples": args.rows}
    return trainnb.preset("tnews", overrides=overrides, **files, **settings, **more)


def prepared(args: argparse.Namespace) -> "Job":
    import trainnb

    trainnb.prepare(job := make_job(args))
    return job


def speed(args: argparse.Namespace) -> list[dict[str, Any]]:
    job = isolated(prepared, args).value
    peers = {f"Trainer, {PEERS[peer]}": partial(stock_trainer, args, peer) for peer in args.peers}
    results = in_turn({"trainnb": partial(with_trainnb, job), **peers}, args.rounds)
    return side_by_side(results, share_of_matmuls(job, results["trainnb"]))


def data_memory(folder: Path, model: str) -> dict[str, Any]:
    """Check and tokenize the data, then draw every batch of an epoch."""
    import numpy as np

    import trainnb
    from trainnb.tasks.classify.task import make_task

    job = trainnb.preset("tnews", data=str(folder), model=model)
    train = make_task(job, folder).splits["train"]
    prepared_mb = memory_mb("VmHWM")
    for start in range(0, len(train), BATCH):
        train.batch(train.order(np.arange(start, min(start + BATCH, len(train))), seed=SEED, epoch=0), None)
    return {
        "Rows": f"{len(train):,}",
        "Peak MB while preparing": prepared_mb,
        "Private MB after an epoch": memory_mb("RssAnon"),
        "Mapped files, MB": memory_mb("RssFile"),
    }


def memory(args: argparse.Namespace) -> list[dict[str, Any]]:
    lines, rows = (args.data / "train.json").read_text(encoding="utf-8").splitlines(), []
    for times in (1, 10):
        with tempfile.TemporaryDirectory() as scratch:
            (folder := Path(scratch, "data")).mkdir()
            shutil.copy(args.data / "dev.json", folder)
            with (folder / "train.json").open("w", encoding="utf-8") as file:
                file.writelines(f"{line}\n" for _ in range(times) for line in lines)
            rows.append(isolated(data_memory, folder, args.model, env={"TRAINNB_CACHE": f"{scratch}/cache"}).value)
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["speed", "memory"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="google-bert/bert-base-chinese")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--rows", type=int, default=1600, help="the first rows, which make the epoch")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=["grouped"], help="how the Trainer pads")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    report = table({"speed": speed, "memory": memory}[args.what](args))
    print(f"\n{machine()}; {args.precision}\n\n{report}")
