"""The planner's dry run, against real workers that train on real rows."""

import json
import subprocess
import sys
from contextlib import nullcontext
from datetime import timedelta
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import trainnb
from trainnb.checks import dry_run as planner_side
from trainnb.training.dry_run.tally import Tally
from trainnb.training.dry_run.update import dry_run

pytestmark = pytest.mark.slow
ROWS, TOKENS = 16, 64
LAYOUTS = {
    "replicas": {},
    "fsdp": {"parallel.fsdp": True, "precision": "bf16", "activation_checkpointing": True},
    "tensor": {"parallel.tensor": 2, "dropout": 0.1},
    "pipeline": {"parallel.pipeline": 2},
    "context": {"parallel.context": 2, "parallel.fsdp": True},
}


def llama(changes=None, **parameters):
    sizes = {"task.max_length": TOKENS, "global_batch_size": ROWS, "micro_batch_size": 2}
    return trainnb.preset("gpt-tiny", overrides=sizes | (changes or {}), processes=2, device="cpu", **parameters)


def real_update(job, folder, context):
    """The peak of this worker's first update, optimizer included, and the bytes that it sent."""
    from trainnb.training.batches import StepDataset
    from trainnb.training.engines.base import Pass
    from trainnb.training.runtime.devices import select_device
    from trainnb.training.setup import _make_engine, make_phases

    (phase,), tally = make_phases(job, folder, 2), Tally()
    passes = [Pass(one.batch.inputs, [1e-3]) for one in StepDataset(phase, context)[1]]
    transfer, sizes = dist.batch_isend_irecv, []

    def noted(operations):
        sizes.extend(one.tensor.nbytes for one in operations if one.op is dist.isend)
        return transfer(operations)

    with tally.counting(), patch.object(dist, "batch_isend_irecv", noted):
        engine = _make_engine(None, phase, select_device("cpu", 0), phase.task.initial_weight, context)
        engine.create_moments()
        tally.peak, before = tally.held, tally.sent.total()
        engine.accumulate(phase.task, passes, lambda part: nullcontext(), lambda: None)
        engine.step(1e-3)
    return {"peak_bytes": tally.peak, "sent_bytes": tally.sent.total() - before + sum(sizes)}


def real_worker(rank, folder):
    from trainnb.training.runtime.distributed import DistContext

    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(minutes=5), 2, rank)
    jobs = {name: llama(changes) for name, changes in LAYOUTS.items()}
    found = {name: real_update(job, folder, DistContext(rank, 2, parallel=job.parallel)) for name, job in jobs.items()}
    (folder / f"{rank}.json").write_text(json.dumps(found))
    dist.barrier()


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    torch.multiprocessing.spawn(real_worker, (folder,), nprocs=2)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_dry_run_finds_what_real_workers_hold_and_send(name, real):
    check = trainnb.check(llama(LAYOUTS[name]))
    sizes = {"rows": 2, "length": TOKENS, "count": check.plan.accumulation_steps}
    found = dry_run(check.job, check.config, workers=2, accelerator=False, **sizes)
    assert found["sent_bytes"] == max(worker[name]["sent_bytes"] for worker in real)
    slack = 0.1 if name in ("fsdp", "context") else 0.03  # gloo's threads let go of a message when they get to it.
    assert found["peak_bytes"] == pytest.approx(max(worker[name]["peak_bytes"] for worker in real), rel=slack)


def test_lora_adapts_a_base_that_comes_from_a_run():
    sizes, config = dict(workers=2, rows=2, length=TOKENS, count=1, accelerator=False), trainnb.check(llama()).config
    adapted, whole = (dry_run(job, config, **sizes) for job in (llama({"lora.rank": 4}), llama()))
    assert 0 < adapted["sent_bytes"] < whole["sent_bytes"] / 10


