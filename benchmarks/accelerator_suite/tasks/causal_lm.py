"""A Llama of SmolLM2-135M's size, with every weight trained on chats that share a system prompt."""

from pathlib import Path

import numpy as np
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

import trainnb

from ..workload import HELD_OUT, Stock, Workload, make_job, write_splits

TEMPLATE = "{% for message in messages %}{{ message.role }} {{ message.content }} <end> {% endfor %}"
NAMES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
SYSTEM_WORDS = 20


def make(folder: Path, small: bool) -> Workload:
    batch, steps, vocabulary, length = (8, 20, 500, 12) if small else (16, 50, 49152, 150)
    random, words = np.random.default_rng(0), ["<end>", "<pad>", "system", "user", "assistant"]
    words += [f"w{number}" for number in range(vocabulary - len(words))]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    named = {"eos_token": "<end>", "pad_token": "<pad>", "chat_template": TEMPLATE}
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=backend, **named)
    tokenizer.save_pretrained(folder / "model")
    sizes = dict(zip(NAMES, (2, 32, 64, 4, 2) if small else (30, 576, 1536, 9, 3), strict=True))
    hf.set_seed(0)
    config = hf.LlamaConfig(vocab_size=vocabulary, eos_token_id=0, tie_word_embeddings=True, **sizes)
    hf.LlamaForCausalLM(config).save_pretrained(folder / "model")

    def text(size: float) -> str:
        return " ".join(words[index] for index in random.integers(5, vocabulary, size=int(size)))

    system, sizes = (
        text(SYSTEM_WORDS),
        random.lognormal(np.log(length), 0.5, (batch * steps + HELD_OUT, 2)).clip(2, 480),
    )
    rows = [{"system": system, "prompt": text(asked), "completion": text(answered)} for asked, answered in sizes]
    write_splits(folder / "data", rows)

    def stock(job: trainnb.Job) -> Stock:
        examples = []
        for row in rows[:-HELD_OUT]:
            prompt = tokenizer.encode(f"system {system} <end> user {row['prompt']} <end> assistant")
            answer = tokenizer.encode(f"{row['completion']} <end>")
            examples.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
        model = hf.LlamaForCausalLM.from_pretrained(job.model, attention_dropout=job.dropout, use_cache=False)
        return Stock(model, examples, hf.DataCollatorForSeq2Seq(tokenizer), [len(one["labels"]) for one in examples])

    settings = {"model": folder / "model", "data": folder / "data", "lora.rank": None, "task.generate_examples": 0}
    return Workload(make_job("chat-lora", folder, small, settings, global_batch_size=batch, dropout=0), stock)
