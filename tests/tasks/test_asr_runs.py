"""Speech runs with real workers: layouts, a kill, the results on disk, and the trackers."""

import csv
import json
import shutil
import struct
from importlib.resources import files

import pytest
from helpers import assert_identical, assert_same_training, kill_at_step, read_lines, updates

import trainnb
from trainnb.data.audio.error_rates import error_rates

SIZES = {
    **{"feature_norm": "together", "hidden_size": 18, "num_attention_heads": 3, "conv_channels": 5, "kernel_size": 5},
    **{"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 22, "decoder_ffn_dim": 21},
}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """The embedded sample, with its test clips divided between two named splits."""
    folder = shutil.copytree(files("trainnb") / "samples/speech", tmp_path_factory.mktemp("speech") / "corpus")
    lines = (folder / "manifest.csv").read_text().splitlines()
    lines[-3:] = [line.removesuffix("test") + "other" for line in lines[-3:]]
    (folder / "manifest.csv").write_text("\n".join(lines))
    return folder


@pytest.fixture(scope="module")
def speech_job(corpus, tmp_path_factory):
    """Twelve updates with all augmentation on. An epoch ends with one clip, and some clips are too short for CTC."""

    def make(overrides=None, **parameters):
        job = trainnb.preset("ebranchformer-tiny", data=corpus, architecture=SIZES, max_steps=12, global_batch_size=6)
        job = trainnb.change(job, max_train_examples=25, max_eval_examples=5, processes=1, device="cpu", dropout=0)
        settings = {"task.spec_augment.from_step": 2, "task.vocab_size": 24, "task.speeds": [0.9, 1.6]}
        job = trainnb.change(job, {**settings, "splits.test": ["test", "other"]}, learning_rate=5e-3, eval_every=0)
        job = trainnb.change(job, {"task.decoding.max_length": 6})
        return trainnb.change(job, overrides, run_dir=tmp_path_factory.mktemp("runs") / "run", **parameters)

    return make


@pytest.fixture(scope="module")
def reference(speech_job):
    return trainnb.train(speech_job())


@pytest.fixture(scope="module")
def killed(speech_job):
    """A run with dropout and both trackers, killed after its first checkpoint and resumed."""
    tracking = {"tracking.tensorboard": True, "tracking.wandb": True, "tracking.wandb_mode": "offline"}
    job = speech_job(
        {**tracking, "tracking.predictions": 3}, dropout=0.1, max_steps=40, checkpoint_every=4, eval_every=20
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        for name in ("WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR"):
            patch.setenv(name, f"{job.run_dir}-wandb")
        kill_at_step(job, 10)
        return trainnb.train(job)


@pytest.mark.slow
@pytest.mark.parametrize("zero_stage", ["off", 3])
def test_two_workers_compute_what_one_does(speech_job, reference, zero_stage):
    assert "too short for CTC" in str(trainnb.check(speech_job()))
    run = trainnb.train(speech_job(processes=2, micro_batch_size=2, eval_batch_size=3, zero_stage=zero_stage))
    assert run.summary["world_size"] == 2
    assert_same_training(run, reference)
    assert run.summary["eval"] == pytest.approx(reference.summary["eval"], abs=1e-3)
    assert run.predictions.equals(reference.predictions)


@pytest.mark.slow
def test_a_killed_run_resumes_exactly(speech_job, killed):
    assert_identical(killed, trainnb.train(speech_job(dropout=0.1, max_steps=40, eval_every=20, loader_workers=1)))


def test_both_terms_are_logged(reference):
    for line in updates(reference):
        assert line["loss"] == pytest.approx(0.3 * line["ctc_loss"] + 0.7 * line["attention_loss"])


def test_every_named_split_gets_its_scores_and_files(reference):
    assert {name: scores["examples"] for name, scores in reference.summary["splits"].items()} == {"test": 5, "other": 3}
    for name, scores in reference.summary["splits"].items():
        stem = f"predictions_{name}_wer{100 * scores['wer']:.2f}"
        with open(reference.path / f"{stem}.csv", encoding="utf-8") as file:
            references, hypotheses = zip(
                *((row["label"], row["prediction"]) for row in csv.DictReader(file)), strict=True
            )
        assert error_rates(references, hypotheses).items() <= scores.items()
        for side, texts in (("ref", references), ("hyp", hypotheses)):
            lines = (reference.path / f"{stem}_{side}.trn").read_text().splitlines()
            assert lines == [f"{text} (utterance_{row})" for row, text in enumerate(texts)]


def test_the_model_transcribes_files_as_the_run_did(reference, corpus):
    lines, transcribe = read_lines(reference.path / "predictions.jsonl"), trainnb.load_model(reference.path)
    assert [line["id"] for line in lines] == [f"clips/test-00{row}.mp3" for row in range(5)]
    lines += read_lines(reference.path / "predictions-other.jsonl")
    assert len({line["text"] for line in lines}) > 1  # Else a model that ignores the audio would pass.
    assert transcribe([corpus / line["id"] for line in lines]) == [line["text"] for line in lines]
    assert transcribe(str(corpus / lines[0]["id"])) == lines[0]["text"]


@pytest.mark.slow
def test_a_finished_model_brings_its_tokenizer_and_stops_when_wer_stalls(speech_job, reference):
    settings = {"task.vocab_size": 99, "checkpoints.patience": 2}
    run = trainnb.train(speech_job(settings, model=reference.path / "model", learning_rate=0, eval_every=1))
    assert (run.summary["steps"], run.summary["model_step"]) == (3, 1)
    assert run.summary["splits"] == reference.summary["splits"]


def wandb_records(file):
    """An offline run is a LevelDB log: blocks of 32 kB, with seven bytes before the first and before each chunk."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        record, at = record + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # The only chunk of a record, or its last.
            yield Record.FromString(record)
            record = b""
        at += -at % 32768 if -at % 32768 < 7 else 0


@pytest.mark.slow
def test_a_resumed_run_stays_one_run_in_weights_and_biases(killed):
    first, second = sorted((killed.path / "logs/wandb").glob("offline-run-*/*.wandb"))
    assert first.name == second.name  # run-<id>.wandb
    (opening,) = (record.run for record in wandb_records(second) if record.HasField("run"))
    assert opening.resume  # Which tells `wandb sync` to append.
    history = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in wandb_records(second)
        if record.HasField("history")
    ]
    axes = {record.metric.glob_name: record.metric.step_metric for record in wandb_records(second)}
    assert axes["*"] == "update" and all(row["update"] == row["_step"] for row in history)
    logged = {row["update"]: row["train/loss"] for row in history}
    assert 1 < min(logged) < 40 and logged == {
        line["step"]: line["loss"] for line in updates(killed)[min(logged) - 1 :]
    }
    assert history[-1]["test/wer"] == killed.summary["splits"]["test"]["wer"] and "eval/wer" in history[-1]
    (table,) = (json.loads(file.read_text()) for file in second.parent.rglob("*.table.json"))
    rows = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    assert rows == read_lines(killed.path / "predictions.jsonl")[:3]


@pytest.mark.slow
def test_tensorboard_shows_each_step_once(killed):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(killed.path / "logs/tensorboard")).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == list(range(1, 41))
    losses = [event.value for event in events.Scalars("train/loss")]
    assert losses == pytest.approx([line["loss"] for line in updates(killed)])
    assert b"clips/test-000.mp3" in events.Tensors("predictions/text_summary")[0].tensor_proto.string_val[0]
