"""Whole pretraining runs: two phases on raw text, killed and resumed, and the model put to use."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import REPOSITORY, assert_identical, command, kill_at_step, losses, read_lines, updates
from pretrain_fixtures import SIZES, pretrain_job, write_shards

import trainnb
from trainnb.rundir.checkpoints import list_checkpoints
from trainnb.tasks.pretrain.task import make_task
from trainnb.training.engines.ddp import TorchEngine
from trainnb.training.runtime.devices import select_device

SAMPLE = Path(trainnb.__file__).with_name("samples") / "village" / "trades.txt"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """20 updates on the sample, then 60 with longer rows on other text; with dropout."""
    other = tmp_path_factory.mktemp("text") / "other.txt"
    other.write_text(SAMPLE.read_text()[:12000])
    second = {"data": other, "task.max_length": 32, "global_batch_size": 6, "max_steps": 60, "learning_rate": 5e-3}
    changes = {"architecture": {**SIZES, "vocab_size": 304, "max_position_embeddings": 128}, "later_phases": [second]}
    changes |= {"dllogger": True, "checkpoints.keep_last": 9, "schedule.decay": "sqrt", "schedule.hold_fraction": 0}
    settings = dict(max_steps=20, dropout=0.1, checkpoint_every=15, max_eval_examples=20)
    return lambda run_dir: pretrain_job(SAMPLE, changes, run_dir=run_dir, **settings)


@pytest.fixture(scope="module")
def whole(job, tmp_path_factory):
    return trainnb.train(job(tmp_path_factory.mktemp("whole") / "run"))


def dllogger(run):
    lines = (run.path / "dllogger.json").read_text().splitlines()
    assert all(line.startswith("DLLL ") for line in lines)
    return [json.loads(line[5:]) for line in lines]


def test_steps_are_numbered_through_while_the_schedule_restarts(whole):
    records = updates(whole)
    assert [record["step"] for record in records] == list(range(1, 81))
    assert (records[0]["samples"], records[20]["samples"]) == (11, 6)
    assert records[0]["tokens"] <= 11 * 16 and max(record["tokens"] for record in records[20:]) > 6 * 16
    assert [record["learning_rate"] for record in records[19:21]] == pytest.approx([0, 5e-3 / 3])
    assert records[0]["loss"] == pytest.approx(records[0]["masked_lm_loss"] + records[0]["next_sentence_loss"])
    assert whole.summary["eval"].keys() >= {"loss", "masked_lm_loss", "masked_lm_accuracy", "frequency_loss"}
    assert whole.summary["tokens_per_second"] > whole.summary["samples_per_second"] > 0
    assert [row["id"] for row in read_lines(whole.path / "predictions.jsonl")] == list(range(20))


def failed_after(step, whole, folder):
    """A copy of the whole run as it would be had it failed just after the checkpoint at `step`."""
    shutil.copytree(whole.path, folder, ignore=shutil.ignore_patterns("model", "summary.json"))
    (folder / "status.json").write_text(json.dumps({**whole.status, "state": "failed"}))
    kept = [record for record in read_lines(folder / "metrics.jsonl") if record["step"] <= step + 2]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in kept))
    for checkpoint in list_checkpoints(folder / "checkpoints"):
        if checkpoint.step > step:
            shutil.rmtree(checkpoint.path)
    return folder


@pytest.mark.slow
def test_a_run_resumed_in_phase_one_and_killed_in_phase_two_ends_where_the_whole_one_does(job, whole, tmp_path):
    folder = failed_after(15, whole, tmp_path / "run")
    kill_at_step(job(folder), 36)
    assert "Resuming from update 15:" in (folder / "logs" / "events.log").read_text()
    assert 30 <= list_checkpoints(folder / "checkpoints")[0].step < 80
    run = trainnb.train(job(folder))
    assert_identical(run, whole)
    assert run.summary["eval"] == whole.summary["eval"]
    *lines, summary = (line for line in dllogger(run) if line["step"] != "PARAMETER")
    assert [line["step"][1] for line in lines] == list(range(1, 81))
    assert [line["data"].get("step_loss", line["data"].get("final_loss")) for line in lines] == losses(whole)
    assert summary["step"] == [] and summary["data"]["training_sequences_per_second"] > 0


@pytest.mark.slow
def test_a_run_resumes_at_the_boundary(job, whole, tmp_path):
    folder = failed_after(20, whole, tmp_path / "run")
    assert_identical(trainnb.train(job(folder)), whole)
    assert "Resuming from update 20:" in (folder / "logs" / "events.log").read_text()


GROUPS = []
"""Kept alive: freeing a gloo group waits for its threads, and one of them may still want the GIL for the hook."""


@pytest.mark.parametrize("precision, dtype", [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_gradients_are_sent_once_an_update_in_half_precision(precision, dtype, tmp_path, monkeypatch):
    """DistributedDataParallel on a real process group, of one."""
    job = pretrain_job(write_shards(tmp_path / "shards"), reduce_precision=precision)
    task, sent, reduce = make_task(job, tmp_path), [], dist.all_reduce
    monkeypatch.setattr(dist, "all_reduce", lambda tensor, **more: sent.append(tensor) or reduce(tensor, **more))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    GROUPS.append(dist.group.WORLD)
    try:
        engine = TorchEngine(task, job, select_device("cpu", 0), task.initial_weight, workers=2)
        for row in range(3):
            with engine.accumulating(last=row == 2):
                inputs = task.splits["train"].batch(np.array([row]), None).inputs
                engine.backward(sum(engine.forward(task.loss, inputs).values()))
    finally:
        dist.destroy_process_group()
    assert {tensor.dtype for tensor in sent} == {dtype}
    assert sum(map(torch.numel, sent)) == sum(map(torch.numel, engine.model.parameters()))


def test_the_model_fills_masks_in_a_pipeline(whole):
    from transformers import BertForPreTraining, pipeline

    assert not BertForPreTraining.from_pretrained(whole.path / "model", output_loading_info=True)[1]["missing_keys"]
    text = "The baker works in the [MASK]."
    theirs, ours = pipeline("fill-mask", model=str(whole.path / "model"))(text), trainnb.load_model(whole.path)(text)
    assert [fill["token"] for fill in ours] == [fill["token"] for fill in theirs]
    assert [fill["score"] for fill in ours] == pytest.approx([fill["score"] for fill in theirs], abs=1e-5)


@pytest.mark.slow
def test_the_model_fine_tunes_in_the_tnews_recipe(whole, tmp_path):
    rows = [{"text": f"The {trade} works.", "label": trade} for trade in ("baker", "miller") * 20]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    values = {"model": whole.path / "model", "data": "rows.jsonl", "run_dir": "run", "max_steps": 30, "processes": 1}
    options = [part for name, value in {**values, "learning_rate": 0.01}.items() for part in ("-p", name, value)]
    done = command("papermill", REPOSITORY / "recipes" / "tnews.ipynb", "out.ipynb", *options, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert trainnb.Run(tmp_path / "run").summary["eval"]["accuracy"] == 1


@pytest.mark.slow
def test_the_recipe_runs_the_gaudi_preset_at_a_small_size(tmp_path):
    """Its layout, bf16, ZeRO-1 and fixed shapes, with gradients sent in half precision; on two CPU workers."""
    changes = {"architecture": {**SIZES, "layer_norm_large_model": True}, "task.max_length": 16, "nodes": 1}
    changes |= {"device": "cpu", "fixed_shapes": True, "reduce_precision": "bf16", "learning_rate": 0.02}
    values = {"preset": "bert-1.5b-gaudi", "data": write_shards(tmp_path / "shards", sizes=(16,)), "run_dir": "run"}
    values |= {"processes": 2, "global_batch_size": 16, "max_steps": 20, "overrides": json.dumps(changes)}
    options = [part for name, value in values.items() for part in ("-p", name, value)]
    done = command("papermill", REPOSITORY / "recipes" / "bert_pretrain.ipynb", "out.ipynb", *options, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert trainnb.Run(tmp_path / "run").summary["zero_stage"] == 1
    assert losses(tmp_path / "run")[-1] < losses(tmp_path / "run")[0] - 1
