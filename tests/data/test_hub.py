"""Models are found in folders and in the hub's cache, with no network."""

import json

import pytest
from huggingface_hub import constants

from trainnb.common.errors import TrainnbError
from trainnb.config.job import Job
from trainnb.data.hub import HubUnreachable, is_pretrained, model_config, model_folder, tokenizer_folder

CONFIG = {"model_type": "bert", "hidden_size": 32}


def config_of(model, **fields):
    return model_config(Job(task={"kind": "classify"}, epochs=1, model=model and str(model), **fields))


@pytest.fixture(autouse=True)
def snapshot(tmp_path, monkeypatch):
    """An offline cache that has the configuration and vocabulary of `some/model`."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    repository, commit = tmp_path / "models--some--model", "a" * 40
    (folder := repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "vocab.txt").touch()
    return folder


def test_the_cache_answers_offline(snapshot):
    assert config_of("some/model") == CONFIG
    assert model_folder("some/model", weights=False) == snapshot
    with pytest.raises(TrainnbError, match="trainnb prepare"):
        model_folder("some/model")
    (snapshot / "pytorch_model.bin").touch()
    assert model_folder("some/model") == snapshot


def test_without_the_hub_the_stated_architecture_stands_in():
    assert config_of("other/model") is None
    assert config_of("other/model", architecture=CONFIG) == config_of(None, architecture=CONFIG) == CONFIG
    with pytest.raises(HubUnreachable, match="other/model"):
        model_folder("other/model")


def test_a_tokenizer_needs_no_model_beside_it(snapshot):
    (snapshot / "config.json").rename(snapshot / "tokenizer.json")
    assert tokenizer_folder("some/model") == snapshot
    with pytest.raises(HubUnreachable, match="^task.tokenizer='other/model'"):
        tokenizer_folder("other/model")


def test_weights_are_random_only_on_request(snapshot):
    with pytest.raises(TrainnbError, match=r"random weights, set model to .*config\.json"):
        model_folder(str(snapshot))
    assert model_folder(file := str(snapshot / "config.json")) == snapshot and not is_pretrained(file)
    (weights := snapshot / "model.safetensors").touch()
    with pytest.raises(TrainnbError, match="is one file"):
        model_folder(str(weights))


def test_a_run_directory_is_told_from_its_model(tmp_path, snapshot):
    snapshot.rename(tmp_path / "model")
    with pytest.raises(TrainnbError, match="Did you mean .*model"):
        config_of(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_configuration_saved_by_an_editor(tmp_path, encoding):
    (tmp_path / "bert_config.json").write_text(json.dumps(CONFIG, indent=1), encoding=encoding, newline="\r\n")
    assert config_of(tmp_path) == config_of(tmp_path / "bert_config.json") == CONFIG


@pytest.mark.parametrize(
    ("text", "message"), [("{\n,}", "line 2"), ("[]", "JSON object"), ("[" * 10**5, "nest deeper")], ids=range(3)
)
def test_a_broken_configuration_is_named(snapshot, text, message):
    (snapshot / "config.json").write_text(text)
    with pytest.raises(TrainnbError, match=f"config.json.*{message}"):
        config_of(snapshot)
