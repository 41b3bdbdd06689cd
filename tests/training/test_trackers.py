"""A tracker that fails never ends a run. What trackers record in a real run is in test_asr_runs.py."""

import sys

import pytest

import trainnb
from trainnb.common.errors import missing_extra
from trainnb.hooks.events import EndEvent, Event
from trainnb.rundir.files import RunDir
from trainnb.training.metrics.trackers import Trackers


@pytest.fixture
def job(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    tracking = {"tracking.tensorboard": True, "tracking.wandb": True, "tracking.wandb_mode": "offline"}
    return trainnb.preset("tnews", overrides=tracking)


def finish(trackers):
    for step in (2, 3):
        trackers.tell("on_update", Event(step, {"loss": 1 / step}))
    trackers.tell("on_end", EndEvent(3, {"splits": {}}, lines=lambda: [{"id": 1, "label": "<script>"}]))
    trackers.close()


def logged_steps(logs):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(logs / "tensorboard")).Reload()
    assert b"&lt;script&gt;" in events.Tensors("predictions/text_summary")[0].tensor_proto.string_val[0]
    return [event.step for event in events.Scalars("train/loss")]


def test_a_missing_package_is_reported_and_the_other_tracker_goes_on(job, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    warnings = []
    finish(Trackers(job, RunDir(tmp_path), warn=warnings.append))
    assert len(warnings) == 1 and missing_extra("wandb", "wandb") in warnings[0]
    assert logged_steps(tmp_path / "logs") == [2, 3]


def test_a_tracker_that_breaks_half_way_is_reported_once(job, tmp_path):
    import wandb

    warnings = []
    trackers = Trackers(job, RunDir(tmp_path), warn=warnings.append)
    trackers.tell("on_update", Event(1, {"loss": 1.0}))
    assert not warnings
    wandb.teardown()  # Ends the client's service process.
    finish(trackers)
    assert len(warnings) == 1 and "Weights & Biases failed" in warnings[0]
    assert logged_steps(tmp_path / "logs") == [1, 2, 3]
