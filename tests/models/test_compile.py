"""Blocks compile whole and once for batches of any length, and a compiled run follows the plain one."""

import numpy as np
import pytest
import torch
from causal_fixtures import causal_job, make_tiny_lm, write_chats
from helpers import assert_same_training
from pretrain_fixtures import SIZES
from transformers import AutoConfig, AutoModelForSequenceClassification
from whisper_fixtures import make_checkpoint, make_corpus, tones

import trainnb
from trainnb.checks.job import check_compile
from trainnb.config.registry import task_module
from trainnb.models.bert import PackedClassifier, TokenLayout, first_tokens
from trainnb.models.blocks import compile_blocks, repeated_layers
from trainnb.models.speech_layers import DepthwiseConv, FramePacking, by_key
from trainnb.tasks.base import BatchSeed
from trainnb.tasks.pretrain.model.heads import MaskedLayout, Pretrainer, pretraining_config, stock_model
from trainnb.training.engines.ddp import TorchEngine
from trainnb.training.runtime.devices import select_device

SIZES = {**SIZES, "num_hidden_layers": 3, "max_position_embeddings": 64}


def ragged_batches():
    """Fifty batches, of 2 to 9 rows of 3 to 59 tokens."""
    rng = np.random.default_rng(0)
    for _ in range(50):
        lengths = rng.integers(3, 60, rng.integers(2, 10))
        yield torch.from_numpy(rng.integers(2, SIZES["vocab_size"], lengths.sum())), lengths


def classifier(family, **options):
    stock = AutoModelForSequenceClassification.from_config(AutoConfig.for_model(family, **SIZES)).train()
    return PackedClassifier(stock, **options), lambda ids, lengths: {
        "input_ids": ids,
        "lengths": TokenLayout.of(lengths, first_tokens(lengths)),
    }


def pretrainer(**changes):
    def inputs(ids, lengths):
        masked = np.flatnonzero(ids.numpy() % 3 == 0)
        return {
            "input_ids": ids,
            "token_type_ids": ids * 0,
            "masked": None,
            "lengths": MaskedLayout.of(lengths, masked),
        }

    return Pretrainer(stock_model(pretraining_config(SIZES | changes, next_sentence=True)).train()), inputs


MODELS = {
    "bert": lambda: classifier("bert"),
    "megatron-bert, checkpointed": lambda: classifier("megatron-bert", checkpointing=True),
    "pretrain-sums": lambda: pretrainer(layer_norm_large_model=True),
}


def count_graphs(model):
    """The list to which each compiled graph is added. A graph break is an error."""
    graphs = []
    compile_blocks(repeated_layers(model), backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    return graphs


@pytest.fixture(autouse=True)
def no_earlier_graphs():
    torch.compiler.reset()


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_ragged_batches_need_no_new_graphs(name):
    model, inputs = MODELS[name]()
    graphs = count_graphs(model)
    for batch in ragged_batches():
        model(**inputs(*batch))[0].sum().backward()
    assert 2 <= len(graphs) <= 3  # The last layer has its own, and so has a first whose sum needs no gradient.
    before = len(graphs)
    model.eval()(**inputs(*batch))
    assert len(graphs) == before


def speech_job(name, folder):
    if name == "ebranchformer":
        sizes = {"encoder_layers": 2, "decoder_layers": 2, "hidden_size": 16, "num_attention_heads": 2}
        return trainnb.preset("ebranchformer-tiny", overrides={"task.vocab_size": 24}, architecture=sizes)
    files = {"model": make_checkpoint(folder / "whisper"), "data": make_corpus(folder / "clips", tones())}
    settings = {"task.language": "english", "task.encoder_floor_seconds": 0.2, "task.shorten_encoder": "short" in name}
    return trainnb.preset("whisper-tiny", overrides=settings, **files)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ebranchformer", "whisper-full", "whisper-shortened"])
def test_ragged_clips_need_no_new_graphs(name, tmp_path):
    job = trainnb.change(speech_job(name, tmp_path), processes=1, device="cpu", dropout=0.1)
    task, rng = task_module(job.task.kind, "task").make_task(job, tmp_path), np.random.default_rng(0)
    model, clips = (
        TorchEngine(task, job, select_device("cpu", 0), task.initial_weight).model.train(),
        task.splits["train"],
    )
    parts = getattr(model, "model", model)
    encoder, decoder = count_graphs(parts.encoder), count_graphs(parts.decoder)
    for step in range(50):
        batch = clips.batch(rng.choice(len(clips), rng.integers(2, 6), replace=False), BatchSeed(0, 0, step))
        sum(task.loss(model, batch.inputs).values()).backward()
    assert 1 <= len(encoder) <= 1 + 3 and 1 <= len(decoder) <= 1 + 3


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "rank"), [("llama", 4), ("mistral", None)])
def test_ragged_chats_need_no_new_graphs(kind, rank, tmp_path):
    job = causal_job(make_tiny_lm(tmp_path / "model", kind), write_chats(tmp_path / "data"), {"lora.rank": rank})
    task = task_module("causal_lm", "task").make_task(trainnb.change(job, compile=True), tmp_path)
    model, rng = TorchEngine(task, job, select_device("cpu", 0), task.initial_weight).model, np.random.default_rng(0)
    graphs = count_graphs(model)
    for step in range(50):
        batch = task.splits["train"].batch(rng.choice(45, rng.integers(2, 10), replace=False), BatchSeed(0, 0, step))
        task.loss(model, batch.inputs)["loss"].backward()
    assert 2 <= len(graphs) <= 1 + 3


@pytest.mark.slow
def test_speech_layers_with_a_form_for_the_compiler_compute_the_same():
    scores, frames, packing = torch.randn(2, 3, 5, 9), torch.randn(9, 4), FramePacking.of([7, 2])
    for layer, inputs in [(by_key, [scores]), (DepthwiseConv(4, 5), [frames, packing])]:
        torch.testing.assert_close(torch.compile(layer, backend="eager", fullgraph=True)(*inputs), layer(*inputs))


@pytest.mark.system(reason="compiling on a CPU takes minutes")
@pytest.mark.parametrize("layout", [{}, {"processes": 2, "zero_stage": 2}], ids=["one", "zero-2"])
def test_a_compiled_run_follows_the_plain_one(tiny_job, tmp_path, layout):
    run = trainnb.train(tiny_job(tmp_path / "compiled", compile=True, **layout))
    assert_same_training(run, trainnb.train(tiny_job(tmp_path / "plain")))
    assert run.summary["timing"]["utilisation"] > 0


@pytest.mark.parametrize(
    ("fields", "cause"), [({"zero_stage": 3}, "zero_stage=3"), ({"device": "npu"}, "npu"), ({}, "no-such-compiler")]
)
def test_what_cannot_be_compiled_is_refused(fields, cause, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    (finding,) = check_compile(trainnb.preset("tnews", compile=True, **fields), accelerator=bool(fields))
    assert finding.level == "error" and cause in finding.message
