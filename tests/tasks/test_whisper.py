"""Whisper's task in one process, beside transformers' own model."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration, WhisperTokenizer, pipeline
from whisper_fixtures import make_checkpoint, make_corpus, tones

from trainnb.common.errors import TrainnbError
from trainnb.config.files import save_job
from trainnb.config.presets import preset
from trainnb.data.hub import HubUnreachable, model_folder
from trainnb.models.weights import fill, meta_parameters
from trainnb.tasks.base import BatchSeed
from trainnb.tasks.whisper.data.model_config import FLOOR_KEY, whole_config
from trainnb.tasks.whisper.data.weight_checks import weight_shapes
from trainnb.tasks.whisper.inference import load_model
from trainnb.tasks.whisper.model.features import Window, pieces
from trainnb.tasks.whisper.model.forward import Whisper
from trainnb.tasks.whisper.prepare import inspect, prepare
from trainnb.tasks.whisper.task import make_task
from trainnb.training.runtime.devices import Device

BATCH_SEED = BatchSeed(seed=0, epoch=0, step=1)


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("tones"), tones())


@pytest.fixture(scope="module")
def whisper_tiny():
    try:
        return model_folder("openai/whisper-tiny")
    except HubUnreachable:
        pytest.skip("openai/whisper-tiny cannot be fetched")


def job_for(model, data, fields=None, **settings):
    overrides = {f"task.{name}": value for name, value in settings.items()}
    return preset("whisper-tiny", model=model and str(model), data=str(data), overrides=overrides | (fields or {}))


def build(job):
    task = make_task(job, None)
    with meta_parameters():
        model = task.build_model()
    fill(model, task.initial_weight)
    return task, model


def gradients(task, model, rows):
    batch = task.splits["train"].batch(np.array(rows), BATCH_SEED)
    model.zero_grad()
    loss = task.loss(model, batch.inputs)["loss"]
    loss.backward()
    found = {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.requires_grad}
    return loss.detach(), found, batch.targets["loss"]


def transcribe(task, model, rows, split="test"):
    inputs = task.splits[split].batch(np.array(rows), None).inputs
    return [record["text"] for record in task.predict(model.eval(), inputs, bool)]


def save(task, model, folder):
    task.export(folder)
    save_file({name: weight.detach() for name, weight in model.named_parameters()}, folder / "model.safetensors")
    return folder


def assert_equals_stock(job, folder, rows, *, space, tolerance):
    task, model = build(job)
    loss, ours, count = gradients(task, model, rows)

    clips = prepare(job).corpus.splits["train"]
    stock = WhisperForConditionalGeneration.from_pretrained(folder).train()
    tokenizer = WhisperTokenizer.from_pretrained(folder)
    config = stock.config
    extractor = WhisperFeatureExtractor(config.num_mel_bins, chunk_length=config.max_source_positions // 50)
    features = extractor([clips.audio(row) for row in rows], sampling_rate=16_000, return_tensors="pt").input_features
    texts = [f"<|en|><|transcribe|><|notimestamps|>{space}{clips.texts[row]}<|endoftext|>" for row in rows]
    encoded = tokenizer(texts, add_special_tokens=False).input_ids
    labels = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, encoded)), batch_first=True, padding_value=-100)
    expected = stock(features, labels=labels).loss
    expected.backward()

    torch.testing.assert_close(loss / count, expected.detach(), rtol=1e-5, atol=0)
    assert set(dict(stock.named_parameters())) - set(ours) == {"model.encoder.embed_positions.weight"}
    for name, gradient in ours.items():
        wanted = stock.get_parameter(name).grad
        assert (gradient / count - wanted).norm() <= tolerance * wanted.norm(), name


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize(("bins", "checkpointing"), [(80, False), (128, True)])
def test_loss_and_gradients_are_the_stock_models(tmp_path, corpus, bins, checkpointing, fast_path):
    folder = make_checkpoint(tmp_path, num_mel_bins=bins)
    job = job_for(folder, corpus, {"fast_path": fast_path, "activation_checkpointing": checkpointing})
    assert_equals_stock(job, folder, [0, 3, 4], space="", tolerance=1e-4)


@pytest.mark.slow
def test_whisper_tiny_has_the_stock_gradients(whisper_tiny, shared):
    job = job_for(whisper_tiny, shared / "data/speech/common_voice_en")
    assert_equals_stock(job, whisper_tiny, [0], space=" ", tolerance=2e-3)


@pytest.mark.slow
def test_whisper_tiny_transcribes_a_long_clip_in_full(whisper_tiny, shared):
    job = job_for(whisper_tiny, shared / "data/speech/LibriSpeech/test-clean", {"max_steps": 0})
    clips = prepare(job).corpus.splits["validation"]
    row = int(clips.seconds.argmax())
    (text,) = transcribe(*build(job), [row], "validation")
    heard, said = text.lower().strip(".").split(), clips.texts[row].lower().split()
    assert clips.seconds[row] > 32
    assert (heard[:2], heard[-2:]) == (said[:2], said[-2:])
    assert len(heard) == pytest.approx(len(said), abs=4)


def test_a_shortened_clip_does_not_depend_on_its_batch_mates(pretrained, corpus):
    task, model = build(job_for(pretrained, corpus, shorten_encoder=True, encoder_floor_seconds=1))
    rows = [0, 1, 2, 4]
    assert task.splits["train"].batch(np.array(rows), BATCH_SEED).inputs["audio"].packing.lengths == [50, 60, 80, 100]
    loss, together, _ = gradients(task, model, rows)
    alone = [gradients(task, model, [row]) for row in rows]
    torch.testing.assert_close(loss, sum(part[0] for part in alone))
    summed = {name: sum(part[1][name] for part in alone) for name in together}
    torch.testing.assert_close(together, summed, atol=1e-4, rtol=1e-4)
    texts = transcribe(task, model, range(5))
    assert texts == [transcribe(task, model, [row])[0] for row in range(5)]
    assert len(set(texts)) > 1


def test_weights_are_scored_in_the_window_they_were_trained_in(pretrained, corpus, tmp_path):
    full = transcribe(*build(job_for(pretrained, corpus)), range(5))
    shortened = {"shorten_encoder": True, "encoder_floor_seconds": 0.5}
    task, model = build(job := job_for(pretrained, corpus, **shortened))

    def before_training(job):
        (task := make_task(job, None)).at_step(0)
        return transcribe(task, model, range(5))

    short = transcribe(task, model, range(5))
    assert before_training(job) == full != short
    assert before_training(job_for(pretrained, corpus, {"init_from": pretrained}, **shortened)) == full

    save_job(job, tmp_path / "config.yaml")
    unfinished = job_for(pretrained, corpus, {"init_from": tmp_path / "checkpoints/step-00000001"})
    assert prepare(unfinished).first_floor == 0.5
    folder = save(task, model, tmp_path / "model")
    assert json.loads((folder / "config.json").read_text())[FLOOR_KEY] == 0.5
    assert transcribe(*build(job_for(folder, corpus, {"max_steps": 0})), range(5)) == short
    for start in (tmp_path, folder, tmp_path / "checkpoints/step-00000001"):
        assert before_training(job_for(pretrained, corpus, {"init_from": start})) == short
    assert load_model(folder)([corpus / f"{number}.wav" for number in range(17, 22)], batch_size=2) == short


@pytest.mark.parametrize("settings", [{"language": "Hindi", "task": "translate"}, {}, {"multilingual": False}])
def test_a_pipeline_writes_what_was_scored(corpus, tmp_path, settings):
    settings = dict(settings)
    source = make_checkpoint(tmp_path / "source", multilingual=settings.pop("multilingual", True))
    job = job_for(source, corpus, **settings)
    task, model = build(job)
    recognise = pipeline("automatic-speech-recognition", str(save(task, model, tmp_path / "model")), device="cpu")
    clips, rows = prepare(job).corpus.splits["test"], [0, 1, 4]
    texts = [recognise(clips.audio(row))["text"].strip() for row in rows]
    assert texts == transcribe(task, model, rows)
    scored_again = build(job_for(tmp_path / "model", corpus, {"max_steps": 0}))
    assert texts == transcribe(*scored_again, rows) == load_model(tmp_path / "model")(list(map(clips.audio, rows)))
    assert all(texts)


def test_labels_and_generation_share_each_rows_prefix(pretrained, tmp_path):
    rows = [
        {"split": split, "seconds": 0.5, "text": "a", "lang": language, "task": task}
        for split in ("train", "validation")
        for language, task in (("zh-CN", ""), ("", "translate"))
    ]
    task, _ = build(job_for(pretrained, make_corpus(tmp_path, rows), language="hindi", language_column="lang"))
    tokenizer = WhisperTokenizer.from_pretrained(pretrained)
    tokens = task.splits["train"].batch(np.arange(2), BATCH_SEED).inputs["tokens"].tolist()
    assert tokenizer.batch_decode(tokens) == [
        "<|startoftranscript|><|zh|><|transcribe|><|notimestamps|>a",
        "<|startoftranscript|><|hi|><|translate|><|notimestamps|>a",
    ]
    assert task.splits["validation"].batch(np.arange(2), None).inputs["prefixes"] == [tuple(row[:4]) for row in tokens]


def test_what_does_not_fit_is_dropped_and_named(pretrained, tmp_path):
    edges = [(2.0, "x" * 20), (2.001, "y"), (1.0, "z" * 21)]
    rows = [{"seconds": seconds, "text": text} for seconds, text in edges] + tones(train=2)
    job = job_for(pretrained, make_corpus(tmp_path, rows))
    summary = inspect(job)
    assert summary.dropped == {"too_long": 1, "transcript_too_long": 1}
    assert summary.rows == {"train": 3, "validation": 5, "test": 5}
    said = " ".join(finding.message for finding in summary.findings)
    assert "line 3 (2.001 s, where 2 fit)" in said and "line 4 (21 tokens, where 20 fit)" in said
    loss, _, count = gradients(*build(job), [0, 1])
    assert loss.isfinite() and count == (20 + 4) + (1 + 4)


def test_an_understated_length_is_never_cut(pretrained, tmp_path):
    rows = [row | {"duration": 1.0} for row in [{"seconds": 3.0, "text": "a"}, *tones()]]
    task, _ = build(job_for(pretrained, make_corpus(tmp_path, rows), verify_audio=False))
    with pytest.raises(TrainnbError, match="line 2: the clip lasts 3.00 s"):
        task.splits["train"].batch(np.arange(2), BATCH_SEED)


def test_pieces_cover_any_clip():
    generator, window = np.random.default_rng(0), Window(80, 100)
    for size in [1, 32_000, 32_001, 64_000, *generator.integers(1, 300_000, 40)]:
        wave = generator.normal(size=size).astype(np.float32) * (size % 3)
        parts = pieces(wave, window)
        assert np.array_equal(np.concatenate(parts), wave)
        assert all(min(size, window.samples // 6) <= len(part) <= window.samples for part in parts)


@pytest.mark.parametrize(
    ("columns", "settings", "message"),
    [
        ({}, {"language": "hindy"}, "task.language: 'hindy' .* Did you mean hindi"),
        ({}, {"language": "french"}, "no token for 'french'"),
        ({"language": "chinees"}, {}, "line 2: 'chinees' .* Did you mean chinese"),
        ({"task": "asr"}, {}, "line 2: 'asr' is not one of Whisper's tasks"),
        ({"locale": "dv"}, {}, "line 2: 'dv' .* Set task.language"),
        ({}, {"language_column": "lang"}, "no such column"),
        ({}, {"tokenizer": "./nowhere"}, "task.tokenizer=.*no such folder"),
    ],
)
def test_unknown_names(pretrained, tmp_path, columns, settings, message):
    with pytest.raises(TrainnbError, match=message):
        inspect(job_for(pretrained, make_corpus(tmp_path, tones(train=1, **columns)), **settings))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"later_phases": [{"task.freeze_encoder": True}]}, "task.freeze_encoder cannot differ between phases"),
        ({"device": "hpu"}, "no fixed shapes"),
        ({"fast_path": False, "task.shorten_encoder": True}, "needs fast_path"),
    ],
)
def test_settings_that_cannot_be_kept(pretrained, corpus, fields, message):
    with pytest.raises(TrainnbError, match=message):
        inspect(job_for(pretrained, corpus, fields))


def test_absent_weights_are_found_by_the_check(pretrained, corpus, tmp_path):
    with pytest.raises(TrainnbError, match="is one file"):
        inspect(job_for(pretrained / "model.safetensors", corpus))
    folder = shutil.copytree(pretrained, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(TrainnbError, match="has no model.safetensors"):
        inspect(job_for(folder, corpus))


def test_other_scripts_without_a_language(pretrained, tmp_path):
    rows = [{"split": split, "seconds": 0.5, "text": "किताब"} for split in ("train", "validation")]
    job = job_for(pretrained, make_corpus(tmp_path, [*rows, {"split": "test", "seconds": 0.5, "text": "今天很好"}]))
    assert [finding.level for finding in inspect(job).findings if finding.field == "task.language"] == ["warning"]
    task = make_task(job, None)
    wrong_vowels = task.score("validation", [{"text": "कुतुब", "unfinished": False}])
    assert (wrong_vowels["wer"], wrong_vowels["cer"]) == (1, 2 / 5)
    records = [{"text": "今日很好。", "unfinished": False}]
    assert task.score("test", records)["wer"] == 1 / 4
    assert "predictions_test_wer25.00.csv" in task.reports("test", records)


@pytest.mark.parametrize("pickled", [False, True])
@pytest.mark.parametrize("change", [{"decoder_layers": 1}, {"encoder_layers": 3}, {"num_mel_bins": 128}, "renamed"])
def test_weights_that_do_not_match_are_an_error(pretrained, corpus, tmp_path, change, pickled):
    folder = shutil.copytree(pretrained, tmp_path / "model")
    weights = {name: value.clone() for name, value in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    if change == "renamed":
        weights = {name.replace("q_proj", "proj_q"): value for name, value in weights.items()}
    else:
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | change))
    torch.save(weights, folder / "pytorch_model.bin") if pickled else save_file(weights, folder / "model.safetensors")
    with pytest.raises(TrainnbError, match="config"):
        (build if pickled else inspect)(job_for(folder, corpus))


def test_random_weights_from_a_configuration(pretrained, corpus):
    first, again, other = (build(job_for(pretrained / "config.json", corpus, {"seed": seed}))[1] for seed in (1, 1, 2))
    torch.testing.assert_close(first.state_dict(), again.state_dict())
    assert not first.proj_out.weight.equal(other.proj_out.weight)
    stored = load_file(pretrained / "model.safetensors")["model.encoder.embed_positions.weight"]
    torch.testing.assert_close(first.model.encoder.embed_positions.weight, stored)


def test_a_frozen_encoder_and_dropout(pretrained, corpus):
    fields = {"dropout": 0.2, "activation_checkpointing": True}
    task, model = build(job_for(pretrained, corpus, fields, freeze_encoder=True))
    (first, trained, _), (second, _, _) = gradients(task, model, [0, 1]), gradients(task, model, [0, 1])
    assert set(trained) == {name for name, _ in model.named_parameters() if name.startswith("model.decoder.")}
    assert first != second
    assert gradients(task, model.eval(), [0, 1])[0] == gradients(task, model, [0, 1])[0]


def test_large_v3_builds_on_the_meta_device():
    from transformers import WhisperConfig

    config = whole_config(preset("whisper-large-v3-ascend").architecture)
    with torch.device("meta"):
        model = Whisper(WhisperConfig.from_dict(config))
    assert sum(weight.numel() for weight in model.parameters()) == 1_543_490_560
    assert {name: tuple(weight.shape) for name, weight in model.model.named_parameters()} == weight_shapes(config)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("shorten", [False, True])
def test_cuda_in_bf16_agrees_with_the_cpu(pretrained, corpus, shorten):
    task, model = build(job_for(pretrained, corpus, shorten_encoder=shorten))
    expected, _, _ = gradients(task, model, [0, 1, 4])
    inputs = task.splits["train"].batch(np.array([0, 1, 4]), BATCH_SEED).inputs
    inputs = Device(torch.device("cuda"), "nccl").put(inputs)
    with torch.autocast("cuda", torch.bfloat16):
        torch.testing.assert_close(task.loss(model.cuda(), inputs)["loss"].cpu(), expected, rtol=0.02, atol=0)
        assert len(transcribe(task, model, range(5))) == 5
