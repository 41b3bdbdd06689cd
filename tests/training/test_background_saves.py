"""A checkpoint is written while training goes on, appears only when it is whole, and is read once by all workers."""

import io
import os
import signal
import threading
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_identical, assert_same_training, slow, wait_for
from safetensors.torch import load_file
from torch import nn

import trainnb
from trainnb.rundir.checkpoints import list_checkpoints
from trainnb.rundir.files import RunDir
from trainnb.training.checkpoint import files, manager, writer
from trainnb.training.engines.ddp import TorchEngine
from trainnb.training.runtime.devices import select_device
from trainnb.training.runtime.distributed import DistContext
from trainnb.training.state import TrainState


@pytest.fixture
def disk(monkeypatch):
    """Nothing is written until this event is set."""
    ready, begin = threading.Event(), writer._FileSequence.begin
    monkeypatch.setattr(writer._FileSequence, "begin", lambda *given: ready.wait(60) and begin(*given))
    yield ready
    ready.set()


@pytest.fixture
def copies(monkeypatch):
    """The blocks that were taken for copies. Blocks and pieces are tiny, so that a tensor spans several."""
    taken, new_block = [], writer._new_block
    monkeypatch.setattr(writer, "_PIECE_BYTES", 48)
    monkeypatch.setattr(writer, "_BLOCK_BYTES", 128)
    monkeypatch.setattr(writer, "_new_block", lambda **options: taken.append(1) or new_block(**options))
    return taken


def make_saver(folder, preset="tnews", model=lambda: nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 3))):
    job, run = trainnb.preset(preset, overrides={"checkpoints.keep_last": 1}), RunDir(folder)
    run.checkpoints.mkdir()
    for path in (run.metrics, run.config, run.data):
        path.touch()
    task = SimpleNamespace(build_model=model, before_building=lambda: None, blocks=lambda model: [], optimizer=None)
    engine = TorchEngine(task, job, select_device("cpu", 0), lambda _, shape: torch.ones(shape))
    engine.create_moments()
    return manager.CheckpointManager(run, job, engine, DistContext(), lambda: None)


def update(saver):
    sum(parameter.sum() for parameter in saver.engine.model.parameters()).backward()
    saver.before_update()
    saver.engine.step(0.1)
    assert all(parameter.ne(1).all() for parameter in saver.engine.model.parameters())


def assert_saved_as_at_the_start(saver):
    saver.wait()
    (checkpoint,) = list_checkpoints(saver.run.checkpoints)
    assert checkpoint.damage() is None and saver.run.read_status()["checkpoint"] == checkpoint.path.name
    for kind, value in (("model", 1), ("optimizer", 0)):
        tensors = {name: tensor for path in checkpoint.files(kind) for name, tensor in load_file(path).items()}
        assert tensors.keys() >= saver.engine.parameters.keys()
        assert all(tensors[name].eq(value).all() for name in saver.engine.parameters)
    return checkpoint


def test_the_next_update_does_not_leak_into_a_checkpoint(tmp_path, disk, copies, monkeypatch):
    monkeypatch.setattr(files, "plan_files", partial(files.plan_files, limit=300))
    saver = make_saver(tmp_path)
    saver.save(state := TrainState(step=1), None, resumable=True)
    assert not copies
    update(saver)
    state.best_scores.append(0.5)
    assert copies and not list_checkpoints(saver.run.checkpoints) and not saver.run.read_status().get("checkpoint")
    disk.set()
    wait_for(lambda: list_checkpoints(saver.run.checkpoints), timeout=60)  # With no further call from the trainer.
    checkpoint = assert_saved_as_at_the_start(saver)
    assert checkpoint.state["progress"]["best_scores"] == []
    assert len(checkpoint.files("model")) == 2 and (checkpoint.path / "model.safetensors.index.json").exists()


def test_nor_does_what_a_forward_pass_changes(tmp_path, disk):
    saver = make_saver(tmp_path, "custom", lambda: nn.Sequential(nn.Embedding(2, 4, max_norm=1), nn.BatchNorm1d(4)))
    saver.save(TrainState(step=1), None, resumable=True)
    saver.engine.model(torch.arange(2))
    update(saver)
    disk.set()
    saved = load_file(assert_saved_as_at_the_start(saver).path / "model.safetensors")
    assert saved["1.running_mean"].eq(0).all() and saved["1.num_batches_tracked"] == 0


@pytest.mark.parametrize("preset", ["tnews", "custom"])
@pytest.mark.parametrize("reason", ["nothing overlaps", "no room"])
def test_a_save_streams_without_a_copy(tmp_path, disk, copies, monkeypatch, preset, reason):
    if reason == "no room":
        monkeypatch.setattr(writer, "free_memory", lambda: 100)
    saver = make_saver(tmp_path, preset)
    threading.Timer(0.05, disk.set).start()
    saver.save(TrainState(step=1), None, resumable=True, overlap=reason == "no room")
    assert reason == "no room" or list_checkpoints(saver.run.checkpoints)
    update(saver)
    assert_saved_as_at_the_start(saver)
    assert not copies


def test_an_old_checkpoint_is_kept_until_the_new_one_is_on_disk(tmp_path, monkeypatch):
    saver, reached, flushed = make_saver(tmp_path), threading.Event(), threading.Event()
    saver.save(TrainState(step=1), None, resumable=True)
    saver.wait()
    monkeypatch.setattr(manager, "flush_to_disk", lambda path: (reached.set(), flushed.wait(60)))
    saver.save(TrainState(step=2), None, resumable=True)
    assert reached.wait(60) and [item.step for item in list_checkpoints(saver.run.checkpoints)] == [2, 1]
    flushed.set()
    assert assert_saved_as_at_the_start(saver).step == 2


