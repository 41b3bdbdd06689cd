"""LoRA and frozen weights: any layout, resuming, and what the run leaves. peft and the stock models are the judges."""

import json
import random
import shutil
import warnings

import pytest
import torch
from damage import delete, flip, truncate
from helpers import (
    assert_identical,
    assert_same_training,
    kill_at_step,
    last_weights,
    make_tiny_bert,
    read_lines,
    slow,
    weights,
)
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer, WhisperForConditionalGeneration
from whisper_fixtures import make_checkpoint, make_corpus, tones

import trainnb

LORA = {"lora.rank": 3, "lora.alpha": 12}
LAST = {"checkpoints.monitor": None, "checkpoints.patience": None}
THOROUGH = pytest.mark.system(reason="more of LoRA's layouts and tasks")


@pytest.fixture(scope="module")
def job(tiny_job):
    return lambda run_dir, overrides=None, **parameters: tiny_job(run_dir, LORA | (overrides or {}), **parameters)


@pytest.fixture(scope="module")
def reference(job, tmp_path_factory):
    return trainnb.train(job(tmp_path_factory.mktemp("lora") / "run", LAST))


def adapted(base, run):
    from peft import PeftModel

    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="peft")
        return PeftModel.from_pretrained(base, run.path / "adapter").eval()


def dev_loss(model, run):
    rows, labels = read_lines(f"{run.job.data}/dev.json"), {"100": 0, "104": 1, "106": 2}
    tokenizer = AutoTokenizer.from_pretrained(run.path / "adapter")
    inputs = tokenizer([row["sentence"] for row in rows], padding=True, return_tensors="pt")
    return model(**inputs, labels=torch.tensor([labels[row["label"]] for row in rows])).loss.item()


def classifier(folder):
    return AutoModelForSequenceClassification.from_pretrained(folder, num_labels=3)


def events(run):
    return "".join(file.read_text() for file in run.path.glob("logs/events.log"))


def test_the_adapter_and_the_merged_model_give_the_runs_loss(reference, tiny_bert):
    loss, model = reference.summary["eval"]["loss"], adapted(classifier(tiny_bert), reference)
    assert dev_loss(model, reference) == pytest.approx(loss, abs=1e-5)
    assert dev_loss(classifier(reference.path / "model"), reference) == pytest.approx(loss, abs=1e-5)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.zero_()
    assert dev_loss(model, reference) != pytest.approx(loss, abs=1e-3), "the adapters are to matter"


def test_a_checkpoint_has_only_what_is_trained_and_was_foreseen(reference, tiny_bert):
    saved = last_weights(reference)
    assert {name for name in saved if ".lora_" not in name} == {"classifier.weight", "classifier.bias"}
    base = json.loads((reference.checkpoints[0] / "state.json").read_text())["base"]
    assert base["source"] == str(tiny_bert)
    assert base["tensors"].keys() == weights(reference).keys() - saved.keys()
    adapters = sum(value.size for name, value in saved.items() if ".lora_" in name)
    assert trainnb.check(reference.job).storage.checkpoint == 12 * adapters


@pytest.mark.parametrize(
    "layout",
    [
        slow(dict(processes=2, micro_batch_size=4, activation_checkpointing=True), id="ddp"),
        slow(dict(processes=2, zero_stage=3, micro_batch_size=4), id="zero-3"),
        pytest.param(dict(fast_path=False, activation_checkpointing=True), id="peft's-forward", marks=THOROUGH),
        *(pytest.param(dict(processes=2, zero_stage=stage), id=f"zero-{stage}", marks=THOROUGH) for stage in (0, 2)),
    ],
)
def test_layouts_agree(layout, job, reference, tmp_path):
    run = trainnb.train(job(tmp_path / "run", LAST, **layout))
    assert_same_training(run, reference)
    ours, theirs = (load_file(one.path / "adapter/adapter_model.safetensors") for one in (run, reference))
    assert ours.keys() == theirs.keys() and max(abs(ours[name] - theirs[name]).max() for name in ours) < 1e-4


