"""The table of runs, driven without a browser."""

import json
import re
import shutil
import sys
import time
from pathlib import Path

import pytest
from run_fixtures import MARKUP, fake_run, log_updates

import trainnb
from trainnb.api import overview
from trainnb.api.trials import Record, Trial
from trainnb.rundir.files import write_json

TRACEBACK = 'Rank 1 raised an error:\nTraceback (most recent call last):\n  File "a.py", line 1\nKeyError: 7'


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def job(**changes):
    return trainnb.preset("tnews", **changes)


def refreshed(runs):
    """The live table's rows by name, after a refresh that no pause holds back."""
    assert runs.widget
    runs.panel.table.ask("refresh").result()
    runs.panel._rest_until = 0
    runs.panel.table.ask("refresh").result()
    assert runs.panel.problem.value == ""
    return {row["name"]: row for row in runs.panel.table.content["rows"]}


def texts(rows, column):
    return {name: row["cells"].get(column, {}).get("text") for name, row in rows.items()}


def legend(runs):
    return {trace["name"]: trace["line"]["color"] for trace in runs.panel.charts.figures["Loss"]["data"]}


def test_runs_lists_what_differs_and_keeps_a_damaged_run():
    fake_run("runs/sweep/a", job(seed=1), state="finished", kept=0.75)
    fake_run("runs/b", job(seed=2), steps=5)
    fake_run("runs/c", job()).config.write_text("[")
    runs = trainnb.runs("runs")
    assert list(runs.table.columns) == ["state", "step", "eval.accuracy", "eval.loss", "samples/s", "seed", "cause"]
    shown = runs.table.loc[["sweep/a", "b"], ["state", "step", "eval.accuracy", "seed"]]
    assert shown.values.tolist() == [["finished", 3, 0.75, 1], ["stopped", 5, 0.5, 2]]
    assert runs.table.loc["c", "state"] == "unreadable" and "config.yaml" in runs.table.loc["c", "cause"]
    figure = runs.plot("b", "sweep/a")
    assert [len(line.get_xdata()) for line in figure.axes[0].lines] == [5, 3]
    assert [text.get_text() for text in figure.legends[0].texts] == ["seed=2", "seed=1"]
    with pytest.raises(trainnb.TrainnbError, match="no folder"):
        trainnb.runs("absent")


def test_each_row_tells_the_whole_truth():
    fake_run("runs/kept", job(), 10, "finished", accuracy=0.5, kept=0.75)
    fake_run("runs/late", job(), 10, "finished", error="The run finished, but then its notebook failed. KeyError: 1")
    fake_run("runs/crashed", job(), 10, "failed", accuracy=0.9, error=TRACEBACK, rank=1, reason="error")
    fake_run("runs/killed", job(), 10, "running").environment.write_text('{"step": 0}\n{"step": 4}\n')
    rows = refreshed(trainnb.runs())
    assert texts(rows, "state") == dict(crashed="failed", kept="finished", killed="failed", late="finished, then error")
    assert texts(rows, "weights") == dict(crashed="last, 10", kept="kept, 5", killed="last, 10", late="kept, 10")
    assert (texts(rows, "eval.accuracy")["kept"], texts(rows, "restarts")["killed"]) == ("0.7500", "1")
    assert "KeyError: 7" in rows["crashed"]["cause"] and "KeyError: 1" in rows["late"]["cause"]
    assert "processes are gone" in rows["killed"]["cause"]
    assert [name for name, row in rows.items() if row["best"]] == ["kept"]


def test_the_best_is_of_runs_on_the_same_data_and_in_the_scores_direction():
    for name, data, monitor, accuracy in [
        ("a", "one", "accuracy", 0.5),
        ("b", "one", "accuracy", 0.6),
        ("c", "two", None, 0.2),
        ("d", "two", None, 0.1),
        ("e", "three", "accuracy", 0.9),
    ]:
        fake_run(f"runs/{name}", job(data=data, overrides={"checkpoints.monitor": monitor}), 4, "finished", accuracy)
    rows = refreshed(trainnb.runs())
    assert {name: row["best"] for name, row in rows.items() if row["best"]} == {"b": "accuracy", "c": "loss"}


def test_a_search_shows_its_pruned_trials_and_conclusions():
    fake_run("runs/s/trial-0", job(seed=1), state="finished")
    fake_run("runs/s/trial-1", job(seed=2), reason="cancelled", accuracy=0.25)
    trials = {"trial-0": Trial(settings={"seed": 1}, state="finished")}
    trials["trial-1"] = Trial(settings={"seed": 2}, state="pruned", score=0.375)
    Record(terms={}, monitor="accuracy", direction="max", trials=trials, importances={"seed": 1}).save(Path("runs/s"))
    rows = refreshed(runs := trainnb.runs())
    assert [texts(rows, key)["s/trial-1"] for key in ("state", "eval.accuracy", "weights")] == [
        "pruned",
        "0.3750",
        "best",
    ]
    best, mattered = "Best: trial-0, accuracy 0.5000, with seed=1", "What mattered: seed 100%"
    assert runs.panel.table.content["notes"] == ["Search s: 1 finished, 1 pruned.", best, mattered]