def test_a_write_error_ends_training_at_an_update(tmp_path, disk):
    saver = make_saver(tmp_path)
    disk.set()
    saver.save(TrainState(step=1), None, resumable=True)
    saver.wait()
    disk.clear()
    saver.save(TrainState(step=2), None, resumable=True)
    (saver.run.checkpoints / ".step-00000002.partial/optimizer-exp_avg.safetensors").mkdir()
    disk.set()
    with pytest.raises(trainnb.TrainnbError, match="Cannot write the checkpoint step-00000002 .* are unharmed"):
        wait_for(saver.before_update, timeout=60)
    saver.salvage()
    assert [path.name for path in saver.run.checkpoints.iterdir()] == ["step-00000001"]


def watched_job(run_dir, **parameters):
    """A task's code runs in the workers. This one counts their reads, and stages the event that a file names."""

    class Watched(trainnb.CustomTask):
        name, version = "watched", 1

        def data(self):
            return {"train": [(x / 20, 3 * x / 20) for x in range(20)]}

        def model(self):
            if "RANK" in os.environ and not hasattr(files, "open"):
                self.count_reads()
                self.stage()
            return nn.Sequential(nn.Linear(1, 101), nn.Tanh(), nn.Linear(101, 99), nn.Tanh(), nn.Linear(99, 1))

        def count_reads(self):
            log = Path(f"{self.job.run_dir}.read-{os.environ['RANK']}")

            class Counted(io.FileIO):
                def readinto(self, buffer):
                    with open(log, "a") as file:
                        print(count := super().readinto(buffer), file=file)
                    return count

            files.open = lambda path, mode, buffering: Counted(path)

        def stage(self):
            event, write, commit = self.event(), writer._HashedFile.write, manager.commit

            def write_slowly(file, content):
                if (
                    "step-00000004" in str(file.path)
                    and file.size
                    and os.environ["RANK"] == str(self.job.processes - 1)
                ):
                    if event == "killed while writing":
                        os.kill(os.getpid(), signal.SIGKILL)
                    while event == "an error" and not Path(f"{self.job.run_dir}.raised").exists():
                        time.sleep(0.01)
                    time.sleep(0.02 * (event == "an error"))
                write(file, content)

            def commit_or_die(root, name, state):
                if name == "step-00000004" and event == "killed before the commit":
                    os.kill(os.getpid(), signal.SIGKILL)
                return commit(root, name, state)

            writer._HashedFile.write, manager.commit = write_slowly, commit_or_die

        def event(self):
            path = Path(f"{self.job.run_dir}.event")
            return path.read_text() if path.exists() else None

        def collate(self, examples):
            return dict(zip("xy", torch.tensor(examples).split(1, dim=1), strict=True))

        def loss(self, model, batch):
            if self.event() == "an error" and any(Path(self.job.run_dir).glob("checkpoints/.step-00000004*")):
                Path(f"{self.job.run_dir}.raised").touch()
                raise ValueError("staged")
            return (model(batch["x"].to(model[0].weight.dtype)).float() - batch["y"]).square().sum()

    settings = dict(global_batch_size=6, max_steps=7, learning_rate=0.01, processes=1, eval_every=0, checkpoint_every=2)
    overrides = {"schedule": {"decay": "none", "warmup_steps": 1}, "device": "cpu", "final_evaluation": False}
    return Watched.attach(trainnb.preset("custom", run_dir=run_dir, overrides=overrides, **settings | parameters))


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return trainnb.train(watched_job(tmp_path_factory.mktemp("whole") / "run"))


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.system(reason="eight more workers"))])
def test_a_save_that_is_cut_short_loses_nothing(processes, reference, tmp_path):
    job, event = watched_job(tmp_path / "run", processes=processes), tmp_path / "run.event"
    for what, said, newest in [
        ("killed while writing", "SIGKILL", 2),
        ("killed before the commit", "SIGKILL", 2),
        ("an error", "staged", 4),  # The save that was on its way is ended first.
    ]:
        event.write_text(what)
        with pytest.raises(trainnb.RunFailed, match=said):
            trainnb.train(job)
        run = trainnb.Run(job.run_dir)
        assert run.checkpoints[0].name == run.status["checkpoint"] == f"step-{newest:08d}"
    event.unlink()
    (assert_identical if processes == 1 else assert_same_training)(trainnb.train(job), reference)


SHARDED = pytest.mark.system(reason="each layout starts DeepSpeed")


@pytest.mark.parametrize(
    "layout",
    [
        slow({"processes": 2}, id="ddp"),
        pytest.param({"processes": 3, "zero_stage": 2}, id="zero-2", marks=SHARDED),
        pytest.param({"processes": 2, "zero_stage": 3, "precision": "bf16"}, id="zero-3-bf16", marks=SHARDED),
    ],
)
def test_on_a_resume_a_worker_reads_its_share(layout, reference, tmp_path):
    precision = {"precision": layout.get("precision", "fp32")}
    begun = trainnb.train(watched_job(tmp_path / "run", max_steps=2, **precision))
    size = sum(
        tensor.nbytes for path in begun.checkpoints[0].glob("*.safetensors") for tensor in load_file(path).values()
    )
    run = trainnb.train(watched_job(tmp_path / "run", **layout))
    read = [sum(map(int, path.read_text().split())) for path in tmp_path.glob("run.read-*")]
    assert (len(read), sum(read)) == (layout["processes"], size)
    assert max(read) < 1.02 * size / layout["processes"]
    if "precision" not in layout:
        assert_same_training(run, reference)
