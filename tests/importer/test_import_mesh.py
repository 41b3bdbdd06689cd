"""Scripts that split or shard their model."""

import pytest
from mesh_fixtures import THOROUGH, mesh_job
from test_import_scripts import TRAINER, problems, read  # noqa: F401

import trainnb

# ruff: noqa: F811
GPT = "pretrain_gpt.py --num-layers 4 --hidden-size 64 --num-attention-heads 4 --seq-length 32 --train-iters 9"
SIZES = "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --context-parallel-size 2"


def test_the_three_sizes_are_carried_over_and_fsdp_takes_zeros_place(read):
    modern = "--swiglu --normalization RMSNorm --use-distributed-optimizer --micro-batch-size 2"
    job = read(f"torchrun --nnodes 2 --nproc_per_node 8 {GPT} {SIZES} {modern}").job
    assert (dict(job.parallel), job.zero_stage) == ({"fsdp": True, "tensor": 2, "pipeline": 2, "context": 2}, "off")
    assert job.global_batch_size == 4


def test_a_size_that_the_model_cannot_take_is_a_warning(read):
    imported = read(f"torchrun --nproc_per_node 8 {GPT} {SIZES} --micro-batch-size 2")
    assert (imported.job.parallel.tensor, imported.job.parallel.pipeline) == (1, 2)
    assert any("--tensor-model-parallel-size 2 splits the model" in problem for problem in problems(imported))


@pytest.mark.parametrize(
    ("command", "fsdp"),
    [
        (f'torchrun --nproc_per_node 4 {TRAINER} --fsdp "full_shard auto_wrap"', True),
        (f"torchrun --nproc_per_node 4 {TRAINER} --fsdp hybrid_shard auto_wrap", 4),
        (f"torchrun --nproc_per_node 4 {TRAINER} --fsdp", True),
        (f"torchrun --nproc_per_node 4 {TRAINER} --fsdp no_shard", False),
        (f"accelerate launch --use_fsdp --num_processes 4 {TRAINER}", True),
        (f"accelerate launch --config_file fsdp.yaml {TRAINER}", True),
    ],
)
def test_fsdps_flags(read, command, fsdp):
    job = read(command, {"fsdp.yaml": "distributed_type: FSDP\nnum_processes: 4\n"}).job
    assert (job.parallel.fsdp, type(job.parallel.fsdp), job.global_batch_size) == (fsdp, type(fsdp), 32)


@THOROUGH
def test_the_ascend_script_runs_split_on_four_workers(read, shared, tmp_path):
    script = next((shared / "seeds").glob("004_*")).read_text().replace("TP=1", "TP=2").replace("PP=1", "PP=2")
    job, tiny = read(script).job, mesh_job("whisper", tmp_path)
    assert (job.parallel.tensor, job.parallel.pipeline, job.zero_stage) == (2, 2, "off")
    small = {"model": tiny.model, "data": tiny.data, "task.language": "english", "task.max_new_tokens": 4}
    small |= {"processes": 4, "device": "cpu", "global_batch_size": 4, "micro_batch_size": 2, "max_steps": 3}
    run = trainnb.train(trainnb.change(job, small, run_dir=tmp_path / "run"))
    assert run.summary["steps"] == 3
    assert run.summary["parallel"] == {"data": 1, "tensor": 2, "pipeline": 2, "context": 1, "fsdp": 1}
