"""Whatever a task of the user's own does, its training is kept, resumes exactly, and is exported as it was trained."""

import ctypes
import errno
import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_identical, assert_same_training, read_lines

import trainnb
from trainnb.cluster.launch import supervise


def line():
    class Line(trainnb.CustomTask):
        name, version = "line", 1

        def data(self):
            return {"train": [(x / 20, 3 * x / 20) for x in range(20)]}

        def model(self):
            return torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))

        def collate(self, examples):
            return dict(zip("xy", torch.tensor(examples).split(1, dim=1), strict=True))

        def loss(self, model, batch):
            return (model(batch["x"]) - batch["y"]).square().sum()

    return Line


def attach(task, run_dir, overrides=None, **parameters):
    settings = {"global_batch_size": 6, "max_steps": 6, "learning_rate": 0.05, "processes": 1, "eval_every": 0}
    overrides = {"schedule": {"decay": "none", "warmup_steps": 1}, "device": "cpu", **(overrides or {})}
    return task.attach(trainnb.preset("custom", run_dir=run_dir, overrides=overrides, **settings | parameters))


@pytest.mark.slow
def test_a_random_collate_resumes_exactly(tmp_path):
    class Noisy(line()):
        def collate(self, examples):
            batch = super().collate(examples)
            return {**batch, "x": batch["x"] + torch.rand(1) + np.random.rand() + random.random()}

        def loss(self, model, batch):
            return super().loss(model, batch) * random.random()

    whole = trainnb.train(attach(Noisy, tmp_path / "whole"))
    trainnb.train(attach(Noisy, tmp_path / "parts", max_steps=2))
    resumed = trainnb.train(attach(Noisy, tmp_path / "parts", {"loader_workers": 1}))
    assert_identical(resumed, whole)
    assert resumed.summary["eval"] == whole.summary["eval"]


@pytest.mark.slow
def test_a_recurrent_model_learns_and_resumes(tmp_path):
    class Recurrent(line()):
        def model(self):
            return torch.nn.LSTM(1, 4)

        def loss(self, model, batch):
            return (model(batch["x"][None])[0][0].sum(1, keepdim=True) - batch["y"]).square().sum()

    whole = trainnb.train(attach(Recurrent, tmp_path / "whole"))
    early = trainnb.train(attach(Recurrent, tmp_path / "parts", max_steps=2)).summary["eval"]
    assert_identical(trainnb.train(attach(Recurrent, tmp_path / "parts")), whole)
    assert whole.summary["eval"]["loss"] < early["loss"]


@pytest.mark.slow
def test_row_generators_draw_the_same_on_any_layout(tmp_path):
    class Noisy(line()):
        def collate(self, examples):
            pairs = zip(examples, self.row_generators(), strict=True)
            return super().collate([(x + rng.random(), y) for (x, y), rng in pairs])

    one = trainnb.train(attach(Noisy, tmp_path / "one", dropout=0))
    two = trainnb.train(attach(Noisy, tmp_path / "two", dropout=0, processes=2, micro_batch_size=2))
    assert_same_training(two, one)
    assert two.summary["eval"] == pytest.approx(one.summary["eval"], abs=1e-4)


@pytest.mark.slow
def test_an_evaluation_that_raises_loses_no_training(tmp_path):
    class Fragile(line()):
        def predict(self, model, batch):
            if not (tmp_path / "mended").exists():
                raise ValueError("no prediction")

    job = attach(Fragile, tmp_path / "run", {"checkpoints.monitor": "loss"}, checkpoint_every=0)
    with pytest.raises(trainnb.RunFailed, match="no prediction"):
        trainnb.train(job)
    run = trainnb.Run(job.run_dir)
    assert (run.status["step"], [path.name for path in run.checkpoints]) == (6, ["step-00000006"])
    before = read_lines(run.path / "metrics.jsonl")
    (tmp_path / "mended").touch()
    assert trainnb.train(job).summary["model_step"] == 6
    assert read_lines(run.path / "metrics.jsonl")[:-1] == before


