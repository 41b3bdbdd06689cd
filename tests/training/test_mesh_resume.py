"""A checkpoint moves between any two layouts, and a mesh resumes exactly."""

import pytest
from helpers import Training, assert_identical, assert_same_training, kill, last_step
from mesh_fixtures import THOROUGH, mesh_job, on_mesh

import trainnb

pytestmark = THOROUGH
STEADY = {"schedule.decay": "none", "schedule.warmup_steps": 0, "final_evaluation": False}


def test_one_run_goes_through_four_layouts(tmp_path):
    job = trainnb.change(mesh_job("llama", tmp_path), STEADY | {"max_steps": 8})
    layouts = [(2, {"zero_stage": 3}, {}), (4, {}, {"tensor": 2, "fsdp": True}), (2, {}, {"pipeline": 2}), (1, {}, {})]
    for number, (processes, more, sizes) in enumerate(layouts, 1):
        run = trainnb.train(on_mesh(job, tmp_path / "moved", processes, more | {"max_steps": 2 * number}, **sizes))
    assert (run.path / "logs/events.log").read_text().count("Resuming from update") == 3
    assert_same_training(run, trainnb.train(trainnb.change(job, run_dir=tmp_path / "one")))


def test_a_kill_inside_a_save_resumes_exactly_with_dropout_on(tmp_path):
    """A resume gives every worker the first one's copy, so this also fails if copies have drifted apart."""
    job = trainnb.change(mesh_job("bert", tmp_path), STEADY | {"max_steps": 24, "dropout": 0.1, "checkpoint_every": 2})
    killed, whole = (on_mesh(job, tmp_path / name, 4, tensor=2, fsdp=True) for name in ("killed", "whole"))

    def saving():
        return any((tmp_path / "killed/checkpoints").glob(".step-*.partial"))

    with Training(killed) as training:
        training.until(lambda: last_step(killed.run_dir) >= 5)
        workers = training.workers()
        training.until(saving, period=0)
        kill([*workers, training.process])
    assert trainnb.Run(killed.run_dir).wait(60)["state"] == "failed"
    resumed = trainnb.train(killed)
    assert "Resuming from update" in (resumed.path / "logs/events.log").read_text()
    assert_identical(resumed, trainnb.train(whole))


@pytest.mark.parametrize("sizes", [{"fsdp": True}, {"pipeline": 2}], ids=str)
def test_the_best_weights_are_scored_and_exported(sizes, tmp_path):
    worsening = {"max_steps": 4, "eval_every": 1, "learning_rate": 0.3, "checkpoints.monitor": "loss"}
    run = trainnb.train(on_mesh(mesh_job("llama", tmp_path), tmp_path / "run", 2, worsening, **sizes))
    assert run.summary["model_step"] < 4
    assert run.summary["eval"]["loss"] == pytest.approx(run.metrics.query("step > 0")["eval.loss"].min(), rel=1e-6)
