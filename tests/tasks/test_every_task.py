"""What holds for every kind of task. A new kind fails here until `job` has a tiny job for it."""

import json
import os
import subprocess
import sys

import pytest
from helpers import assert_same_training, losses
from pretrain_fixtures import SIZES, pretrain_job, write_shards
from test_asr_runs import SIZES as SPEECH_SIZES
from test_custom_task import job as custom_job
from whisper_fixtures import make_checkpoint, make_corpus, tones

import trainnb
from trainnb.config.registry import task_kinds

KERNEL = """
import json, sys, trainnb
for name in trainnb.__all__:
    getattr(trainnb, name)
job, imported = trainnb.load_job(sys.argv[1]), {}
for step in (trainnb.check, trainnb.preview, trainnb.prepare):
    result = step(job)
    for method in ("__repr__", "_repr_html_", "_repr_mimebundle_", "require"):
        if hasattr(result, method):
            getattr(result, method)()
    imported[step.__name__] = sorted({"torch", "deepspeed"} & sys.modules.keys())
print(json.dumps(imported))
"""


@pytest.fixture(scope="module", params=task_kinds())
def job(request, tiny_job, tmp_path_factory):
    """Three updates of five rows."""
    folder = tmp_path_factory.mktemp(request.param)
    speech = {"task.vocab_size": 24, "task.decoding.max_length": 6}
    text = {"architecture": {**SIZES, "vocab_size": 304}, "task.max_length": 16}
    makers = {
        "asr": lambda: trainnb.preset("ebranchformer-tiny", overrides=speech, architecture=SPEECH_SIZES),
        "classify": lambda: tiny_job(None),
        "custom": lambda: custom_job(None),
        "pretrain": lambda: trainnb.preset("bert-tiny", overrides=text),
        "whisper": lambda: trainnb.preset(
            "whisper-tiny",
            overrides={"task.language": "english"},
            model=make_checkpoint(folder / "model", encoder_layers=1, decoder_layers=1, init_std=0.1),
            data=make_corpus(folder / "data", tones()),
        ),
    }
    assert request.param in makers, f"Add a tiny job of kind {request.param} here"
    sizes = dict(max_steps=3, global_batch_size=5, max_train_examples=20, max_eval_examples=4, eval_every=0)
    job = trainnb.change(makers[request.param](), processes=1, device="cpu", dropout=0, learning_rate=3e-3, **sizes)
    assert job.task.kind == request.param
    return job


def assert_kernel_without_torch(job, folder):
    """With an empty cache, so that the data is really prepared."""
    trainnb.save_job(job, folder / "job.yaml")
    env = {**os.environ, "TRAINNB_CACHE": str(folder / "cache"), "HF_HUB_OFFLINE": "1"}
    printed = subprocess.check_output([sys.executable, "-c", KERNEL, "job.yaml"], cwd=folder, env=env)
    assert json.loads(printed) == {"check": [], "preview": [], "prepare": []}


def test_the_kernel_imports_no_torch(job, tmp_path):
    assert_kernel_without_torch(job, tmp_path)


def test_the_kernel_imports_no_torch_for_shards(tmp_path):
    assert_kernel_without_torch(pretrain_job(write_shards(tmp_path / "shards")), tmp_path)


def test_three_workers_agree_with_one(job, tmp_path):
    one = trainnb.train(trainnb.change(job, run_dir=tmp_path / "one"))
    three = trainnb.train(trainnb.change(job, run_dir=tmp_path / "three", processes=3, micro_batch_size=1))
    assert (len(losses(one)), one.summary["world_size"], three.summary["world_size"]) == (3, 1, 3)
    assert_same_training(three, one)
