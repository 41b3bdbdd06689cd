"""What is set up, suggested and reported for a GPU, as far as a machine without one can show it."""

import os
import resource
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import yaml

import trainnb
from trainnb.checks import site as site_checks
from trainnb.checks.report import check_job
from trainnb.common.errors import Finding
from trainnb.config.registry import preset_files
from trainnb.models import packed_attention
from trainnb.training import selftest
from trainnb.training.runtime import interconnect
from trainnb.training.runtime.attention import VARIABLE_LENGTH, AttentionKernels
from trainnb.training.runtime.devices import Device, settle
from trainnb.training.runtime.distributed import DistContext

CPU, GPU = Device(torch.device("cpu"), "gloo"), Device(torch.device("cuda", 0), "nccl")


@pytest.fixture(autouse=True)
def _torch_defaults():
    yield
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cuda.enable_cudnn_sdp(True)


@pytest.mark.parametrize(
    ("device", "changes", "tf32", "cudnn"),
    [(GPU, {}, True, False), (GPU, {"tf32": False, "fixed_shapes": True}, False, True), (CPU, {}, False, True)],
)
def test_tensor_cores_and_cudnn_attention(device, changes, tf32, cudnn):
    settle(trainnb.preset("tnews", overrides=changes), device)
    assert (torch.backends.cuda.matmul.allow_tf32, torch.backends.cuda.cudnn_sdp_enabled()) == (tf32, cudnn)


def test_presets_are_fast_and_a_stored_job_stays_as_it_was(tmp_path):
    assert {(job.tf32, job.loader_workers) for job in map(trainnb.preset, preset_files())} == {(True, "auto")}
    trainnb.save_job(trainnb.preset("tnews", loader_workers=0), file := tmp_path / "job.yaml")
    file.write_text(
        yaml.safe_dump({key: value for key, value in yaml.safe_load(file.read_text()).items() if key != "tf32"})
    )
    assert (trainnb.load_job(file).tf32, trainnb.load_job(file).loader_workers) == (False, 0)


@pytest.mark.parametrize(
    ("device", "asked", "cpus", "binding", "loaders"),
    [
        (CPU, "auto", 64, "none", 0),
        (GPU, "auto", 16, "none", 3),
        (GPU, "auto", 4, "cores", 3),
        (GPU, "auto", 4, "none", 1),
        (GPU, "auto", 256, "none", 8),
        (GPU, 0, 64, "none", 0),
        (CPU, 2, 64, "none", 2),
    ],
)
def test_loaders_of_one_of_four_workers(device, asked, cpus, binding, loaders, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cpus))
    job = trainnb.preset("tnews", loader_workers=asked)
    with patch.dict(os.environ, LOCAL_WORLD_SIZE="4", TRAINNB_BINDING=binding, clear=True):
        assert settle(job, device).loader_workers == loaders


@pytest.mark.parametrize("value", [-1, "many"])
def test_a_wrong_number_of_loaders(value):
    with pytest.raises(trainnb.TrainnbError, match="loader_workers"):
        trainnb.preset("tnews", loader_workers=value)


@pytest.mark.parametrize(("flag", "tf32"), [("--tf32", True), ("--tf32 True", True), ("--tf32=false", False)])
def test_a_launch_script_keeps_its_tf32(flag, tf32, tmp_path):
    command = f"python run_glue.py {flag} --model_name_or_path some/bert --per_device_train_batch_size 8"
    (script := tmp_path / "train.sh").write_text(command)
    assert trainnb.import_script(script).job.tf32 is tf32


@pytest.mark.parametrize(
    ("profile", "settings", "gpus_here", "expected"),
    [
        (None, {}, 0, []),
        (None, {}, 1, ["note precision"]),
        (None, {"device": "cpu"}, 1, []),
        (None, {"precision": "bf16"}, 1, []),
        ("gpus_per_node: 4", {}, 0, ["warning cluster", "note precision"]),
        ("sbatch_options: {gres: 'gpu:4'}", {"precision": "bf16"}, 0, ["warning cluster"]),
        ("{gpus_per_node: 4, cpus_per_node: 64}", {}, 0, ["note precision"]),
        ("{gpus_per_node: 4, exclusive: true}", {"precision": "bf16"}, 0, []),
        ("{gpus_per_node: 4, sbatch_options: {cpus-per-gpu: 8}}", {"precision": "bf16"}, 0, []),
        ("partition: cpu", {}, 1, []),
    ],
)
def test_findings_about_an_idle_gpu(profile, settings, gpus_here, expected, tiny_job, tmp_path, monkeypatch):
    monkeypatch.setattr(site_checks, "count_accelerators", lambda kind: gpus_here)
    if profile:
        (tmp_path / "site.yaml").write_text(profile)
    job = tiny_job(tmp_path / "run", device="auto", processes=4 if profile else 1)
    findings = trainnb.check(trainnb.change(job, cluster=profile and tmp_path / "site.yaml", **settings)).findings
    assert [f"{one.level} {one.field}" for one in findings if one.field in ("precision", "cluster")] == expected


