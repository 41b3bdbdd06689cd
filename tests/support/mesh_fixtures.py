"""Tiny jobs whose models can be split in every way."""

import pytest
from causal_fixtures import causal_job, make_tiny_lm, write_chats
from helpers import assert_same_training, read_lines
from whisper_fixtures import make_checkpoint, make_corpus, tones

import trainnb

THOROUGH = pytest.mark.system(reason="more meshes, of up to eight workers")
STEPS = {"max_steps": 3, "eval_every": 0, "dropout": 0, "processes": 1, "device": "cpu", "optimizer.max_grad_norm": 0.1}
ANSWERS = {"task.generate_examples": 3, "task.max_new_tokens": 4}
LORA = {"lora.rank": 3, "learning_rate": 1e-2}


def mesh_job(name, folder):
    """Three updates, of which the second ends an epoch and is short. Every vocabulary is odd, so its parts differ."""
    family, _, variant = name.partition("+")
    if family == "whisper":
        heads = dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 4 if variant == "heads" else 2)
        model = make_checkpoint(folder / "model", encoder_layers=2, decoder_layers=2, init_std=0.1, **heads)
        files = {"model": model, "data": make_corpus(folder / "data", tones())}
        own = {"task.language": "english", "task.encoder_floor_seconds": 0.2, "task.max_new_tokens": 4}
        job = trainnb.preset("whisper-tiny", overrides=own | {"learning_rate": 3e-3}, **files)
    elif family == "bert":
        sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24, "num_hidden_layers": 2}
        own = {"architecture": sizes | {"vocab_size": 305}, "task.max_length": 16, "optimizer.name": "lamb"}
        job = trainnb.preset("bert-tiny", overrides=own)
    else:
        sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64} if variant == "wide" else {}
        model = make_tiny_lm(folder / "model", family, vocab_size=321, **sizes)
        job = causal_job(model, write_chats(folder / "data"), ANSWERS)
    variants = {
        "lora": LORA,
        "short": {"task.shorten_encoder": True},
        "frozen": {"task.freeze_encoder": True},
        "wide": {"learning_rate": 1e-4},
    }
    rows = {"global_batch_size": 6, "max_train_examples": 7, "max_eval_examples": 5, "eval_batch_size": 2}
    return trainnb.change(job, STEPS | rows | variants.get(variant, {}))


def on_mesh(job, run_dir, processes, more=None, **sizes):
    parallel = {f"parallel.{kind}": size for kind, size in sizes.items()}
    return trainnb.change(job, parallel | (more or {}), run_dir=run_dir, processes=processes, micro_batch_size=2)


def assert_same_results(run, one):
    assert_same_training(run, one)
    scores = [{name: value for name, value in its.summary["eval"].items() if name != "confusion"} for its in (run, one)]
    assert scores[0] == pytest.approx(scores[1], rel=1e-4)
    texts = [[line.get("text") for line in read_lines(its.path / "predictions.jsonl")] for its in (run, one)]
    assert texts[0] == texts[1]
