"""trainnb beside the stock transformers Trainer on TNEWS: the same model, data, batch size, precision and cores.

    python benchmarks/tnews.py speed DATA     samples a second, peak memory, and the bound that the matmuls set
    python benchmarks/tnews.py memory DATA    memory for the data, at once and ten times the rows

DATA is a folder with TNEWS's train.json and dev.json.
"""

import argparse
import json
import random
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from common import Measured, isolated, machine, matmul_seconds, memory_mb, rate, table, updates

BATCH, MAX_LENGTH, SEED = 32, 128, 42
TRAINER_MODES = {"padded to 128": 6.0, "dynamic padding": 1.6, "grouped by length": 1.15}  # With our targets.


def typical(batches: list[list[int]], width: Callable[[list[int]], int], count: int) -> list[list[int]]:
    """`count` batches that stand for an epoch: those at evenly spaced quantiles of their padded width.

    A short stretch of the length-grouped order holds only long batches or only short ones, so it cannot be timed as is.
    """
    ranked = sorted(batches, key=width)
    chosen = [ranked[int((index + 0.5) * len(ranked) / count)] for index in range(count)]
    return random.Random(SEED).sample(chosen, count)


def stock_trainer(args: argparse.Namespace, mode: str) -> dict[str, float]:
    import transformers as hf
    from transformers.trainer_pt_utils import get_length_grouped_indices

    hf.set_seed(SEED)
    rows = [json.loads(line) for line in (args.data / "train.json").read_text(encoding="utf-8").splitlines()]
    labels = sorted({row["label"] for row in rows})
    tokenizer, padded = hf.AutoTokenizer.from_pretrained(args.model), mode == "padded to 128"

    def encode(row: dict[str, str]) -> dict[str, Any]:
        return {
            **tokenizer(row["sentence"], truncation=True, max_length=MAX_LENGTH),
            "label": labels.index(row["label"]),
        }

    def width(batch: list[int]) -> int:
        return MAX_LENGTH if padded else max(lengths[index] for index in batch)

    chunks = ([row["sentence"] for row in rows[start : start + 1000]] for start in range(0, len(rows), 1000))
    lengths = [min(len(ids), MAX_LENGTH) for chunk in chunks for ids in tokenizer(chunk)["input_ids"]]
    grouped = mode == "grouped by length"
    order = get_length_grouped_indices(lengths, BATCH) if grouped else random.sample(range(len(rows)), len(rows))
    epoch = [order[start : start + BATCH] for start in range(0, len(order) - BATCH + 1, BATCH)]
    timed = typical(epoch, width, max(2, args.steps // 6) if padded else args.steps)
    batches = [max(timed, key=width)] * 2 + timed  # The warm-up claims all the memory that the timed updates need.
    examples, ends = [encode(rows[index]) for batch in batches for index in batch], []
    rows.clear()

    class Clock(hf.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        settings = hf.TrainingArguments(
            folder,
            per_device_train_batch_size=BATCH,
            num_train_epochs=1,
            train_sampling_strategy="sequential",
            weight_decay=0.01,
            bf16=args.precision == "bf16",
            use_cpu=True,
            save_strategy="no",
            report_to="none",
        )
        model = hf.AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=len(labels))
        collate = hf.DataCollatorWithPadding(
            tokenizer, "max_length" if padded else True, MAX_LENGTH if padded else None
        )
        trainer = hf.Trainer(model, settings, collate, examples, callbacks=[Clock()])
        trainer.remove_callback(hf.ProgressCallback)
        trainer.train()
    return {
        "rate": BATCH * len(timed) / (ends[-1] - ends[1]),
        "tokens": sum(map(width, timed)) / len(timed),
        "epoch tokens": sum(map(width, epoch)) / len(epoch),
        "real tokens": sum(lengths) / len(lengths),
    }


def ours(args: argparse.Namespace) -> dict[str, Any]:
    import trainnb

    with tempfile.TemporaryDirectory() as folder:
        job = trainnb.preset(
            "tnews",
            data=str(args.data),
            model=args.model,
            run_dir=f"{folder}/run",
            global_batch_size=BATCH,
            max_steps=args.warmup + args.steps,
            precision=args.precision,
            seed=SEED,
            eval_every=0,
            overrides={"final_evaluation": False, "checkpoints.monitor": None, "device": "cpu"},
        )
        trainnb.train(job)
        timed = updates(job.run_dir, warmup=args.warmup)
        config = json.loads(Path(job.run_dir, "model", "config.json").read_text(encoding="utf-8"))
    return {"rate": rate(timed), "tokens": rate(timed, "tokens") / rate(timed), "config": config}


def bound(config: dict[str, Any], tokens: int, precision: str, onednn: bool) -> float:
    """Samples a second if an update were nothing but its linear layers, the last at one token a sample."""
    width, inner, layers = (config[key] for key in ("hidden_size", "intermediate_size", "num_hidden_layers"))

    def layer(queries: int) -> list[tuple[int, int, int]]:
        return (
            [(tokens, width, width)] * 2
            + [(queries, width, width)] * 2
            + [(queries, width, inner), (queries, inner, width)]
        )

    return BATCH / matmul_seconds(layer(tokens) * (layers - 1) + layer(BATCH), precision, onednn=onednn)


def prepared(args: argparse.Namespace) -> None:
    import trainnb

    trainnb.prepare(trainnb.preset("tnews", data=str(args.data), model=args.model))


def speed(args: argparse.Namespace) -> list[dict[str, Any]]:
    results = {}

    def measure(name: str, function: Callable[..., Any], *more: str, env: dict[str, str] | None = None) -> Measured:
        results[name] = result = isolated(function, args, *more, env=env)
        print(f"{name}: {result.value['rate']:.2f} samples/s, {result.peak_mb:,.0f} MB", flush=True)
        return result

    isolated(prepared, args)
    tuned = measure("trainnb", ours)
    plain = measure("trainnb, torch's own matmuls", ours, env={"TRAINNB_ONEDNN": "0"})
    sizes = tuned.value["config"], round(tuned.value["tokens"] * BATCH), args.precision
    limits = {
        "Bare matmuls, fastest kernel": isolated(bound, *sizes, True).value,
        "Bare matmuls, torch's own": isolated(bound, *sizes, False).value,
    }
    print(limits, flush=True)
    for mode in TRAINER_MODES:
        measure(f"Trainer, {mode}", stock_trainer, mode)
    real = results["Trainer, dynamic padding"].value["real tokens"]
    rows = [
        {
            "": name,
            "Samples/s": result.value["rate"],
            "trainnb's ratio": tuned.value["rate"] / result.value["rate"],
            "With torch's own matmuls": plain.value["rate"] / result.value["rate"],
            "Target": TRAINER_MODES.get(name.removeprefix("Trainer, "), ""),
            "Peak MB": result.peak_mb,
            "Tokens a sample, timed": result.value["tokens"],
            "In an epoch": result.value.get("epoch tokens", real),
        }
        for name, result in results.items()
    ]
    for name, limit in limits.items():
        ratios = {
            "trainnb's ratio": tuned.value["rate"] / limit,
            "With torch's own matmuls": plain.value["rate"] / limit,
        }
        rows.append({"": name, "Samples/s": limit, **ratios, "Target": 0.75})
    return rows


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
    parser.add_argument("--steps", type=int, default=10, help="timed updates; fewer when padded to 128")
    parser.add_argument("--warmup", type=int, default=5, help="trainnb's updates before those")
    args = parser.parse_args()
    report = table({"speed": speed, "memory": memory}[args.what](args))
    print(f"\n{machine()}; {args.precision}\n\n{report}")
