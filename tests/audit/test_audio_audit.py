"""What `check` says about speech that decodes well, for both speech tasks."""

import json
import subprocess

import numpy as np
import pytest
import soundfile
from audio_fixtures import melody, write_rows
from whisper_fixtures import make_checkpoint

import trainnb
from trainnb.tasks.asr.data.vocabulary import train_vocabulary


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("whisper"), max_source_positions=1500, max_target_positions=448)


@pytest.fixture(params=["asr", pytest.param("whisper", marks=pytest.mark.slow)])
def check(request):
    """The findings about the data, of the levels given."""
    preset = {"asr": "ebranchformer-tiny", "whisper": "whisper-tiny"}[request.param]
    model = {"model": request.getfixturevalue("whisper")} if request.param == "whisper" else {}

    def run(data, overrides=None, levels=("error", "warning"), **parameters):
        job = trainnb.preset(preset, data=data, overrides=overrides, **model, **parameters)
        findings = trainnb.check(job).findings
        return [f.message for f in findings if f.level in levels and (f.level == "error" or f.field in FIELDS)]

    return run


FIELDS = ("data", "task.tokenizer", "task.segment_unit", "legacy_reading")


@pytest.fixture
def rows(tmp_path):
    """Twenty clips to train on and four to validate. Row n is on line n + 2."""
    for n in range(24):
        soundfile.write(tmp_path / f"{n}.wav", melody([200 + 20 * n], 0.5), 16_000)
    return [[f"{n}.wav", "one two", "train" if n < 20 else "dev"] for n in range(24)]


def listed(folder, rows):
    return write_rows(folder / "list.csv", "path,text,split", rows)


def test_silent_clips_are_named_and_counted(check, tmp_path, rows):
    wave = melody([300], 0.5)
    click = np.where(np.arange(8000) == 99, 0.9, 0)
    for n, samples in enumerate([wave * 0, np.stack([wave, -wave], 1), wave * 0 + 0.3, wave / 5000, click]):
        soundfile.write(tmp_path / f"{n}.wav", samples, 16_000)
    soundfile.write(tmp_path / "5.wav", np.sin(np.arange(24_000) * 2.5) / 2, 48_000)
    soundfile.write(tmp_path / "6.wav", wave / 100, 16_000)
    soundfile.write(tmp_path / "7.wav", np.stack([wave, wave * 0], 1), 16_000)
    (warning,) = check(listed(tmp_path, rows))
    assert warning.startswith("6 clip(s) of the train split") and "silent" in warning
    assert [line for line in range(2, 10) if f"list.csv, line {line}" in warning] == [2, 3, 4, 5, 6, 7]


def test_the_same_audio_in_two_splits(check, tmp_path, rows):
    soundfile.write(tmp_path / "copy.flac", soundfile.read(tmp_path / "3.wav", dtype="int16")[0], 16_000)
    rows[21][0] = "copy.flac"
    assert not check(listed(tmp_path, rows))
    assert any("line 23 is also at list.csv, line 5" in note for note in check(tmp_path, levels=["note"]))
    rows[22][0] = rows[23][0] = "./4.wav"
    assert "3 of the 4 clips of validation" in check(listed(tmp_path, rows))[0]
    assert "2 of the 4 clips of validation" in check(tmp_path, {"task.verify_audio": False})[0]


def test_one_recording_with_several_transcripts(check, tmp_path, rows):
    assert not check(listed(tmp_path, [*rows, ["3.wav", "One, two!", "train"]]))
    (warning,) = check(listed(tmp_path, [*rows, ["3.wav", "two one", "train"]]))
    assert warning.startswith("1 recording(s)") and "line 5 ('one two') and list.csv, line 26 ('two one')" in warning


def test_rates_far_from_the_usual(check, tmp_path, rows):
    soundfile.write(tmp_path / "0.wav", melody([300], 0.5, 4000), 4000)
    soundfile.write(tmp_path / "1.wav", melody([300], 0.5, 8000), 8000)
    soundfile.write(tmp_path / "2.wav", melody([300], 0.5, 44_100), 44_100)
    soundfile.write(tmp_path / "20.wav", melody([300], 20), 16_000)
    rows[21][1] = "one two " * 8
    absurd, narrow, speaking = check(listed(tmp_path, rows))
    assert (
        "1 clip(s)" in absurd and "line 2 (4,000 Hz)" in absurd and "1 clip(s)" in narrow and "line 3 (8,000" in narrow
    )
    assert "line 22 (7 characters in 20.0 s); list.csv, line 23 (63 characters in 0.5 s)" in speaking


