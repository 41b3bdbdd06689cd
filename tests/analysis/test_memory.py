"""The memory forecast against real models, and the checks that use it. Peaks are measured in benchmarks/."""

import math
import os

import pytest
import torch

import trainnb
from trainnb.checks.report import check_job
from trainnb.checks.resources.capacity import capacity_of
from trainnb.checks.resources.estimate import model_layers
from trainnb.config.plan import Layout
from trainnb.tasks.asr.data.architecture import read_architecture


def real_model(job):
    import transformers

    if job.task.kind == "asr":
        from trainnb.tasks.asr.model.decoder import SpeechModel

        return SpeechModel(read_architecture(job.architecture), job.task.vocab_size)
    kinds = {"classify": "AutoModel", "pretrain": "AutoModelForPreTraining", "whisper": "AutoModelForSpeechSeq2Seq"}
    return getattr(transformers, kinds[job.task.kind]).from_config(
        transformers.AutoConfig.for_model(**job.architecture)
    )


@pytest.mark.parametrize("name", ["tnews-3.9b", "bert-1.5b-gaudi", "whisper-large-v3-ascend", "ebranchformer-small"])
def test_parameters_are_those_of_the_real_model(name):
    job = trainnb.preset(name)
    with torch.device("meta"):
        real = sum(parameter.numel() for parameter in real_model(job).parameters())
    assert sum(part.parameters * part.count for part in model_layers(job, job.architecture, cpu=True)) == real


@pytest.fixture
def on_gpus(tmp_path, monkeypatch):
    """Makes the 3.9B job, unsharded, for a site with four GPUs on each node."""
    monkeypatch.delenv("SLURMD_NODENAME", raising=False)

    def make(device_memory, memory="512G", **parameters):
        site = tmp_path / f"{device_memory}-{memory}.yaml"
        site.write_text(f"{{partition: gpu, gpus_per_node: 4, device_memory: {device_memory}, memory: {memory}}}")
        job = trainnb.preset("tnews-3.9b", cluster=site, zero_stage="off")
        offloads = {"deepspeed.offload_optimizer": False, "deepspeed.offload_parameters": False}
        return trainnb.change(job, offloads, **parameters)

    return make


def warnings_of(job):
    return [one.message for one in check_job(job, read_data=False).findings if "not fit in memory" in one.message]


@pytest.mark.parametrize(
    ("device", "host", "remedy"),
    [
        ("80G", "512G", "zero_stage=1"),
        ("24G", "512G", "zero_stage=3"),
        ("12G", "512G", "offload"),
        ("12G", "32G", "nodes="),
    ],
)
def test_the_suggested_layout_fits(on_gpus, device, host, remedy):
    (message,) = warnings_of(job := on_gpus(device, host))
    suggestion = message.partition("It would with ")[2].partition(". It needs")[0]
    assert remedy in suggestion
    assert not warnings_of(trainnb.change(job, dict(setting.split("=") for setting in suggestion.split(", "))))


def test_no_layout_is_made_up(on_gpus):
    assert "No layout was found" in warnings_of(on_gpus("1G"))[0]
    assert (
        check_job(
            trainnb.preset("tnews", model=None, overrides={"architecture": {"model_type": "xlnet"}}), read_data=False
        ).memory
        is None
    )


def test_each_saving_lowers_the_forecast(on_gpus):
    job, totals = on_gpus("80G"), []
    for changes in (
        {},
        *({"zero_stage": stage} for stage in (1, 2, 3)),
        {"activation_checkpointing": True},
        {"deepspeed.offload_optimizer": True},
        {"deepspeed.offload_parameters": True},
    ):
        job = trainnb.change(job, changes)
        totals.append(check_job(job, read_data=False).memory.device_bytes)
    assert totals == sorted(set(totals), reverse=True)


def test_auto_takes_what_fits(on_gpus):
    job = on_gpus("40G", zero_stage=3, global_batch_size=1024, micro_batch_size="auto")
    check = check_job(job, read_data=False)
    micro, passes = check.plan.micro_batch_size, check.plan.accumulation_steps
    assert 1 < micro < 256 and check.memory.fits(0.9)
    assert check.deepspeed["train_micro_batch_size_per_gpu"] == micro
    larger = trainnb.change(job, micro_batch_size=math.ceil(256 / (passes - 1)))
    assert not check_job(larger, read_data=False).memory.fits(0.9)
    assert check_job(job, read_data=False, auto_limit=3).plan.micro_batch_size == 3


def test_auto_is_chosen_for_each_phase(tmp_path):
    (site := tmp_path / "site.yaml").write_text("{partition: gpu, gpus_per_node: 8, device_memory: 16G}")
    job = trainnb.preset("bert-large-two-phase", cluster=site, micro_batch_size="auto")
    job = trainnb.change(job, {"later_phases": [{**job.later_phases[0], "micro_batch_size": "auto"}]})
    short, long = (phase.micro_batch_size for phase in check_job(job, read_data=False).plan.phases)
    assert short >= 3 * long > 3


def test_the_memory_of_this_machine_s_gpus(tmp_path, monkeypatch):
    """A script stands in for nvidia-smi."""
    (program := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '0, GPU-a, 16384'; echo '1, GPU-b, 81920'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    for visible, gibibytes in (("0,1", 16), ("1", 80), ("GPU-b", 80)):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert capacity_of(trainnb.preset("tnews", device="cuda"), Layout()).device == gibibytes * 2**30
