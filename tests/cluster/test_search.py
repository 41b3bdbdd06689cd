"""Searches with real detached runs of a tiny model."""

import json
import subprocess
import sys

import pytest
from helpers import last_step, updates, wait_for
from sandbox import starts, write_recipe

import trainnb
from trainnb.api.search.study import next_point
from trainnb.api.sweeps import Sweep
from trainnb.api.trials import Record, Trial, read_record
from trainnb.cli.main import main

RATES = {"learning_rate": [0, 3e-3, 2e-3]}
# Holds each trial for a moment after an evaluation, as a real model's updates would, and makes one rate a crash.
HOOKS = """
class Slow(trainnb.Hooks):
    name, version = "slow", 1

    def on_update(self, event):
        import time

        assert self.job.learning_rate != 0.5, "a crash"
        time.sleep(0.05)

trainnb.train(Slow.attach(job))
"""


@pytest.fixture
def job(tiny_job, tmp_path):
    (tmp_path / "site.yaml").write_text("scheduler: none\n")
    changes = {"max_steps": 100, "eval_every": 20, "cluster": tmp_path / "site.yaml"}
    return tiny_job(tmp_path / "search", {"checkpoints.monitor": "loss"}, **changes)


@pytest.fixture
def launch(job, tmp_path):
    """Starts `trainnb search`, and leaves nothing running."""
    trainnb.save_job(job, tmp_path / "job.yaml")
    write_recipe(tmp_path / "recipe.ipynb", last=HOOKS)
    started = []

    def start(space, *options):
        program = [sys.executable, "-c", "from trainnb.cli.main import main; main()"]
        arguments = ["search", "recipe.ipynb", json.dumps(space), "-p", "config", "job.yaml", "--json", *options]
        started.append(subprocess.Popen([*program, *arguments], cwd=tmp_path, stdout=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()
    for run in trainnb.runs(tmp_path):
        run.cancel()
        run.wait(120)


def draws(space, seed=42):
    """All the points of a small space, in the order in which a search comes to them."""
    record = Record(terms={}, monitor="loss", direction="min")
    while point := next_point(record, space, seed):
        record.trials[str(len(record.trials))] = Trial(settings=point)
    return [tuple(trial.settings.values()) for trial in record.trials.values()]


def rates_in_turn(*rates):
    """A space whose trials have these learning rates, in this order."""
    order = draws({"learning_rate": list(range(len(rates)))})
    return {"learning_rate": [rate for _, rate in sorted(zip(order, rates, strict=True))]}


def answer(process, code=0):
    output = process.communicate(timeout=600)[0]
    assert process.returncode == code, output
    return json.loads(output)


@pytest.mark.slow
def test_a_killed_search_goes_on_prunes_and_is_extended(job, launch, tmp_path):
    folder, space = tmp_path / "search", rates_in_turn(1e-3, 0.5, 3e-3, 0)
    first = launch(space, "--trials", "1")
    wait_for(lambda: last_step(folder / "trial-001") or first.poll() is not None)
    first.kill()
    # Two commands at once adopt that trial, and add three between them.
    both = [launch(space, "--trials", "4", "--wait") for _ in range(2)]
    found, same = map(answer, both)
    assert found == same
    assert [(row["learning_rate"], row["state"]) for row in found["runs"]] == [
        (1e-3, "finished"),
        (0.5, "failed"),
        (3e-3, "finished"),
        (0, "pruned"),
    ]
    sweep = Sweep(folder)
    _, crashed, good, pruned = sweep.runs
    assert [len(starts(run, 0)) for run in sweep.runs] == [1] * 4
    assert "a crash" in crashed.status["error"]
    assert pruned.status["state"] == "stopped" and 40 <= len(updates(pruned)) < 100
    assert str(sweep.best.path) == str(good.path) == found["best"]
    runs = trainnb.runs(tmp_path)
    assert runs.table["state"].tolist() == sweep.table["state"].tolist() == [row["state"] for row in found["runs"]]
    best = f"Best: trial-003, loss {good.summary['eval']['loss']:.4f}, with learning_rate=0.003"
    assert best in repr(sweep) and best in repr(runs) and best in runs._repr_html_()
    # The space is used up, so a larger budget repeats nothing; nor is the failed or the pruned trial resumed.
    assert answer(launch(space, "--trials", "9")) == found
    assert [len(starts(run, 0)) for run in sweep.runs] == [1] * 4
    other = answer(launch(space, "--trials", "3", "-p", "max_steps", "200"), code=1)
    assert "max_steps was 100 and is now 200" in other["error"]


@pytest.mark.slow
def test_a_cancelled_search_starts_no_more_and_resumes_without_pruning(launch, tmp_path):
    folder, space, options = tmp_path / "search", rates_in_turn(3e-3, 0), ("--trials", "2", "--no-prune")
    first = launch(space, *options)
    wait_for(lambda: last_step(folder / "trial-001") or first.poll() is not None)
    with pytest.raises(SystemExit, match="^0$"):
        main(["cancel", str(folder)])
    assert [row["state"] for row in answer(first, code=1)["runs"]] == ["stopped"]
    found = answer(launch(space, *options, "--max-parallel", "2"))
    assert [(row["state"], row["step"]) for row in found["runs"]] == [("finished", 100)] * 2
    assert trainnb.Run(found["best"]).job.learning_rate == 3e-3


@pytest.mark.slow
def test_settings_that_cannot_run_fail_their_trial_and_a_failed_submission_is_kept(job, tmp_path):
    """Only a batch of 1 on 2 workers is refused."""
    space, folder = {"global_batch_size": [1, 2], "processes": [1, 2]}, tmp_path / "search"
    seed = next(seed for seed in range(99) if draws(space, seed)[:2] == [(1, 2), (2, 1)])
    job = trainnb.change(job, max_steps=2, eval_every=1, seed=seed)
    recipe = write_recipe(tmp_path / "recipe.ipynb")
    trainnb.save_job(job, config := tmp_path / "job.yaml")
    folder.mkdir()
    (folder / "trial-002").write_text("in the way")
    with pytest.raises(trainnb.TrainnbError, match="trial-002 could not be submitted"):
        trainnb.search(recipe, space, trials=2, config=config)
    (folder / "trial-002").unlink()
    planned = read_record(folder).trials["trial-002"]
    assert planned.state == "planned"
    sweep = trainnb.search(recipe, space, trials=2, config=config)
    assert sweep.table["state"].tolist() == ["failed", "finished"]
    assert sweep.table.loc["trial-001", ["global_batch_size", "processes"]].tolist() == [1, 2]
    assert sweep.best.job.global_batch_size == planned.settings["global_batch_size"]


@pytest.mark.parametrize(
    ("space", "changes", "message"),
    [
        ({"learning_rat": [1, 2]}, {}, "no field learning_rat. Did you mean learning_rate"),
        ({"seed": [1, 2], "dropout": [0, 0.1, 7]}, {}, "dropout=7"),
        ({"dropout": {"low": 0, "high": 1}}, {}, "dropout=1"),
        ({"dropout": 0.1}, {}, "dropout in the space: 0.1 is neither"),
        ({"dropout": []}, {}, "neither a list of choices nor a range"),
        ({"dropout": [0.1, 0.1]}, {}, "is there twice"),
        ({"dropout": {"low": 0.2, "high": 0.1}}, {}, "less than high"),
        ({"dropout": {"low": 0, "high": 0.5, "log": True}}, {}, "above 0"),
        ({"dropout": {"low": 0, "high": 0.5, "step": 0.2}}, {}, "do not lead"),
        ({"dropout": {"low": "a", "high": 0.5}}, {}, "is not a number"),
        ({"dropout": {"low": 0}}, {}, "both low and high"),
        ({"optimizer": {"eps": [1e-8]}}, {}, "write optimizer.eps"),
        ({"seed": {"low": 1.5, "high": 4}}, {}, "seed"),
        ({"seed": {"low": 1, "high": 4, "step": 1.5}}, {}, "whole number"),
        ({"fast_path": {"low": 0, "high": 1}}, {}, "list of choices"),
        ({"run_dir": ["a", "b"]}, {}, "cannot vary"),
        ({"global_batch_size": [4, 1]}, {"processes": 2}, "global_batch_size=1 is less than"),
        ("absent.yaml", {}, "Cannot read absent.yaml"),
        ("{dropout: [0, 0.1}", {}, "The space, line 1"),
        (RATES, {"checkpoints.monitor": None}, "checkpoints.monitor, which is not set"),
        (RATES, {"eval_every": 0}, "Set eval_every to 20 or less, or switch pruning off"),
        (RATES, {"eval_every": "epoch", "epochs": 1}, "not scored early enough"),
    ],
)
def test_mistakes_are_named_before_anything_starts(job, tmp_path, space, changes, message):
    with pytest.raises(trainnb.TrainnbError, match=message):
        trainnb.search(trainnb.change(job, changes), space, trials=2)
    assert not (tmp_path / "search").exists()