def test_audio_files_that_no_row_names(check, tmp_path, rows):
    assert not check(listed(tmp_path, rows[1:]))
    assert any("1 audio file(s)" in note and "/0.wav" in note for note in check(tmp_path, levels=["note"]))
    assert "18 audio file(s) beside the 6 listed" in check(listed(tmp_path, rows[18:]))[0]


def messages(job, level):
    return " ".join(finding.message for finding in trainnb.check(job).findings if finding.level == level)


def test_the_share_of_unknown_tokens(tmp_path, rows):
    train_vocabulary(["one two"] * 2, 20).save(tmp_path / ".tokenizer")
    for n in (*range(10), 23):
        rows[n][1] = "one 好"
    overrides = {"task.tokenizer": str(tmp_path / ".tokenizer")}
    said = messages(trainnb.preset("ebranchformer-tiny", data=listed(tmp_path, rows), overrides=overrides), "warning")
    assert "20% of the training tokens are unknown to the tokenizer, in 10 row(s): list.csv, line 2 ('one 好')" in said
    assert "11% of the validation tokens" in said


def test_a_tokenizer_that_outgrows_a_trained_model(tmp_path):
    (vocabulary := train_vocabulary(["one two"] * 2, 20)).save(tmp_path)
    (tmp_path / "model.safetensors").touch()
    config = {"model_type": "ebranchformer", "decoding": {}, "vocab_size": len(vocabulary) - 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    said = messages(trainnb.preset("ebranchformer-tiny", model=tmp_path), "error")
    assert f"has {len(vocabulary)} tokens" in said and f"vocab_size={len(vocabulary) - 1}" in said


@pytest.mark.slow
def test_a_tokenizer_that_does_not_fit_whisper_or_the_text(whisper, tmp_path, rows):
    from transformers import WhisperTokenizer

    tokenizer = WhisperTokenizer.from_pretrained(whisper)
    tokenizer.add_tokens(["trainnb"])
    tokenizer.save_pretrained(tmp_path / ".grown")
    job = trainnb.preset("whisper-tiny", model=whisper, data=listed(tmp_path, rows))
    said = messages(trainnb.change(job, {"task.tokenizer": str(tmp_path / ".grown")}), "error")
    assert f"resize_token_embeddings({len(tokenizer)})" in said

    letters = WhisperTokenizer({letter: index for index, letter in enumerate("oneĠ")})
    names = ("startoftranscript", "en", "translate", "transcribe", "notimestamps")
    letters.add_tokens([f"<|{name}|>" for name in names], True)
    letters.save_pretrained(tmp_path / ".letters")
    said = messages(trainnb.change(job, {"task.tokenizer": str(tmp_path / ".letters")}), "warning")
    assert "33% of the text of the train split is unknown to the tokenizer, in 20 of 20 rows" in said


def test_the_embedded_sample_gets_no_warning(check):
    assert not check(None)


@pytest.mark.slow
@pytest.mark.parametrize("corpus", ["LibriSpeech", "fsdd", "common_voice_en", "ljspeech"])
def test_clean_corpora_get_no_warning(check, shared, corpus, tmp_path_factory):
    data, overrides = shared / "data/speech" / corpus, None
    if corpus == "fsdd":
        if not (root := tmp_path_factory.getbasetemp() / "digits").exists():
            root.mkdir()
            subprocess.run(["tar", "-xf", data / "recordings.tar.gz", "-C", root], check=True)
        overrides = {"task.clips_root": str(root)}
    assert not check(data, overrides) and not check(data, overrides, max_steps=0)


def test_many_clips_outside_the_limits_are_a_warning_and_a_few_a_note(check, tmp_path, rows):
    for count in (1, 2, 3):
        soundfile.write(tmp_path / f"{count}.wav", melody([300 * count], 1), 16_000)
        (said,) = check(listed(tmp_path, rows), {"task.max_seconds": 0.6}, ["warning" if count > 2 else "note"])
        assert f"{count} for too long: list.csv, line 3" in said
