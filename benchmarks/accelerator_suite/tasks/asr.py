"""The E-Branchformer of `ebranchformer-small`. transformers has none, so its peer is itself with `fast_path` off."""

from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

import trainnb
from trainnb.tasks.base import Batch, BatchSeed, Task
from trainnb.training.engines.ddp import TorchEngine
from trainnb.training.runtime.devices import select_device

from ..workload import Stock, Workload, make_job, make_task
from .speech import write_clips

TINY = {
    **dict.fromkeys(("hidden_size", "encoder_ffn_dim", "decoder_ffn_dim"), 32),
    **{"model_type": "ebranchformer", "conv_channels": 4, "encoder_layers": 1, "decoder_layers": 1, "kernel_size": 7},
}


class _WithLoss(nn.Module):
    """The task's model, under the same parameter names, in the form that the Trainer takes."""

    def __init__(self, task: Task, job: trainnb.Job) -> None:
        super().__init__()
        device = select_device(job.device, 0)
        model = TorchEngine(task, job, device, task.initial_weight).model
        for name, child in model.named_children():
            self.add_module(name, child)
        self.sums = lambda inputs: task.loss(model, device.put(inputs))
        self.weights = task.loss_weights

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        sums = self.sums(batch.inputs)
        return {"loss": sum(weight * sums[term] / batch.targets[term] for term, weight in self.weights.items())}


def make(folder: Path, small: bool) -> Workload:
    batch, steps, seconds = (2, 20, (0.5, 1.5)) if small else (32, 50, (2, 12))
    write_clips(folder / "clips", batch * steps, seconds, words_a_second=2.5)

    def stock(job: trainnb.Job) -> Stock:
        job = trainnb.change(job, {"fast_path": False})
        task = make_task(job, folder)
        clips = task.splits["train"]

        def collate(rows: list[int]) -> dict[str, Any]:
            return {"batch": clips.batch(np.array(rows), BatchSeed(job.seed, epoch=0, step=1))}

        return Stock(_WithLoss(task, job), range(len(clips)), collate, clips.lengths(np.arange(len(clips))).tolist())

    settings = {"data": folder / "clips", "task.spec_augment.from_step": 0}
    if small:
        settings |= {"architecture": TINY, "task.vocab_size": 64}
    return Workload(make_job("ebranchformer-small", folder, small, settings, global_batch_size=batch), stock)
