"""A tiny Whisper with a tokenizer of single bytes and a window of two seconds, and tones for it to listen to."""

import csv

import numpy as np
import soundfile

LANGUAGES = ("en", "hi", "zh")
WORDS = ("a", "bb", "cde", "fghij")


def make_checkpoint(folder, *, multilingual=True, **sizes):
    import torch
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import WhisperConfig, WhisperForConditionalGeneration, WhisperTokenizer

    tokenizer = WhisperTokenizer({token: index for index, token in enumerate(sorted(ByteLevel.alphabet()))})
    names = ["startoftranscript", *LANGUAGES, "translate", "transcribe", "startofprev", "notimestamps"]
    tokenizer.add_special_tokens({"extra_special_tokens": [f"<|{name}|>" for name in names]})
    end, start = tokenizer.convert_tokens_to_ids(["<|endoftext|>", "<|startoftranscript|>"])
    config = {
        **dict.fromkeys(("encoder_layers", "decoder_layers", "encoder_attention_heads", "decoder_attention_heads"), 2),
        **dict.fromkeys(("d_model", "encoder_ffn_dim", "decoder_ffn_dim"), 32),
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), end),
        "decoder_start_token_id": start,
        "begin_suppress_tokens": None,
        "vocab_size": len(tokenizer),
        "max_source_positions": 100,
        "max_target_positions": 24,
        "init_std": 0.3,
    }
    torch.manual_seed(0)
    model = WhisperForConditionalGeneration(WhisperConfig(**config | sizes))
    model.generation_config.update(
        is_multilingual=multilingual,
        suppress_tokens=tokenizer.convert_tokens_to_ids(["(", "#", *(f"<|{name}|>" for name in names)]),
        begin_suppress_tokens=[end],
        _from_model_config=False,
    )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def make_corpus(folder, rows):
    """Each row has `seconds` and `text`, and perhaps `split` and further columns. A text has a pitch of its own."""
    folder.mkdir(parents=True, exist_ok=True)
    generator = np.random.default_rng(0)
    lines = []
    for number, row in enumerate(rows):
        time = np.arange(round(row["seconds"] * 16_000)) / 16_000
        tone = np.sin(2 * np.pi * 300 * (1 + len(row["text"]) % 12) * time) / 2
        soundfile.write(folder / f"{number}.wav", tone + generator.normal(0, 0.01, len(time)), 16_000)
        lines.append({"id": f"clip{number}", "path": f"{number}.wav", "split": "train"} | row)
    with (folder / "manifest.csv").open("w", encoding="utf-8", newline="") as file:
        columns = [name for name in dict.fromkeys(name for line in lines for name in line) if name != "seconds"]
        writer = csv.DictWriter(file, columns, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(lines)
    return folder


def tones(train=12, **columns):
    """Five validation and five test rows, which two workers cannot share evenly. One of each needs several windows."""
    rows = []
    for split, count in (("train", train), ("validation", 5), ("test", 5)):
        for number in range(count):
            seconds = 6.5 if split != "train" and number == 2 else 0.3 + 0.4 * (number % 5)
            rows.append({"split": split, "seconds": seconds, "text": WORDS[number % 4], **columns})
    return rows
