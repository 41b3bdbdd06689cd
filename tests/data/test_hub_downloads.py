"""Which files, of which revision, are fetched. The hub is a dictionary here; its client's filter and cache are real."""

import json

import huggingface_hub
import pytest
from huggingface_hub import constants, errors
from huggingface_hub.utils import filter_repo_objects

import trainnb
from trainnb.data.hub import model_config, model_folder

SMALL = {"config.json": "{}", "vocab.txt": ""}
COMMITS = {"main": "a" * 40, "v1.0": "b" * 40, "b" * 40: "b" * 40}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The files of `some/model`, by commit."""
    files = {}

    def snapshot_download(repository, *, revision, allow_patterns, ignore_patterns, tqdm_class):
        assert repository == "some/model"
        if (revision := revision or "main") not in COMMITS:
            raise errors.RevisionNotFoundError.__new__(errors.RevisionNotFoundError)
        commit, cache = COMMITS[revision], tmp_path / "models--some--model"
        for folder in (cache / "refs", snapshot := cache / "snapshots" / commit):
            folder.mkdir(parents=True, exist_ok=True)
        (cache / "refs" / revision).write_text(commit)
        for name in filter_repo_objects(files[commit], allow_patterns=allow_patterns, ignore_patterns=ignore_patterns):
            (snapshot / name).write_text(files[commit][name])
        return str(snapshot)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    return files


def sharded(name, *shards):
    return {f"{name}.index.json": json.dumps({"weight_map": dict(enumerate(shards))}), **dict.fromkeys(shards, "")}


@pytest.mark.parametrize(
    "wanted",
    [
        {"model.safetensors": ""},
        sharded("model.safetensors", "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"),
        sharded("model.safetensors", "weights-1.safetensors"),
        {"pytorch_model.bin": ""},
        sharded("pytorch_model.bin", "pytorch_model-00001-of-00001.bin"),
    ],
)
def test_only_one_set_of_weights_is_fetched(hub, wanted):
    others = ["model.fp32-00001-of-00002.safetensors", "model.safetensors.index.fp32.json", "model.fp16.safetensors"]
    others += ["pytorch_model.fp32-00001-of-00002.bin", *["pytorch_model.bin"] * ("safetensors" in str(wanted))]
    hub["a" * 40] = SMALL | wanted | dict.fromkeys(others, "")
    assert {file.name for file in model_folder("some/model").iterdir()} == {*SMALL, *wanted}


@pytest.mark.parametrize("revision", ["v1.0", "b" * 40])
def test_a_revision_is_pinned_and_then_found_in_the_cache(hub, revision):
    for commit, width in (("a" * 40, 64), ("b" * 40, 32)):
        hub[commit] = SMALL | {"config.json": json.dumps({"hidden_size": width}), "model.safetensors": ""}
    names = "some/model", f"some/model@{revision}"
    for _ in range(2):
        assert [model_folder(name).name for name in names] == ["a" * 40, "b" * 40]
        assert [model_config(trainnb.preset("tnews", model=name))["hidden_size"] for name in names] == [64, 32]
        hub.clear()


def test_an_unknown_revision_is_named(hub):
    with pytest.raises(trainnb.TrainnbError, match="some/model has no commit, tag or branch 'v9'"):
        model_folder("some/model@v9")
    with pytest.raises(trainnb.TrainnbError, match="no such folder"):
        model_folder("some/model@")
