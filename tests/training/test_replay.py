"""`replay` of a classifier. That it gives the logged loss of every task is in tasks/test_every_task.py."""

import json
import shutil
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import losses, read_lines

import trainnb


@pytest.fixture(scope="module")
def run(tiny_job, tmp_path_factory):
    """With dropout, on two workers. Checkpoints 4, 8 and 10 are kept."""
    keep = {"checkpoints.keep_last": 3, "checkpoints.monitor": None}
    layout = {"processes": 2, "micro_batch_size": 4, "dropout": 0.1, "checkpoint_every": 4}
    return trainnb.train(tiny_job(tmp_path_factory.mktemp("replay") / "run", keep, **layout))


@pytest.mark.parametrize("step", [1, 5, 9])
def test_on_the_same_device_even_dropout_is_the_runs(run, step, capsys):
    update = trainnb.replay(run, step)
    assert update.loss().item() == pytest.approx(losses(run)[step - 1], abs=1e-6)
    assert update.weights_step == step - 1 and "older" not in capsys.readouterr().err


def test_it_says_when_its_weights_are_older(run, capsys):
    update = trainnb.replay(run.path, 7)
    assert update.loss().item() != pytest.approx(losses(run)[6], abs=1e-4)
    assert update.weights_step == 4 and "after update 4, older than" in capsys.readouterr().err + repr(update)


def test_an_epochs_rows_are_the_files(run, headlines):
    rows = [(row.text, row.label) for step in range(1, 5) for row in trainnb.replay(run, step).rows.itertuples()]
    assert sorted(rows) == sorted((line["sentence"], line["label"]) for line in read_lines(headlines / "train.json"))


def test_row_losses_find_the_row_with_a_wrong_label(tiny_job, headlines, tmp_path):
    trained = trainnb.train(tiny_job(tmp_path / "run", {"checkpoints.monitor": None}, max_steps=60))
    data, lines = shutil.copytree(headlines, tmp_path / "data"), read_lines(headlines / "train.json")
    lines[0]["label"] = lines[1]["label"]
    (data / "train.json").write_text("".join(json.dumps(line) + "\n" for line in lines))
    job = tiny_job(tmp_path / "next", data=data, init_from=trained.path, global_batch_size=45)
    assert trainnb.replay(job, 1).row_losses().text.iloc[0] == lines[0]["sentence"]
    assert not (tmp_path / "next").exists()
    with pytest.raises(trainnb.TrainnbError, match="the train split has changed"):
        trainnb.replay(trainnb.change(trained.job, data=data, run_dir=trained.path), 1)


def test_a_breakpoint_in_a_hook_stops_in_this_process(tiny_job, monkeypatch):
    class Curious(trainnb.Hooks):
        name, version = "curious", 1

        def loss(self, logits, labels):
            breakpoint()
            return F.cross_entropy(logits, labels, reduction="none")

    seen = []
    monkeypatch.setattr(sys, "breakpointhook", lambda: seen.append(sys._getframe(1).f_locals["labels"]))
    update = trainnb.replay(Curious.attach(tiny_job(None)), 1)
    update.loss()
    assert torch.equal(*seen, update.batch["labels"])


def test_it_leaves_the_notebooks_class_as_it_is_now(tiny_job):
    class Scaled(trainnb.Hooks):
        name, version, factor = "scaled", 1, 0

        def loss(self, logits, labels):
            return self.factor * F.cross_entropy(logits, labels, reduction="none")

    job, Scaled.factor = Scaled.attach(tiny_job(None)), 5
    assert trainnb.replay(job, 1).loss() == 0 and Scaled.factor == 5


@pytest.mark.parametrize("step", [0, 11, "3", 2.5])
def test_a_step_that_the_run_does_not_have_is_refused(run, step):
    with pytest.raises(trainnb.TrainnbError, match="step="):
        trainnb.replay(run, step)
