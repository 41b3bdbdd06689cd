"""What a release has stored is opened, resumed and loaded by the present code."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from helpers import assert_same_losses, read_lines, updates, weights
from release_jobs import STEPS, STOP, TASKS, describe, make_job, model_outputs, submit
from releases import HERE, RELEASES, IdleSlurm, Witness, extract
from whisper_fixtures import make_checkpoint, make_corpus, tones

import trainnb

pytestmark = pytest.mark.slow

SITE = """
account: physics
partition: batch
time: "2:00:00"
cpus_per_node: 1
memory: 8G
mail_user: someone@example.org
mail_type: END
sbatch_options: {constraint: fast}
save_margin_seconds: 120
requeue: false
max_restarts: 0
offline: true
setup: [export FROM_SETUP=1]
env: {CUDA_VERSION: 12.10}
"""


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, headlines, tiny_bert):
    folder = tmp_path_factory.mktemp("inputs")
    shutil.copytree(headlines, folder / "headlines")
    shutil.copytree(tiny_bert, folder / "bert")
    make_checkpoint(folder / "whisper", encoder_layers=1, decoder_layers=1)
    make_corpus(folder / "tones", tones(train=18))
    (folder / "site.yaml").write_text(SITE)
    return folder


@pytest.fixture(scope="module", params=RELEASES, ids="release-{}".format)
def release(request, tmp_path_factory, inputs):
    """What store_release.py has left in `folder`. Tests change only copies, but for the queued runs: one for each."""
    code = extract(request.param, tmp_path_factory.mktemp("release"))
    folder = tmp_path_factory.mktemp("stored")
    witness, slurm = Witness(folder / "witness"), IdleSlurm(folder / "slurm")
    env = {"PYTHONPATH": f"{code}{os.pathsep}{witness.folder}", "PATH": slurm.path, "TRAINNB_CACHE": f"{folder}/cache"}
    env |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}  # No pools of threads, since it forks.
    run_program([sys.executable, HERE / "store_release.py", inputs, folder], env)
    witness.assert_all_imported(code)
    return SimpleNamespace(folder=folder, slurm=slurm, stored=json.loads((folder / "stored.json").read_text()))


def run_program(argv, env):
    done = subprocess.run(argv, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]


@pytest.fixture
def copy_of(release, tmp_path, monkeypatch):
    """Puts a copy of a stored run under `runs/` in the working directory."""
    monkeypatch.chdir(tmp_path)

    def copy(task, state):
        path = Path(release.stored[task][state]["path"])
        return shutil.copytree(path, tmp_path / "runs" / path.name)

    return copy


def assert_holds(now, then, where="", tolerance=0):
    """`now` has all that `then` has. Mappings may have gained keys."""
    if isinstance(then, dict):
        assert isinstance(now, dict) and now.keys() >= then.keys(), where
        for key in then:
            assert_holds(now[key], then[key], f"{where}.{key}", tolerance)
    elif isinstance(then, list):
        assert len(now) == len(then), where
        for index, pair in enumerate(zip(now, then, strict=True)):
            assert_holds(*pair, f"{where}[{index}]", tolerance)
    else:
        assert now == (pytest.approx(then, rel=tolerance, abs=tolerance) if isinstance(then, float) else then), where


def assert_same_result(run, reference):
    """The losses, weights, scores and predictions of `reference`, but for rounding."""
    assert_same_losses(run, reference, tolerance=1e-4)
    ours, theirs = weights(run), weights(reference)
    assert ours and ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-4, atol=1e-5, err_msg=name)

    def results(path):
        summary = json.loads(Path(path, "summary.json").read_text())
        kept = {key: summary[key] for key in ("steps", "model_step", "eval", "splits")}
        return kept | {"predictions": read_lines(Path(path, "predictions.jsonl"))}

    assert_holds(results(run), results(reference), tolerance=1e-4)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def settings(file):
    values = yaml.safe_load(file.read_text())
    del values["format_version"]
    return values


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(("state", "step"), [("stopped", STOP), ("finished", STEPS)])
def test_a_run_opens(release, task, state, step):
    stored = release.stored[task][state]
    run = trainnb.Run(stored["path"])
    assert (str(run.path), run.wait(5)["state"], run.status["step"]) == (stored["path"], state, step)
    assert_holds(describe(run), stored["shown"])
    assert run.job == trainnb.change(trainnb.load_job(release.folder / f"{task}.yaml"), run_dir=run.path)
    assert trainnb.throughput(run).last_step == step


@pytest.mark.parametrize("task", TASKS)
def test_error_analysis_gives_a_table_or_says_why_not(release, task, capsys):
    stopped, run = (trainnb.Run(release.stored[task][state]["path"]) for state in ("stopped", "finished"))
    assert stopped.mistakes().empty and "has not finished" in capsys.readouterr().err
    assert run.mistakes().empty and "an earlier release" in capsys.readouterr().err
    if task == "classify":
        scores = run.summary["eval"]
        assert run.class_scores().f1.mean() == pytest.approx(scores["macro_f1"])
        assert run.confusions()["count"].sum() == round(scores["examples"] * (1 - scores["accuracy"]))


def test_a_stored_classifier_predicts_what_it_did(release, inputs):
    run = trainnb.Run(release.stored["classify"]["finished"]["path"])
    table = trainnb.predict(run, inputs / "headlines", split="test")
    assert table[["id", "label"]].head(len(run.predictions)).equals(run.predictions)


@pytest.mark.parametrize("task", TASKS)
def test_a_job_file_keeps_every_value(release, task, tmp_path):
    file = release.folder / f"{task}.yaml"
    trainnb.save_job(trainnb.load_job(file), tmp_path / "again.yaml")
    assert_holds(settings(tmp_path / "again.yaml"), settings(file))


@pytest.mark.parametrize("task", TASKS)
def test_a_finished_run_is_found_and_left_alone(release, task, inputs, copy_of, monkeypatch):
    monkeypatch.setenv("TRAINNB_CACHE", str(release.folder / "cache"))  # The other tests start without the release's.
    path = copy_of(task, "finished")
    before = contents(path)
    assert trainnb.train(make_job(task, inputs)).path == path
    assert contents(path) == before


def assert_resumes(job, path, reference):
    before = updates(path)
    run = trainnb.train(job)
    assert run.path == path
    assert updates(run)[:STOP] == before  # With their times, so these were not made again.
    assert_same_result(run, reference)


@pytest.mark.parametrize("task", TASKS)
def test_the_same_command_resumes_a_stopped_run(release, task, inputs, copy_of):
    assert_resumes(make_job(task, inputs), copy_of(task, "stopped"), release.stored[task]["finished"]["path"])


def test_a_pickled_task_resumes_without_being_attached_again(release, copy_of):
    path = copy_of("custom", "stopped")
    job = trainnb.load_job(path / "config.yaml")
    assert Path(job.task.code).is_relative_to(release.folder)
    assert_resumes(job, path, release.stored["custom"]["finished"]["path"])


def test_a_pickled_task_keeps_the_jobs_and_models_that_it_holds(release, tmp_path):
    job = trainnb.change(trainnb.load_job(release.folder / "holding.yaml"), run_dir=tmp_path / "run")
    assert b"trainnb.data.lines" in Path(job.task.code).read_bytes()
    assert trainnb.train(job).summary["steps"] == STEPS


@pytest.mark.parametrize("task", TASKS)
def test_a_model_gives_the_same_outputs(release, task, inputs):
    stored = release.stored[task]
    assert_holds(model_outputs(task, stored["finished"]["path"], inputs), stored["outputs"], tolerance=1e-5)


@pytest.fixture
def queued(release, monkeypatch):
    """Gives one of the queued runs, from the directory and on the cluster that it was submitted in."""
    monkeypatch.setenv("PATH", release.slurm.path)

    def enter(purpose):
        path = Path(release.stored["queued"][purpose]["path"])
        monkeypatch.chdir(path.parent.parent)
        return trainnb.Run(path)

    return enter


def test_a_queued_run_is_reported_and_not_submitted_twice(release, inputs, queued):
    run = queued("waiting")
    assert (run.status["state"], run.job_id) == ("queued", "1")
    assert_holds(describe(run), release.stored["queued"]["waiting"]["shown"])
    before = release.slurm.submitted(), contents(run.path)
    assert submit(inputs).path == run.path
    assert (release.slurm.submitted(), contents(run.path)) == before


def test_a_stored_profile_asks_for_the_same(queued):
    run = queued("waiting")
    assert run.job.cluster == str(run.path / "snapshot/site.yaml")
    then, now = (run.path / "logs/job.sh").read_text(), trainnb.batch_script(run.job)
    asked = {line for line in then.splitlines() if line.startswith(("#SBATCH", "export")) and "PYTHONPATH" not in line}
    assert {"#SBATCH --constraint=fast", "export FROM_SETUP=1", "export CUDA_VERSION=12.10"} <= asked
    assert asked <= set(now.splitlines())


@pytest.mark.parametrize("code", ["own code", "present code"])
def test_a_queued_script_runs(release, queued, code, tmp_path):
    run, witness = queued(code), Witness(tmp_path / "witness")
    snapshot = run.path / "snapshot/code"
    if code == "present code":  # As `train` leaves it when the workers are in a container.
        shutil.rmtree(snapshot / "trainnb")
        shutil.copytree(Path(trainnb.__file__).parent, snapshot / "trainnb")
    run_program(["bash", run.path / "logs/job.sh"], {"PYTHONPATH": str(witness.folder)})
    release.slurm.complete(run.job_id)
    witness.assert_all_imported(snapshot)
    assert (run.status["state"], run.status["error"]) == ("finished", None)
    assert_same_result(run, release.stored["classify"]["finished"]["path"])
