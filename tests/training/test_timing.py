"""Where the time of a real run goes, and what happens when one runs out of memory."""

import json
import os
from types import SimpleNamespace

import pytest
import torch
from helpers import REPOSITORY, assert_same_training, command, read_lines, updates
from torch.utils.flop_counter import FlopCounterMode

import trainnb
from trainnb.rundir.files import RunDir
from trainnb.training.metrics import timing
from trainnb.training.metrics.flops import FlopCounter
from trainnb.training.runtime.devices import select_device
from trainnb.training.runtime.distributed import DistContext

# Rank 1 dawdles over its forward pass, and a pass of more than ROWS rows asks the allocator for an exabyte.
SITECUSTOMIZE = """
import os, sys, time
if "trainnb.training.worker" in sys.orig_argv:
    import torch
    from trainnb.tasks.classify.task import Classify

    def loss(self, model, inputs, stock=Classify.loss):
        time.sleep(0.3 * int(os.environ.get("RANK", 0)))
        if len(inputs["labels"]) > int(os.environ.get("ROWS", 99)):
            torch.empty(2**60, dtype=torch.uint8)
        return stock(self, model, inputs)

    Classify.loss = loss
"""


@pytest.fixture(scope="module", autouse=True)
def _hindered(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text(SITECUSTOMIZE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        yield


@pytest.fixture(scope="module")
def run(tiny_job, tmp_path_factory):
    return trainnb.train(tiny_job(tmp_path_factory.mktemp("timed") / "run", {"trace_steps": [4, 5]}, processes=2))


@pytest.mark.slow
def test_the_report_of_a_run(run):
    report, logged = trainnb.throughput(run, "3:10"), updates(run)[2:]
    seconds, parts = sum(record["step_seconds"] for record in logged), report.breakdown
    assert (report.format, report.steps, report.devices, report.failure) == ("trainnb", 8, 2, None)
    assert report.samples_per_second == pytest.approx(run.summary["samples_per_second"])
    assert report.tokens_per_second == pytest.approx(sum(record["tokens"] for record in logged) / seconds)
    assert {"data", "forward", "backward", "optimizer", "evaluation", "checkpoint"} <= set(parts.seconds)
    assert (parts.updates, parts.slowest_rank) == (8, 1)
    assert parts.seconds["forward"] > 8 * 0.3 / 2 and parts.device_hours * 3600 > 2 * sum(parts.seconds.values())
    assert 0 < parts.utilisation < 1 and parts.peak_source == "measured" and parts.peak_host_bytes > 2**27
    assert {**run.summary["timing"], "advice": parts.advice} == report.as_dict()["breakdown"]


@pytest.mark.slow
def test_the_trace_holds_the_chosen_updates(run):
    for rank in (0, 1):
        events = json.loads(RunDir(run.path).trace(rank).read_text())["traceEvents"]
        assert sum(event.get("name") == "optimizer" for event in events) == 2


@pytest.mark.slow
def test_the_recipe(run, tmp_path):
    recipe, output = REPOSITORY / "recipes/throughput.ipynb", tmp_path / "report.ipynb"
    command("papermill", recipe, output, "-p", "source", run.path, "-p", "steps", "3:10", check=True)
    shown = [
        item["data"]
        for cell in json.loads(output.read_text())["cells"]
        for item in cell.get("outputs", ())
        if "data" in item
    ]
    assert "Slowest rank" in "".join(shown[0]["text/html"])
    assert sum("image/png" in data for data in shown) == 1
    assert "model-written sample" in repr(trainnb.throughput(None))


@pytest.mark.slow
def test_running_out_of_memory_is_diagnosed_and_auto_goes_on(run, tiny_job, tmp_path, monkeypatch):
    monkeypatch.setenv("ROWS", "6")
    with pytest.raises(trainnb.RunFailed):
        trainnb.train(tiny_job(tmp_path / "run"))
    failure = json.loads(command("trainnb", "status", tmp_path / "run", "--json").stdout)["failure"]
    with open(failure["file"]) as log:
        assert failure["kind"] == "out_of_memory" and "allocate" in log.readlines()[failure["line"] - 1]

    fixed = trainnb.train(tiny_job(tmp_path / "run", micro_batch_size="auto"))
    attempts = read_lines(RunDir(fixed.path).environment)
    assert [attempt["plan"]["micro_batch_size"] for attempt in attempts] == [12, 12, 6]
    assert_same_training(fixed, run)


def test_flops_equal_those_of_torch_s_counter(tiny_bert):
    from transformers import AutoModel

    model, ids = AutoModel.from_pretrained(tiny_bert, attn_implementation="eager"), torch.full((3, 11), 5)
    with FlopCounterMode(display=False) as theirs:
        model(ids).pooler_output.sum().backward()
    for attention in ("eager", "sdpa"):
        with FlopCounter() as ours:
            AutoModel.from_pretrained(tiny_bert, attn_implementation=attention)(ids)
        assert ours.flops == theirs.get_total_flops()


def test_an_accelerator_is_never_waited_for():
    """A stand-in for a device that runs behind the host. Its events can be asked, but not waited for."""
    device = SimpleNamespace(queued=0, done=0)

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.at = device.queued

        def query(self):
            return self.at <= device.done

        def elapsed_time(self, end):
            assert end.query()
            return 1000 * (end.at - self.at)

    clock = timing.Clock(SimpleNamespace(Event=Event))
    for name, seconds in (("forward", 2), ("backward", 5)):
        start = clock.mark()
        device.queued += seconds
        clock.add(name, start, clock.mark())
    assert not clock.seconds
    for device.done, expected in ((3, {"forward": 2}), (7, {"forward": 2, "backward": 5})):
        clock.settle()
        assert clock.seconds == expected


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_timing_on_cuda(tmp_path):
    (run := RunDir(tmp_path)).logs.mkdir()
    timer = timing.Timer(trainnb.preset("tnews"), run, DistContext(), select_device("cuda", 0), 0)
    square = torch.ones(2048, 2048, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        for step in range(1, 9):
            with timer.part("forward"):
                square @ square
            timer.step_done(step, 1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    report = timer.report()["timing"]
    assert report["seconds"]["forward"] > 0 and report["peak_device_bytes"] >= 2 * square.nbytes
