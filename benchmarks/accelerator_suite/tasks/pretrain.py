"""BERT-base with both pretraining losses, on a shard in NVIDIA's form with 128 tokens a row."""

from pathlib import Path

import h5py
import torch
import transformers as hf
from pretrain import VOCABULARY, write_shard

import trainnb

from ..workload import HELD_OUT, Stock, Workload, make_job
from .bert import load_bert, save_bert


def make(folder: Path, small: bool) -> Workload:
    batch, steps, width = (2, 15, 10) if small else (128, 50, 128)
    shard = folder / "shards" / "training.hdf5"
    shard.parent.mkdir()
    write_shard(shard, batch * steps, width)
    write_shard(shard.with_name("test.hdf5"), HELD_OUT, width)
    save_bert(hf.BertForPreTraining, folder / "model", small, vocab_size=VOCABULARY)

    def stock(job: trainnb.Job) -> Stock:
        with h5py.File(shard) as file:
            data = {name: torch.from_numpy(values[:]).long() for name, values in file.items()}
        labels = torch.full_like(data["input_ids"], -100).scatter(1, data["masked_lm_positions"], data["masked_lm_ids"])
        labels[:, 0] = -100  # Unused places point here.
        columns = {
            "input_ids": data["input_ids"],
            "attention_mask": data["input_mask"],
            "token_type_ids": data["segment_ids"],
            "labels": labels,
        }
        lengths = data["input_mask"].sum(1)

        def collate(rows: list[int]) -> dict[str, torch.Tensor]:
            longest = lengths[rows].max()
            inputs = {name: column[rows, :longest] for name, column in columns.items()}
            return {**inputs, "next_sentence_label": data["next_sentence_labels"][rows]}

        return Stock(load_bert(hf.BertForPreTraining, job), range(len(lengths)), collate, lengths.tolist())

    settings = {"architecture": None, "task.max_length": width, "task.vocab_size": None}
    files = {"model": folder / "model", "data": shard.parent}
    return Workload(make_job("bert-tiny", folder, small, settings | files, global_batch_size=batch), stock)
