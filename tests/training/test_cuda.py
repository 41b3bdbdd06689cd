"""What only an accelerator can show. These tests have not been run yet."""

import pytest
from helpers import losses, updates

import trainnb

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.cold, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


@pytest.mark.parametrize("zero_stage, fast_path", [("off", True), (0, True), (2, True), (3, True), (3, False)])
def test_cuda_follows_the_cpu(zero_stage, fast_path, tiny_job, tmp_path):
    """The stock forward pass reads buffers, which have to be on the device too."""
    reference = trainnb.train(tiny_job(tmp_path / "cpu"))
    run = trainnb.train(
        tiny_job(tmp_path / "cuda", {"fast_path": fast_path, "tf32": False}, device="auto", zero_stage=zero_stage)
    )
    assert run.summary["device"] == "cuda"
    assert losses(run) == pytest.approx(losses(reference), abs=1e-3)


@pytest.mark.parametrize("zero_stage", ["off", 0, 2, 3])
def test_fp16_skips_overflows_and_resumes_its_scale(zero_stage, tiny_job, tmp_path):
    settings = dict(overrides={"loss_scale.initial_power": 24}, device="cuda", precision="fp16", zero_stage=zero_stage)
    trainnb.train(tiny_job(tmp_path / "run", max_steps=2, **settings))
    run = trainnb.train(tiny_job(tmp_path / "run", max_steps=30, **settings))
    records = updates(run)
    assert [record["loss_scale"] for record in records[:3]] == [2**23, 2**22, 2**21]
    assert run.summary["overflows"] == sum(record["grad_norm"] is None for record in records) < 30
