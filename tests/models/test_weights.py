"""First weights equal those of `from_pretrained`, and a checkpoint that does not fit is refused."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoModelForMaskedLM, AutoModelForSequenceClassification

from trainnb.common.errors import TrainnbError
from trainnb.models.weights import InitialWeights, fill, meta_parameters
from trainnb.tasks.classify.model import classifier_weights, stock_classifier


def tiny(family="bert", **changes):
    size = {"vocab_size": 30, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    return AutoConfig.for_model(family, **size | {"intermediate_size": 24, "pad_token_id": 0} | changes)


def load(folder, config, *, same_labels=True, seed=1):
    with meta_parameters():
        model = stock_classifier(config)
    fill(model, classifier_weights(config, folder, seed=seed, same_labels=same_labels))
    return dict(model.named_parameters())


@pytest.fixture
def source(tmp_path):
    model = stock_classifier(tiny())
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    model.save_pretrained(tmp_path)
    return model


def take_weights(folder):
    state = {name: value.clone() for name, value in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return state


@pytest.mark.parametrize("form", ["plain", "sharded", "pickle", "old pickle", "gamma", "half"])
def test_every_stored_form(tmp_path, source, form):
    state = take_weights(tmp_path)
    if form == "sharded":
        source.save_pretrained(tmp_path, max_shard_size="4KB")
        assert len(list(tmp_path.glob("*.safetensors"))) > 2
    elif "pickle" in form:
        torch.save(state, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=form == "pickle")
    else:
        if form == "gamma":
            state = {k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): state[k] for k in state}
        if form == "half":
            state = {name: value.half() for name, value in state.items()}
            source.half().float()
        save_file(state, tmp_path / "model.safetensors")
    torch.testing.assert_close(load(tmp_path, tiny()), dict(source.named_parameters()), atol=0, rtol=0)


@pytest.mark.parametrize("saved_as", [AutoModel, AutoModelForMaskedLM])
@pytest.mark.parametrize("family", ["bert", "roberta", "megatron-bert", "albert", "nomic_bert"])
def test_the_body_equals_from_pretrained(tmp_path, family, saved_as):
    """nomic_bert is stored under other names, with its three projections fused."""
    saved_as.from_config(tiny(family)).save_pretrained(tmp_path)
    expected, info = AutoModelForSequenceClassification.from_pretrained(tmp_path, output_loading_info=True)
    assert set(classifier_weights(tiny(family), tmp_path, seed=1, same_labels=False).seeded) == set(
        info["missing_keys"]
    )
    for name, value in load(tmp_path, tiny(family)).items():
        assert name in info["missing_keys"] or value.equal(expected.get_parameter(name))


def test_a_head_for_other_labels_is_new_and_depends_only_on_the_seed(tmp_path, source):
    new = load(tmp_path, tiny(), same_labels=False)
    assert new["bert.pooler.dense.weight"].equal(source.bert.pooler.dense.weight)
    assert new["classifier.weight"].std().item() == pytest.approx(0.02, rel=0.4) and not new["classifier.bias"].any()
    state = torch.get_rng_state()
    weights = InitialWeights(partial(stock_classifier, tiny(num_hidden_layers=1)), None, seed=1)
    assert weights("classifier.weight", (2, 16)).equal(new["classifier.weight"])
    assert torch.get_rng_state().equal(state)
    assert not load(tmp_path, tiny(), same_labels=False, seed=2)["classifier.weight"].equal(new["classifier.weight"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 3}, "lack 16 .* bert.encoder.layer.2"),
        ({"num_hidden_layers": 1}, "more layers"),
        ({"intermediate_size": 32}, r"shape \(24, 16\) .* needs \(32, 16\)"),
        ({"family": "roberta"}, "lack .* roberta.embeddings"),
    ],
)
def test_a_configuration_of_another_model_is_refused(tmp_path, source, changes, message):
    with pytest.raises(TrainnbError, match=message):
        load(tmp_path, tiny(**changes))


def test_tied_weights(tmp_path):
    build = partial(AutoModelForMaskedLM.from_config, tiny())
    source = build()
    state = {name: value.clone() for name, value in source.state_dict().items()}
    embeddings = state.pop("bert.embeddings.word_embeddings.weight")
    save_file(state, tmp_path / "model.safetensors")
    with meta_parameters():
        model = build()
    fill(model, InitialWeights(build, tmp_path, seed=1))
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert model.get_input_embeddings().weight.equal(embeddings)
    save_file(state | {"bert.embeddings.word_embeddings.weight": embeddings + 1}, tmp_path / "model.safetensors")
    with pytest.raises(TrainnbError, match="different values"):
        InitialWeights(build, tmp_path, seed=1)


@pytest.mark.parametrize("damage", ["cut short", "pointer", "objects"])
def test_a_damaged_file_is_named(tmp_path, source, damage):
    file = tmp_path / "model.safetensors"
    if damage == "objects":
        torch.save(
            {"model": take_weights(tmp_path), "decoder": json.JSONDecoder}, file := tmp_path / "pytorch_model.bin"
        )
    else:
        file.write_bytes(file.read_bytes()[:-10] if damage == "cut short" else b"version lfs\noid sha256:00\nsize 9\n")
    with pytest.raises(TrainnbError, match=f"{file.name} is not a file of plain weights"):
        load(tmp_path, tiny())
