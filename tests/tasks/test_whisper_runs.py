"""Whisper with real workers: layouts, ZeRO, and the recipe."""

import json
import re

import pytest
from helpers import REPOSITORY, assert_same_training, command, read_lines, updates, weights
from safetensors.numpy import load_file
from whisper_fixtures import make_checkpoint, make_corpus, tones

import trainnb

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    """The recipe's run, which teaches a random model four words. Its report lies beside it."""
    folder = tmp_path_factory.mktemp("whisper-recipe")
    model = make_checkpoint(folder / "model", encoder_layers=1, decoder_layers=1, init_std=0.1)
    parameters = {"model": model, "data": make_corpus(folder / "data", tones(train=13)), "run_dir": folder / "run"}
    parameters |= {"processes": 1, "max_steps": 205, "global_batch_size": 4, "learning_rate": 5e-3}
    options = [part for name, value in parameters.items() for part in ("-p", name, value)]
    done = command("papermill", REPOSITORY / "recipes/whisper.ipynb", folder / "report.ipynb", *options)
    assert done.returncode == 0, done.stderr[-3000:]
    return trainnb.Run(folder / "run")


@pytest.fixture(scope="module")
def job(taught):
    """Goes on in another language, so that there is a loss, with a model that stops at a different token for each word.

    There are thirteen training rows in batches of four: the fourth update has one row, and leaves a worker idle.
    """
    sizes = {"eval_batch_size": 2, "max_steps": 5, "learning_rate": 1e-3}
    return trainnb.change(taught.job, {"task.language": "hindi"}, model=taught.path / "model", device="cpu", **sizes)


@pytest.fixture(scope="module")
def reference(job, tmp_path_factory):
    return trainnb.train(trainnb.change(job, run_dir=tmp_path_factory.mktemp("reference")))


def texts(run):
    return [(row["id"], row["text"]) for row in read_lines(run.path / "predictions.jsonl")]


@pytest.mark.parametrize(
    "layout",
    [
        {"zero_stage": 1, "deepspeed": trainnb.preset("whisper-large-v3-ascend").deepspeed.model_dump()},
        {"zero_stage": 3, "micro_batch_size": 1, "activation_checkpointing": True},
    ],
    ids=["zero1", "zero3"],
)
def test_two_workers_train_and_score_as_one(job, reference, tmp_path, layout):
    run = trainnb.train(trainnb.change(job, run_dir=tmp_path, processes=2, **layout))
    assert (run.summary["world_size"], run.summary["zero_stage"]) == (2, layout["zero_stage"])
    assert_same_training(run, reference)
    assert texts(run) == texts(reference)
    assert len({len(text) for _, text in texts(run)}) > 2
    for key in ("eval_before", "eval", "splits"):
        assert run.summary[key] == reference.summary[key]
    assert run.summary["eval"]["examples"] == 5


def test_a_frozen_shortened_encoder_under_zero_3_in_bf16(job, tmp_path):
    settings = {"task.freeze_encoder": True, "task.shorten_encoder": True, "task.encoder_floor_seconds": 1}
    layout = {"processes": 2, "zero_stage": 3, "precision": "bf16", "loader_workers": 1, "max_steps": 2}
    run = trainnb.train(trainnb.change(job, settings, run_dir=tmp_path, **layout))
    before, after = load_file(f"{job.model}/model.safetensors"), weights(run)
    assert before.keys() == after.keys()
    changed = {name for name, value in after.items() if (value != before[name]).any()}
    assert changed == {name for name in before if name.startswith("model.decoder.")}
    assert [name for name, _ in texts(run)] == [f"clip{number}" for number in range(18, 23)]


def test_the_recipe_learns_and_ends_with_the_speed(taught):
    assert taught.summary["eval_before"]["wer"] >= 1
    predictions = read_lines(taught.path / "predictions.jsonl")
    long = predictions.pop(2)
    assert [row["text"] for row in predictions] == [row["reference"] for row in predictions]
    assert len(long["text"].split()) >= 4  # One word for each of its windows.
    assert trainnb.load_model(taught.path)(f"{taught.job.data}/20.wav") == long["text"]

    last = json.loads(taught.path.with_name("report.ipynb").read_text(encoding="utf-8"))["cells"][-1]
    printed = "".join(line for output in last["outputs"] for line in output["text"])
    timed = updates(taught)[150:200]
    seconds, samples = (sum(record[key] for record in timed) for key in ("step_seconds", "samples"))
    figures = [float(number) for number in re.findall(r": ([\d.]+)", printed)]
    assert figures == pytest.approx([1000 * seconds / 50, samples / seconds], abs=0.06)
