"""Shards as NVIDIA's script writes them, and a tiny pretraining job."""

import h5py
import numpy as np

import trainnb

VOCABULARY = 61
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 18,
    "num_attention_heads": 2,
    "intermediate_size": 33,
    "num_hidden_layers": 2,
    "max_position_embeddings": 32,
    "initializer_range": 0.2,
}


def shard_columns(rows, width=16, predictions=4, seed=0):
    random = np.random.default_rng(seed)
    lengths = random.integers(6, width + 1, rows)
    real = np.arange(width) < lengths[:, None]
    positions = np.zeros((rows, predictions), np.int32)
    for row, length in zip(positions, lengths, strict=True):
        chosen = np.sort(random.permutation(np.arange(1, length))[: random.integers(1, predictions + 1)])
        row[: len(chosen)] = chosen
    return {
        "input_ids": (random.integers(1, VOCABULARY, (rows, width)) * real).astype(np.int32),
        "input_mask": real.astype(np.int8),
        "segment_ids": (real & (np.arange(width) > lengths[:, None] // 2)).astype(np.int8),
        "masked_lm_positions": positions,
        "masked_lm_ids": (random.integers(1, VOCABULARY, positions.shape) * (positions > 0)).astype(np.int32),
        "next_sentence_labels": random.integers(0, 2, rows).astype(np.int8),
    }


def write_shard(path, columns, chunk_rows=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, values in columns.items():
            chunks = (chunk_rows, *values.shape[1:]) if chunk_rows else True
            file.create_dataset(name, data=values, compression="gzip", chunks=chunks)
    return path


def write_shards(folder, sizes=(25, 20), test=9, width=16):
    for number, rows in enumerate(sizes):
        write_shard(folder / f"wiki_training_{number}.hdf5", shard_columns(rows, width, seed=number))
    if test:
        write_shard(folder / "wiki_test_0.hdf5", shard_columns(test, width, seed=99))
    return folder


def pretrain_job(data, overrides=None, **parameters):
    start = trainnb.preset("bert-tiny", data=data, architecture=SIZES, global_batch_size=11, max_steps=6, dropout=0)
    start = trainnb.change(start, {"task.max_length": 16, "task.vocab_size": None}, processes=1, device="cpu")
    return trainnb.change(start, overrides, **parameters)
