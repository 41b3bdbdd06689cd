"""An update waits neither for the device nor for the other workers' votes."""

import os
from types import SimpleNamespace

import pytest
import torch

import trainnb
from trainnb.training.backlog import Backlog
from trainnb.training.metrics.timing import Clock
from trainnb.training.runtime.distributed import DistContext
from trainnb.training.state import TrainState
from trainnb.training.update import Update

# Each rank writes down its updates, the values that they read, and its small collectives.
SITECUSTOMIZE = """
import os, sys
if "trainnb.training.worker" in sys.orig_argv:
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode
    from trainnb.training import trainer
    from trainnb.training.engines import ddp
    from trainnb.training.runtime.distributed import DistContext

    def note(event):
        with open(os.path.join(os.path.dirname(__file__), os.environ["RANK"]), "a") as file:
            print(event, file=file)

    def start_all_reduce(self, values, real=DistContext.start_all_reduce):
        note("send")
        sums = real(self, values)
        return lambda: note("wait") or sums()

    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten._local_scalar_dense.default:
                note("read")
            return function(*args, **(kwargs or {}))

    def queue_update(phase, step, *arguments, real=trainer.queue_update, **options):
        note("update")
        with Reads():
            if step == 8:
                torch.ones(()).item()
            return real(phase, step, *arguments, **options)

    DistContext.start_all_reduce, trainer.queue_update = start_all_reduce, queue_update
    trainer.SLOW_UPDATE_SECONDS = 1e9  # However busy the machine is.
    ddp.FREE_TO_READ = ()  # The CPU stands in for a GPU.
"""


@pytest.mark.slow
def test_one_ballot_an_update_travels_while_the_update_before_computes(tiny_job, tmp_path, monkeypatch):
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(SITECUSTOMIZE)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    trainnb.train(tiny_job(tmp_path / "run", processes=2, eval_every=0, checkpoint_every=0, micro_batch_size=2))
    for rank in "01":
        after_update = [part.split() for part in (site / rank).read_text().split("update")]
        assert after_update[3:8] == [["wait", "send"]] * 5
        assert after_update[8] == ["read", "wait", "send"]  # The planted one.


class SlowDevice:
    """Stands in for `torch.cuda`. Update n ends at n squared seconds, and the host has waited for `waited_until`."""

    def __init__(self):
        self.now = self.waited_until = 0

    def Event(self, enable_timing):
        at = self.now
        return SimpleNamespace(
            at=at,
            record=lambda: None,
            synchronize=lambda: setattr(self, "waited_until", at),
            elapsed_time=lambda end: 1000 * (end.at - at),
        )


def test_the_device_always_has_an_update_queued_and_its_own_times_are_logged():
    device, lines, job = SlowDevice(), [], trainnb.preset("tnews", log_every=1)
    phase = SimpleNamespace(logs=lambda step: True, job=job, task=SimpleNamespace(loss_weights={"loss": 1.0}), end=5)
    backlog = Backlog(TrainState(), DistContext(), SimpleNamespace(log=lines.append, status={}), Clock(device))
    for step in range(1, 6):
        device.now = step**2
        backlog.add(Update(phase, {"step": step, "samples": 1, "tokens": 1}, (torch.tensor([step]), torch.ones(()))))
        backlog.log(backlog.read())
        assert device.waited_until == (step - 1) ** 2
    backlog.flush()
    assert [(line["loss"], line["step_seconds"]) for line in lines] == [(1, 1), (2, 3), (3, 5), (4, 7), (5, 9)]
