"""Any layout computes the same updates, scores and predictions."""

import pytest
from helpers import assert_same_training, losses, read_lines, slow, updates, weights

import trainnb

OFFLOAD = {"deepspeed.offload_optimizer": True}
OFFLOAD_ALL = {**OFFLOAD, "deepspeed.offload_parameters": True}
LAYOUTS = [
    pytest.param(dict(processes=2, micro_batch_size=4), id="ddp"),
    slow(dict(processes=2, zero_stage=0, micro_batch_size=5), id="zero-0"),
    slow(dict(processes=2, zero_stage=1, micro_batch_size=2, overrides=OFFLOAD), id="zero-1"),
    pytest.param(dict(processes=2, zero_stage=2, micro_batch_size=5, overrides=OFFLOAD), id="zero-2"),
    slow(dict(processes=2, zero_stage=3, micro_batch_size=1, overrides=OFFLOAD_ALL), id="zero-3"),
    # Shares of 4, 4 and 3 rows, so that one worker has a pass less to make than the others.
    pytest.param(dict(processes=3, micro_batch_size=3), id="ddp-on-three"),
    slow(dict(processes=3, zero_stage=2, micro_batch_size=3), id="zero-2-on-three"),
    slow(dict(processes=3, zero_stage=3, micro_batch_size=3), id="zero-3-on-three"),
]


@pytest.fixture(scope="module")
def job(tiny_job):
    """45 rows in batches of 11: an epoch's last batch has one row, which leaves the other workers with none."""
    return lambda run_dir, **parameters: tiny_job(run_dir, global_batch_size=11, **parameters)


@pytest.fixture(scope="module")
def reference(job, tmp_path_factory):
    return trainnb.train(job(tmp_path_factory.mktemp("one") / "run"))


def test_the_reference_learns_across_short_batches(reference):
    assert [record["samples"] for record in updates(reference)] == [11, 11, 11, 11, 1] * 2
    assert max(record["grad_norm"] for record in updates(reference)) > 1, "clipping is to be exercised"
    assert (reference.summary["world_size"], reference.summary["zero_stage"]) == (1, None)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_several_workers_agree_with_one(layout, job, reference, tmp_path):
    run = trainnb.train(job(tmp_path / "run", eval_batch_size=3, **layout))
    assert (run.summary["world_size"], run.summary["zero_stage"]) == (layout["processes"], layout.get("zero_stage"))
    assert_same_training(run, reference)
    ours, theirs = run.summary["eval"], reference.summary["eval"]
    assert ours["loss"] == pytest.approx(theirs["loss"], abs=1e-4)
    assert (ours["examples"], ours["confusion"]) == (13, theirs["confusion"])
    predictions = [read_lines(one.path / "predictions.jsonl") for one in (run, reference)]
    assert [(row["id"], row["label"]) for row in predictions[0]] == [
        (row["id"], row["label"]) for row in predictions[1]
    ]
    assert [row["id"] for row in predictions[0]] == list(range(1000, 1007))
    assert "_tensor` is deprecated" not in (run.path / "logs" / "rank-0.log").read_text()


@pytest.mark.parametrize("zero_stage", ["off", slow(0), slow(2), slow(3)])
@pytest.mark.parametrize("workers", [1, 2])
def test_bf16_follows_fp32_and_keeps_fp32_weights(workers, zero_stage, job, reference, tmp_path):
    settings = dict(zero_stage=zero_stage, precision="bf16", micro_batch_size=4, activation_checkpointing=True)
    run = trainnb.train(job(tmp_path / "run", processes=workers, **settings))
    assert run.summary["world_size"] == workers
    assert run.summary["zero_stage"] == (None if zero_stage == "off" else zero_stage)
    ours, theirs = ([record["grad_norm"] for record in updates(one)] for one in (run, reference))
    assert ours == pytest.approx(theirs, rel=0.03)
    assert losses(run) == pytest.approx(losses(reference), abs=0.05)
    assert losses(run) != pytest.approx(losses(reference), abs=1e-5)
    weight = weights(run)["classifier.weight"]
    assert (weight.view("uint32") & 0xFFFF).any(), "the saved weights are rounded to bf16"