def test_the_log_names_the_attention_kernel_once(tiny_job, tmp_path):
    run = trainnb.train(tiny_job(tmp_path / "run", max_steps=2))
    log = "".join(file.read_text() for file in (run.path / "logs").glob("rank*"))
    assert log.count("Attention kernel: FlashAttention through scaled_dot_product_attention\n") == 1


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_variable_length_attention_is_recognised(dropout, monkeypatch):
    pytest.importorskip("torch.nn.attention.varlen")
    monkeypatch.setattr(packed_attention, "has_varlen", lambda *_: True)
    states = torch.empty(24, 2, 64, device="meta", dtype=torch.float16)
    with AttentionKernels() as kernels:
        packed_attention.Packing(np.array([8, 16]), states.device).attend(states, states, states, dropout)
    assert str(kernels) == VARIABLE_LENGTH


def test_the_kernel_is_that_chosen_after_autocast():
    query, value = torch.ones(1, 2, 4, 8), torch.ones(1, 2, 4, 8, dtype=torch.bfloat16)
    with torch.autocast("cpu"), AttentionKernels() as kernels:
        torch.nn.functional.scaled_dot_product_attention(query=query, key=query, value=value, is_causal=True)
    assert str(kernels).startswith("FlashAttention")


@pytest.mark.parametrize(("capability", "level"), [((9, 0), "warning"), ((7, 0), "note")])
def test_the_doctor_warns_of_padding_on_a_gpu_that_needs_none(capability, level, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    found = selftest.with_attention(Finding("note", "devices", "GPU"), SimpleNamespace(kind="cuda", torch=CPU.torch))
    assert (found.level, "no variable-length" in found.message) == (level, level == "warning")


def test_bus_bandwidth_is_that_of_the_best_round(monkeypatch):
    """Each of four workers sends 4 MiB one and a half times, at best in two seconds."""
    clock = iter([0, 9, 0, 3, 0, 2, 0, 4, 0, 3])
    monkeypatch.setattr(interconnect, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda tensor, group=None: tensor.mul_(4))
    monkeypatch.setattr(DistContext, "all_reduce", lambda self, values: [4 * value for value in values])
    assert interconnect.bus_bandwidth(CPU.torch, DistContext(0, 4)) == 3 * 2**20


def test_tcp_on_a_site_with_infiniband(tmp_path):
    def level(bandwidth, backend="nccl", several_nodes=True):
        link = interconnect.infiniband_rate(tmp_path)
        return interconnect.judge_bandwidth(bandwidth, link, backend=backend, several_nodes=several_nodes).level

    def add_port(adapter, *values):
        (port := tmp_path / adapter / "ports" / "1").mkdir(parents=True)
        for name, value in zip(("state", "link_layer", "rate"), values, strict=True):
            (port / name).write_text(f"{value}\n")

    add_port("mlx5_0", "1: DOWN", "InfiniBand", "400 Gb/sec (4X NDR)")
    add_port("mlx5_1", "4: ACTIVE", "Ethernet", "100 Gb/sec (4X EDR)")
    assert level(1e9) == "note"
    add_port("mlx5_2", "4: ACTIVE", "InfiniBand", "200 Gb/sec (4X HDR)")
    assert interconnect.infiniband_rate(tmp_path) == 25e9
    assert [level(3e9), level(20e9), level(3e9, "gloo"), level(3e9, several_nodes=False)] == ["warning", *["note"] * 3]


@pytest.mark.slow
def test_watching_does_not_break_a_compiled_model():
    attend = torch.compile(
        lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x), backend="eager", fullgraph=True
    )
    with AttentionKernels() as kernels:
        attend(torch.ones(1, 2, 4, 8))
    assert str(kernels).startswith("the compiler's choice")


@pytest.mark.parametrize(("name", "share"), [("ebranchformer-small", 64), ("tnews-3.9b", 16)])
def test_a_preset_for_gpus_takes_its_whole_share_if_that_fits(name, share):
    """Also here, where the host is too small for the 3.9B model's offloaded state."""
    job = trainnb.preset(name)
    assert (job.micro_batch_size, check_job(job, read_data=False).plan.micro_batch_size) == ("auto", share)


def test_bert_large_fills_the_gpu_that_it_is_given(tmp_path):
    def sizes(memory):
        (site := tmp_path / f"{memory}.yaml").write_text(
            f"{{partition: gpu, gpus_per_node: 8, device_memory: {memory}}}"
        )
        plan = check_job(trainnb.preset("bert-large-two-phase", cluster=site), read_data=False).plan
        return [phase.micro_batch_size for phase in plan.phases]

    assert all(small < large for small, large in zip(sizes("32G"), sizes("80G"), strict=True))
    assert sizes("null") == sizes("32G")


@pytest.mark.slow
@pytest.mark.cold
def test_loaders_hand_over_more_tensors_than_the_soft_limit_on_files(tiny_job, tmp_path):
    job = tiny_job(tmp_path / "run", loader_workers=1, global_batch_size=45, micro_batch_size=1, max_steps=2)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        assert trainnb.train(trainnb.change(job, hang_timeout_minutes=1)).summary["steps"] == 2
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