@pytest.mark.parametrize("stage", [slow("off"), *(pytest.param(stage, marks=THOROUGH) for stage in (1, 3))])
def test_bf16_resumes_and_exports_the_base_unrounded(stage, job, reference, tiny_bert, tmp_path):
    settings = dict(precision="bf16", zero_stage=stage, processes=1 + (stage == 3), overrides=LAST)
    whole = trainnb.train(job(tmp_path / "whole", checkpoint_every=6, **settings))
    assert_identical_weights(trainnb.train(job(tmp_path / "rest", branch_from=whole.checkpoints[1], **settings)), whole)
    name = "embeddings.word_embeddings.weight"
    assert (weights(whole)[f"bert.{name}"] == load_file(tiny_bert / "model.safetensors")[name]).all()
    assert dev_loss(adapted(classifier(tiny_bert), whole), whole) == pytest.approx(
        whole.summary["eval"]["loss"], abs=0.03
    )


def assert_identical_weights(run, reference):
    ours, theirs = weights(run), weights(reference)
    assert ours.keys() == theirs.keys() and [name for name in ours if (ours[name] != theirs[name]).any()] == []


@THOROUGH
def test_a_killed_run_resumes_exactly(job, tmp_path):
    settings = dict(max_steps=150, eval_every=0, dropout=0.1, overrides={"lora.dropout": 0.1})
    kill_at_step(job(tmp_path / "killed", checkpoint_every=7, **settings), 20)
    resumed = trainnb.train(job(tmp_path / "killed", **settings))
    assert "Resuming from update" in events(resumed)
    assert_identical(resumed, trainnb.train(job(tmp_path / "whole", **settings)))


@pytest.mark.parametrize(
    ("file", "harm"),
    [
        slow("adapter/adapter_model.safetensors", flip),
        pytest.param("adapter/adapter_config.json", delete, marks=THOROUGH),
        pytest.param("model/model.safetensors", truncate, marks=THOROUGH),
    ],
)
def test_a_damaged_export_is_written_again(file, harm, job, reference, tmp_path):
    copy = shutil.copytree(reference.path, tmp_path / "run")
    harm(copy / file, random.Random(0))
    assert f"had finished, but {file}" in events(trainnb.train(job(copy, LAST)))
    assert (copy / file).read_bytes() == (reference.path / file).read_bytes()


@THOROUGH
def test_the_adapter_stands_in_for_a_deleted_best_checkpoint(job, tmp_path):
    best = job(tmp_path / "run", {"checkpoints.monitor": "accuracy"})
    run = trainnb.train(best)
    summary = run.summary
    assert summary["model_step"] < 10
    for path in run.checkpoints[1:]:
        shutil.rmtree(path)
    (run.path / "predictions.jsonl").unlink()
    again = trainnb.train(best).summary
    assert (again["model_step"], again["eval"]) == (summary["model_step"], summary["eval"])


@pytest.mark.slow
def test_a_changed_base_is_refused_by_name(job, tiny_bert, tmp_path):
    base = shutil.copytree(tiny_bert, tmp_path / "base")
    stored = load_file(base / "model.safetensors")
    # The check before the queue sees a file's size and end. This tensor is at the end, and never used.
    stored["zzz"] = torch.zeros(1 << 18).numpy()
    save_file(stored, base / "model.safetensors")
    run = trainnb.train(job(tmp_path / "run", model=base, max_steps=2))
    longer = trainnb.change(run.job, max_steps=4)
    save_file(stored | {"pooler.dense.bias": stored["pooler.dense.bias"] + 1}, base / "model.safetensors")
    with pytest.raises(trainnb.TrainnbError, match=f"{base} is not as it was in training: its bert.pooler.dense.bias"):
        trainnb.train(longer)
    make_tiny_bert(base, initializer_range=0.1)
    with pytest.raises(trainnb.TrainnbError, match=f"The base model {base} is not as it was in training"):
        trainnb.check(longer).require()


