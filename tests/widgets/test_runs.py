"""The table of runs, driven without a browser."""

import json
from pathlib import Path

import pytest

import trainnb
from trainnb.rundir.files import RunDir, write_json

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fake_run(path, job, steps=3, state="stopped", accuracy=0.5, **status):
    files = RunDir(path)
    files.logs.mkdir(parents=True)
    files.control.mkdir()
    trainnb.save_job(job, files.config)
    files.update_status(state=state, step=steps, total_steps=steps, **status)
    records = [{"step": k, "loss": 1 / k, "step_seconds": 0.5, "samples": 8} for k in range(1, steps + 1)]
    records.append({"step": steps, "eval": {"examples": 9, "accuracy": accuracy}})
    files.metrics.write_text("".join(json.dumps(record) + "\n" for record in records))
    return files


def test_runs_lists_what_differs_and_keeps_a_damaged_run(tiny_job):
    finished = fake_run("runs/sweep/a", tiny_job(None, seed=1), state="finished")
    write_json(finished.summary, {"eval": {"accuracy": 0.75, "examples": 9}})
    fake_run("runs/b", tiny_job(None, seed=2), steps=5)
    fake_run("runs/c", tiny_job(None)).config.write_text("[")
    runs = trainnb.runs("runs")
    assert list(runs.table.columns) == ["state", "step", "eval.accuracy", "seed", "cause"]
    assert runs.table.loc[["sweep/a", "b"], :"seed"].values.tolist() == [
        ["finished", 3, 0.75, 1],
        ["stopped", 5, 0.5, 2],
    ]
    assert runs.table.loc["c", "state"] == "unreadable" and "config.yaml" in runs._repr_html_()
    assert runs.widget and "Loss, to update 5" in runs.charts.value
    runs.ticks["b"].value = False
    assert "Loss, to update 3" in runs.charts.value
    assert [len(line.get_xdata()) for line in runs.plot("b", "sweep/a").axes[0].lines] == [5, 3]
    with pytest.raises(trainnb.TrainnbError, match="no folder"):
        trainnb.runs("absent")


def test_markup_stays_text(tiny_job):
    job = tiny_job(None, data=MARKUP.replace(" ", "/"), overrides={"task.text_column": MARKUP})
    fake_run(Path("runs", MARKUP), job, state="failed", error=MARKUP)
    fake_run("runs/other", tiny_job(None))
    page = trainnb.runs()._repr_html_()
    assert "&lt;img" in page and "<img src=x" not in page and "<img/" not in page