def test_colours_stay_as_runs_come_and_go_and_legends_name_what_differs():
    for index in range(3):
        files = fake_run(f"runs/m-{index}", job(seed=index // 2, learning_rate=10.0**-index))
        files.environment.write_text(f'{{"time": "2020-01-0{index + 1}", "step": 0}}\n')
    runs = trainnb.runs()
    colours = {name: row["colour"] for name, row in refreshed(runs).items()}
    runs.panel.table.ask("tick", names=["m-0", "m-1"]).result()
    assert legend(runs) == {"learning_rate=1": colours["m-0"], "learning_rate=0.1": colours["m-1"]}
    for index in range(12):
        fake_run(f"runs/a-{index}", job())
    for view in (runs, trainnb.runs()):
        now = {name: row["colour"] for name, row in refreshed(view).items()}
        assert now.items() >= colours.items() and len(set(now.values())) == 15
    shutil.rmtree("runs/m-0")
    assert refreshed(runs)["m-1"]["colour"] == colours["m-1"] and runs.panel.table.ticked == ["m-1"]


def test_a_refresh_opens_only_the_files_of_runs_that_have_changed(tmp_path):
    made = [fake_run(f"runs/{index:02}", job(seed=index), state="finished") for index in range(40)]
    refreshed(runs := trainnb.runs())
    runs.panel.table.ask("tick", names=["07"]).result()
    opened, folder = [], [str(tmp_path)]
    sys.addaudithook(lambda event, args: folder and event == "open" and opened.append(Path(str(args[0]))))
    try:
        refreshed(runs)
        assert [path for path in opened if path.is_relative_to(tmp_path)] == []
        log_updates(made[7], [4])
        refreshed(runs)
    finally:
        folder.clear()  # A hook cannot be removed.
    own = [path for path in opened if path.is_relative_to(tmp_path)]
    assert made[7].metrics in own and made[7].config not in own
    assert all(path.is_relative_to(made[7].path) for path in own)
    assert runs.panel.charts.figures["Loss"]["data"][0]["x"].tolist() == [1, 2, 3, 4]
    static = runs._static()
    assert "30 of 40 runs" in static["text/html"] and len(json.dumps(static)) < 80_000


def test_slurm_is_asked_again_only_when_a_runs_state_changes(monkeypatch):
    from trainnb.cluster.slurm.commands import JobState

    files, asked = fake_run("runs/a", job(), state="queued"), []
    write_json(files.logs / "submission.json", {"job_id": "7"})
    answers = iter([JobState("PENDING", "Priority"), JobState("RUNNING"), JobState("NODE_FAIL")])
    monkeypatch.setattr("trainnb.cluster.submit.status.job_state", lambda job_id: asked.append(job_id) or next(answers))
    assert texts(refreshed(runs := trainnb.runs()), "state") == {"a": "queued (Priority)"}
    for step in (1, 2):
        files.update_status(state="running", step=step)
        assert runs.table.loc["a", ["state", "step"]].tolist() == ["running", step]
    assert asked == ["7", "7"]
    monkeypatch.setattr(overview, "_SLURM_SECONDS", 0)
    assert "NODE_FAIL" in runs.table.loc["a", "cause"]


def test_a_submitted_run_that_has_stopped_is_not_running_for_another_minute(monkeypatch):
    from trainnb.cluster.slurm.commands import JobState
    from trainnb.cluster.submit.status import Submission

    files = fake_run("runs/a", job(), state="stopped", reason="cancelled")
    write_json(files.logs / "submission.json", {"job_id": "7"})
    monkeypatch.setattr("trainnb.cluster.submit.status.job_state", lambda job_id: JobState("RUNNING"))
    assert (runs := trainnb.runs()).table.loc["a", "state"] == "running"  # Its job may yet restart it.
    Submission(files).note(ended=time.time())
    assert runs.table.loc["a", "state"] == "stopped"


def test_a_mirror_that_is_cut_off_is_not_shown_as_running(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))  # It has no profile to connect with.
    files = fake_run("runs/far", job(), state="running")
    write_json(files.link, {"login": "hpc", "path": "/far", "site": "unknown", "active": True, "seen": 1e9})
    assert texts(refreshed(runs := trainnb.runs()), "state") == {"far": "last seen running"}
    assert "far: Last seen at 2001" in runs.panel.table.content["notes"][0]


def test_markup_stays_text_in_the_static_form():
    marked = job(data=MARKUP.replace(" ", "/"), overrides={"task.text_column": "<img src=x>"})
    fake_run(Path("runs", MARKUP), marked, state="failed", error=MARKUP)
    fake_run("runs/other", job())
    page = trainnb.runs()._repr_html_()
    assert "&lt;img" in page and not re.search("<img( src=x|/)", page)
