"""The classification task, from files to a `model/` that transformers' pipeline can use."""

import json
import random

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import save_file

import trainnb
from trainnb.common.errors import TrainnbError
from trainnb.config.presets import preset
from trainnb.models.bert import PackedClassifier
from trainnb.models.weights import fill, meta_parameters
from trainnb.tasks.classify.inference import load_model
from trainnb.tasks.classify.task import make_task

WORDS = [f"w{number}" for number in range(12)]
LABELS = [7, 10, 104]
SIZE = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
FAMILIES = {
    "bert": {"intermediate_size": 24},
    "roberta": {"intermediate_size": 24},
    "megatron-bert": {"intermediate_size": 24},
    "distilbert": {"hidden_dim": 24},
    "gpt2": {"bos_token_id": 2, "eos_token_id": 3, "pad_token_id": None},
    "xlnet": {"d_head": 8, "d_inner": 24, "d_model": 16, "n_head": 2},
}
ROWS = np.arange(24)


def save_model(folder, family="bert"):
    torch.manual_seed(0)
    vocabulary = {token: index for index, token in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
    names = ["input_ids", "attention_mask"] + ([] if family == "distilbert" else ["token_type_ids"])
    hf.BertTokenizer(vocab=vocabulary, model_input_names=names).save_pretrained(folder)
    values = SIZE | {"vocab_size": len(vocabulary), "pad_token_id": 0, "initializer_range": 0.5} | FAMILIES[family]
    hf.AutoModel.from_config(hf.AutoConfig.for_model(family, **values)).save_pretrained(folder)
    return str(folder)


def save_data(folder, labels=LABELS):
    """Pairs, some longer than the limit of 12 tokens, whose first word gives the label."""
    rng = random.Random(0)
    folder.mkdir()
    for split, count in [("train", 96), ("dev", len(ROWS))]:
        texts = [[" ".join(rng.choices(WORDS, k=rng.randint(0, 7))) for _ in range(2)] for _ in range(count)]
        rows = [
            {"id": f"r{n}", "sentence1": f"{WORDS[n % 3]} {a}", "sentence2": f"{b} w5", "label": labels[n % 3]}
            for n, (a, b) in enumerate(texts)
        ]
        (folder / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return str(folder), [(row["sentence1"], row["sentence2"]) for row in rows]


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINNB_CACHE", str(tmp_path / "cache"))
    return save_data(tmp_path / "data")


def build(model, data, **overrides):
    task = make_task(preset("tnews", model=model, data=data, overrides={"task.max_length": 12, **overrides}), None)
    with meta_parameters():
        model = task.build_model()
    fill(model, task.initial_weight)
    return task, model


def export(task, model, folder):
    task.export(folder)
    save_file({name: value.data for name, value in model.named_parameters()}, folder / "model.safetensors")
    return folder


def pipeline_results(folder, pairs):
    pipeline = hf.pipeline("text-classification", str(folder), device="cpu")
    return pipeline([{"text": first, "text_pair": second} for first, second in pairs], truncation=True, top_k=None)


def expected_predictions(results):
    return [
        {"id": f"r{row}", "label": int(best["label"]), "name": best["label"], "reference": LABELS[row % 3]}
        | {"score": pytest.approx(best["score"], abs=1e-3)}
        for row, (best, *_) in enumerate(results)
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_pipeline_agrees_with_the_task(tmp_path, data, family):
    task, model = build(save_model(tmp_path / "base", family), data[0])
    assert isinstance(model, PackedClassifier) == (family in ("bert", "roberta", "megatron-bert"))
    assert task.splits["validation"].lengths(ROWS).max() == 12
    records = task.predict(model.eval(), task.splits["validation"].batch(ROWS, None).inputs, bool)
    results = pipeline_results(export(task, model, tmp_path / "model"), data[1])
    losses = [-np.log(next(r["score"] for r in results[n] if r["label"] == str(LABELS[n % 3]))) for n in ROWS]
    assert [record["loss"] for record in records] == pytest.approx(losses, abs=1e-3)
    expected = expected_predictions(results)
    assert [task.prediction("validation", row, records[row]) for row in ROWS] == expected
    loaded = load_model(tmp_path / "model")(data[1], batch_size=7)
    assert [result["label"] for result in loaded] == [line["label"] for line in expected]
    assert [result["score"] for result in loaded] == pytest.approx([best["score"] for best, *_ in results], abs=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_dropout_sets_every_dropout(tmp_path, data, family):
    base = save_model(tmp_path / "base", family)
    task, model = build(base, data[0], dropout=0.0)
    inputs = task.splits["train"].batch(ROWS, None).inputs
    assert model.training and task.loss(model, inputs)["loss"] == task.loss(model, inputs)["loss"]
    task, model = build(base, data[0], dropout=0.3)
    assert {module.p for module in model.modules() if isinstance(module, torch.nn.Dropout)} == {0.3}
    assert task.loss(model, inputs)["loss"] != task.loss(model, inputs)["loss"]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_trainable_parameter_gets_a_gradient(tmp_path, data, family):
    task, model = build(save_model(tmp_path / "base", family), data[0])
    task.loss(model, task.splits["train"].batch(ROWS[:1], None).inputs)["loss"].backward()
    assert [name for name, value in model.named_parameters() if value.requires_grad and value.grad is None] == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_dropout_prob": "0.1"}, "hidden_dropout_prob"),
        ({"intermediate_size": 24.0}, "intermediate_size"),
        ({"num_attention_heads": 3}, "attention heads"),
        ({"model_type": "brt"}, "no text classifier for model_type='brt'"),
    ],
)
def test_a_faulty_configuration_is_named(tmp_path, data, changes, message):
    base, file = save_model(tmp_path / "base"), tmp_path / "base/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    with pytest.raises(TrainnbError, match=message):
        build(base, data[0])


@pytest.mark.parametrize(
    "overrides", [{"fast_path": False}, {"fixed_shapes": True}, {"fast_path": False, "activation_checkpointing": True}]
)
def test_the_stock_path_computes_the_same_update(tmp_path, data, overrides):
    base, results = save_model(tmp_path / "base"), []
    for task, model in (build(base, data[0], dropout=0.0), build(base, data[0], dropout=0.0, **overrides)):
        (loss := task.loss(model, task.splits["train"].batch(ROWS, None).inputs)["loss"] / len(ROWS)).backward()
        results.append((loss, {name: parameter.grad for name, parameter in model.named_parameters()}))
    assert isinstance(model, hf.BertForSequenceClassification)
    assert model.bert.encoder.layer[0].gradient_checkpointing == ("activation_checkpointing" in overrides)
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


def test_a_trained_head_is_kept_only_for_its_own_labels(tmp_path, data):
    task, first = build(save_model(tmp_path / "base"), data[0], seed=1)
    tuned = str(export(task, first, tmp_path / "model"))
    assert build(tuned, data[0], seed=2)[1].classifier.weight.equal(first.classifier.weight)
    other = build(tuned, save_data(tmp_path / "other", ["a", "b", "c"])[0], seed=2)[1]
    assert not other.classifier.weight.equal(first.classifier.weight)
    assert other.bert.pooler.dense.weight.equal(first.bert.pooler.dense.weight)


def test_a_configuration_file_gives_seeded_weights(tmp_path, data):
    base = save_model(tmp_path / "base")
    models = [build(base, data[0]), *(build(f"{base}/config.json", data[0], seed=seed) for seed in (1, 1, 2))]
    pretrained, one, again, two = (model.bert.embeddings.word_embeddings.weight for _, model in models)
    assert one.equal(again) and not one.equal(two) and not one.equal(pretrained)


def test_load_model_takes_one_text_or_many(tmp_path, data):
    classify = load_model(export(*build(save_model(tmp_path / "base"), data[0]), tmp_path / "model"))
    assert [classify("w1 " * 900)] == classify(["w1 " * 10]) and classify([]) == []
    assert classify(("w1", "w2")) != classify("w1")
    with pytest.raises(TrainnbError, match="Give a text"):
        classify([None])
    with pytest.raises(TrainnbError, match="batch_size=0"):
        classify(["w1"], batch_size=0)


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "family"), [("off", "roberta"), (3, "megatron-bert")])
def test_a_runs_model_gives_its_predictions_in_the_pipeline(tmp_path, data, stage, family):
    overrides = {"task.max_length": 12, "activation_checkpointing": True, "device": "cpu"}
    layout = {"zero_stage": stage, "processes": 1 if stage == "off" else 2}
    if stage == 3:
        pytest.importorskip("deepspeed")
        overrides["deepspeed.extra"] = {"zero_optimization": {"stage3_param_persistence_threshold": 0}}
    paths = {"model": save_model(tmp_path / "base", family), "data": data[0], "run_dir": str(tmp_path / "run")}
    run = trainnb.train(preset("tnews", **paths, **layout, epochs=4, learning_rate=0.01, overrides=overrides))
    predictions = [json.loads(line) for line in (tmp_path / "run/predictions.jsonl").read_text().splitlines()]
    results = pipeline_results(tmp_path / "run/model", data[1])
    assert predictions == expected_predictions(results)
    assert len({line["label"] for line in predictions}) > 1
    losses = [-np.log(next(r["score"] for r in results[n] if r["label"] == str(LABELS[n % 3]))) for n in ROWS]
    assert run.summary["eval"]["loss"] == pytest.approx(np.mean(losses), abs=1e-4)
    assert run.summary["zero_stage"] == (None if stage == "off" else 3)
