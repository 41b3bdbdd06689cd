"""The engines in fp16 and bf16, in this process. A job refuses fp16 on a CPU, but the arithmetic is a GPU's."""

import math
import os
import sys
import warnings
from datetime import timedelta
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from helpers import losses, updates
from torch import nn

import trainnb
from trainnb.config.deepspeed.export import deepspeed_config
from trainnb.config.deepspeed.read import read_deepspeed
from trainnb.config.plan import Layout, make_plan
from trainnb.training.engines.ddp import TorchEngine
from trainnb.training.engines.mesh import MeshEngine
from trainnb.training.metrics.flops import FlopCounter
from trainnb.training.runtime.devices import select_device
from trainnb.training.runtime.distributed import init_distributed

pytestmark = pytest.mark.slow  # Importing DeepSpeed takes seconds.
OFFLOAD = {"deepspeed.offload_optimizer": True}
LAYOUTS = [("off", {}), (0, {}), (1, {}), (2, {}), (3, {}), (2, OFFLOAD), (3, OFFLOAD)]
LAYOUTS += [("off", {"parallel.fsdp": True})]
TASK = SimpleNamespace(
    build_model=lambda: nn.Linear(4, 1, bias=False),
    before_building=lambda: None,
    blocks=lambda model: [],
    optimizer=None,
)


@pytest.fixture(scope="module")
def dist():
    """One worker, on a CPU that DeepSpeed takes to have fp16."""
    with patch.dict(os.environ, DS_ACCELERATOR="cpu", RANK="0", LOCAL_RANK="0", WORLD_SIZE="1"):
        from deepspeed.accelerator import get_accelerator

        with patch.object(get_accelerator(), "is_fp16_supported", lambda: True):
            yield init_distributed(0, 1, "gloo", timedelta(minutes=1))
        torch.distributed.destroy_process_group()
        sys.modules["deepspeed.comm.comm"].cdb = sys.modules["deepspeed.utils.groups"]._WORLD_GROUP = None


@pytest.fixture
def make_engine(dist, monkeypatch):
    from trainnb.training.engines.zero import DeepSpeedEngine, ZeroEngine

    monkeypatch.setattr(nn.functional, "linear", nn.functional.linear)  # Stage 3 replaces it for good.

    def make(stage, changes, precision="fp16", passes=1):
        changes = {"optimizer.max_grad_norm": None, **changes}
        sizes = {"global_batch_size": passes, "micro_batch_size": 1}
        job = trainnb.change(trainnb.preset("custom"), changes, zero_stage=stage, precision=precision, **sizes)
        common = TASK, job, select_device("cpu", 0), lambda _, shape: torch.ones(shape)
        if job.parallel.used:
            engine = MeshEngine(*common, dist)
        elif stage == "off":
            engine = TorchEngine(*common)
        else:
            config = deepspeed_config(job, make_plan(job, Layout()), 4)
            engine = (ZeroEngine if stage else DeepSpeedEngine)(*common, dist, config)
        engine.create_moments()
        return engine

    return make


def loss(model, inputs):
    return model(inputs["x"].to(model.weight.dtype)).float().sum()


def update(engine, *gradients):
    """One micro-batch for each of `gradients`, which it gives to all four weights. So the norm is twice their sum."""
    for number, gradient in enumerate(gradients, 1):
        with engine.accumulating(last=number == len(gradients)):
            engine.backward(engine.forward(loss, {"x": torch.full((1, 4), gradient)}))
    return engine.step(0.01).item()


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize(("stage", "changes"), LAYOUTS)
def test_an_overflow_skips_the_update_and_halves_the_scale(make_engine, stage, changes, passes):
    engine = make_engine(stage, {"loss_scale.initial_power": 17, **changes}, passes=passes)
    gradients = [0.25 / passes] * passes
    for scale in (2**16, 2**15):
        assert not math.isfinite(update(engine, *gradients))
        assert (engine.loss_scale, engine.optimizer_steps) == ((scale, 0), 0)
        assert engine.get_full_tensor("weight").eq(1).all() and not engine.get_full_tensor("weight", "exp_avg").any()
    assert update(engine, *gradients) == pytest.approx(0.5)
    assert (engine.loss_scale, engine.optimizer_steps) == ((2**15, 1), 1)
    assert engine.get_full_tensor("weight").lt(1).all()


