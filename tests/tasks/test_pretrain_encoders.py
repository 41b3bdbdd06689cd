"""Going on with the pretraining of other encoders than BERT."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from encoder_fixtures import make_encoder, sentences
from helpers import assert_identical, assert_same_training, slow, updates
from pretrain_fixtures import write_shards

import trainnb
from trainnb.models.weights import fill
from trainnb.tasks.pretrain.model.encoders import TOKENWISE_HEADS
from trainnb.tasks.pretrain.prepare import inspect, load
from trainnb.tasks.pretrain.stand_in import StandIn
from trainnb.tasks.pretrain.task import make_task

LINES = [" ".join(words).replace(" .", ".") for words, _ in sentences()]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text("\n\n".join(" ".join(LINES[start : start + 6]) for start in range(0, len(LINES), 6)))
    return path


def continued(folder, family, text, overrides=None, head="ForMaskedLM", **parameters):
    model = make_encoder(folder / "model", family, head)
    job = trainnb.preset("masked-lm", model=model, data=text, global_batch_size=7, max_steps=4, learning_rate=3e-3)
    job = trainnb.change(job, dropout=0, processes=1, device="cpu", max_eval_examples=5)
    return trainnb.change(job, overrides, **parameters)


def both_models(job, folder):
    """Ours with a batch, and the stock model with the same rows as transformers takes them."""
    task = make_task(job, folder)
    fill(ours := task.build_model(), task.initial_weight)
    split, stock = task.splits["train"], transformers.AutoModelForMaskedLM.from_pretrained(job.model).eval()
    rows = [split.batch(np.array([row]), None).inputs for row in range(5)]
    ids, labels = [row["input_ids"].flatten() for row in rows], []
    for row, own in zip(rows, ids, strict=True):
        real = row["labels"] >= 0
        labels.append(torch.full_like(own, -100).index_put_((row["masked"][real],), row["labels"][real]))
    masks = [row.get("attention_mask", torch.ones_like(own)).flatten() for row, own in zip(rows, ids, strict=True)]
    columns = {"input_ids": (ids, stock.config.pad_token_id), "attention_mask": (masks, 0), "labels": (labels, -100)}
    inputs = {name: torch.nn.utils.rnn.pad_sequence(one, True, filling) for name, (one, filling) in columns.items()}
    return task, ours, split.batch(np.arange(5), None), stock, inputs


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        *((family, {}) for family in (*TOKENWISE_HEADS, "ernie")),
        ("roberta", {"fast_path": False}),
        ("roberta", {"fixed_shapes": True}),
        ("roberta", {"activation_checkpointing": True}),
        ("distilbert", {"activation_checkpointing": True, "task.next_sentence": True}),
    ],
)
def test_loss_and_gradients_are_the_stock_model_s(family, overrides, text, tmp_path):
    task, ours, batch, stock, inputs = both_models(continued(tmp_path, family, text, overrides), tmp_path)
    terms = task.loss(ours, batch.inputs)
    assert terms.keys() == task.loss_weights.keys() == batch.targets.keys() == {"masked_lm_loss"}
    (loss := terms["masked_lm_loss"] / batch.targets["masked_lm_loss"]).backward()
    (expected := stock(**inputs).loss).backward()
    torch.testing.assert_close(loss, expected)
    gradients = [{name: one.grad for name, one in model.named_parameters()} for model in (ours, stock)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("fixed_shapes", [False, True])
@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_a_criterion_replaces_the_masked_loss(family, fixed_shapes, text, tmp_path):
    task, ours, batch, stock, inputs = both_models(
        continued(tmp_path, family, text, fixed_shapes=fixed_shapes), tmp_path
    )
    task.criterion = lambda logits, labels: F.cross_entropy(logits, labels, reduction="none", label_smoothing=0.5)
    logits = stock(**inputs).logits.flatten(0, 1)
    expected = F.cross_entropy(logits, inputs["labels"].flatten(), reduction="sum", label_smoothing=0.5)
    torch.testing.assert_close(task.loss(ours, batch.inputs)["masked_lm_loss"], expected)
    records = task.predict(ours, batch.inputs, bool)
    assert sum(sum(record["losses"]) for record in records) == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("family", ["roberta", "xlm-roberta", "distilbert"])
def test_a_row_is_what_the_model_s_tokenizer_makes_of_its_text(family, tmp_path):
    (tmp_path / "data").mkdir()
    for name in ("train", "valid"):
        (tmp_path / f"data/{name}.txt").write_text(passage := " ".join(LINES[:3]))
    overrides = {"task.short_probability": 0, "task.max_length": 200, "task.mask_probability": 1}
    job = continued(tmp_path, family, tmp_path / "data", overrides, global_batch_size=1)
    inputs = make_task(job, tmp_path).splits["train"].batch(np.arange(1), None).inputs
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    (first, *inner, last), shown = tokenizer.encode(passage), inputs["input_ids"].flatten().tolist()
    assert (shown[0], inputs["labels"].tolist(), shown[-1]) == (first, inner, last)
    assert set(shown[1:-1]) & set(tokenizer.all_special_ids) == {tokenizer.mask_token_id}


@pytest.mark.parametrize("family", ["roberta", slow("modernbert"), slow("deberta-v2"), slow("electra")])
def test_a_run_ends_in_a_model_for_the_pipeline(family, text, tmp_path):
    run = trainnb.train(continued(tmp_path, family, text, {"task.next_sentence": True}, run_dir=tmp_path / "run"))
    assert "next_sentence_loss" not in updates(run)[0] | run.summary["eval"]
    pipe = transformers.pipeline("fill-mask", model=run.path / "model")
    theirs, ours = pipe(f"to {pipe.tokenizer.mask_token} and"), trainnb.load_model(run.path)("to [MASK] and")
    for name in ("token", "token_str", "score"):
        assert [one[name] for one in ours] == pytest.approx([one[name] for one in theirs], abs=1e-5)
    assert trainnb.predict(run.path, ["to [MASK] and"])["score"][0] == pytest.approx(theirs[0]["score"], abs=1e-5)
    again = trainnb.change(run.job, model=run.path / "model", run_dir=None)
    assert load(again).vocabulary.digest == load(run.job).vocabulary.digest


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        slow("distilbert", {}),
        slow("roberta", {"parallel.tensor": 2}),
        slow("roberta", {"zero_stage": 3}),
        slow("modernbert", {"parallel.fsdp": True}),
    ],
)
def test_two_workers_agree_with_one(family, layout, text, tmp_path):
    one = trainnb.train(job := continued(tmp_path, family, text, run_dir=tmp_path / "one"))
    assert_same_training(
        trainnb.train(trainnb.change(job, layout, run_dir=tmp_path / "two", processes=2, micro_batch_size=2)), one
    )


@pytest.mark.slow
def test_a_run_with_adapters_is_lengthened_exactly_with_another_cache(text, tmp_path, monkeypatch):
    job = continued(
        tmp_path, "xlm-roberta", text, {"lora.rank": 2, "schedule.decay": "none", "schedule.warmup_steps": 0}
    )
    whole = trainnb.train(trainnb.change(job, run_dir=tmp_path / "whole"))
    trainnb.train(trainnb.change(job, run_dir=tmp_path / "parts", max_steps=2))
    monkeypatch.setenv("TRAINNB_CACHE", str(tmp_path / "cache"))
    assert_identical(trainnb.train(trainnb.change(job, run_dir=tmp_path / "parts")), whole)


@pytest.mark.parametrize("family", ["roberta", "megatron-bert"])
def test_the_plan_counts_the_parameters(family, text, tmp_path):
    job = continued(tmp_path, family, text, {"task.next_sentence": True})
    assert (
        trainnb.check(job).plan.parameters
        == transformers.AutoModelForMaskedLM.from_pretrained(job.model).num_parameters()
    )


@pytest.mark.parametrize("family", ["roberta", "distilbert"])
def test_the_stand_in_for_dry_runs(family, text, tmp_path):
    job = continued(tmp_path, family, text, {"task.next_sentence": True})
    task = StandIn(job, load(job).config)
    assert task.loss(task.build_model(), task.inputs(2, 12)).keys() == task.loss_weights.keys()


def test_what_does_not_fit_is_named_before_training(text, tmp_path):
    job = continued(tmp_path, "electra", text, {"task.next_sentence": True}, head="ForPreTraining")
    found = " ".join(map(str, inspect(job).findings))
    assert "no next-sentence head" in found and "head starts out random" in found and "ELECTRA's generator" in found
    (tmp_path / "bare").mkdir()
    bare = shutil.copy(tmp_path / "model/config.json", tmp_path / "bare")
    (decoder := tmp_path / "decoder.json").write_text(json.dumps({"model_type": "llama"}))
    refused = {
        "has BERT's shards": {"data": write_shards(tmp_path / "shards")},
        "No tokenizer is found": {"model": bare},
        "no masked LM with model_type='llama'": {"model": decoder},
        "lacks a mask token": {"task.tokenizer": make_encoder(tmp_path / "gpt2", "gpt2")},
        "task.max_length=511 needs more": {"model": make_encoder(tmp_path / "r", "roberta"), "task.max_length": 511},
        "parallel.tensor": {"parallel.tensor": 2, "processes": 2},
    }
    for message, overrides in refused.items():
        with pytest.raises(trainnb.TrainnbError, match=message):
            trainnb.check(trainnb.change(job, overrides)).require()