@pytest.mark.slow
def test_an_unlabelled_test_split_is_found_before_training(tmp_path):
    class Unlabelled(line()):
        def data(self):
            return {**super().data(), "test": [(0.5, None), (0.7, None)]}

    class Accepting(Unlabelled):
        def collate(self, examples):
            known = torch.tensor([[y is not None] for _, y in examples])
            return {**super().collate([(x, y or 0.0) for x, y in examples]), "known": known}

        def targets(self, batch):
            return int(batch["known"].sum())

        def loss(self, model, batch):
            return ((model(batch["x"]) - batch["y"]) * batch["known"]).square().sum()

    with pytest.raises(trainnb.RunFailed, match=r"The split 'test' cannot be scored .* splits.test=\[\]"):
        trainnb.train(attach(Unlabelled, tmp_path / "run"))
    assert read_lines(tmp_path / "run/metrics.jsonl") == []
    run = trainnb.train(attach(Accepting, tmp_path / "run", {"zero_stage": 3}, processes=2))
    assert (run.summary["splits"], len(run.predictions)) == ({"test": {"examples": 2, "loss": None}}, 2)


@pytest.mark.slow
def test_a_peft_model_is_exported_merged(tmp_path, tiny_bert):
    from transformers import AutoModel

    ids = torch.tensor([[2, 7, 9, 3]])

    class Adapted(line()):
        def model(self):
            from peft import LoraConfig, get_peft_model

            return get_peft_model(AutoModel.from_pretrained(tiny_bert), LoraConfig(target_modules=["query", "value"]))

        def loss(self, model, batch):
            return model(input_ids=ids)[0][0, 0, 0] * len(batch["x"])

    run = trainnb.train(attach(Adapted, tmp_path / "run"))
    trained, first = run.summary["eval"]["loss"], AutoModel.from_pretrained(tiny_bert)(ids)[0][0, 0, 0].item()
    assert trained < first - 0.1
    for model in (AutoModel.from_pretrained(run.path / "model"), trainnb.load_model(run)):
        assert model(ids)[0][0, 0, 0].item() == pytest.approx(trained, abs=1e-4)
    assert (run.path / "model/adapter/adapter_model.safetensors").exists()


CELL = """
import json, sys, torch, trainnb
WIDTH, LOOKED_UP = 4, {}

class Line(trainnb.CustomTask):
    name, version = "line", 1
    def data(self):
        return {"train": [LOOKED_UP.setdefault(x, [float(x)]) for x in range(10) if str(x) not in {"a", "b", "c"}]}
    def model(self):
        return torch.nn.Linear(1, WIDTH)
    def collate(self, examples):
        return {"x": torch.tensor(examples)}
    def loss(self, model, batch):
        return model(batch["x"]).square().sum()

job = Line.attach(trainnb.preset("custom", run_dir=run_dir, max_steps=1, processes=1))
"""


@pytest.mark.slow
def test_edited_code_gets_a_warning_and_the_same_code_in_a_new_kernel_none(tmp_path, capfd):
    def job_of(cell):
        exec(cell, variables := {"__name__": "__main__", "run_dir": tmp_path / "run"})
        return variables["job"]

    trainnb.train(job_of(CELL))
    again = f"run_dir = {str(tmp_path / 'run')!r}\n# A comment\n{CELL}\ntrainnb.train(Line.attach(job))"
    said = subprocess.run([sys.executable, "-c", again], capture_output=True, text=True, check=True).stderr
    assert "already finished" in said and "has changed" not in said
    edited = job_of(CELL.replace("square", "abs").replace("= 4,", "= 5,"))
    (finding,) = (finding for finding in trainnb.check(edited).findings if finding.field == "task.version")
    assert finding.level == "warning" and "code has changed (WIDTH, Line.loss)" in finding.message
    trainnb.train(edited)
    assert finding.message in capfd.readouterr().err


