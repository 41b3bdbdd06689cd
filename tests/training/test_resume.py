"""Running a job again: resuming, changing layout, lengthening, branching, and what is refused."""

import json
import os
import shutil
import subprocess

import pytest
from helpers import Training, assert_identical, assert_same_training, last_step, read_lines, updates, weights

import trainnb
from trainnb.rundir.files import RunDir
from trainnb.rundir.placement import place_checkpoints

CONSTANT = {"schedule": {"decay": "none", "warmup_steps": 3}, "checkpoints.monitor": None}
ZERO_3 = dict(zero_stage=3, processes=2, micro_batch_size=4)


@pytest.fixture(scope="module")
def job(tiny_job):
    """The schedule does not depend on the length, so a short run is the beginning of a longer one."""

    def make(run_dir, overrides=None, **parameters):
        return tiny_job(run_dir, {**CONSTANT, **(overrides or {})}, **{"checkpoint_every": 2, **parameters})

    return make


@pytest.fixture(scope="module")
def reference(job, tmp_path_factory):
    return trainnb.train(job(tmp_path_factory.mktemp("whole") / "run"))


@pytest.fixture(scope="module")
def _six_updates(job, tmp_path_factory):
    return trainnb.train(job(tmp_path_factory.mktemp("part") / "run", max_steps=6))


@pytest.fixture
def begun(_six_updates, tmp_path):
    """A copy of a run with checkpoints at updates 4 and 6."""
    return shutil.copytree(_six_updates.path, tmp_path / "run")


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_from_plain_torch_to_zero_3_and_back_and_to_zero_2(job, reference, begun):
    """Each engine updates with the moments that it has restored, and the next loss shows that update."""
    trainnb.train(job(begun, max_steps=7, **ZERO_3))
    trainnb.train(job(begun, max_steps=8))
    assert_same_training(trainnb.train(job(begun, zero_stage=2, processes=2)), reference)


def test_a_finished_run_is_reported(job, begun, capfd):
    before = snapshot(begun)
    assert trainnb.train(job(begun, max_steps=6, processes=2)).summary["steps"] == 6
    assert snapshot(begun) == before
    assert "already finished" in capfd.readouterr().err


def test_config_yaml_is_the_job(job, begun):
    assert trainnb.load_job(begun / "config.yaml") == job(None, max_steps=6)


def test_a_truncated_shard_and_a_torn_line_lose_nothing(job, reference, begun, capfd):
    os.truncate(begun / "checkpoints/step-00000006/optimizer-exp_avg.safetensors", 100)
    (begun / "checkpoints/step-00000020").mkdir()
    with open(begun / "metrics.jsonl", "a") as file:
        file.write('{"step": 7, "lo')
    assert_identical(trainnb.train(job(begun)), reference)
    said = capfd.readouterr().err
    assert "step-00000006 is damaged (optimizer-exp_avg.safetensors has 100 of its" in said
    assert "step-00000020 is damaged" in said and "torn line" in said and "Resuming from update 4" in said
    assert "10 updates in place of 6. The schedule of the learning rate is unchanged" in said
    assert (begun / "checkpoints/damaged-step-00000006/model.safetensors").exists()


def test_no_usable_checkpoint_is_not_a_fresh_start(job, begun):
    for path in begun.glob("checkpoints/*/model.safetensors"):
        content = bytearray(path.read_bytes())
        content[-1] ^= 1
        path.write_bytes(content)
    before = snapshot(begun)
    with pytest.raises(trainnb.TrainnbError, match="(?s)is usable.*step-00000006.*checksum.*step-00000004"):
        trainnb.train(job(begun))
    assert snapshot(begun) == before
    shutil.rmtree(begun / "checkpoints")
    with pytest.raises(trainnb.TrainnbError, match="step-00000006: it is gone"):
        trainnb.train(job(begun))


def test_another_job_or_other_data_is_refused(job, begun, headlines, tmp_path):
    with pytest.raises(trainnb.TrainnbError, match="(?s)learning_rate was 0.003 and is now 0.1.*seed was 42"):
        trainnb.train(job(begun, learning_rate=0.1, seed=1))
    with pytest.raises(trainnb.TrainnbError, match="cannot be shortened to 5"):
        trainnb.train(job(begun, max_steps=5))
    moved = shutil.copytree(headlines, tmp_path / "moved")
    assert not trainnb.check(job(begun, data=moved)).errors
    with open(moved / "train.json", "a") as file:
        file.write('{"sentence": "今天", "label": "100"}\n')
    with pytest.raises(trainnb.TrainnbError, match="the train split has changed"):
        trainnb.train(job(begun, data=moved))


def test_editing_config_yaml_does_not_make_it_the_same_job(begun):
    config = begun / "config.yaml"
    config.write_text(config.read_text().replace("seed: 42", "seed: 1"))
    with pytest.raises(trainnb.TrainnbError, match="seed was 42 and is now 1"):
        trainnb.train(trainnb.change(trainnb.load_job(config), run_dir=begun))


