"""LAMB follows its formula, and gives the same updates however the model is partitioned."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_losses, slow, updates, weights
from pretrain_fixtures import pretrain_job, write_shards

import trainnb
from trainnb.config.changes import phases
from trainnb.config.schedules import learning_rate
from trainnb.tasks.pretrain.task import make_task
from trainnb.training.engines.ddp import TorchEngine
from trainnb.training.optim.lamb import Lamb
from trainnb.training.runtime.devices import select_device


def test_the_worked_value():
    weight = torch.nn.Parameter(torch.tensor([3.0, 4.0]))
    weight.grad = torch.tensor([0.6, 0.8])
    Lamb([weight], lr=0.1).step()
    assert weight.tolist() == pytest.approx([2.6482, 3.6447], abs=5e-5)


@pytest.mark.parametrize(
    "name, phase, rates",
    [
        ("bert-large-two-phase", 0, {1000: 2.999e-3, 2000: 5.997e-3, 2001: 5.076e-3, 5000: 3.229e-3}),
        ("bert-large-two-phase", 1, {100: 1.999e-3, 200: 3.999e-3, 201: 3.734e-3, 1000: 2.401e-3}),
        ("bert-1.5b-gaudi", 0, {3875: 7.5e-4, 7750: 1.5e-3, 46500: 1.5e-3, 100750: 7.5e-4, 155000: 0}),
    ],
)
def test_the_presets_have_the_published_schedules(name, phase, rates):
    job = phases(trainnb.preset(name))[phase]
    assert {step: learning_rate(job, step, job.max_steps) for step in rates} == pytest.approx(rates, abs=6e-7)


def test_biases_and_norms_are_exempt_from_decay(job, tmp_path):
    task = make_task(job(tmp_path), tmp_path)
    engine = TorchEngine(task, job(tmp_path), select_device("cpu", 0), task.initial_weight)
    model, optimizer = engine.model, engine.optimizer
    decay = {id(member): group["weight_decay"] for group in optimizer.param_groups for member in group["params"]}
    assert isinstance(optimizer, Lamb)
    for name, parameter in model.named_parameters():
        assert decay[id(parameter)] == (0 if "bias" in name or "LayerNorm" in name else 0.01), name


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """One shard, and two phases at BERT-large's rates. Of two workers, one has no row in the fifth update."""
    data = write_shards(tmp_path_factory.mktemp("shards"), sizes=(45,))
    second = {"max_steps": 2, "global_batch_size": 8, "learning_rate": 4e-3}
    common = {"schedule.decay": "none", "later_phases": [second], "max_steps": 5, "learning_rate": 6e-3}
    return lambda run_dir, **more: pretrain_job(data, {**common, **more}, run_dir=run_dir)


@pytest.fixture(scope="module")
def reference(job, tmp_path_factory):
    return trainnb.train(job(tmp_path_factory.mktemp("one") / "run"))


def by_the_formula(job, folder):
    """The whole run in float64, with the six steps of LAMB written out."""
    tasks = [(phase, make_task(phase, folder)) for phase in phases(job)]
    model = tasks[0][1].build_model().double()
    state = {name: [0, 0] for name, _ in model.named_parameters()}
    for name, parameter in model.named_parameters():
        parameter.data.copy_(tasks[0][1].initial_weight(name, parameter.shape))
    for phase, task in tasks:
        for t in range(1, phase.max_steps + 1):
            positions = np.arange(45)[(t - 1) * phase.global_batch_size :][: phase.global_batch_size]
            batch = task.splits["train"].batch(task.splits["train"].order(positions, seed=job.seed, epoch=0), None)
            model.zero_grad()
            inputs = batch.inputs
            logits, following = model(
                inputs["input_ids"], inputs["token_type_ids"], inputs["masked"], lengths=inputs["lengths"]
            )
            (F.cross_entropy(logits, inputs["labels"]) + F.cross_entropy(following, inputs["is_random"])).backward()
            clip = max(1, torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).norm())
            for name, parameter in model.named_parameters():
                w, g, (m, v) = parameter.data, parameter.grad / clip, state[name]
                m, v = state[name] = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
                decay = 0 if "bias" in name or "LayerNorm" in name else 0.01
                u = m / (1 - 0.9**t) / ((v / (1 - 0.999**t)).sqrt() + 1e-6) + decay * w
                trusted = (decay or job.optimizer.use_nvlamb) and w.norm() and u.norm()
                w -= learning_rate(phase, t, phase.max_steps) * (w.norm() / u.norm() if trusted else 1) * u
    return {name: parameter.detach().numpy() for name, parameter in model.named_parameters()}


def assert_same_weights(ours, theirs):
    """Every weight within 1e-5.

    Nearly all are within 1e-6. Where a gradient cancels to about epsilon, dividing by it magnifies fp32's rounding,
    and the difference grows with the learning rate.
    """
    assert ours.keys() == theirs.keys()
    difference, name = max((np.abs(ours[name] - theirs[name]).max(), name) for name in ours)
    assert difference < 1e-5, name


def test_two_phases_follow_the_formula(reference, job, tmp_path):
    """The moments carry over, while the bias correction starts again."""
    assert max(record["grad_norm"] for record in updates(reference)) > 1, "clipping is to be exercised"
    assert_same_weights(weights(reference), by_the_formula(job(tmp_path), tmp_path))


@pytest.mark.parametrize("workers, zero_stage", [(2, "off"), slow(2, 1), slow(3, 1), slow(3, 3)])
def test_several_workers_make_the_same_updates(workers, zero_stage, reference, job, tmp_path):
    run = trainnb.train(job(tmp_path / "run", processes=workers, micro_batch_size=4, zero_stage=zero_stage))
    assert run.summary["world_size"] == workers
    assert run.summary["zero_stage"] == (None if zero_stage == "off" else zero_stage)
    assert_same_losses(run, reference, tolerance=1e-5)
    assert_same_weights(weights(run), weights(reference))


@pytest.mark.slow
def test_nvlamb_follows_the_formula_at_zero_3_with_offload(job, tmp_path):
    changes = {"optimizer.use_nvlamb": True, "deepspeed.offload_optimizer": True, "zero_stage": 3, "processes": 2}
    run = trainnb.train(sharded := job(tmp_path / "run", **changes))
    assert_same_weights(weights(run), by_the_formula(sharded, tmp_path))
