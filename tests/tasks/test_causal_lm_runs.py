"""Causal models in real runs: any layout, resuming, and what the run leaves. transformers and peft are the judges."""

import json
import math
import os
import warnings

import nbformat
import pytest
import torch
from causal_fixtures import FAMILIES, causal_job, make_tiny_lm, write_chats, write_texts
from helpers import (
    REPOSITORY,
    assert_identical,
    assert_same_training,
    command,
    kill_at_step,
    losses,
    read_lines,
    updates,
)
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

import trainnb

pytestmark = pytest.mark.slow
THOROUGH = pytest.mark.system(reason="more of the causal models' layouts and families")
LORA = {"lora.rank": 4}
ANSWERS = {"task.generate_examples": 4, "task.max_new_tokens": 6}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("causal")
    models, chats = {kind: make_tiny_lm(folder / kind, kind) for kind in FAMILIES}, write_chats(folder / "chats")

    def job(run_dir, overrides=None, kind="llama", **parameters):
        return causal_job(models[kind], chats, ANSWERS | (overrides or {}), run_dir=run_dir, **parameters)

    return job


@pytest.fixture(scope="module")
def reference(job, tmp_path_factory):
    """The run of one process, with LoRA or without."""
    folder = tmp_path_factory.mktemp("references")
    return lambda lora: trainnb.train(job(folder / str(lora), LORA if lora else {}))


def chats_of(run, split):
    return [row["messages"] for row in read_lines(f"{run.job.data}/{split}.jsonl")]


def stock_loss(model, tokenizer, chats):
    """transformers' loss on a padded batch with masked labels, the number of targets, and that of all tokens."""
    batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
    labels, end = torch.full_like(batch["input_ids"], -100), tokenizer.convert_tokens_to_ids("<|im_end|>")
    for row, (chat, ids) in enumerate(zip(chats, batch["input_ids"], strict=True)):
        for at in (at for at, message in enumerate(chat) if message["role"] == "assistant"):
            start = len(tokenizer.apply_chat_template(chat[:at], add_generation_prompt=True, return_dict=False))
            answer = slice(start, ids.tolist().index(end, start) + 1)
            labels[row, answer] = ids[answer]
    return model(**batch, labels=labels).loss, int((labels >= 0).sum()), int(batch["attention_mask"].sum())


