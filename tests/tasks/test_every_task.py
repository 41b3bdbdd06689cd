"""What holds for every kind of task. A new kind fails here until `job` has a tiny job for it."""

import json
import os
import subprocess
import sys

import pytest
from causal_fixtures import causal_job, make_tiny_lm, write_chats
from encoder_fixtures import make_encoder, tagging_job
from helpers import assert_same_training, last_weights, losses, updates, weights
from pretrain_fixtures import SIZES, pretrain_job, write_shards
from safetensors.numpy import load_file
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
        "causal_lm": lambda: causal_job(make_tiny_lm(folder / "model"), write_chats(folder / "data")),
        "classify": lambda: tiny_job(None),
        "custom": lambda: custom_job(None),
        "pretrain": lambda: trainnb.preset("bert-tiny", overrides=text),
        "tagging": lambda: tagging_job(make_encoder(folder / "model")),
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


def test_the_kernel_imports_no_torch_for_another_encoder(tmp_path):
    model = make_encoder(tmp_path / "model", "roberta", "ForMaskedLM")
    assert_kernel_without_torch(trainnb.preset("masked-lm", model=model), tmp_path)


def test_three_workers_agree_with_one(job, tmp_path):
    one = trainnb.train(trainnb.change(job, run_dir=tmp_path / "one"))
    three = trainnb.train(trainnb.change(job, run_dir=tmp_path / "three", processes=3, micro_batch_size=1))
    assert (len(losses(one)), one.summary["world_size"], three.summary["world_size"]) == (3, 1, 3)
    assert_same_training(three, one)


FROZEN = {"asr": "encoder", "causal_lm": "embed_tokens", "custom": "0", "whisper": "fc2"}


@pytest.mark.system(reason="three runs of each task")
def test_it_freezes_by_name_and_adapts_an_earlier_run(job, tmp_path):
    pattern, lora = FROZEN.get(job.task.kind, "embeddings"), {"lora.rank": 3, "learning_rate": 1e-2}
    if job.task.kind in ("asr", "pretrain"):
        with pytest.raises(trainnb.TrainnbError, match=f"this {job.task.kind} job starts from random"):
            trainnb.check(trainnb.change(job, lora)).require()
    first = trainnb.train(trainnb.change(job, run_dir=tmp_path / "first", freeze=[pattern]))
    moments = load_file(first.checkpoints[0] / "optimizer-exp_avg.safetensors")
    assert moments and [name for name in moments if pattern in name.split(".")] == []
    run = trainnb.train(trainnb.change(job, lora, run_dir=tmp_path / "lora", init_from=first.path))
    before, after = weights(first), weights(run)
    layers = {name.removesuffix(".lora_A.weight") for name in last_weights(run) if ".lora_A." in name}
    changed = {
        name.removesuffix(".weight")
        for name in after
        if name.endswith("weight") and (before[name] != after[name]).any()
    }
    assert len(losses(run)) == 3 and changed - {"classifier"} == layers != set()
    unmoved = dict(init_from=run.path, max_steps=1, learning_rate=1e-12)  # With no update, nothing is carved out.
    merged = trainnb.train(trainnb.change(job, run_dir=tmp_path / "merged", **unmoved))
    scores = [{name: one.summary["eval"].get(name) for name in ("loss", "wer")} for one in (merged, run)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)


@pytest.mark.system(reason="a sharded run of each task")
def test_fsdp_agrees_with_one_worker(job, tmp_path):
    sharded = trainnb.change(job, {"parallel.fsdp": True}, run_dir=tmp_path / "fsdp", processes=3, micro_batch_size=1)
    assert_same_training(trainnb.train(sharded), trainnb.train(trainnb.change(job, run_dir=tmp_path / "one")))


@pytest.mark.slow
def test_replay_gives_the_logged_losses(job, tmp_path):
    run = trainnb.train(trainnb.change(job, run_dir=tmp_path / "run", checkpoint_every=2, micro_batch_size=2))
    for step in (1, 3):
        update = trainnb.replay(run, step)
        assert len(update.rows) == updates(run)[step - 1]["samples"] and len(update.rows.columns)
        assert update.weights_step == step - 1
        assert update.loss().item() == pytest.approx(losses(run)[step - 1], abs=1e-5)


class Squared(trainnb.Hooks):
    name, version = "squared", 1

    def loss(self, logits, labels):
        import torch.nn.functional as F

        return F.cross_entropy(logits, labels, reduction="none").square()

    def edit_model(self, model):
        next(model.parameters()).data *= 0.5


@pytest.mark.system(reason="two runs of each task")
def test_hooks_change_its_loss_and_its_model_alike_on_two_workers(job, tmp_path):
    if hasattr(job.task, "label_smoothing"):
        job = trainnb.change(job, {"task.label_smoothing": 0})
    editing = type("Editing", (Squared,), {"loss": trainnb.Hooks.loss})
    hooked = (Squared if job.task.takes_criterion else editing).attach(job)
    one = trainnb.train(trainnb.change(hooked, run_dir=tmp_path / "one"))
    assert_same_training(trainnb.train(trainnb.change(hooked, run_dir=tmp_path / "two", processes=2)), one)
    plain, edited = (trainnb.replay(its, 1).loss().item() for its in (job, editing.attach(job)))
    assert plain != edited and (losses(one)[0] != pytest.approx(edited)) == (job.task.kind != "custom")
