"""trainnb's loss and gradients beside the stock model's, on the same weights and rows, without dropout."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import trainnb
from trainnb.tasks.base import BatchSeed
from trainnb.training.engines.ddp import TorchEngine
from trainnb.training.runtime.devices import Device, select_device, settle

from .runner import Figures
from .workload import Stock, make_task

ROWS = 8
FP32_LIMITS = {"loss": 1e-4, "gradient": 1e-3, "worst_tensor": 1e-2}
BF16_LIMITS = {"loss": 1e-2, "gradient": 2e-2, "worst_tensor": 1e-1}
BF16_FACTOR = 3
"""In bf16 trainnb may also be this many times as far from the fp32 result as the stock model in bf16 is."""

Outcome = tuple[float, dict[str, Tensor]]
"""A loss, and the gradients by name."""


def errors(found: Outcome, expected: Outcome) -> dict[str, float]:
    """Relative errors: of the loss, of the whole gradient, and of the tensor that is furthest off."""
    (loss, gradients), (true_loss, true) = found, expected
    if gradients.keys() != true.keys():
        raise ValueError(f"Only one side has a gradient for {sorted(gradients.keys() ^ true.keys())}")
    off = torch.stack([(gradients[name] - true[name]).norm() for name in true])
    sizes = torch.stack([gradient.norm() for gradient in true.values()])
    # Some gradients, such as that of the keys' bias, are zero but for rounding.
    worst = (off / sizes.clamp(min=1e-3 * sizes.norm())).max()
    return {
        "loss": abs(loss / true_loss - 1),
        "gradient": float(off.norm() / sizes.norm()),
        "worst_tensor": float(worst),
    }


def _backward(loss: Tensor, model: nn.Module) -> Outcome:
    model.zero_grad()
    loss.backward()
    return loss.item(), {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def _stock(stock: Stock, device: Device, *, bf16: bool) -> Outcome:
    model = stock.model.to(device.torch).train()
    with torch.autocast(device.kind, torch.bfloat16, enabled=bf16):
        loss = model(**device.put(stock.collate(list(stock.examples[:ROWS]))))["loss"]
    return _backward(loss, model)


def _ours(job: trainnb.Job, device: Device, folder: Path) -> Outcome:
    job = settle(job, device)
    task = make_task(job, folder)
    engine = TorchEngine(task, job, device, task.initial_weight)
    batch = task.splits["train"].batch(np.arange(ROWS), BatchSeed(job.seed, epoch=0, step=1))
    engine.module.train()
    sums = engine.forward(task.loss, batch.inputs)
    loss = sum(weight * sums[term] / batch.targets[term] for term, weight in task.loss_weights.items())
    return _backward(loss, engine.model)


@contextmanager
def _true_fp32() -> Iterator[None]:
    """cuDNN convolves in TF32 by default. Afterwards the Trainer gets back torch's defaults, which `settle` changes."""
    convolutions, attention = torch.backends.cudnn.allow_tf32, torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cudnn.allow_tf32 = False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = convolutions
        torch.backends.cuda.enable_cudnn_sdp(attention)


def compare_gradients(job: trainnb.Job, make_stock: Callable[[trainnb.Job], Stock], folder: Path) -> Figures:
    """In fp32, where little is left to rounding, and in bf16, where a GPU takes other attention kernels."""
    job, device = trainnb.change(job, dropout=0, tf32=False), select_device(job.device, 0)
    with _true_fp32():
        stock = make_stock(job)
        expected = _stock(stock, device, bf16=False)
        rounding = errors(_stock(stock, device, bf16=True), expected)
        limits = {
            "fp32": FP32_LIMITS,
            "bf16": {name: max(limit, BF16_FACTOR * rounding[name]) for name, limit in BF16_LIMITS.items()},
        }
        found: dict[str, Any] = {
            precision: errors(_ours(trainnb.change(job, precision=precision), device, folder), expected)
            for precision in limits
        }
    passed = all(error <= limits[precision][name] for precision in limits for name, error in found[precision].items())
    return {"passed": passed, **found, "stock_bf16": rounding, "limits": limits}
