"""transformers' Trainer at its best: bf16, TF32, fused AdamW, batches grouped by length and made ahead."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from transformers.trainer_pt_utils import LengthGroupedSampler

import trainnb

from .runner import Figures
from .workload import EPOCHS, Stock, release_gpu_memory


def time_trainer(
    job: trainnb.Job, make_stock: Callable[[trainnb.Job], Stock], folder: Path, changes: dict[str, Any], ours: Figures
) -> Figures:
    """Its speed in the last epoch, and trainnb's ratio to that if `ours` has a speed."""
    stock, gpu, ends = make_stock(job), job.device == "cuda", []

    class Clock(hf.TrainerCallback):
        def on_epoch_end(self, *_: object, **__: object) -> None:
            if gpu:
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

    class Grouped(hf.Trainer):
        def _get_train_sampler(self, *_: object) -> LengthGroupedSampler:
            """That of `group_by_length`, which by itself finds lengths only in `input_ids`."""
            return LengthGroupedSampler(job.global_batch_size, lengths=stock.lengths)

    settings = {
        "per_device_train_batch_size": job.global_batch_size,
        "num_train_epochs": EPOCHS,
        "learning_rate": job.learning_rate,
        "warmup_steps": job.schedule.warmup_steps,
        "weight_decay": job.optimizer.weight_decay,
        "max_grad_norm": job.optimizer.max_grad_norm,
        "optim": "adamw_torch_fused",
        "bf16": True,
        "tf32": (gpu and torch.cuda.get_device_capability()[0] >= 8) or None,
        "use_cpu": not gpu,
        "dataloader_num_workers": min(len(os.sched_getaffinity(0)), 8) if gpu else 0,
        "dataloader_persistent_workers": gpu,
        "accelerator_config": {"non_blocking": gpu},
        "logging_nan_inf_filter": False,  # It reads every loss, and so waits for the device.
        "remove_unused_columns": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    arguments = hf.TrainingArguments(str(folder / "trainer"), **settings | changes)
    release_gpu_memory()
    if gpu:
        torch.cuda.reset_peak_memory_stats()
    Grouped(stock.model, arguments, stock.collate, stock.examples, callbacks=[Clock()]).train()
    speed = len(stock.examples) / (ends[-1] - ends[-2])
    return {
        "samples_per_second": speed,
        "trainnb_ratio": ours["samples_per_second"] / speed if "samples_per_second" in ours else None,
        "peak_bytes": torch.cuda.max_memory_allocated() if gpu else None,
    }
