"""Caches, exports and checkpoints are damaged at random places. A run is repaired or refused, and never goes wrong."""

import errno
import json
import os
import random
import shutil
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

import pytest
from damage import WAYS, contents, delete, files_in, flip, results, truncate
from helpers import losses, slow
from safetensors.numpy import load_file, save_file

import trainnb
from trainnb.common import cache, checksums
from trainnb.rundir.outputs import require_whole_model


@pytest.fixture(scope="module")
def job(tiny_job):
    """Its best weights are not its last, so its results need two checkpoints."""

    def make(run_dir, **parameters):
        overrides = {"schedule": {"decay": "none", "warmup_steps": 1}, "checkpoints.monitor": "accuracy"}
        settings = {"max_steps": 6, "learning_rate": 1e-7, "eval_every": 2, "checkpoint_every": 2, **parameters}
        return tiny_job(run_dir, overrides, **settings)

    return make


@pytest.fixture(scope="module")
def reference(job, tmp_path_factory):
    run = trainnb.train(job(tmp_path_factory.mktemp("whole") / "run"))
    assert (run.summary["model_step"], len(run.checkpoints)) == (2, 3)
    return run


@pytest.fixture
def copy(reference, tmp_path):
    return Path(shutil.copytree(reference.path, tmp_path / "run"))


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINNB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def assert_same_results(run, reference):
    assert results(run) == results(reference)
    assert losses(run) == losses(reference)
    assert trainnb.Run(run).summary["eval"] == reference.summary["eval"]


def parses(path):
    with suppress(ValueError):
        return json.loads(path.read_bytes()) is not None


def write_entry(folder):
    (folder / "inner").mkdir()
    for name, size in {"index": 50, "inner/rows": 3000, "tokens": 200_000}.items():
        (folder / name).write_bytes(random.Random(name).randbytes(size))


def entry_content(folder):
    return {name: content for name, content in contents(folder).items() if not name.startswith(".")}


def test_any_damage_to_a_cache_entry_is_repaired(own_cache):
    rng, folder = random.Random(0), cache.cached("demo", 1, write_entry)
    whole = entry_content(folder)
    for number in range(100):
        rng.choice(WAYS)(rng.choice(files_in(folder)), rng)
        with cache.reading_whole(str(number)):
            assert entry_content(cache.cached("demo", 1, write_entry)) == whole


def test_a_large_file_is_read_once_for_each_training_and_not_for_checks(own_cache, monkeypatch):
    folder = cache.cached("demo", 1, write_entry)
    monkeypatch.setattr(checksums, "describe_file", read := Mock(wraps=checksums.describe_file))

    def reads(occasion):
        read.reset_mock()
        with cache.reading_whole(occasion):
            for _ in range(20):
                cache.cached("demo", 1, None)
        return [call.args[0] for call in read.call_args_list].count(folder / "tokens")

    assert [reads(occasion) for occasion in (None, "one", "other", "one")] == [0, 1, 1, 0]
    os.utime(folder / "tokens", (0, 0))
    assert reads(None) == 1


def test_a_flip_that_leaves_the_times_alone_is_caught_before_training(own_cache, monkeypatch):
    monkeypatch.setattr(cache, "_stamps", lambda folder, manifest: [])
    whole = entry_content(folder := cache.cached("demo", 1, write_entry))
    flip(folder / "tokens", random.Random(0))
    assert entry_content(cache.cached("demo", 1, write_entry)) != whole
    with cache.reading_whole("training"):
        assert entry_content(cache.cached("demo", 1, write_entry)) == whole


def test_a_read_only_cache_is_used_if_whole_and_named_if_not(own_cache, monkeypatch):
    folder, refuse = cache.cached("demo", 1, write_entry), Mock(side_effect=OSError(errno.EROFS, "Read-only"))
    monkeypatch.setattr(cache, "FileLock", refuse)
    monkeypatch.setattr(cache, "write_sealed", refuse)
    with cache.reading_whole("training"):
        assert cache.cached("demo", 1, None) == folder
        (folder / "tokens").unlink()
        with pytest.raises(trainnb.TrainnbError, match="is damaged .tokens is missing.. Set TRAINNB_CACHE"):
            cache.cached("demo", 1, None)


