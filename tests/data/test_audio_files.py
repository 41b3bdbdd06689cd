"""Speech as people have it: compressed and joined files, segments, Kaldi folders, and clips that lie elsewhere."""

import datetime
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from audio_fixtures import encode, melody, pitch, write_rows

import trainnb
from trainnb.cluster.site.paths import job_paths
from trainnb.common.errors import TrainnbError
from trainnb.data.audio import decode
from trainnb.data.audio.corpus import load_corpus
from trainnb.data.audio.decode import as_waveform

PITCHES = [300, 500, 700, 900]


def job_for(data, overrides=None, **parameters):
    return trainnb.preset("ebranchformer-tiny", data=str(data), overrides=overrides, **{"max_steps": 0, **parameters})


def scored(data, overrides=None):
    """The clips of data with one split, and what is said about them, by level."""
    corpus = load_corpus(job_for(data, overrides))
    said = {level: " ".join(f.message for f in corpus.findings if f.level == level) for level in ("note", "warning")}
    return corpus.splits["validation"], said


def pitches(clips):
    return [pitch(clips.audio(row)) for row in range(len(clips))]


@pytest.fixture
def talk(tmp_path):
    """A recording with two seconds of each pitch."""
    (tmp_path / "talk.wav").write_bytes(encode("wav", melody(PITCHES, 2)))
    return tmp_path


def test_an_mp3_without_a_length_frame_is_read_whole_and_in_segments(shared, tmp_path):
    whole = as_waveform(shared / "cases/no-length-frame.mp3")
    assert len(whole) / 16_000 == pytest.approx(10, abs=0.05)
    manifest = write_rows(tmp_path / "list.csv", "path,text", [[shared / "cases/no-length-frame.mp3", "one"]])
    for verify in (True, False):
        assert scored(manifest, {"task.verify_audio": verify})[0].seconds == pytest.approx([10], abs=0.05)

    clips, said = scored(shared / "cases/segments.csv")
    assert clips.seconds == pytest.approx([3, 4.5, 2.5]) and not said["warning"] and "legacy_reading" in said["note"]
    np.testing.assert_allclose(clips.audio(1)[200:-200], whole[48_200:119_800], atol=1e-3)


@pytest.mark.parametrize("form", ["mp3", "m4a", "opus", "webm"])
def test_compressed_files_have_their_length_and_no_delay(form):
    wave = as_waveform(encode(form, original := melody([130, 170], 0.7)))
    assert (
        len(wave) == pytest.approx(len(original), abs=16) and np.corrcoef(wave[:20_000], original[:20_000])[0, 1] > 0.95
    )


@pytest.mark.parametrize("rate", [16_000, 48_000])
@pytest.mark.parametrize(
    "forms",
    ["mp3 mp3", "bare.mp3 bare.mp3", "mp3 bare.mp3", "bare.mp3 mp3", "opus opus", "m4a m4a", "flac flac", "aiff aiff"],
)
def test_files_joined_with_cat_are_read_to_the_end(forms, rate):
    first, second = forms.split()
    wave = as_waveform(encode(first, melody([300])) + encode(second, melody([700], rate=rate), rate))
    assert len(wave) / 16_000 == pytest.approx(2, abs=0.2 if "bare" in forms else 0.001)
    assert (pitch(wave[:16_000]), pitch(wave[-16_000:])) == (300, 700)


