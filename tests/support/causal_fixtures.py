"""Tiny causal language models with a chat template, and small chats and texts for them. Nothing needs the network."""

import json
import random
from functools import cache
from pathlib import Path

import trainnb

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<s>"]
WORDS = "tide boat rope sail gull net mast pier wave salt crab dock keel buoy reef wind".split()
VOCABULARY = 320
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 128}
_GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
FAMILIES = {
    "llama": _GROUPED | {"tie_word_embeddings": True},
    "qwen3": _GROUPED,
    "mistral": _GROUPED | {"sliding_window": 8},
    "gpt2": {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
}


@cache
def _tokenizer_json():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    options = {"special_tokens": SPECIAL, "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY, show_progress=False, **options)
    backend.train_from_iterator([" " + " ".join(WORDS), *["user", "assistant", "system"] * 2], trainer)
    return backend.to_str()


def make_tiny_lm(folder, kind="llama", *, template=CHATML, start_token=False, weights=True, **config):
    """A two-layer model with random weights. With `start_token`, its tokenizer puts `<s>` before a text."""
    import torch
    from tokenizers import Tokenizer, processors
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    backend = Tokenizer.from_str(_tokenizer_json())
    if start_token:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 3)])
    named = {"bos_token": "<s>", "eos_token": "<|endoftext|>", "pad_token": "<|endoftext|>"}
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **named).save_pretrained(folder)
    ids = {"vocab_size": VOCABULARY, "bos_token_id": 3, "eos_token_id": 0, "pad_token_id": None}
    made = AutoConfig.for_model(kind, **(_SIZES | FAMILIES.get(kind, {}) | ids | config))
    made.save_pretrained(folder)
    if weights:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            AutoModelForCausalLM.from_config(made).save_pretrained(folder)
    return Path(folder)


def make_chats(count, seed=0):
    """Chats of one or two turns, some with a system message. Each answer repeats the last word asked."""
    draw, chats = random.Random(seed), []
    for number in range(count):
        chat = [{"role": "system", "content": "wind wind"}] * (number % 4 == 3)
        for _ in range(1 + (number % 3 == 2)):
            words = draw.choices(WORDS, k=draw.randint(4, 8))
            answer = " ".join(["gull", *[words[-1]] * draw.randint(1, 3)])
            chat += [{"role": "user", "content": " ".join(words)}, {"role": "assistant", "content": answer}]
        chats.append(chat)
    return chats


def write_rows(path, rows):
    """A JSON Lines file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_chats(folder, train=45, dev=13):
    """`train.jsonl` and `dev.jsonl` with `messages`. No batch size divides them."""
    for seed, (name, count) in enumerate({"train": train, "dev": dev}.items()):
        write_rows(Path(folder, f"{name}.jsonl"), [{"messages": chat} for chat in make_chats(count, seed)])
    return Path(folder)


def make_texts(count, seed=0):
    """Documents of 10 to 40 words."""
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS, k=draw.randint(10, 40))) for _ in range(count)]


def write_texts(folder, train=60, dev=10):
    """`train.jsonl` and `dev.jsonl` with `text`."""
    for seed, (name, count) in enumerate({"train": train, "dev": dev}.items()):
        write_rows(Path(folder, f"{name}.jsonl"), [{"text": text} for text in make_texts(count, seed)])
    return Path(folder)


def causal_job(model, data, overrides=None, **parameters):
    """A quick job that trains every weight: six updates of 12 rows. `overrides` takes dotted names."""
    start = {"model": model and str(model), "data": data and str(data), "global_batch_size": 12, "max_steps": 6}
    job = trainnb.Job(task={"kind": "causal_lm"}, learning_rate=1e-3, processes=1, device="cpu", **start)
    return trainnb.change(job, overrides, **parameters)