@pytest.mark.slow
def test_a_run_on_a_damaged_cache_has_the_same_results(job, reference, own_cache, tmp_path):
    trainnb.prepare(job(None))
    rng, entries = random.Random(0), sorted(path for path in own_cache.glob("*/*") if path.is_dir())
    assert len(entries) >= 6
    whole = list(map(entry_content, entries))

    def cut_as_released(path, rng):
        """No manifest, and the largest file cut at a line."""
        (entry / ".manifest.json").unlink()
        largest = max(files_in(entry), key=lambda path: path.stat().st_size)
        os.truncate(largest, largest.read_bytes().rfind(b"\n", 0, largest.stat().st_size // 2) + 1)

    ways = (*WAYS, cut_as_released)
    for turn in range(len(ways)):  # Each entry meets each way. Only the last turn needs a training.
        if turn:
            with cache.reading_whole(str(turn)):
                trainnb.prepare(job(None))
            assert list(map(entry_content, entries)) == whole
        for number, entry in enumerate(entries):
            ways[(turn + number) % len(ways)](rng.choice(files_in(entry)), rng)
    assert_same_results(trainnb.train(job(tmp_path / "run", processes=1)).path, reference)


def test_any_damage_to_a_model_is_refused_by_name(copy, caplog):
    """Or named in a warning, where it leaves a text that cannot be told from an edit."""
    rng = random.Random(0)
    for _ in range(60):
        path = rng.choice([path for path in files_in(copy / "model") if path.name != "checksums.json"])
        whole = path.read_bytes()
        (way := rng.choice(WAYS))(path, rng)
        if path.suffix == ".json" and way is not delete and parses(path):
            caplog.clear()
            require_whole_model(copy / "model")
            assert f"{path.name} in {copy / 'model'} changed" in caplog.text
        else:
            with pytest.raises(trainnb.TrainnbError, match=f"is damaged: {path.name}"):
                trainnb.load_model(copy)
        path.write_bytes(whole)


def edit(model):
    config = json.loads((model / "config.json").read_text())
    config["trainnb_class_names"] = [f"renamed-{name}" for name in config["trainnb_class_names"]]
    (model / "config.json").write_text(json.dumps(config))
    (model / "README.md").write_text("Mine")
    (model / "examples.json").write_text('{"text": "one"}\n{"text": "two"}\n')
    return entry_content(model)


@pytest.mark.parametrize("released", [slow(False), slow(True)])
def test_an_edited_model_is_used_and_its_edits_are_never_lost(job, copy, tmp_path, released):
    for path in list(copy.rglob("checksums.json")) * released:
        path.unlink()
    edited, before = edit(copy / "model"), contents(copy)
    assert "renamed-" in str(trainnb.load_model(copy)("a headline"))
    trainnb.train(job(copy))
    assert contents(copy) == before
    truncate(copy / "model/model.safetensors", random.Random(0))
    (copy / "predictions.jsonl").write_text("mine")
    trainnb.train(job(copy))
    assert contents(copy / "model").items() >= edited.items()
    assert released or (copy / "damaged-predictions.jsonl").read_text() == "mine"
    trainnb.train(job(tmp_path / "next", model=copy / "model", max_steps=1, final_evaluation=False))


@pytest.mark.slow
def test_other_weights_set_an_edited_model_aside_and_leave_no_other(job, tmp_path):
    def train(steps):
        quick = {"checkpoints.monitor": None, "final_evaluation": False, "eval_every": 0, "max_steps": steps}
        trainnb.train(trainnb.change(job(tmp_path), quick))

    train(1), train(2)
    assert not list(tmp_path.glob("*-model"))
    edited = edit(tmp_path / "model")
    train(3)
    assert contents(tmp_path / "former-model") == edited and not (tmp_path / "model/README.md").exists()


def test_weights_that_were_saved_again_in_half_precision_are_no_damage(job, copy):
    weights = load_file(path := copy / "model/model.safetensors")
    save_file({name: value.astype("float16") for name, value in weights.items()}, path, {"format": "pt"})
    before = contents(copy)
    trainnb.train(job(copy))
    assert contents(copy) == before


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_damaged_results_are_written_again(job, reference, copy, seed, capfd):
    rng = random.Random(seed)
    places = [copy / "model", copy / "model/model.safetensors", copy / "predictions.jsonl", copy / "summary.json"]
    WAYS[seed % 3](path := rng.choice(files_in(places[seed])), rng)
    run = trainnb.train(job(copy))
    assert_same_results(copy, reference)
    assert f"had finished, but {path.relative_to(copy)}" in capfd.readouterr().err
    assert path.name == "summary.json" or run.summary == reference.summary
    assert (copy / "damaged-model").exists() == (seed < 2)


@pytest.mark.parametrize(
    ("name", "way"),
    [
        ("model/model.safetensors", flip),
        ("model/model.safetensors", truncate),
        ("model/config.json", delete),
        ("model/tokenizer.json", delete),
        ("model/tokenizer.json", truncate),
        ("predictions.jsonl", truncate),
        ("predictions.jsonl", delete),
    ],
)
def test_results_without_checksums_are_verified_too(job, copy, name, way):
    """As the release wrote them. Without the tensors of its checkpoints, the run can only name the damage."""
    for path in [*copy.rglob("checksums.json"), *copy.glob("checkpoints/*/*.safetensors")]:
        path.unlink()
    before = contents(copy)
    trainnb.train(job(copy))
    assert contents(copy) == before
    way(copy / name, random.Random(1))
    with pytest.raises(trainnb.TrainnbError, match=f"had finished, but {name} .* cannot be written again"):
        trainnb.train(job(copy))


@pytest.mark.parametrize("seed", [slow(seed) for seed in range(6)])
def test_a_damaged_checkpoint_is_passed_over_or_refused(job, reference, copy, seed):
    rng = random.Random(seed)
    shutil.rmtree(copy / "model")
    checkpoint = trainnb.Run(copy).checkpoints[-(seed % 2)]
    WAYS[seed % 3](rng.choice(files_in(checkpoint)), rng)
    try:
        trainnb.train(job(copy))
    except trainnb.TrainnbError as error:
        assert checkpoint.name in str(error) or "the checkpoint of update 2" in str(error)
        assert seed % 2, "The last checkpoint can be made again from the one before."
    else:
        assert_same_results(copy, reference)


def test_an_equal_score_does_not_stand_in_for_the_best_weights(job, copy):
    shutil.rmtree(trainnb.Run(copy).checkpoints[-1])
    (copy / "model/model.safetensors").unlink()
    with pytest.raises(trainnb.TrainnbError, match="the checkpoint of update 2 is gone"):
        trainnb.train(job(copy))
    assert json.loads((copy / "status.json").read_text())["state"] == "finished"


@pytest.mark.slow
def test_a_run_whose_best_checkpoint_was_deleted_can_still_finish(job, reference, copy):
    shutil.rmtree(trainnb.Run(copy).checkpoints[-1])
    (copy / "predictions.jsonl").unlink()
    assert_same_results(trainnb.train(job(copy)).path, reference)  # From the weights in model/.
    (copy / "summary.json").unlink()
    assert trainnb.train(job(copy)).summary["model_step"] == 4
    assert "the best checkpoint has been deleted" in (copy / "logs/events.log").read_text()
    assert contents(copy / "former-model") == contents(reference.path / "model")


@pytest.mark.parametrize("released", [False, True])
def test_changed_data_names_the_old_reading_only_for_a_run_of_the_release(job, copy, released):
    record = json.loads((copy / "data.json").read_text())
    record["fingerprints"]["train"] = "read otherwise"
    if released:
        del record["job"]["legacy_reading"], record["job"]["encoding"]
    (copy / "data.json").write_text(json.dumps(record))
    (error,) = trainnb.check(job(copy)).errors
    assert "the train split has changed" in error.message
    assert ("legacy_reading=true" in error.message) == ("`encoding`" in error.message) == released


@pytest.mark.parametrize("field", ["init_from", "model"])
def test_no_run_starts_from_a_damaged_model(job, copy, tmp_path, field):
    path = copy / "model/model.safetensors"
    path.write_bytes(path.read_bytes()[:-4] + b"junk")
    with pytest.raises(trainnb.TrainnbError, match="model.safetensors does not match its checksum"):
        trainnb.train(job(tmp_path / "next", **{field: copy / "model"}))
