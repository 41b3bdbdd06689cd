"""Logs that state a figure twice, or in another program's words. They are model-written."""

import pytest

import trainnb


@pytest.fixture
def read(tmp_path):
    def read(*parts):
        (tmp_path / "train.log").write_text("\n".join(parts) + "\n")
        return trainnb.throughput(tmp_path / "train.log")

    return read


def steps(first=1, last=6):
    line = " iteration {}/ 100 | elapsed time per iteration (ms): 2000.0 | lm loss: 5.0 |"
    return "\n".join(map(line.format, range(first, last + 1)))


def deepspeed(name, value, prefix="[2030-01-01 00:00:01,000] [INFO] [config.py:1:print] "):
    return f"{prefix}  {name} {'.' * (29 - len(name))} {value}"


def megatron(name, value):
    return f"  {name} {'.' * (48 - len(name))} {value}"


USING = "using world size: {}, data-parallel-size: 2"


@pytest.mark.parametrize(
    "parts, devices",
    [
        ([USING.format(16), megatron("world_size", 16), deepspeed("world_size", 2), steps()], 16),
        ([megatron("world_size", 16), deepspeed("world_size", 2, prefix=""), steps()], 16),
        ([deepspeed("world_size", 2), steps()], None),
        ([USING.format(8), USING.format(16), steps()], 16),
        ([USING.format(16), steps(), USING.format(32)], 16),
        ([USING.format(16), steps(), USING.format(32), steps(7, 12)], None),
    ],
)
def test_deepspeeds_world_size_is_not_megatrons(read, parts, devices):
    assert read(*parts).devices == devices


def test_an_old_megatron_has_its_batch_only_in_deepspeeds_settings(read):
    settings = [megatron("batch_size", 4), deepspeed("train_batch_size", 64), megatron("eval_batch_size", 2)]
    report = read(*settings, steps())
    assert (report.global_batch_size, report.samples_per_second) == (64, 32)
    assert read(megatron("global_batch_size", 128), *settings, steps()).global_batch_size == 128
    assert read(megatron("train_batch_size", 4), steps()).samples_per_second is None


def test_a_pipeline_has_more_devices_than_deepspeed_says(read):
    lines = [f"steps: {step} loss: 2.0 iter time (s): 1.0 samples/sec: 8.0" for step in range(1, 6)]
    assert read(deepspeed("world_size", 2), *lines).devices is None
    assert read("[launch.py:1:main] dist_world_size=8", deepspeed("world_size", 2), *lines).devices == 8


WARNING = "node1:10:11 [0] include/alloc.h:1 NCCL WARN Cuda failure 2 'out of memory'"
TRACEBACK = '[rank0]: Traceback (most recent call last):\n[rank0]:   File "mine.py", line 3, in <module>'
BACKEND = "[rank0]: torch.distributed.DistBackendError: NCCL error in: x.cpp:1, unhandled cuda error"
REASON = "[rank0]: Last error:\n[rank0]: Failed to CUDA calloc async 64 bytes"


@pytest.mark.parametrize(
    "parts, kind",
    [
        ([WARNING, TRACEBACK, BACKEND, REASON], "out_of_memory"),
        ([TRACEBACK, BACKEND, REASON], "out_of_memory"),
        ([WARNING, TRACEBACK, "[rank0]: RuntimeError: NCCL Error 1: unhandled cuda error"], "out_of_memory"),
        ([TRACEBACK, BACKEND, "Last error:\nCuda failure 'initialization error'"], "exception"),
        ([WARNING, TRACEBACK, "[rank0]: KeyError: 'x'"], "exception"),
        ([WARNING, steps(), TRACEBACK, BACKEND], "exception"),
    ],
)
def test_nccl_out_of_memory(read, parts, kind):
    assert read(*parts).failure.kind == kind


def test_a_failure_is_shown_without_its_token(read):
    token = "hf_" + "aB3" * 11
    failure = read(TRACEBACK, f"[rank0]: ValueError: {token} is refused by https://me:hush@host/a").failure
    assert failure.text == "[rank0]: ValueError: <secret> is refused by https://<secret>@host/a"