def test_a_damaged_pickle_is_named_and_attaching_repairs_it(tmp_path):
    job = attach(task := line(), tmp_path / "run")
    os.truncate(job.task.code, 100)
    assert "is damaged. Attach the task again" in trainnb.check(job).errors[0].message
    assert not trainnb.check(task.attach(job)).errors


@pytest.mark.slow
@pytest.mark.parametrize("request_", ["SIGTERM", "cancelled"])
def test_a_request_to_stop_ends_a_worker_that_is_stuck(tmp_path, monkeypatch, request_):
    class Stuck(line()):
        calls = 0

        def loss(self, model, batch):
            self.calls += 1
            if self.calls == 4 and request_ == "SIGTERM":
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(3600)
            if self.calls == 4:
                trainnb.Run(self.job.run_dir).cancel()
                ctypes.PyDLL(None).sleep(3600)  # With the GIL held, so no thread of the worker can act.
            return super().loss(model, batch)

    monkeypatch.setattr(supervise, "STOP_SECONDS", 0.6)
    with pytest.raises(trainnb.RunStopped, match=f"stopped at update 2 .{request_}"):
        trainnb.train(attach(Stuck, tmp_path / "run", checkpoint_every=2))
    assert "did not stop when asked" in (tmp_path / "run/logs/events.log").read_text()


@pytest.mark.slow
def test_a_slow_evaluation_is_waited_for_when_much_training_would_be_lost(tmp_path, monkeypatch):
    class Slow(line()):
        def loss(self, model, batch):
            if model.training:
                time.sleep(0.1)
            else:
                trainnb.Run(self.job.run_dir).cancel()
                time.sleep(4)  # Over five times any pause so far.
            return super().loss(model, batch)

    monkeypatch.setattr(supervise, "STOP_SECONDS", 1)
    with pytest.raises(trainnb.RunStopped, match="stopped at update 60 "):
        trainnb.train(attach(Slow, tmp_path / "run", max_steps=61, eval_every=60, checkpoint_every=0))


@pytest.mark.slow
def test_failed_reads_of_the_run_directory_end_no_run(tmp_path):
    """Every other read fails, in the kernel and in the workers."""

    def make_flaky(failed):
        read = Path.read_bytes

        def flaky(path):
            if path.is_relative_to(tmp_path / "run") and path.name != "checksums.json":
                if failed.setdefault(path, 0) % 2 == 0:
                    failed[path] += 1
                    raise OSError(random.Random(failed[path]).choice([errno.ESTALE, errno.EIO]), "injected")
                failed[path] += 1
            return read(path)

        return flaky

    class Flaky(line()):
        def data(self):
            if "RANK" in os.environ:
                Path.read_bytes = make_flaky({})
            return super().data()

    with pytest.MonkeyPatch.context() as patch:
        from trainnb.rundir.files import RunDir
        from trainnb.rundir.lock import exclusive
        from trainnb.training.runtime.watchdog import Watchdog

        patch.setattr(Path, "read_bytes", make_flaky(failed := {}))
        with exclusive(run := RunDir(tmp_path / "run")):
            failed.clear()
            assert not Watchdog(run).launcher_is_gone() and failed[run.heartbeat] >= 2
        job = attach(Flaky, run.path, processes=2, checkpoint_every=2)
        assert trainnb.train(job).summary["steps"] == 6


@pytest.mark.slow
def test_only_the_first_rank_polls_the_run_directory(tmp_path):
    class Counting(line()):
        touches = None

        def loss(self, model, batch):
            if self.touches is None:
                self.touches, folder = [], self.job.run_dir
                sys.addaudithook(lambda event, args: folder in str(args[:1]) and self.touches.append(event))
            if model.training:
                time.sleep(0.1)
                (tmp_path / f"touches-{os.environ['RANK']}").write_text(json.dumps(len(self.touches)))
            return super().loss(model, batch)

    trainnb.train(attach(Counting, tmp_path / "run", processes=2, max_steps=65, checkpoint_every=0))
    first, second = (json.loads((tmp_path / f"touches-{rank}").read_text()) for rank in (0, 1))
    assert 0 < 8 * second < first
