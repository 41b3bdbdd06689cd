"""The monitor, driven without a browser."""

import json
import os
from concurrent.futures import BrokenExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import wait_for

import trainnb
from trainnb.api.trials import Record, Trial
from trainnb.rundir.files import RunDir
from trainnb.rundir.history import History
from trainnb.widgets.rows import Rows, _helper

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(autouse=True)
def _in_a_folder_and_offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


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


def test_markup_stays_text_everywhere(tiny_job):
    job = tiny_job(None, data=MARKUP.replace(" ", "/"), overrides={"task.text_column": MARKUP})
    files = fake_run(Path("runs", MARKUP), job, state="failed", error=MARKUP)
    files.rank_log(0).write_text(MARKUP)
    monitor = trainnb.Run(files.path).watch()
    assert monitor.widget
    wait_for(lambda: not monitor._following)

    def html(widget):
        own = widget.value if type(widget).__name__ == "HTML" else ""
        return own + "".join(map(html, getattr(widget, "children", ())))

    for page in (job._repr_html_(), monitor._repr_html_(), html(monitor.widget)):
        assert "&lt;img" in page and "<img src=x" not in page and "<img/" not in page


@pytest.mark.parametrize("damage", ["", "not json\n", '{"step": 1, "loss": "high"}\n'])
def test_a_long_history_equals_its_lines(tmp_path, damage):
    values = np.random.default_rng(0).random(30_000)
    lines = [
        json.dumps({"step": k, "loss": loss, "step_seconds": 0.25, "samples": 8}) + "\n"
        for k, loss in enumerate(values, 1)
    ]
    lines[99] += '{"step": 100, "eval": {"loss": 7.0, "examples": 3}}\n' + damage
    path = tmp_path / "metrics.jsonl"
    path.write_text("".join(lines[:-1]) + lines[-1][:9])
    history = History(path).update()
    assert (history.loss[1] == values[:-1]).all() and history.scores == {"loss": {100: 7.0}}
    with path.open("a") as file:
        file.write(lines[-1][9:])
    assert (history.update().loss[1] == values).all() and set(history.throughput[1]) == {32}


def test_the_monitor_follows_each_rank_until_the_end(tiny_job, monkeypatch):
    monkeypatch.setattr("trainnb.rundir.lock.is_live", lambda run: True)
    files = fake_run("run", tiny_job(None), state="running")
    files.update_status(total_steps=123)
    for rank in (0, 1):
        files.rank_log(rank).write_text(f"this is rank {rank}\n")
    monitor = trainnb.Run("run").watch()
    assert monitor.widget and trainnb.Run("run").watch() is monitor
    wait_for(lambda: "this is rank 0" in monitor.logs.text)
    assert "about 01:00" in monitor.progress.value and "accuracy <b>0.5000" in monitor.progress.value
    monitor.logs.refresh("rank-1.log")
    files.note("a log that appears later")
    monitor.stop_button.click()
    assert files.stop_reason() == "cancelled"
    files.update_status(state="stopped")
    monkeypatch.setattr("trainnb.rundir.lock.is_live", lambda run: False)
    wait_for(lambda: not monitor._following)
    assert monitor.stop_button.disabled and "this is rank 1" in monitor.logs.text


def test_a_run_that_cannot_be_read_does_not_look_alive(tiny_job, monkeypatch):
    monkeypatch.setattr("trainnb.rundir.lock.is_live", lambda run: True)
    files = fake_run("run", tiny_job(None), state="running")
    monitor = trainnb.Run("run").watch()
    assert monitor.widget
    wait_for(lambda: ">running<" in monitor.title.value)
    with monitor._reading:
        files.path.rename("away")
    wait_for(lambda: "is not a run directory" in monitor.problem.value)
    assert ">last seen running<" in monitor.title.value and "3 of 3" in monitor.progress.value

    monkeypatch.setattr("trainnb.rundir.lock.is_live", lambda run: False)
    RunDir("away").update_status(state="stopped")
    Path("away").rename("run")
    monitor._wake.set()
    wait_for(lambda: not monitor._following)
    assert ">stopped<" in monitor.title.value and not monitor.problem.value


def test_the_preview_counts_what_training_truncates(tiny_job):
    from trainnb.tasks.classify.prepare import prepare

    job = tiny_job(None, {"task.max_length": 12})
    whole, cut = (np.diff(prepare(one).splits["train"].offsets) for one in (tiny_job(None), job))
    preview = trainnb.preview(job)
    assert (
        f"truncates {(whole > cut).sum()} of 45 rows" in preview.lengths
        and f"longest {whole.max()}." in preview.lengths
    )
    assert f"cuts {1 - cut.sum() / whole.sum():.1%}" in preview.lengths
    assert preview.counts == {"100": 15, "104": 15, "106": 15}


def test_rows_that_cannot_be_read_give_the_reason_and_a_dead_helper_is_replaced(tmp_path):
    (tmp_path / "remote.json").write_text("{}")
    assert isinstance(_helper().submit(os._exit, 1).exception(), BrokenExecutor)
    rows = Rows(tmp_path)
    rows.pick(3)
    wait_for(lambda: rows.shown.get("failed"))
    assert "checkpoints are on a cluster" in rows.shown["message"]
    _helper().shutdown()
    _helper.cache_clear()


def test_a_pruned_trial_is_called_so(tiny_job):
    files = fake_run("search/trial-0", tiny_job(None), reason="cancelled")
    trials = {"trial-0": Trial(settings={}, state="pruned")}
    Record(terms={}, monitor="accuracy", direction="max", trials=trials).save(files.path.parent)
    html = trainnb.Run(files.path).watch()._repr_html_()
    assert "stopped (pruned by its search)" in html and "Loss, to update 3" in html