@pytest.mark.parametrize(
    ("start", "overrides"),
    [
        slow("checkpoint", {}),
        *(pytest.param(*case, marks=THOROUGH) for case in (("checkpoint", LORA), ("run", {}), ("run", LORA))),
    ],
)
def test_init_from_starts_where_the_run_ended(start, overrides, tiny_job, reference, tmp_path):
    source = reference.path if start == "run" else reference.checkpoints[0]
    run = trainnb.train(tiny_job(tmp_path / "run", overrides, init_from=source, max_steps=0))
    assert run.summary["eval"]["loss"] == pytest.approx(reference.summary["eval"]["loss"], abs=1e-5)
    assert "Warning" not in events(run)
    if overrides:
        base = json.loads((run.path / "adapter/adapter_config.json").read_text())["base_model_name_or_path"]
        assert dev_loss(adapted(classifier(base), run), run) == pytest.approx(run.summary["eval"]["loss"], abs=1e-5)


@pytest.mark.parametrize(
    ("changes", "field", "message"),
    [
        ({"freeze": ["encoder.layers.0"]}, "freeze", "Did you mean encoder.layer.0"),
        ({"freeze": ["layer.2"]}, "freeze", "matches none"),
        ({"lora.targets": ["query", "q_proj"]}, "lora.targets", "'q_proj' matches none of the model's linear layers"),
        ({"lora.modules_to_save": ["embed_tokens"]}, "lora.modules_to_save", "matches none"),
        ({"freeze": ["bert.embeddings", "classifier"], "lora.targets": ["layer.1.*.query"]}, None, None),
    ],
)
def test_check_holds_patterns_against_the_model(changes, field, message, job, tmp_path):
    errors = trainnb.check(job(tmp_path / "run", changes)).errors
    assert [(error.field, message in error.message) for error in errors] == [(field, True)] * bool(field)


def test_check_refuses_a_branch_with_other_adapters(job, reference, tmp_path):
    with pytest.raises(trainnb.TrainnbError, match="trained with lora.rank=3, and this job has 4"):
        trainnb.check(job(tmp_path / "run", {"lora.rank": 4}, branch_from=reference.checkpoints[0])).require()


@pytest.mark.parametrize(
    "layout", [{}, pytest.param(dict(processes=2, zero_stage=3, precision="bf16"), marks=THOROUGH)]
)
def test_freeze_leaves_just_those_weights(layout, tiny_job, tiny_bert, tmp_path):
    run = trainnb.train(tiny_job(tmp_path / "run", freeze=["embeddings", "layer.0"], max_steps=3, **layout))
    before, after = load_file(tiny_bert / "model.safetensors"), weights(run)
    same = {f"bert.{name}" for name in before if (before[name] == after[f"bert.{name}"]).all()}
    frozen = {name for name in after if name.startswith(("bert.embeddings.", "bert.encoder.layer.0."))}
    assert {name for name in same if not name.endswith("layer.1.attention.self.key.bias")} == frozen
    assert last_weights(run).keys() == after.keys() - frozen
    assert not (run.path / "adapter").exists()


@THOROUGH
def test_whisper_agrees_under_zero_3_and_its_adapter_is_the_merged_model(tmp_path):
    model = make_checkpoint(tmp_path / "model", encoder_layers=1, decoder_layers=1, init_std=0.1)
    sizes = dict(max_steps=3, global_batch_size=5, max_eval_examples=4, eval_every=0, dropout=0, learning_rate=1e-2)
    files = dict(model=model, data=make_corpus(tmp_path / "data", tones()), processes=1, device="cpu")
    job = trainnb.preset("whisper-tiny", overrides=LORA | {"task.language": "english"}, **files, **sizes)
    run = trainnb.train(trainnb.change(job, run_dir=tmp_path / "stock", fast_path=False))
    layout = dict(processes=2, zero_stage=3, activation_checkpointing=True)
    assert_same_training(trainnb.train(trainnb.change(job, run_dir=tmp_path / "sharded", **layout)), run)
    load = WhisperForConditionalGeneration.from_pretrained
    base, merged = load(job.model), load(run.path / "model")
    features = torch.randn(1, base.config.num_mel_bins, 2 * base.config.max_source_positions)
    inputs = dict(input_features=features, decoder_input_ids=torch.tensor([[1, 2, 3]]))
    assert not torch.allclose(base(**inputs).logits, merged(**inputs).logits, atol=1e-3)
    torch.testing.assert_close(adapted(base, run)(**inputs).logits, merged(**inputs).logits, atol=1e-4, rtol=0)
