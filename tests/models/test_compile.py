"""Blocks compile whole and once for batches of any length, and a compiled run follows the plain one."""

import numpy as np
import pytest
import torch
from pretrain_fixtures import SIZES
from transformers import AutoConfig, AutoModelForSequenceClassification

from trainnb.models.bert import PackedClassifier, TokenLayout, first_tokens
from trainnb.models.blocks import compile_blocks, repeated_layers
from trainnb.tasks.pretrain.model.heads import MaskedLayout, Pretrainer, pretraining_config, stock_model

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
    torch.compiler.reset()
    compile_blocks(repeated_layers(model), backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    return graphs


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