def test_the_tally_agrees_with_the_allocator():
    def update():
        model = torch.nn.Sequential(torch.nn.Linear(64, 512), torch.nn.GELU(), torch.nn.Linear(512, 64))
        model(torch.ones(300, 64)).square().sum().backward()

    with torch.profiler.profile(profile_memory=True) as profile:
        update()
    changes = [event.nbytes() for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    with (tally := Tally()).counting():
        update()
    assert tally.peak == pytest.approx(torch.tensor(changes).cumsum(0).max().item(), rel=0.01)


@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        ("qwen3-8b-sft", {"lora.rank": 8, "parallel.fsdp": True}),
        ("qwen3-8b-sft", {"parallel.pipeline": 2, "parallel.tensor": 2, "precision": "fp16"}),
        ("tnews-3.9b", {"parallel.tensor": 2, "parallel.fsdp": True}),
        ("bert-1.5b-gaudi", {"parallel.fsdp": True, "later_phases": []}),
        ("whisper-large-v3-ascend", {"parallel.pipeline": 2, "parallel.context": 2}),
    ],
)
def test_each_task_runs_without_its_weights_or_data(preset, changes, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    plain = {"zero_stage": "off", "deepspeed.offload_optimizer": False, "deepspeed.offload_parameters": False}
    job = trainnb.change(trainnb.preset(preset), plain | changes)
    config = job.architecture | dict.fromkeys(
        {"num_hidden_layers", "encoder_layers", "decoder_layers"} & {*job.architecture}, 2
    )
    one, two = (dry_run(job, config, workers=8, rows=rows, length=None, count=1, accelerator=True) for rows in (8, 16))
    assert two["peak_bytes"] > one["peak_bytes"] and one["sent_bytes"] > 0


@pytest.mark.parametrize("preset", ["tnews", "tagging"])
@pytest.mark.parametrize("family", ["roberta", "distilbert", "llama"])
def test_plain_replicas_of_any_encoder_send_their_gradients_once(preset, family):
    job = trainnb.preset(preset)
    config = {"model_type": family, "hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    one, three = (dry_run(job, config, workers=2, rows=2, length=9, count=count, accelerator=False) for count in (1, 3))
    assert 0 < one["sent_bytes"] == three["sent_bytes"] < one["peak_bytes"] / 4


def test_only_showing_a_check_starts_the_process_and_only_once(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINNB_CACHE", str(tmp_path))
    made = tmp_path / "layout-dry-run"
    assert "by arithmetic" in trainnb.edit(llama())._repr_html_() and trainnb.check(llama()).layouts
    assert not made.exists()
    program = "import sys, trainnb; print(trainnb.check(trainnb.load_job(sys.argv[1])), 'torch' in sys.modules)"
    trainnb.save_job(llama(), tmp_path / "job.yaml")
    shown = subprocess.check_output([sys.executable, "-c", program, tmp_path / "job.yaml"], text=True)
    assert "the recommended layout held" in shown and shown.split()[-1] == "False"
    monkeypatch.setattr(planner_side, "PATIENCE_SECONDS", 0)
    again = trainnb.check(llama(learning_rate=0.5)).as_dict()
    assert again["dry_run"]["sent_bytes"] == pytest.approx(again["layouts"][0]["sent_bytes"], rel=0.01)


def test_a_failure_is_said_and_leaves_the_arithmetic(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINNB_CACHE", str(tmp_path))
    check = trainnb.check(llama())
    with monkeypatch.context() as impatient:
        impatient.setattr(planner_side, "PATIENCE_SECONDS", 0)
        assert "failed, so the recommended layout's figures are arithmetic alone: it took more than 0" in repr(check)
    assert check.as_dict()["dry_run"]["memory_bytes"] is None and check.layouts[0].memory_bytes > 0
    assert check.errors == [] and not list(tmp_path.glob("layout-dry-run/*/result.json"))


def test_a_pass_that_reads_values_is_named_as_the_cause():
    config = {"model_type": "longformer", "hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    sizes = {"workers": 2, "rows": 1, "length": 8, "count": 1, "accelerator": False}
    with pytest.raises(trainnb.TrainnbError, match="depends on its tensors' values"):
        planner_side.measure_update(trainnb.preset("tnews"), config, **sizes)
