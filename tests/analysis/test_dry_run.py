"""The forecast of models that have no formula, and the plan's count of parameters, against real models."""

import json
import subprocess
import sys

import pytest
import torch

import trainnb
from trainnb.checks.resources.estimate import model_layers

pytestmark = pytest.mark.slow
SMALL = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 96}


@pytest.fixture
def classifier(tiny_job, tmp_path):
    """Makes a job with random weights of some family, and the stock model that it should describe."""
    from transformers import AutoConfig, AutoModelForSequenceClassification

    def make(family, **sizes):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": family, **sizes}))
        check = trainnb.check(tiny_job(tmp_path / "run", model=tmp_path / "config.json", overrides={"dropout": 0}))
        config = AutoConfig.for_model(family, **sizes, num_labels=check.config["num_labels"], use_cache=False)
        return check, lambda: AutoModelForSequenceClassification.from_config(config)

    return make


@pytest.mark.parametrize(
    "family", ["bert", "roberta", "megatron-bert", "albert", "deberta-v2", "electra", "modernbert", "llama", "qwen2"]
)
def test_the_plan_counts_a_classifier_s_parameters(classifier, family):
    sizes = {"hidden_size": 4096, "num_hidden_layers": 3, "num_attention_heads": 32, "num_key_value_heads": 8}
    check, stock = classifier(family, **sizes, intermediate_size=14336, vocab_size=128256)
    with torch.device("meta"):
        assert check.plan.parameters == stock().num_parameters()


@pytest.mark.parametrize("family", ["electra", "mpnet", "llama"])
def test_what_a_real_pass_keeps_is_what_was_forecast(classifier, family):
    """At another length than the two that were measured. MPNet's attention keeps the square of it."""
    from trainnb.models.huggingface import set_config_dropout

    check, stock = classifier(family, **SMALL)
    set_config_dropout(config := stock().config, 0)
    model, kept = type(stock())(config).train(), {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        output = model(torch.full((1, 23), 5))
    own = {tensor.untyped_storage().data_ptr() for tensor in (*model.parameters(), *model.buffers())}
    real = sum(size for address, size in kept.items() if address not in own)
    layers = model_layers(check.job, check.config, 23, cpu=True)
    assert output.logits.requires_grad
    assert 4 * sum(layer.kept * layer.count for layer in layers) == pytest.approx(real, rel=0.03)


def test_a_packed_model_s_attention_dropout_is_seen():
    def scores(dropout):
        architecture = {"model_type": "gpt2", "n_layer": 2, "n_head": 2, "n_embd": 16, "attn_pdrop": dropout}
        check = trainnb.check(trainnb.preset("gpt-tiny", overrides={"architecture": architecture}))
        return model_layers(check.job, check.config, 50, cpu=True)[1].scores

    assert (scores(0.1), scores(0.0)) == (pytest.approx(2 * 50**2), 0)


def test_a_pass_that_reads_values_gives_no_forecast_and_no_error(classifier):
    check, _ = classifier("longformer", **SMALL)
    assert check.data and (check.memory, check.plan.parameters) == (None, None)


@pytest.mark.parametrize("next_sentence", [True, False])
def test_the_plan_counts_the_parameters_that_pretraining_builds(next_sentence):
    from trainnb.tasks.pretrain.model.heads import pretraining_config, stock_model

    check = trainnb.check(trainnb.preset("bert-tiny", overrides={"task.next_sentence": next_sentence}))
    model = stock_model(pretraining_config(check.config, next_sentence=next_sentence))
    assert check.plan.parameters == model.num_parameters()


def test_without_its_labels_a_classifier_has_no_exact_count():
    check = trainnb.check(trainnb.preset("tnews-3.9b"))
    assert check.memory and check.plan.parameters is None


def test_experts_are_measured_and_the_kernel_imports_no_torch():
    sizes = {"model_type": "mixtral", **SMALL, "num_key_value_heads": 2, "num_local_experts": 5}
    program = f"""
import sys, trainnb
check = trainnb.check(trainnb.preset("gpt-tiny", overrides={{"architecture": {sizes}}}))
print(check.plan.parameters > 3 * 5 * 3 * 64 * 96, "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split()[-2:] == ["True", "False"]
