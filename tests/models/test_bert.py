"""The padding-free forward pass computes what the stock transformers model does."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

from trainnb.models import packed_attention
from trainnb.models.bert import PackedClassifier, TokenLayout, encode, has_fast_path, use_packed_layers
from trainnb.models.encoders import padded_inputs
from trainnb.models.packed_attention import Packing

FAMILIES = ["bert", "roberta", "xlm-roberta", "camembert", "megatron-bert"]
LENGTHS = np.array([7, 30, 1, 12, 28, 7, 3])
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]


def tiny(family, dropout=0.0, **changes):
    size = {"vocab_size": 40, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    dropouts = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    values = {**size, **dropouts, "intermediate_size": 48, "num_labels": 3, "initializer_range": 0.2}
    return AutoConfig.for_model(family, **values | changes)


def classifier(config):
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_config(config).train()
    with torch.no_grad():  # Biases start at zero and norms at one, which would hide a swapped module.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def tokens(lengths, pairs=True):
    """Packed inputs. The padding id occurs among them, as when a text spells it out."""
    rng = np.random.default_rng(0)
    packed = {"input_ids": torch.from_numpy(rng.integers(0, 40, lengths.sum()))}
    packed["input_ids"][2:3] = 1
    if pairs:
        packed["token_type_ids"] = torch.cat([torch.arange(length) > length // 2 for length in lengths]).long()
    return packed


def on(device, inputs):
    return {name: value.to(device) for name, value in inputs.items()}


def gradients(model, logits):
    F.cross_entropy(logits.float(), torch.arange(len(logits), device=logits.device) % 3).backward()
    return {name: parameter.grad.float() for name, parameter in model.named_parameters()}


def stock_results(stock, packed, lengths, device="cpu"):
    logits = stock(**on(device, padded_inputs(stock.config, packed, lengths, lengths.max() + 2))).logits
    return logits, gradients(stock, logits)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("pairs", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients_equal_the_stock_models(family, pairs, checkpointing, device):
    stock, packed = classifier(tiny(family)).to(device), tokens(LENGTHS, pairs)
    ours = PackedClassifier(copy.deepcopy(stock), checkpointing=checkpointing)
    assert list(ours.state_dict()) == list(stock.state_dict())
    logits = ours(**on(device, packed), lengths=LENGTHS)
    expected = stock_results(stock, packed, LENGTHS, device)
    torch.testing.assert_close((logits, gradients(ours, logits)), expected, atol=1e-5, rtol=1e-4)


def test_at_a_size_that_takes_the_large_kernels():
    stock, packed = classifier(tiny("bert", hidden_size=192, initializer_range=0.05)), tokens(LENGTHS)
    ours = PackedClassifier(copy.deepcopy(stock))
    logits = ours(**packed, lengths=LENGTHS)
    expected = stock_results(stock, packed, LENGTHS)
    torch.testing.assert_close((logits, gradients(ours, logits)), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("autocast", [False, True], ids=["pure", "autocast"])
@pytest.mark.parametrize(
    ("device", "dtype"),
    [("cpu", torch.bfloat16), *(pytest.param("cuda", t, marks=needs_cuda) for t in (torch.bfloat16, torch.float16))],
)
@pytest.mark.parametrize("family", ["bert", "roberta", "megatron-bert"])
def test_half_precision_stays_near_fp32(family, device, dtype, autocast):
    stock, packed = classifier(tiny(family)), tokens(LENGTHS)
    ours = PackedClassifier(copy.deepcopy(stock)).to(device, torch.float32 if autocast else dtype)
    with torch.autocast(device, dtype, enabled=autocast):
        logits = ours(**on(device, packed), lengths=LENGTHS)
    assert logits.dtype == dtype
    expected_logits, expected = stock_results(stock, packed, LENGTHS)
    torch.testing.assert_close(logits.float().cpu(), expected_logits, atol=0.1, rtol=0)
    found, expected = (
        torch.cat([g.flatten().cpu() for g in each.values()]) for each in (gradients(ours, logits), expected)
    )
    assert (found - expected).norm() < 0.05 * expected.norm()


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=6), st.sampled_from([0, 0.1, 0.5, 1]))
def test_any_set_of_positions_can_be_read(lengths, share):
    lengths = np.array(lengths)
    torch.manual_seed(0)
    body, packed = AutoModel.from_config(tiny("bert"), add_pooling_layer=False), tokens(lengths)
    read = np.flatnonzero(np.random.default_rng(1).random(lengths.sum()) < share)
    padded = padded_inputs(body.config, packed, lengths, lengths.max())
    expected = body(**padded).last_hidden_state[padded["attention_mask"].bool()][read]
    use_packed_layers(body)
    found = encode(body, packed["input_ids"], packed["token_type_ids"], TokenLayout.of(lengths, read))
    ours, stock = (torch.autograd.grad(h.sin().sum() / max(1, len(h)), body.parameters()) for h in (found, expected))
    torch.testing.assert_close((found, ours), (expected, stock), atol=1e-4, rtol=1e-4)


def test_the_last_layer_computes_one_token_a_row():
    ours, seen = PackedClassifier(classifier(tiny("bert"))), []
    for layer in ours.bert.encoder.layer:
        layer.intermediate.dense.register_forward_hook(lambda module, inputs, output: seen.append(len(output)))
    ours(**tokens(LENGTHS), lengths=LENGTHS)
    assert seen == [LENGTHS.sum(), len(LENGTHS)]


@pytest.mark.parametrize("device", DEVICES)
def test_recomputation_draws_the_same_dropout(device):
    results = []
    for checkpointing in (False, True):
        ours = PackedClassifier(classifier(tiny("bert", dropout=0.3)), checkpointing=checkpointing).to(device)
        results.append(gradients(ours, ours(**on(device, tokens(LENGTHS)), lengths=LENGTHS)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("device", "dtype"), [("cpu", torch.float32), pytest.param("cuda", torch.half, marks=needs_cuda)]
)
def test_attention_dropout_is_random_and_unbiased(device, dtype):
    torch.manual_seed(0)
    query, key, value = torch.randn(3, LENGTHS.sum(), 1, 8, device=device, dtype=dtype)
    packing = Packing(LENGTHS, torch.device(device))
    exact = packing.attend(query, key, value)
    draws = packing.attend(*(tensor.repeat(1, 2000, 1) for tensor in (query, key, value)), p=0.2)
    assert draws.float().std(1).min() > 0.01
    torch.testing.assert_close(draws.mean(1, keepdim=True), exact, atol=0.08, rtol=0)


@pytest.mark.parametrize("p", [0.0, 0.1])
def test_the_cuda_kernels_accept_our_arguments(p):
    """Without a GPU this is what can be checked: torch validates the call and derives shapes on the meta device."""
    packing = Packing(LENGTHS, torch.device("meta"), np.cumsum(LENGTHS) - 1)
    query, key, value = torch.empty(3, LENGTHS.sum(), 4, 8, device="meta", dtype=torch.half, requires_grad=True)
    output = packed_attention._attend_varlen(packing.select(query), key, value, packing._bounds, p)
    assert output.shape == (len(LENGTHS), 4, 8)
    assert torch.autograd.grad(output.sum(), key)[0].shape == key.shape


def test_variants_with_other_attention_take_the_stock_path():
    assert all(has_fast_path(tiny(family)) for family in FAMILIES)
    assert not has_fast_path(tiny("bert", is_decoder=True))
    assert not has_fast_path(tiny("bert", position_embedding_type="relative_key"))
    assert not has_fast_path(tiny("electra"))
