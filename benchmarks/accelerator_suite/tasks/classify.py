"""A model of bert-base-chinese's size, on headlines of about the lengths of TNEWS's."""

from pathlib import Path

import numpy as np
import transformers as hf

import trainnb

from ..workload import HELD_OUT, Stock, Workload, make_job, write_splits
from .bert import load_bert, save_bert

VOCABULARY, LABELS = 21128, [str(100 + number) for number in range(15)]


def make(folder: Path, small: bool) -> Workload:
    batch, steps = (8, 20) if small else (32, 200)
    random, characters = np.random.default_rng(0), [chr(0x4E00 + number) for number in range(5000)]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *characters]
    tokens += [f"[unused{number}]" for number in range(VOCABULARY - len(tokens))]
    tokenizer = hf.BertTokenizer({token: index for index, token in enumerate(tokens)})
    tokenizer.save_pretrained(folder / "model")
    sizes = {"vocab_size": VOCABULARY, "id2label": dict(enumerate(LABELS))}
    save_bert(hf.BertForSequenceClassification, folder / "model", small, **sizes)

    lengths = random.normal(22, 7, batch * steps + HELD_OUT).clip(4, 126).astype(int)
    texts = ["".join(characters[index] for index in random.integers(len(characters), size=size)) for size in lengths]
    labels = [row % len(LABELS) for row in range(len(texts))]
    lines = [{"text": text, "label": LABELS[label]} for text, label in zip(texts, labels, strict=True)]
    write_splits(folder / "data", lines)
    del texts[-HELD_OUT:], labels[-HELD_OUT:]

    def stock(job: trainnb.Job) -> Stock:
        rows = tokenizer(texts)["input_ids"]
        examples = [{"input_ids": ids, "label": label} for ids, label in zip(rows, labels, strict=True)]
        model = load_bert(hf.BertForSequenceClassification, job)
        return Stock(model, examples, hf.DataCollatorWithPadding(tokenizer), list(map(len, rows)))

    files = {"model": folder / "model", "data": folder / "data"}
    return Workload(make_job("tnews", folder, small, files, global_batch_size=batch), stock)
