"""The causal model's fast path against transformers' own loss, on a padded batch with masked labels."""

import copy

import numpy as np
import pytest
import torch

from trainnb.models.huggingface import checkpoint_activations
from trainnb.tasks.causal_lm.families import FAMILIES
from trainnb.tasks.causal_lm.model import head
from trainnb.tasks.causal_lm.model.forward import (
    has_fast_path,
    is_random,
    losses,
    stock_config,
    stock_model,
    with_fast_path,
)
from trainnb.tasks.causal_lm.model.generation import generate
from trainnb.tasks.causal_lm.model.inputs import count_targets, packed_inputs, padded_inputs

pytestmark = pytest.mark.slow

SIZES = {
    **{"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 61, "initializer_range": 0.2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8},
    **{"pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2},
}
WINDOW = {"sliding_window": 5}
MIXED = {**WINDOW, "use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
FAST = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": WINDOW,
    "mixtral": WINDOW | EXPERTS,
    "qwen2": MIXED,
    "qwen3": MIXED,
    "qwen3_moe": {**WINDOW, **EXPERTS, "use_sliding_window": True, "moe_intermediate_size": 16},
    "smollm3": {**MIXED, "no_rope_layers": [0, 1]},
    "gemma": {},
    "gemma2": {**MIXED, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 3},
    "gemma3_text": {**MIXED, "final_logit_softcapping": 2.0},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "phi3": WINDOW,
    "olmo2": {},
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.5, "residual_multiplier": 0.3},
    "cohere": {"logit_scale": 0.3},
}
PADDED = {
    "gpt_oss": MIXED | EXPERTS,  # Attention sinks.
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {"state_size": 4},
    "bloom": {},  # ALiBi.
    "llama": {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
}


def make_model(kind, values):
    torch.manual_seed(0)
    return stock_model(stock_config({"model_type": kind, **SIZES, **values}, dropout=0.0)).train()


def make_documents(seed=0):
    """Some share a system prompt, or more; one is another's start, one a duplicate, and one has no target."""
    random = np.random.default_rng(seed)
    system, turn = random.integers(3, 61, 9), random.integers(3, 61, 4)
    starts = [[system], [system, turn], [], [system, turn], [system], []]
    rows = [np.concatenate([*start, random.integers(3, 61, random.integers(3, 24))]) for start in starts]
    rows += [rows[1][:-2], rows[0], rows[2][:1]]
    return [(ids, (random.random(len(ids)) < 0.5) | (np.arange(len(ids)) == len(ids) - 2)) for ids in rows]


def stock_loss(model, documents):
    ids = torch.zeros(len(documents), max(len(tokens) for tokens, _ in documents), dtype=torch.long)
    labels, mask = torch.full_like(ids, -100), torch.zeros_like(ids)
    for row, (tokens, targets) in enumerate(documents):
        ids[row, : len(tokens)], mask[row, : len(tokens)] = torch.from_numpy(tokens), 1
        labels[row, : len(tokens)] = torch.from_numpy(np.where(targets, tokens, -100))
    return model(input_ids=ids, attention_mask=mask, labels=labels, use_cache=False).loss


def assert_same(stock, model, documents, inputs):
    expected, found = stock_loss(stock, documents), losses(model, inputs).sum() / count_targets(documents)
    torch.testing.assert_close(found, expected)
    wanted, given = (
        dict(zip(dict(each.named_parameters()), torch.autograd.grad(loss, list(each.parameters())), strict=True))
        for each, loss in ((stock, expected), (model, found))
    )
    torch.testing.assert_close(given, wanted, rtol=1e-4, atol=1e-5)


def test_every_family_with_a_fast_path_is_tested():
    assert set(FAST) == set(FAMILIES)


@pytest.mark.parametrize("kind", FAST)
def test_packed_loss_gradients_and_answers_are_the_stock_models(kind, monkeypatch):
    monkeypatch.setitem(head.LOGITS_A_CHUNK, "cpu", 61 * 16)
    stock, documents = make_model(kind, FAST[kind]), make_documents()
    assert has_fast_path(stock.config) and not is_random(stock.config)
    fast, shared, apart = (
        with_fast_path(copy.deepcopy(stock)),
        packed_inputs(documents),
        packed_inputs(documents, min_shared=None),
    )
    assert shared["input_ids"].numel() < apart["input_ids"].numel() - 5 * 9
    for inputs in (shared, apart, packed_inputs(documents, one_group=True)):
        assert_same(stock, fast, documents, inputs)
    checkpoint_activations(fast)
    assert_same(stock, fast, documents, shared)
    prompts, options = [ids.tolist() for ids, _ in documents[:3]], {"stop_ids": [2], "max_new_tokens": 4}
    assert generate(fast.eval(), prompts, batch_size=3, **options) == generate(
        stock.eval(), prompts, batch_size=1, **options
    )


@pytest.mark.parametrize("kind", PADDED)
def test_other_models_run_padded(kind):
    stock, documents = make_model(kind, PADDED[kind]), make_documents()
    assert not has_fast_path(stock.config)
    assert_same(stock, stock, documents, padded_inputs(documents))
    assert_same(stock, stock, documents, padded_inputs(documents, lambda rows, width: (rows + 3, width + 7)))
    assert [
        len(answer) for answer in generate(stock.eval(), [[3, 4], [5]], stop_ids=[60], max_new_tokens=2, batch_size=2)
    ] == [2, 2]


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
def test_a_batch_without_a_target_gives_every_weight_a_zero_gradient(kind):
    model = with_fast_path(make_model(kind, FAST[kind]))
    loss = losses(model, packed_inputs([(np.array([5]), np.array([True]))])).sum()
    assert loss == 0 and not any(grad.any() for grad in torch.autograd.grad(loss, list(model.parameters())))


@pytest.mark.parametrize("autocast", [True, False])
@pytest.mark.parametrize("kind", ["qwen3", "gemma2"])
def test_in_bf16(kind, autocast):
    stock, documents = make_model(kind, FAST[kind]), make_documents()
    fast = with_fast_path(copy.deepcopy(stock)).to(torch.float32 if autocast else torch.bfloat16)
    with torch.autocast("cpu", enabled=autocast):
        found = losses(fast, packed_inputs(documents)) / count_targets(documents)
    expected = stock_loss(stock, documents)
    torch.testing.assert_close(found, expected, atol=0.03, rtol=0)
    given, wanted = (
        torch.cat([grad.flatten().float() for grad in torch.autograd.grad(loss, list(model.parameters()))])
        for model, loss in ((fast, found), (stock, expected))
    )
    assert (given - wanted).norm() < 0.1 * wanted.norm()
