"""A task defined in place gets what the built-in ones get."""

import json

import pytest
from helpers import REPOSITORY, assert_identical, assert_same_training, command, kill_at_step, losses, read_lines

import trainnb


def define_task():
    """Defined in a function, the class is pickled by value, as one from a notebook's cell is."""
    import torch

    class Doubling(trainnb.CustomTask):
        name, version = "doubling", 1

        def data(self):
            return {"train": [list(range(start % 5, start % 5 + 1 + start % 4)) for start in range(30)]}

        def model(self):
            return torch.nn.Sequential(torch.nn.Embedding(9, 7), torch.nn.Dropout(0.3), torch.nn.Linear(7, 17))

        def collate(self, examples):
            return {"x": torch.tensor([x for example in examples for x in example]), "rows": examples}

        def targets(self, batch):
            return len(batch["x"])

        def loss(self, model, batch):
            return torch.nn.functional.cross_entropy(model(batch["x"]), 2 * batch["x"], reduction="sum")

        def predict(self, model, batch):
            return [{"length": len(row)} for row in batch["rows"]]

    return Doubling


def job(run_dir, **parameters):
    settings = {"global_batch_size": 8, "max_steps": 12, "learning_rate": 0.05, "processes": 1, **parameters}
    return define_task().attach(trainnb.preset("custom", run_dir=run_dir, device="cpu", **settings))


@pytest.mark.slow
def test_one_and_two_workers_agree(tmp_path):
    one = trainnb.train(job(tmp_path / "one", dropout=0))
    two = trainnb.train(job(tmp_path / "two", dropout=0, processes=2, zero_stage=3, micro_batch_size=3))
    assert_same_training(two, one)
    assert losses(one)[-1] < losses(one)[0] / 2
    assert two.summary["eval"] == pytest.approx(one.summary["eval"], abs=1e-4)
    assert read_lines(two.path / "predictions.jsonl") == read_lines(one.path / "predictions.jsonl")
    assert trainnb.load_model(two).keys() == {"0.weight", "2.weight", "2.bias"}


@pytest.mark.slow
def test_a_killed_run_is_pickled_anew_resumes_and_equals_a_submitted_one(tmp_path):
    settings = dict(max_steps=600, eval_every=0)
    (tmp_path / "site.yaml").write_text("scheduler: none\n")
    whole = trainnb.submit(job(tmp_path / "whole", **settings), cluster=tmp_path / "site.yaml")
    assert whole.wait(600)["state"] == "finished", whole.logs()
    kill_at_step(job(tmp_path / "killed", checkpoint_every=7, **settings), 10)
    resumed = trainnb.train(job(tmp_path / "killed", **settings))
    assert "Resuming from update" in (resumed.path / "logs/events.log").read_text()
    assert_identical(resumed, whole)
    with pytest.raises(trainnb.TrainnbError, match="task.version was 1 and is now 2"):
        trainnb.train(trainnb.change(resumed.job, {"task.version": 2}))


@pytest.mark.slow
def test_the_recipe_fine_tunes_a_language_model(tmp_path):
    flags = ["-p", "max_steps", 4, "-p", "global_batch_size", 2, "-p", "run_dir", "run"]
    done = command("papermill", REPOSITORY / "recipes/custom_task.ipynb", "out.ipynb", *flags, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert trainnb.Run(tmp_path / "run").summary["eval"]["loss"] < losses(tmp_path / "run")[0]
    assert "On Tuesday expect" in json.dumps(json.loads((tmp_path / "out.ipynb").read_text())["cells"][-1]["outputs"])


def test_it_has_scores_of_its_own_and_takes_hooks(tmp_path):
    class Scored(define_task()):
        scores = {"longest": "max"}

        def score(self, predictions):
            return {"longest": predictions.length.max()}

    class Silenced(trainnb.Hooks):
        name, version = "silenced", 1

        def edit_model(self, model):
            for parameter in model.parameters():
                parameter.data.zero_()

        def on_update(self, event):
            event.log(largest=max(parameter.abs().max() for parameter in event.model.parameters()))

    hooked = Silenced.attach(Scored.attach(job(tmp_path / "run", learning_rate=1e-9, max_steps=2)))
    run = trainnb.train(trainnb.change(hooked, {"checkpoints.monitor": "longest"}))
    assert run.summary["eval"]["longest"] == run.predictions.length.max() and run.metrics.largest.max() < 1e-8
    assert "-longest-" in run.checkpoints[0].name
    with pytest.raises(trainnb.TrainnbError, match="no built-in head"):
        trainnb.check(type("Lossy", (Silenced,), {"loss": lambda *_: None}).attach(hooked)).require()


def test_a_task_may_use_the_names_score_and_scores_for_its_own_ends(tmp_path):
    class Earlier(define_task()):
        scores = [0.5]

        def score(self, model, batch):
            raise AssertionError

    assert trainnb.train(Earlier.attach(job(tmp_path / "run", max_steps=1))).summary["eval"].keys() == {
        "examples",
        "loss",
    }


def test_a_replays_rows_and_batch_need_no_model():
    class Heavy(define_task()):
        def model(self):
            raise MemoryError

    update = trainnb.replay(Heavy.attach(job(None)), 2)
    assert update.rows.example.tolist() == update.batch["rows"] and len(update.rows) == 8
    with pytest.raises(MemoryError):
        update.loss()
