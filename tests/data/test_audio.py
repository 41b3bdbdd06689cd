"""Speech corpora: formats, layouts and bad input."""

import csv
import io
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import soundfile

from trainnb.common.errors import TrainnbError
from trainnb.config.presets import preset
from trainnb.data.audio import scan as audio_scan
from trainnb.data.audio.corpus import load_corpus
from trainnb.data.audio.decode import decode, read_audio
from trainnb.data.audio.error_rates import error_rates
from trainnb.tasks.asr import prepare as asr


def tone(seconds=0.5, rate=16_000, hertz=440):
    return np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate).astype(np.float32) / 2


def encoded(wave, rate=16_000, format="WAV"):
    soundfile.write(file := io.BytesIO(), wave, rate, format=format)
    return file.getvalue()


def pitch(wave):
    return np.abs(np.fft.rfft(wave)).argmax() * 16_000 / len(wave)


def job_for(data, overrides=None, **parameters):
    return preset("ebranchformer-tiny", data=str(data), overrides=overrides, **parameters)


def write_manifest(folder, rows, name="manifest.csv"):
    with open(folder / name, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter="\t" if name.endswith(".tsv") else ",")
        writer.writeheader()
        writer.writerows(rows)
    return folder / name


def messages(summary):
    return "\n".join(finding.message for finding in summary.findings)


@pytest.fixture
def rows(tmp_path):
    """Fifty training clips, then two each to validate and test. Row n is on line n + 2 of a manifest."""
    (tmp_path / "audio").mkdir()
    for number in range(54):
        soundfile.write(tmp_path / "audio" / f"{number}.wav", tone(hertz=200 + 10 * number), 16_000)
    splits = ["train"] * 50 + ["validation"] * 2 + ["test"] * 2
    return [{"path": f"audio/{n}.wav", "text": "one two", "split": split} for n, split in enumerate(splits)]


@pytest.mark.parametrize("format", ["WAV", "FLAC", "MP3", "OGG"])
@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (44_100, 2)])
def test_any_format_and_rate_gives_the_same_sound(tmp_path, format, rate, channels):
    soundfile.write(path := tmp_path / f"é clip.{format.lower()}", np.stack([tone(1, rate)] * channels, axis=1), rate)
    wave = read_audio(path)
    assert wave.dtype == np.float32 and wave.shape == pytest.approx((16_000,), rel=0.02)
    assert pitch(wave) == pytest.approx(440, abs=2) and wave.std() == pytest.approx(0.35, abs=0.03)


@pytest.mark.parametrize("format", ["FLAC", "OGG"])
def test_a_part_of_a_recording_is_cut_at_the_right_sample(format):
    recording = encoded(np.random.default_rng(0).normal(size=48_000) * tone(3) / 4, format=format)
    whole, _ = decode(recording)
    for offset in (0.0, 0.5, 2.6, 2.75):
        part, _ = decode(recording, offset=offset, seconds=0.25)
        np.testing.assert_allclose(part, whole[round(offset * 16_000) :][:4000], atol=1e-5)


