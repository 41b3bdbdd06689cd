"""Ascend and Gaudi, as far as they can be tested without the hardware: what is called, and which shapes are made."""

import os
import sys
from collections import namedtuple
from unittest.mock import MagicMock, call, patch

import numpy as np
import pytest
import torch

import trainnb
from trainnb import TrainnbError
from trainnb.config.registry import task_module
from trainnb.tasks.base import BatchSeed
from trainnb.training.runtime import devices
from trainnb.training.runtime.devices import Device, select_device


@pytest.fixture
def vendor(monkeypatch):
    """Stands for both vendors' packages, and for machines with eight of their devices."""
    package = MagicMock()
    package.npu.device_count.return_value = package.hpu.device_count.return_value = 8
    modules = {"core": package.core, "hpu": package.hpu, "distributed.hccl": package.hccl}
    modules = {f"habana_frameworks.torch.{name}": module for name, module in modules.items()}
    real = torch.device  # Only torch_npu teaches torch the name `npu`.
    monkeypatch.setattr(torch, "device", lambda kind, *index: real(kind.replace("npu", "privateuseone"), *index))
    with patch.dict(sys.modules, {"torch_npu": package, **modules}), patch.dict(os.environ, RANK="11", WORLD_SIZE="16"):
        yield package


def test_ascend(vendor, monkeypatch):
    monkeypatch.setattr(devices, "count_accelerators", lambda kind: 8 * (kind == "npu"))
    device = select_device("auto", 3)
    assert (device.torch.index, device.backend, device.fixed_shapes, device.fused_optimizer) == (
        3,
        "hccl",
        False,
        False,
    )
    assert vendor.npu.set_device.call_args_list == [call(3)]
    with pytest.raises(TrainnbError, match="Worker 8 of this machine has no npu device: there are 8"):
        select_device("npu", 8)


@pytest.mark.parametrize(("lazy_mode", "marks"), [("1", 1), ("0", 0)])
def test_gaudi(vendor, lazy_mode, marks):
    os.environ["PT_HPU_LAZY_MODE"] = lazy_mode
    device = select_device("hpu", 3)
    assert (device.kind, device.backend, device.fixed_shapes) == ("hpu", "hccl", True)
    assert vendor.hccl.initialize_distributed_hpu.call_args_list == [call(16, 11, 3)]
    device.mark_step()
    assert vendor.core.mark_step.call_count == marks


@pytest.mark.parametrize(("kind", "package"), [("npu", "torch_npu"), ("hpu", "habana_frameworks")])
def test_missing_package_is_named(kind, package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.setattr(devices, "count_accelerators", lambda asked: asked == kind)
    with patch.dict(os.environ), pytest.raises(TrainnbError, match=f"needs the package {package}"):
        select_device("auto", 0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_is_chosen():
    device = select_device("auto", 0)
    assert (device.kind, device.backend) == ("cuda", "nccl")


def losses_and_shapes(job, folder, batches=16):
    """Each batch's loss and gradient norm, and the distinct series of shapes that went through the model."""
    folder.mkdir()
    task = task_module(job.task.kind, "task").make_task(job, folder)
    model, examples = task.build_model(), task.splits["train"]
    weights = {name: task.initial_weight(name, tuple(value.shape)) for name, value in model.named_parameters()}
    for name, parameter in model.named_parameters():
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(weights[name].clone()))
    seen, values, graphs = [], [], set()
    for module in model.modules():
        module.register_forward_pre_hook(lambda _, inputs: seen.extend(x.shape for x in inputs if torch.is_tensor(x)))
    for step in range(batches):
        seen.clear()
        model.zero_grad()
        batch = examples.batch(np.arange(2 * step, 2 * step + 2), BatchSeed(seed=0, epoch=0, step=step))
        loss = sum(task.loss(model, batch.inputs).values())
        loss.backward()
        values += [loss.item(), torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()]).item()]
        graphs.add(tuple(seen))
    return values, graphs


@pytest.mark.parametrize("kind", ["classify", "pretrain"])
def test_fixed_shapes_give_the_same_losses(kind, tiny_job, tmp_path):
    job = tiny_job(tmp_path) if kind == "classify" else trainnb.preset("bert-tiny", dropout=0)
    free, many = losses_and_shapes(job, tmp_path / "free")
    fixed, few = losses_and_shapes(trainnb.change(job, fixed_shapes=True), tmp_path / "fixed")
    assert fixed == pytest.approx(free, rel=1e-4)
    assert len(few) <= 4 and len(many) >= 8


def test_tensors_are_moved_wherever_they_are_in_a_batch():
    from transformers import BatchEncoding

    one, pair = torch.ones(1), namedtuple("Pair", "left right")
    inputs = {"views": [one, (one, "text")], "pair": pair(one, {"deep": one}), "text": BatchEncoding({"ids": one})}
    moved = Device(torch.device("meta"), "gloo").put(inputs | {"lengths": (lengths := np.arange(3))})
    tensors = (
        moved["views"][0],
        moved["views"][1][0],
        moved["pair"].left,
        moved["pair"].right["deep"],
        moved["text"].ids,
    )
    assert all(tensor.is_meta for tensor in tensors)
    assert moved["lengths"] is lengths and moved["views"][1][1] == "text" and inputs["text"].ids is one


def test_an_expanded_tensor_is_pinned_and_copied_without_waiting(monkeypatch):
    def pin_memory(tensor):
        """What torch's does, but for the kind of memory."""
        pinned = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)
        pinned.pinned = True
        return pinned

    positions = torch.arange(3).expand(2, 3)
    with pytest.raises(RuntimeError, match="single memory location"):
        pin_memory(positions)
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    monkeypatch.setattr(
        torch.Tensor, "to", lambda tensor, _, non_blocking: (tensor.tolist(), tensor.pinned, non_blocking)
    )
    assert Device(torch.device("cuda", 0), "nccl").put([positions]) == [([[0, 1, 2]] * 2, True, True)]