def test_a_newer_format_is_refused(job, begun):
    config = begun / "config.yaml"
    config.write_text(config.read_text().replace("format_version: 1", "format_version: 2"))
    for attempt in (lambda: trainnb.Run(begun), lambda: trainnb.train(job(begun))):
        with pytest.raises(trainnb.TrainnbError, match="format_version 2, newer than"):
            attempt()


def test_nothing_in_a_checkpoint_is_pickled(begun):
    assert {path.suffix for path in begun.glob("checkpoints/*/*")} == {".safetensors", ".json"}


@pytest.fixture
def small_disk(tmp_path):
    """A real file system of 1 MB."""
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_checkpoints_on_another_file_system(job, begun, tmp_path):
    elsewhere = job(None, {"checkpoints.directory": tmp_path / "scratch"})
    with pytest.raises(trainnb.TrainnbError, match="Move that folder into"):
        place_checkpoints(RunDir(begun), elsewhere)
    shutil.rmtree(begun / "checkpoints")
    place_checkpoints(RunDir(begun), elsewhere)
    assert (begun / "checkpoints").resolve(strict=True).parent == tmp_path / "scratch"


@pytest.mark.slow
def test_a_full_disk_during_a_save_loses_nothing(job, reference, begun, small_disk):
    elsewhere, first = {"checkpoints.directory": small_disk}, trainnb.Run(begun)
    (begun / "checkpoints").symlink_to(shutil.move(begun / "checkpoints", small_disk))
    (small_disk / "ballast").write_bytes(bytes(shutil.disk_usage(small_disk).free - 40_000))
    before = snapshot(small_disk)
    with pytest.raises(trainnb.RunFailed, match="Cannot write the checkpoint step-00000008.*No space left") as failure:
        trainnb.train(job(begun, elsewhere))
    assert "Traceback" not in str(failure.value)
    assert (first.status["state"], snapshot(small_disk)) == ("failed", before)
    (small_disk / "ballast").unlink()
    assert_identical(trainnb.train(job(begun, elsewhere)), reference)
    assert first.checkpoints[0].resolve() == small_disk / "checkpoints/step-00000010"


def test_an_unwritable_directory_is_named(job, _six_updates, small_disk):
    run_dir = shutil.copytree(_six_updates.path, small_disk / "run")
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    with pytest.raises(trainnb.TrainnbError, match="Cannot write to the run directory .*Read-only file system"):
        trainnb.train(job(run_dir))
    assert trainnb.train(job(run_dir, max_steps=6)).summary["steps"] == 6


def test_a_branch_keeps_the_optimizer_and_takes_new_settings(job, reference, begun, tmp_path):
    point = begun / "checkpoints/step-00000004"
    # A length that no row reaches changes the job's identity and nothing else, so the branch must retrace the run.
    same = trainnb.train(job(tmp_path / "branch", {"task.max_length": 100}, branch_from=point))
    assert [(r["step"], r["loss"]) for r in updates(same)] == [(r["step"], r["loss"]) for r in updates(reference)[4:]]
    with pytest.raises(trainnb.TrainnbError, match="it is a run. Name one of its checkpoints"):
        trainnb.train(job(tmp_path / "other", branch_from=begun))


def test_a_new_job_starts_from_another_runs_weights(job, reference, tmp_path):
    run = trainnb.train(job(tmp_path / "run", init_from=reference.path, max_steps=0))
    assert run.summary["eval"] == reference.summary["eval"]
    assert (run.summary["steps"], run.summary["samples_per_second"]) == (0, None)
    assert all((value == weights(reference)[name]).all() for name, value in weights(run).items())


@pytest.mark.slow
def test_best_weights_and_early_stopping_survive_a_kill(job, headlines, tmp_path):
    # Validation labels that contradict the training labels: the more it learns, the worse the score.
    data = shutil.copytree(headlines, tmp_path / "data")
    rows = [
        {**row, "label": {"100": "104", "104": "106", "106": "100"}[row["label"]]}
        for row in read_lines(data / "dev.json")
    ]
    (data / "dev.json").write_text("".join(json.dumps(row) + "\n" for row in rows))
    selection = {"checkpoints": {"monitor": "loss", "keep_best": 2, "keep_last": 1, "patience": 40}}
    stubborn = job(tmp_path / "run", selection, data=data, max_steps=1000, eval_every=3, checkpoint_every=50)
    with Training(stubborn) as training:
        training.until(lambda: last_step(stubborn.run_dir) > 52)
    run = trainnb.train(stubborn)

    scores = run.metrics.dropna(subset="eval.loss").set_index("step")["eval.loss"].sort_values(kind="stable")
    best = scores.index[0]
    assert (run.summary["model_step"], run.summary["steps"], run.summary["stopped_early"]) == (best, best + 120, True)
    assert run.summary["eval"]["loss"] == scores[best]
    expected = {f"step-{step:08d}-loss-{scores[step]:.4f}-weights" for step in scores.index[:2]}
    assert {path.name for path in run.checkpoints[1:]} == expected
    assert (run.checkpoints[-1 if best < scores.index[1] else 1] / "model.safetensors").read_bytes() == (
        run.path / "model/model.safetensors"
    ).read_bytes()