def test_manifests_of_any_kind_agree_and_may_move(tmp_path, rows, tmp_path_factory):
    (tmp_path / "list.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = [write_manifest(tmp_path, rows), write_manifest(tmp_path, rows, "list.tsv"), tmp_path / "list.jsonl"]
    moved = shutil.copytree(tmp_path, tmp_path_factory.mktemp("moved") / "corpus")
    summaries = [load_corpus(job_for(data)).summary() for data in [*files, moved]]
    assert summaries[0].rows == {"train": 50, "validation": 2, "test": 2}
    assert all(summary.fingerprints == summaries[0].fingerprints for summary in summaries)


def test_clips_are_scanned_once_and_again_when_one_changes(tmp_path, rows, monkeypatch):
    job = job_for(write_manifest(tmp_path, rows))
    before = load_corpus(job).summary().fingerprints
    with monkeypatch.context() as patch:
        patch.setattr(audio_scan, "decode_row", lambda *_: pytest.fail("decoded again"))
        assert load_corpus(job).summary().fingerprints == before
    soundfile.write(tmp_path / "audio/3.wav", tone(0.75), 16_000)
    corpus = load_corpus(job)
    assert corpus.splits["train"].seconds[3] == 0.75
    assert [name for name, value in corpus.summary().fingerprints.items() if value != before[name]] == ["train"]


def test_a_length_column_is_used_unless_the_clip_contradicts_it(tmp_path, rows):
    manifest = write_manifest(tmp_path, [{**row, "duration": 500 if n == 1 else 0.52} for n, row in enumerate(rows)])
    corpus = load_corpus(job_for(manifest))
    assert corpus.splits["train"].seconds[:2].tolist() == [0.52, 0.5]
    assert "manifest.csv, line 3" in messages(corpus.summary())
    shutil.rmtree(tmp_path / "audio")
    assert load_corpus(job_for(manifest, {"task.verify_audio": False})).summary().dropped == {"too_long": 1}


def test_bad_training_rows_are_dropped_counted_and_named(tmp_path, rows):
    (tmp_path / "audio/0.wav").unlink()
    (tmp_path / "audio/1.wav").write_bytes(b"")
    soundfile.write(tmp_path / "audio/2.wav", np.zeros(0), 16_000)
    (tmp_path / "audio/3.wav").write_text("<html>Not found</html>")
    flac = encoded(np.random.default_rng(0).uniform(-1, 1, 32_000), format="FLAC")
    (tmp_path / "audio/4.wav").write_bytes(flac[: len(flac) // 2])
    rows[5]["text"], rows[6]["text"], rows[7]["text"] = " ", "...", "one " * 30
    manifest = write_manifest(tmp_path, rows)

    summary = asr.inspect(job_for(manifest, {"task.max_dropped_fraction": 0.2}))
    assert summary.dropped == {"missing_audio": 1, "empty_audio": 2, "undecodable_audio": 2, "empty_transcript": 2}
    assert summary.rows["train"] == 43
    assert all(f"manifest.csv, line {line}" in messages(summary) for line in range(2, 9))
    assert "train only the decoder: manifest.csv, line 9." in messages(summary)
    with pytest.raises(TrainnbError, match=r"6 of 50 .* task.max_dropped_fraction=0.1 .*line 2 .*0.wav does not exist"):
        asr.inspect(job_for(manifest))


@pytest.mark.parametrize("path", ["{}.wav", "clips\\{}.wav"])
def test_clips_that_arrive_after_the_first_check_are_found(tmp_path, rows, path):
    job = job_for(write_manifest(tmp_path, [{**row, "path": path.format(n)} for n, row in enumerate(rows)]))
    with pytest.raises(TrainnbError, match="0.wav does not exist"):
        load_corpus(job)
    (tmp_path / "audio").rename(tmp_path / "clips")
    assert load_corpus(job).summary().rows == {"train": 50, "validation": 2, "test": 2}


def test_a_table_beside_the_manifest_is_not_passed_over_silently(tmp_path, rows):
    write_manifest(tmp_path, rows[:50])
    write_manifest(tmp_path, rows[50:], "test.csv")
    assert "not what is beside it: test." in messages(load_corpus(job_for(tmp_path)).summary())


def test_cells_with_only_a_path_or_with_nothing(tmp_path, rows):
    cells = [{"path": str(tmp_path / row["path"])} for row in rows[:20]] + [{"path": None}]
    pyarrow.parquet.write_table(pa.table({"audio": cells, "text": ["yes"] * 21}), tmp_path / "train.parquet")
    summary = load_corpus(job_for(tmp_path)).summary()
    assert summary.dropped == {"missing_audio": 1} and "row 21 (the row's audio has no bytes" in messages(summary)


def test_a_scored_split_never_loses_rows(tmp_path, rows):
    rows[53]["text"] = ""
    for number in (0, 50, 52):
        soundfile.write(tmp_path / f"audio/{number}.wav", tone(2), 16_000)
    job = job_for(write_manifest(tmp_path, rows), {"task.min_seconds": 0.5, "task.max_seconds": 0.5})
    summary = asr.inspect(job)
    assert (summary.rows, summary.dropped) == ({"train": 49, "validation": 2, "test": 2}, {"too_long": 1})
    assert "not scored: manifest.csv, line 55" in messages(summary)
    (tmp_path / "audio/52.wav").unlink()
    with pytest.raises(TrainnbError, match="test split cannot be read.*manifest.csv, line 54"):
        asr.inspect(job)


def test_bad_rows_in_a_carved_validation_split_are_training_rows(tmp_path, rows):
    job = job_for(write_manifest(tmp_path, rows[:50]))
    carved = load_corpus(job).splits["validation"].ids
    (tmp_path / carved[0]).unlink()
    corpus = load_corpus(job)
    assert (corpus.splits["validation"].ids, corpus.dropped) == (carved[1:], {"missing_audio": 1})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda row: {"clip": row["path"], "text": "one"}, "task.audio_column"),
        (lambda row: {"path": row["path"], "words": "one"}, "task.text_column"),
        (lambda row: {**row, "split": ""}, "line 2: split is empty"),
        (lambda row: {**row, "duration": "-1"}, "line 2: duration is '-1'"),
    ],
)
def test_a_faulty_manifest_is_explained(tmp_path, rows, change, message):
    with pytest.raises(TrainnbError, match=message):
        asr.inspect(job_for(write_manifest(tmp_path, [change(row) for row in rows])))


