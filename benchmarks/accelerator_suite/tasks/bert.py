"""BERT with random weights, for the two tasks that train one."""

from pathlib import Path
from typing import Any

import transformers as hf

import trainnb

TINY = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64}


def save_bert(kind: Any, folder: Path, small: bool, **config: Any) -> None:
    """BERT-base, unless it is `small`."""
    hf.set_seed(0)
    kind(hf.BertConfig(**(TINY if small else {}), **config)).save_pretrained(folder)


def load_bert(kind: Any, job: trainnb.Job) -> Any:
    return kind.from_pretrained(job.model, hidden_dropout_prob=job.dropout, attention_probs_dropout_prob=job.dropout)