@pytest.mark.parametrize("kind", ["llama", *(pytest.param(kind, marks=THOROUGH) for kind in list(FAMILIES)[1:])])
def test_an_update_is_the_stock_models_and_so_is_the_score(kind, job, tmp_path):
    run = trainnb.train(job(tmp_path / "run", kind=kind, max_steps=1, global_batch_size=45, micro_batch_size=7))
    model, tokenizer = AutoModelForCausalLM.from_pretrained(run.job.model), AutoTokenizer.from_pretrained(run.job.model)
    loss, _, tokens = stock_loss(model, tokenizer, chats_of(run, "train"))
    norm = torch.nn.utils.get_total_norm(torch.autograd.grad(loss, list(model.parameters())))
    (update,) = updates(run)
    assert (update["loss"], update["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
    assert update["tokens"] == tokens
    loss, targets, _ = stock_loss(
        AutoModelForCausalLM.from_pretrained(run.path / "model"), tokenizer, chats_of(run, "dev")
    )
    scores = run.summary["eval"]
    assert (scores["examples"], scores["tokens"]) == (13, targets)
    assert (scores["loss"], scores["perplexity"]) == pytest.approx((loss.item(), math.exp(loss.item())), rel=1e-5)


DDP, ZERO_3 = dict(processes=2, micro_batch_size=4), dict(processes=2, zero_stage=3, eval_batch_size=3)


@pytest.mark.parametrize(
    ("layout", "lora"),
    [
        pytest.param(DDP | {"activation_checkpointing": True}, True, id="ddp-lora"),
        pytest.param(ZERO_3, False, id="zero-3"),
        pytest.param(DDP, False, id="ddp", marks=THOROUGH),
        pytest.param(ZERO_3 | {"activation_checkpointing": True}, True, id="zero-3-lora", marks=THOROUGH),
        pytest.param(DDP | {"fast_path": False}, True, id="padded-lora", marks=THOROUGH),
        pytest.param({"fixed_shapes": True}, False, id="fixed-shapes", marks=THOROUGH),
    ],
)
def test_layouts_agree(layout, lora, job, reference, tmp_path):
    run, one = trainnb.train(job(tmp_path / "run", LORA if lora else {}, **layout)), reference(lora)
    assert_same_training(run, one)
    assert run.summary["eval"] == pytest.approx(one.summary["eval"], rel=1e-4)
    assert read_lines(run.path / "generations.jsonl") == read_lines(one.path / "generations.jsonl")


@THOROUGH
def test_a_killed_lora_run_resumes_exactly_and_keeps_its_first_answers(job, tmp_path):
    settings = dict(overrides=LORA | {"lora.dropout": 0.1}, max_steps=150, eval_every=0)
    kill_at_step(job(tmp_path / "killed", checkpoint_every=7, **settings), 20)
    resumed, whole = (trainnb.train(job(tmp_path / name, **settings)) for name in ("killed", "whole"))
    assert "Resuming from update" in (resumed.path / "logs/events.log").read_text()
    assert_identical(resumed, whole)
    assert read_lines(resumed.path / "generations.jsonl") == read_lines(whole.path / "generations.jsonl")


def assert_exports_give_the_runs_loss_and_text(run, chats):
    from peft import PeftModel

    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="peft")
        base = AutoModelForCausalLM.from_pretrained(run.job.model, dtype=torch.float32)
        adapted = PeftModel.from_pretrained(base, run.path / "adapter").eval()
    merged, answer = pipeline("text-generation", model=str(run.path / "model")), trainnb.load_model(run)
    tokenizer, lines = AutoTokenizer.from_pretrained(run.path / "adapter"), read_lines(run.path / "generations.jsonl")
    with torch.no_grad():
        for model in (adapted, merged.model):
            assert stock_loss(model, tokenizer, chats)[0].item() == pytest.approx(run.summary["eval"]["loss"], abs=1e-4)
    assert len(lines) == 4 and any(line["before"] != line["after"] for line in lines)
    for line in lines:
        asked = chats[line["id"]][:-1]
        assert merged(asked)[0]["generated_text"][-1]["content"] == answer(asked) == line["after"]
        inputs = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")
        written = adapted.generate(**inputs, generation_config=merged.model.generation_config)
        assert tokenizer.decode(written[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True) == line["after"]


@pytest.mark.parametrize("kind", ["llama", pytest.param("gpt2", marks=THOROUGH)])
def test_the_merged_model_and_the_adapter_give_the_runs_loss_and_text(kind, job, tmp_path):
    run = trainnb.train(job(tmp_path / "run", LORA, kind=kind, learning_rate=0.05, max_steps=12))
    assert run.summary["eval"]["loss"] < run.summary["eval_before"]["loss"] - 0.1
    assert_exports_give_the_runs_loss_and_text(run, chats_of(run, "dev"))


@THOROUGH
def test_chats_and_text_mix_on_any_layout(job, tmp_path):
    sources = [{"data": job(None).data, "weight": 1}, {"data": str(write_texts(tmp_path / "texts")), "weight": 2}]
    mixed = trainnb.change(job(tmp_path / "one"), {"data": None, "task.sources": sources, "task.max_length": 64})
    run = trainnb.train(trainnb.change(mixed, run_dir=tmp_path / "two", loader_workers=1, **DDP))
    assert_same_training(run, trainnb.train(mixed))


def test_gpt_tiny_learns_from_raw_text(tmp_path):
    run = trainnb.train(trainnb.preset("gpt-tiny", run_dir=tmp_path / "run", max_steps=40, processes=1, device="cpu"))
    assert losses(run)[-1] < losses(run)[0] - 2
    assert run.summary["eval"]["perplexity"] < run.summary["eval_before"]["perplexity"] / 3
    assert trainnb.load_model(run)(["The", "A"], max_new_tokens=3)[0].strip()


@pytest.mark.system(reason="tunes a real model of 135M parameters")
def test_the_recipe_changes_a_real_models_answers(tmp_path):
    env = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    ended = command("papermill", REPOSITORY / "recipes/causal_lm.ipynb", "out.ipynb", cwd=tmp_path, env=env)
    assert ended.returncode == 0, ended.stderr
    (run,) = map(trainnb.Run, tmp_path.glob("runs/chat-lora-*"))
    lines = read_lines(run.path / "generations.jsonl")
    assert all(line["after"].startswith("Ahoy, sailor!") and "Ahoy" not in line["before"] for line in lines)
    report = json.dumps([cell.get("outputs") for cell in nbformat.read(tmp_path / "out.ipynb", 4).cells])
    assert lines[0]["before"][:30] in report and lines[0]["after"][:30] in report
    assert sum(file.stat().st_size for file in run.checkpoints[0].iterdir()) < 100e6
    chats = [row["messages"] for row in read_lines(REPOSITORY / "trainnb/samples/harbour/dev.jsonl")]
    assert_exports_give_the_runs_loss_and_text(run, chats)