@pytest.mark.parametrize(
    "cell",
    [
        lambda wave: {"bytes": encoded(wave, 8000, "FLAC"), "path": "a.flac"},
        lambda wave: {"array": wave.tolist(), "sampling_rate": 8000},
    ],
)
def test_a_saved_dataset_dict_with_named_test_splits(tmp_path, cell):
    datasets = pytest.importorskip("datasets")
    records = [{"audio": cell(tone(0.5, 8000, 200 + 100 * n)), "text": f"clip {n}", "input_len": 0.5} for n in range(6)]
    splits = {name: datasets.Dataset.from_list(records) for name in ("train", "validation", "wsj_test", "fleurs_test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path, num_shards=dict.fromkeys(splits, 2))
    corpus = load_corpus(job_for(tmp_path, {"splits.test": ["wsj_test", "fleurs_test"]}))
    assert corpus.summary().rows == dict.fromkeys(splits, 6)
    clips = corpus.splits["fleurs_test"]
    assert (clips.ids[4], clips.text(4), len(clips.audio(4)), pitch(clips.audio(4))) == (4, "clip 4", 8000, 600)


def test_clips_inside_parquet_as_the_hub_stores_them(tmp_path):
    (tmp_path / "data").mkdir()
    for split in ("train", "validation"):
        cells = [{"bytes": encoded(tone(hertz=hertz)), "path": None} for hertz in (300, 500)]
        table = pa.table({"audio": cells, "sentence": ["low", "high"], "language": ["en", None]})
        pyarrow.parquet.write_table(table, tmp_path / "data" / f"{split}-00000-of-00001.parquet")
    clips = load_corpus(job_for(tmp_path), extra=["language", "task"]).splits["validation"]
    assert (clips.texts, pitch(clips.audio(1))) == (["low", "high"], 500)
    assert (clips.column("language"), clips.column("task")) == (["en", None], [None, None])


def test_a_hub_data_set_is_fetched_once(tmp_path, monkeypatch):
    """The hub is stood in for by a folder in its layout, which the real `datasets` loads."""
    datasets, asked = pytest.importorskip("datasets"), []
    table = pa.table({"audio": [{"bytes": encoded(tone()), "path": "a.wav"}], "text": ["yes"]})
    pyarrow.parquet.write_table(table, tmp_path / "test.parquet")

    def load_dataset(path, name=None, revision=None, real=datasets.load_dataset):
        asked.append((path, name))
        return real(str(tmp_path), cache_dir=str(tmp_path / ".cache"))

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    for _ in range(2):
        clips = load_corpus(job_for("someone/speech:en", max_steps=0)).splits["validation"]
        assert (clips.texts, pitch(clips.audio(0))) == (["yes"], 440)
    assert asked == [("someone/speech", "en")]


@pytest.mark.parametrize(
    ("folder", "clips", "minutes", "text"),
    [
        ("LibriSpeech", 81, 12.7, "HE HOPED THERE WOULD BE STEW"),
        ("LibriSpeech/test-clean", 81, 12.7, "HE HOPED THERE WOULD BE STEW"),
        ("common_voice_en", 170, 17.2, "In this phase, the party"),
        ("ljspeech", 8, 0.84, "Printing, in the only sense"),
    ],
)
def test_real_corpora_as_they_are_downloaded(shared, folder, clips, minutes, text):
    (scored,) = load_corpus(job_for(shared / "data/speech" / folder, max_steps=0)).splits.values()
    assert len(scored) == clips and scored.seconds.sum() / 60 == pytest.approx(minutes, abs=0.06)
    assert scored.text(0).startswith(text)
    assert len(scored.audio(0)) == pytest.approx(scored.seconds[0] * 16_000, abs=2)


def test_librispeech_subsets_find_their_parts(tmp_path):
    for subset in ("train-clean-100", "train-other-500", "dev-clean", "test-clean", "test-other"):
        (chapter := tmp_path / subset / "1" / "2").mkdir(parents=True)
        (chapter / "1-2.trans.txt").write_text("1-2-0000 HELLO\n")
        soundfile.write(chapter / "1-2-0000.flac", tone(), 16_000)
    rows = load_corpus(job_for(tmp_path)).summary().rows
    assert rows == {"train": 2, "validation": 1, "test-clean": 1, "test-other": 1}


def test_error_rates_are_the_edit_distance():
    def distance(left, right):
        costs = list(range(len(right) + 1))
        for row, word in enumerate(left, 1):
            above, costs = costs, [row]
            for column, other in enumerate(right):
                costs.append(min(above[column] + (word != other), above[column + 1] + 1, costs[-1] + 1))
        return costs[-1]

    random = np.random.default_rng(0)
    references, hypotheses = (
        [" ".join(random.choice(["a", "bb", "好"], random.integers(6))) for _ in range(60)] for _ in range(2)
    )
    scores = error_rates(references, hypotheses)
    words = sum(distance(left.split(), right.split()) for left, right in zip(references, hypotheses, strict=True))
    assert scores["substitutions"] + scores["deletions"] + scores["insertions"] == words
    assert scores["wer"] == words / sum(len(text.split()) for text in references)
    assert scores["cer"] == sum(map(distance, references, hypotheses)) / sum(map(len, references))
    assert error_rates([""], ["a b"])["insertions"] == 2
