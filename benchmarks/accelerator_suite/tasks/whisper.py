"""A model of whisper-small's size, in its full window. The Trainer gets its features ready-made, from memory."""

from functools import cache
from pathlib import Path
from typing import Any

import soundfile
import torch
import transformers as hf
from tokenizers.pre_tokenizers import ByteLevel
from torch.nn.utils.rnn import pad_sequence

import trainnb

from ..workload import Stock, Workload, make_job
from .speech import RATE, write_clips

PREFIX = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
NO_TIMESTAMPS = 50363
"""Where OpenAI's vocabulary of 51,865 has that token. trainnb refuses a tokenizer that has it elsewhere."""


def _save_model(folder: Path, layers: int, width: int, window_seconds: int) -> Any:
    """Gives the tokenizer, which spells texts out by the byte."""
    special, tokens = ["<|translate|>", *PREFIX], sorted(ByteLevel.alphabet())
    tokens += [f"unused{number}" for number in range(NO_TIMESTAMPS - len(special) - len(tokens))]
    tokenizer = hf.WhisperTokenizer({token: index for index, token in enumerate(tokens)})
    tokenizer.add_special_tokens({"extra_special_tokens": special})
    tokenizer.save_pretrained(folder)
    sizes = {"layers": layers, "attention_heads": max(width // 64, 2), "ffn_dim": 4 * width}
    config = hf.WhisperConfig(
        d_model=width,
        max_source_positions=50 * window_seconds,
        decoder_start_token_id=tokenizer.convert_tokens_to_ids(PREFIX[0]),
        begin_suppress_tokens=None,
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), tokenizer.eos_token_id),
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
    )
    hf.set_seed(0)
    hf.WhisperForConditionalGeneration(config).save_pretrained(folder)
    return tokenizer


def make(folder: Path, small: bool) -> Workload:
    batch, steps, seconds = (2, 15, (0.5, 2)) if small else (16, 50, (2, 12))
    layers, width, window = (1, 16, 2) if small else (12, 768, 30)
    tokenizer = _save_model(folder / "model", layers, width, window)
    # A token is a letter here, so this gives about the 4 tokens a second of real speech.
    rows = write_clips(folder / "clips", batch * steps, seconds, words_a_second=0.75)
    extractor, prefix = hf.WhisperFeatureExtractor(chunk_length=window), tokenizer.convert_tokens_to_ids(PREFIX[1:])

    @cache
    def examples() -> list[tuple[torch.Tensor, torch.Tensor]]:
        def example(audio: str, text: str) -> tuple[torch.Tensor, torch.Tensor]:
            wave, _ = soundfile.read(folder / "clips" / audio, dtype="float32")
            labels = [*prefix, *tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]
            return extractor(wave, sampling_rate=RATE, return_tensors="pt").input_features[0], torch.tensor(labels)

        return [example(**row) for row in rows]

    def collate(chosen: list[tuple[torch.Tensor, torch.Tensor]]) -> dict[str, torch.Tensor]:
        features, labels = zip(*chosen, strict=True)
        return {"input_features": torch.stack(features), "labels": pad_sequence(list(labels), True, -100)}

    def stock(job: trainnb.Job) -> Stock:
        model = hf.WhisperForConditionalGeneration.from_pretrained(job.model, use_cache=False)
        model.model.encoder.embed_positions.requires_grad_(False)
        return Stock(model, examples(), collate, [len(labels) for _, labels in examples()])

    files = {"model": folder / "model", "data": folder / "clips"}
    settings = {"task.language": "english", "dropout": 0}  # Whisper has none.
    return Workload(make_job("whisper-tiny", folder, small, files | settings, global_batch_size=batch), stock)