@pytest.mark.parametrize("harm", ["cut", "gap"])
@pytest.mark.parametrize("form", ["wav", "flac", "mp3", "bare.mp3", "m4a", "ogg", "opus", "webm"])
def test_a_truncated_or_damaged_file_is_named(tmp_path, form, harm):
    content = encode(form, melody(PITCHES, 1.5))
    middle = len(content) * 6 // 10 + 7
    (tmp_path / f"bad.{form}").write_bytes(content[:middle] + (content[middle * 5 // 4 :] if harm == "gap" else b""))
    (tmp_path / f"good.{form}").write_bytes(content)
    rows = [[f"good.{form}", "one", "train"], [f"bad.{form}", "one", "train"], [f"good.{form}", "one", "dev"]]
    job = job_for(
        write_rows(tmp_path / "list.csv", "path,text,split", rows), {"task.max_dropped_fraction": 1}, max_steps=1
    )
    (warning,) = [finding.message for finding in load_corpus(job).findings if finding.level == "warning"]
    assert (
        "list.csv, line 3" in warning and "line 2" not in warning and ("cut short" in warning or "damaged" in warning)
    )


def test_a_model_is_not_given_half_a_clip_in_silence():
    with pytest.raises(TrainnbError, match="of its 4.00 s"):
        as_waveform(encode("mp3", melody(PITCHES))[:5000])
    with pytest.warns(UserWarning, match="may be cut short"):
        as_waveform(encode("bare.mp3", melody(PITCHES))[:5000])


@pytest.mark.parametrize(
    ("header", "times", "unit"),
    [
        ("start,end", lambda start: (start, start + 2), None),
        ("Begin Time,End Time", lambda start: (f"00:00:0{start},000", f"0:0{start + 2}"), None),
        ("start,stop", lambda start: (start * 16_000, (start + 2) * 16_000), None),
        ("start_ms,end_ms", lambda start: (start * 1000, (start + 2) * 1000), None),
        ("start,end,duration", lambda start: (start * 1000, (start + 2) * 1000, 2), None),
        ("start,end", lambda start: (start * 1000, (start + 2) * 1000), "milliseconds"),
        ("start_ms,end_ms", lambda start: (f"{start * 1000:,}", f"{(start + 2) * 1000:,}"), None),
        ("start,end", lambda start: (f"{start * 16_000:,}", f"{(start + 2) * 16}.000"), "samples"),
        ("start,end", lambda start: (f"{start},000", f"{start + 2},000"), None),
        ("start (s),end (s)", lambda start: (start, start + 2), None),
        ("Start time (ms),End time (ms)", lambda start: (start * 1000, (start + 2) * 1000), None),
        ("start,duration", lambda start: (start, 2), None),
        ("offset,end", lambda start: (start, start + 2), None),
        ("offset,duration", lambda start: (start, 2), None),
        ("offset,duration", lambda start: (start * 16_000, 32_000), "samples"),
    ],
)
def test_segments_in_any_unit(talk, header, times, unit):
    rows = [["talk.wav", "one", *times(start)] for start in (0, 2, 4, 6)]
    manifest = write_rows(talk / "list.csv", f"path,text,{header}", rows)
    for verify in (True, False):
        clips, said = scored(manifest, {"task.segment_unit": unit, "task.verify_audio": verify})
        assert (pitches(clips), clips.seconds.tolist(), said["warning"]) == (PITCHES, [2] * 4, "")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([(0, 2000), (2000, 4000)], r"samples or milliseconds \(list.csv, line 3.*task.segment_unit"),
        ([(1e7, 2e7), (2e7, 3e7)], "in no unit .* file of 8.00 s"),
        ([(0, 2), (2, 4), ("soon", 6)], r"1 row.* cannot be read \(list.csv, line 4"),
        ([(0, 2), (2, 4), ("", 6), (6, "")], r"2 row.* cannot be read \(list.csv, line 4"),
        ([(0, "32 000"), ("32 000", "64 000")], "2 row.* separators of thousands"),
        ([(0, 2), (2, 4), (6, 5)], r"line 4 \(its end is not after its start"),
        ([(0, 2), (2, 4), (9, 10)], r"line 4 \(it starts at 9 s in a file of 8.00 s"),
    ],
)
def test_times_that_are_ambiguous_or_wrong_are_explained(talk, rows, message):
    with pytest.raises(TrainnbError, match=message):
        scored(write_rows(talk / "list.csv", "path,text,start,end", [["talk.wav", "one", *row] for row in rows]))


@pytest.mark.parametrize("verify", [True, False])
def test_other_times_are_other_data(talk, verify):
    lists = [write_rows(talk / f"{n}.csv", "path,text,start,end", [["talk.wav", "one", n, n + 1]]) for n in (0, 1)]
    assert len({scored(manifest, {"task.verify_audio": verify})[0].fingerprint for manifest in lists}) == 2


def test_a_segment_that_outlasts_its_file_is_named(talk):
    rows = [["talk.wav", "one", start, start + 3] for start in (0, 3, 6)]
    clips, said = scored(write_rows(talk / "list.csv", "path,text,start,end", rows))
    assert clips.seconds.tolist() == [3, 3, 2] and "1 clip(s)" in said["warning"] and "line 4" in said["warning"]


def test_a_long_recording_is_decoded_once_for_all_its_segments(tmp_path, monkeypatch):
    (tmp_path / "talk.m4a").write_bytes(encode("m4a", melody(PITCHES)))
    rows = [["talk.m4a", "one", start, start + 1] for start in range(4)]
    decoded, blocks = [], decode.blocks
    monkeypatch.setattr(decode, "_LONG_BYTES", 1000)
    monkeypatch.setattr(decode, "blocks", lambda source, skipped: decoded.append(source) or blocks(source, skipped))
    clips, _ = scored(write_rows(tmp_path / "list.csv", "path,text,start,end", rows))
    assert (pitches(clips), len(decoded)) == (PITCHES, 1)
    np.testing.assert_allclose(clips.audio(2), as_waveform(tmp_path / "talk.m4a")[32_000:48_000], atol=1e-4)


def kaldi_folder(folder, recording):
    folder.mkdir(parents=True)
    (folder / "wav.scp").write_text(f"talk {recording}\n")
    (folder / "segments").write_text("a talk 0 2\nb talk 2.00 4.00\nc\ttalk 4 6\nd talk 6 -1\n")
    (folder / "text").write_text("d four\nc three\nb two words\na one\n")
    return folder


@pytest.mark.parametrize("recording", ["talk.wav", "{}/talk.wav", "sox {}/talk.wav -r 16000 -t wav - |"])
def test_kaldi_folders(talk, recording):
    for split in ("train", "dev"):
        kaldi_folder(talk / "data" / split, recording.format(talk))
    (talk / "data/dev/segments").unlink()
    (talk / "data/dev/text").write_text("talk all of it\n")
    clips, _ = scored(talk / "data/train")
    assert (clips.ids, clips.texts[1], pitches(clips)) == (list("abcd"), "two words", PITCHES)
    splits = load_corpus(job_for(talk / "data", max_steps=1)).splits
    assert (len(splits["train"]), splits["validation"].seconds.tolist()) == (4, [8])


def test_a_pipe_in_wav_scp_is_never_run(talk):
    folder = kaldi_folder(talk / "train", f"touch {talk}/ran; cat {talk}/talk.wav |")
    with pytest.raises(TrainnbError, match="train/wav.scp, line 1 is a command .* never run"):
        scored(folder)
    assert not (talk / "ran").exists()


@pytest.mark.parametrize(
    ("file", "line", "message"),
    [
        ("text", "e five", r"text, line 5 \(the row names no clip"),
        ("text", "a again", "text, line 5: the id 'a' is on an earlier line"),
        ("segments", "e other 0 1", r"segments, line 5 \(the row names no clip"),
        ("segments", "e talk 0", "segments, line 5 should read"),
    ],
)
def test_kaldi_files_that_do_not_add_up(talk, file, line, message):
    with (kaldi_folder(talk / "train", "talk.wav") / file).open("a") as opened:
        opened.write(line)
    with pytest.raises(TrainnbError, match=message):
        scored(talk / "train")


def test_a_manifest_in_a_kaldi_folder_wins_with_a_warning(talk):
    folder = kaldi_folder(talk / "train", "talk.wav")
    (folder / "languages.json").write_text('{"a": "en"}')
    assert len(scored(folder)[0]) == 4
    write_rows(folder / "list.csv", "path,text", [["../talk.wav", "all"]])
    (folder / "languages.json").unlink()
    clips, said = scored(folder)
    assert len(clips) == 1 and "Kaldi folder(s) are ignored" in said["warning"]
    assert len(scored(folder / "wav.scp")[0]) == 4


@pytest.mark.parametrize("written", ["wavs/talk.wav", "/home/else/corpus/wavs/talk.wav", "D:\\corpus\\wavs\\talk.wav"])
def test_a_root_folder_for_the_clips(talk, written):
    (talk / "here/wavs").mkdir(parents=True)
    shutil.move(talk / "talk.wav", talk / "here/wavs")
    manifest = write_rows(talk / "lists/list.csv", "path,text", [[written, "one"]])
    with pytest.raises(TrainnbError, match="does not exist.*task.clips_root"):
        scored(manifest)
    with pytest.raises(TrainnbError, match="task.clips_root=.* is not a folder"):
        scored(manifest, {"task.clips_root": str(talk / "there")})
    before = trainnb.check(job := job_for(manifest, {"task.clips_root": str(talk / "here")}))
    assert ("task.clips_root", str(talk / "here")) in job_paths(job)
    (talk / "here").rename(talk / "there")
    after = trainnb.check(job_for(manifest, {"task.clips_root": str(talk / "there")}))
    assert not before.errors and not after.errors and before.run_dir.path == after.run_dir.path


@pytest.mark.parametrize("cell", ["talk.wav", {"path": "talk.wav"}])
def test_segments_and_a_root_in_parquet(talk, cell):
    (talk / "lists").mkdir()
    table = pa.table({"audio": [cell] * 2, "text": ["one", "two"], "start": [2.0, 6.0], "end": [4.0, 8.0]})
    pyarrow.parquet.write_table(table, talk / "lists/list.parquet")
    assert pitches(scored(talk / "lists", {"task.clips_root": str(talk)})[0]) == [500, 900]


def test_a_fraction_of_a_sample_is_refused(talk):
    manifest = write_rows(talk / "list.csv", "path,text,start,end", [["talk.wav", "one", 0, "44,1"]])
    with pytest.raises(TrainnbError, match="end is 44.1, .* separators of thousands"):
        scored(manifest, {"task.segment_unit": "samples"})


@pytest.mark.parametrize("written", ["train.", "trian", "ｔｒａｉｎ"])
def test_a_misspelt_split_is_a_warning(talk, written):
    rows = [["talk.wav", "one", split] for split in ("train", written, "train", "dev", "spare")]
    findings = load_corpus(job_for(write_rows(talk / "list.csv", "path,text,split", rows), max_steps=1)).findings
    (warning,) = [finding.message for finding in findings if finding.level == "warning"]
    assert f"1 row(s) have the split {written!r}" in warning and "list.csv, line 3" in warning


def test_a_workbook_and_a_data_frame_are_read_as_the_csv_is(talk):
    import openpyxl
    import pandas

    header, rows = "path,start,end,text", [["talk.wav", start, start + 1.5, "one"] for start in (0, 2, 4, 6)]
    expected, _ = scored(write_rows(talk / "list.csv", header, rows))
    book = openpyxl.Workbook()
    for path, start, end, text in [header.split(","), *rows]:
        timed = [time if path == "path" else datetime.timedelta(seconds=time) for time in (start, end)]
        book.active.append([path, *timed, text])
    book.save(talk / "list.xlsx")
    frame = pandas.DataFrame(rows, columns=header.split(","))
    job = trainnb.preset("ebranchformer-tiny", data=frame, max_steps=0, overrides={"task.clips_root": str(talk)})
    for clips in (scored(talk / "list.xlsx")[0], load_corpus(job).splits["validation"]):
        assert (pitches(clips), clips.fingerprint) == (PITCHES, expected.fingerprint)


@pytest.mark.slow
def test_a_run_on_segments_of_an_m4a_and_its_model(tmp_path):
    (tmp_path / "talk.m4a").write_bytes(encode("m4a", melody(PITCHES)))
    folder = kaldi_folder(tmp_path / "train", "talk.m4a")
    (folder / "segments").write_text("".join(f"{name} talk {n} {n + 1}\n" for n, name in enumerate("abcd")))
    overrides = {"architecture.encoder_layers": 1, "architecture.decoder_layers": 1, "loader_workers": 1}
    run = trainnb.train(job_for(folder, overrides, max_steps=2, global_batch_size=2, run_dir=tmp_path / ".run"))
    transcribe = trainnb.load_model(run.path)
    assert transcribe(tmp_path / "talk.m4a") == transcribe(as_waveform(tmp_path / "talk.m4a"))


@pytest.mark.parametrize("form", ["nist", "au", "w64", "rf64"])
def test_rarer_formats_are_not_cut_short_in_silence(form):
    content = encode(form, melody(PITCHES))
    assert len(as_waveform(content)) == 64_000
    with pytest.raises(TrainnbError, match="of its 4.00 s"):
        as_waveform(content[: len(content) // 2])


def test_a_data_frames_paths_start_at_the_working_directory(talk, monkeypatch):
    import pandas

    monkeypatch.chdir(talk)
    frame = pandas.DataFrame({"path": "talk.wav", "text": "one", "start": [0, 2, 4, 6], "end": [2, 4, 6, 8]})
    job = trainnb.preset("ebranchformer-tiny", data=frame, max_steps=0)
    assert pitches(load_corpus(job).splits["validation"]) == PITCHES
    monkeypatch.chdir(talk.parent)
    with pytest.raises(TrainnbError, match="task.clips_root"):
        load_corpus(job)