@pytest.mark.parametrize("limit", [None, 0.4])
@pytest.mark.parametrize(("stage", "changes"), LAYOUTS)
def test_norms_and_gradients_are_true_while_the_scale_grows(make_engine, stage, changes, limit):
    scaling = {"loss_scale.initial_power": 4, "loss_scale.growth_interval": 2, "optimizer.max_grad_norm": limit}
    engine = make_engine(stage, scaling | changes)
    assert [update(engine, 0.25) for _ in range(6)] == pytest.approx([0.5] * 6)
    assert engine.loss_scale[0] >= 2**6
    mean = engine.get_full_tensor("weight", "exp_avg") / (1 - 0.9**6)
    assert mean.flatten().tolist() == pytest.approx([0.2 if limit else 0.25] * 4, rel=1e-4)


@pytest.mark.parametrize(("stage", "changes"), LAYOUTS)
def test_a_restored_scale_goes_on_as_it_would_have(make_engine, stage, changes):
    def states(engine, gradients):
        return [(update(engine, gradient), engine.loss_scale)[1] for gradient in gradients]

    changes = {"loss_scale.initial_power": 8, "loss_scale.growth_interval": 3, **changes}
    gradients = [1.0, 1e4, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0]
    whole = states(make_engine(stage, changes), gradients)
    assert whole[1][0] == 2**7 and whole[-1][0] == 2**9
    for done in (2, 4, 7):
        resumed = make_engine(stage, changes)
        resumed.loss_scale = whole[done - 1]
        assert states(resumed, gradients[done:]) == whole[done:]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(("stage", "changes"), [*LAYOUTS, (1, OFFLOAD)])
def test_micro_batches_add_up_in_fp32(make_engine, stage, changes, precision):
    """Each small gradient is half of the first one's last digit, so a sum in half precision would stay at 1."""
    small = torch.finfo({"bf16": torch.bfloat16, "fp16": torch.float16}[precision]).eps / 2
    engine = make_engine(stage, {"loss_scale.initial_power": 4, **changes}, precision, passes=5)
    for _ in range(2):
        assert update(engine, 1.0, *[small] * 4) == pytest.approx(2 * (1 + 4 * small), rel=1e-5)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_the_timers_never_wait_for_the_device(make_engine, stage):
    from deepspeed.accelerator import get_accelerator

    def waits(changes):
        engine, callers = make_engine(stage, changes, "bf16", passes=4), []
        with patch.object(get_accelerator(), "synchronize", lambda: callers.append(sys._getframe(1).f_globals)):
            for _ in range(4):
                update(engine, *[1.0] * 4)
        return sum(caller["__name__"] == "deepspeed.utils.timer" for caller in callers)

    assert waits({}) == 0
    assert waits({"deepspeed.extra": {"timers": {"throughput": {"enabled": True}}}}) == 16


@pytest.mark.parametrize(("dtype", "norm"), [("bf16", 2), ("fp32", 2 + 2**-6)])
def test_a_deepspeed_json_keeps_its_own_choices(make_engine, dtype, norm):
    source = {"zero_optimization": {"stage": 1, "reduce_bucket_size": 8}, "data_types": {"grad_accum_dtype": dtype}}
    engine = make_engine(1, read_deepspeed(source)[0], "bf16", passes=3)
    assert engine.zero.reduce_bucket_size == 8
    assert update(engine, 1.0, 2**-8, 2**-8) == pytest.approx(norm)


def test_ddp_sends_no_buffers_and_uses_nothing_deprecated(dist):
    with warnings.catch_warnings(action="error"):
        weights = lambda _, shape: torch.ones(shape)  # noqa: E731
        engine = TorchEngine(TASK, trainnb.preset("custom"), select_device("cpu", 0), weights, workers=2)
    assert not engine.module.broadcast_buffers


def test_two_workers_add_up_bf16_micro_batches_at_stage_1(tiny_job, tmp_path):
    """Left to itself, DeepSpeed would give this job an optimizer whose state trainnb cannot save."""
    reference = trainnb.train(tiny_job(tmp_path / "fp32", max_steps=5))
    settings = {"processes": 2, "zero_stage": 1, "precision": "bf16", "micro_batch_size": 2, "max_steps": 5}
    run = trainnb.train(tiny_job(tmp_path / "run", **settings))
    ours, theirs = ([record["grad_norm"] for record in updates(one)] for one in (run, reference))
    assert ours == pytest.approx(theirs, rel=0.03)
    assert losses(run) == pytest.approx(losses(reference), abs=0.05)


@pytest.mark.parametrize("stage", ["off", 2, 3])
def test_flops_include_the_backward_pass_at_every_stage(make_engine, stage):
    engine = make_engine(stage, {}, "bf16")
    with FlopCounter() as counter:
        value = engine.forward(loss, {"x": torch.ones(1, 4)})
    engine.backward(value)
    assert counter.flops == 2 * (2 * 4)  # One matmul forward, and one for the weight's gradient.
