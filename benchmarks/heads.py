"""Regression, multi-label classification and tagging beside the stock transformers Trainer, grouped by length.

    python benchmarks/heads.py DATA [stsb] [goemotions] [wnut17]

Both sides train the same model with the same settings, once for each seed, and their last weights are scored on the
dev split by SciPy, scikit-learn or seqeval. trainnb's own scores must equal those. DATA has a folder for each case:

    stsb/         train.csv.gz and dev.csv.gz, with the columns sentence1, sentence2 and score
    goemotions/   train.jsonl.gz and dev.jsonl.gz, with text and labels, a list of names
    wnut17/       train.conll and dev.conll
"""

import argparse
import math
import re
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from common import Measured, isolated, machine, rate, spread, table, training_seconds, updates

BATCH, MAX_LENGTH, WARMUP, THRESHOLD = 32, 128, 0.1, 0.3


class Case(NamedTuple):
    preset: str
    task: dict[str, Any]
    epochs: int
    learning_rate: float


CASES = {
    "stsb": Case("classify", {"problem": "regression"}, 2, 3e-4),
    "goemotions": Case("classify", {"problem": "multi_label", "threshold": THRESHOLD}, 1, 1e-3),
    "wnut17": Case("tagging", {}, 4, 1e-3),
}


def read_rows(data: Path, case: str, split: str) -> list[tuple[tuple[Any, ...], Any]]:
    """Each row's input to the tokenizer, and its label."""
    import pandas as pd

    if case == "stsb":
        frame = pd.read_csv(data / case / f"{split}.csv.gz")
        return [((row.sentence1, row.sentence2), row.score) for row in frame.itertuples()]
    if case == "goemotions":
        frame = pd.read_json(data / case / f"{split}.jsonl.gz", lines=True)
        return [((row.text,), row.labels) for row in frame.itertuples()]
    blocks = re.split(r"\n\s*\n", (data / case / f"{split}.conll").read_text(encoding="utf-8").strip())
    sentences = (zip(*(line.split("\t") for line in block.split("\n")), strict=True) for block in blocks)
    return [((list(words),), list(tags)) for words, tags in sentences]


def library_scores(case: str, true: list[Any], predicted: list[Any]) -> dict[str, float]:
    if case == "stsb":
        from scipy import stats

        return {"pearson": stats.pearsonr(true, predicted)[0], "spearman": stats.spearmanr(true, predicted)[0]}
    if case == "goemotions":
        from sklearn.metrics import f1_score
        from sklearn.preprocessing import MultiLabelBinarizer

        flags = MultiLabelBinarizer().fit(true + predicted).transform
        means = ("micro", "macro")
        return {f"{mean}_f1": f1_score(flags(true), flags(predicted), average=mean, zero_division=0) for mean in means}
    from seqeval.metrics import f1_score as entity_f1

    return {"f1": entity_f1(true, predicted)}


def encode(case: str, tokenizer: Any, row: tuple[tuple[Any, ...], Any], names: list[str]) -> dict[str, Any]:
    """A row as transformers' examples give it to the Trainer. A word's tag goes to its first piece."""
    texts, label = row
    tokens = tokenizer(*texts, truncation=True, max_length=MAX_LENGTH, is_split_into_words=case == "wnut17")
    if case == "wnut17":
        words = tokens.word_ids()
        first = [word is not None and word != before for before, word in zip([None, *words], words, strict=False)]
        labels = [names.index(label[word]) if own else -100 for word, own in zip(words, first, strict=True)]
        return {**tokens, "labels": labels}
    return {**tokens, "labels": label if case == "stsb" else [float(name in label) for name in names]}


def decode(case: str, tokenizer: Any, row: tuple[tuple[Any, ...], Any], logits: Any, names: list[str]) -> Any:
    """The prediction for a row. A word that the tokenizer drops or cuts off gets no entity."""
    if case == "stsb":
        return float(logits[0])
    if case == "goemotions":
        return [name for name, logit in zip(names, logits, strict=True) if 1 / (1 + math.exp(-logit)) > THRESHOLD]
    words = tokenizer(*row[0], truncation=True, max_length=MAX_LENGTH, is_split_into_words=True).word_ids()
    return [names[logits[words.index(word)].argmax()] if word in words else "O" for word in range(len(row[1]))]


def stock_trainer(args: argparse.Namespace, case: str, seed: int) -> dict[str, float]:
    import transformers as hf

    hf.set_seed(seed)
    hf.logging.set_verbosity_error()
    train, dev = (read_rows(args.data, case, split) for split in ("train", "dev"))
    names = ["score"] if case == "stsb" else sorted({name for _, labels in train for name in labels})
    tokenizer = hf.AutoTokenizer.from_pretrained(args.model)
    if case == "wnut17":
        model = hf.AutoModelForTokenClassification.from_pretrained(args.model, num_labels=len(names))
        collate = hf.DataCollatorForTokenClassification(tokenizer)
    else:
        kind = "regression" if case == "stsb" else "multi_label_classification"
        model = hf.AutoModelForSequenceClassification.from_pretrained(
            args.model, num_labels=len(names), problem_type=kind
        )
        collate = hf.DataCollatorWithPadding(tokenizer)
    examples, held = ([encode(case, tokenizer, row, names) for row in rows] for rows in (train[: args.rows], dev))
    with tempfile.TemporaryDirectory() as folder:
        settings = hf.TrainingArguments(
            folder,
            per_device_train_batch_size=BATCH,
            per_device_eval_batch_size=BATCH,
            num_train_epochs=CASES[case].epochs,
            learning_rate=CASES[case].learning_rate,
            warmup_steps=WARMUP,
            train_sampling_strategy="group_by_length",
            weight_decay=0.01,
            seed=seed,
            use_cpu=True,
            save_strategy="no",
            report_to="none",
        )
        trainer = hf.Trainer(model, settings, collate, examples)
        seconds = training_seconds(trainer)
        trainer.args.train_sampling_strategy = "sequential"  # Or it would group the dev rows too, out of their order.
        outputs = zip(dev, trainer.predict(held).predictions, strict=True)
    predicted = [decode(case, tokenizer, row, logits, names) for row, logits in outputs]
    scores = library_scores(case, [label for _, label in dev], predicted)
    return {"rate": len(examples) * CASES[case].epochs / seconds, **scores}


def with_trainnb(args: argparse.Namespace, case: str, seed: int) -> dict[str, float]:
    import trainnb

    preset, task, epochs, learning_rate = CASES[case]
    overrides = {"task": task | {"max_length": MAX_LENGTH}, "schedule.warmup_fraction": WARMUP, "device": "cpu"}
    overrides |= {"checkpoints.monitor": None, "splits.test": [], "eval_every": 0, "max_train_examples": args.rows}
    settings = {"global_batch_size": BATCH, "epochs": epochs, "learning_rate": learning_rate, "seed": seed}
    with tempfile.TemporaryDirectory() as folder:
        files = {"data": args.data / case, "model": args.model, "run_dir": f"{folder}/run"}
        run = trainnb.train(trainnb.preset(preset, overrides=overrides, **files, **settings))
        predicted = list(run.predictions["tags" if case == "wnut17" else "label"])
        scores = library_scores(case, [label for _, label in read_rows(args.data, case, "dev")], predicted)
        for name, score in scores.items():
            if not math.isclose(score, own := run.summary["eval"][name], abs_tol=1e-6):
                raise ValueError(f"{case}: trainnb reports {name} {own}, and the library gives {score}")
        return {"rate": rate(updates(run.path, warmup=0)), **scores}


def compare(args: argparse.Namespace, case: str) -> list[dict[str, Any]]:
    """The sides take turns, so that a slow spell of the machine meets them both."""
    sides = {"trainnb": with_trainnb, "Trainer, grouped by length": stock_trainer}
    results: dict[str, list[Measured]] = {name: [] for name in sides}
    for seed in range(1, args.seeds + 1):
        for name, side in sides.items():
            results[name].append(result := isolated(side, args, case, seed))
            print(f"{case}, seed {seed}, {name}: {result.value}", file=sys.stderr, flush=True)
    ours, theirs = results.values()
    ratio = spread(one.rate / other.rate for one, other in zip(ours, theirs, strict=True))
    scores = [name for name in ours[0].value if name != "rate"]
    return [
        {
            "Data": case,
            "": name,
            "Dev scores": "; ".join(f"{key} {spread((run.value[key] for run in runs), '.3f')}" for key in scores),
            "Samples/s": spread((run.rate for run in runs), ",.0f"),
            "Ratio of trainnb": "" if runs is ours else ratio,
        }
        for name, runs in results.items()
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; default: all")
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--seeds", type=int, default=3, help="how many runs each side makes")
    parser.add_argument("--rows", type=int, help="train on the first rows only, for a trial")
    args = parser.parse_args()
    if unknown := [case for case in args.cases if case not in CASES]:
        parser.error(f"there is no case {unknown[0]!r}; choose from {', '.join(CASES)}")
    report = table([row for case in args.cases or CASES for row in compare(args, case)])
    print(f"\n{machine()}; medians and ranges of {args.seeds} seeds\n\n{report}")
