"""Speech that the release read rightly is read alike, and `legacy_reading` restores what it read wrongly."""

import inspect
import json
import os
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet
import pytest
from audio_fixtures import encode, melody, write_rows
from releases import extract

import trainnb

pytestmark = pytest.mark.slow

RIGHT = ("sample", "formats", "offsets", "cut-out", "whole-in-samples", "dates", "inside", "before-the-break")
WRONG = ("joined", "m4a", "segments", "truncated")


def describe(folder, case, verify, load_corpus, **fields):
    """All of a job's data that its run depends on. The release runs this function too."""
    import hashlib

    import trainnb

    data = {} if case == "sample" else {"data": f"{folder}/{case}"}
    overrides = {"task.verify_audio": verify, "task.max_dropped_fraction": 0.5, **fields}
    job = trainnb.preset("ebranchformer-tiny", overrides=overrides, **data)
    splits = {}
    for name, clips in load_corpus(job).splits.items():
        samples = hashlib.sha256(b"".join(clips.audio(row).tobytes() for row in range(len(clips)))).hexdigest()
        splits[name] = [clips.ids, clips.seconds.tolist(), clips.fingerprint, samples]
    return {"run": trainnb.check(job).run_dir.path.name, "splits": splits}


def write_cases(folder):
    def case(name, header, rows, files):
        write_rows(folder / name / "train.csv", f"path,text{header}", [[row[0], "one", *row[1:]] for row in rows])
        for file, content in files.items():
            (folder / name / file).write_bytes(content)

    forms = ("wav", "flac", "mp3", "bare.mp3", "ogg", "opus")
    files = {
        f"{rate}.{form}": encode(form, melody([300], 0.37, rate), rate) for form in forms for rate in (8000, 48_000)
    }
    files["tagged.mp3"] = files["8000.mp3"] + b"TAG" + bytes(125)
    files["padded.mp3"] = files["8000.bare.mp3"] + bytes(300)
    files["piped.wav"] = files["8000.wav"][:40] + b"\xff" * 4 + files["8000.wav"][44:]
    case("formats", "", [[name] for name in files], files)
    cells = [{"bytes": content, "path": name} for name, content in files.items()]
    (folder / "inside").mkdir()
    table = pa.table({"audio": cells, "text": ["one"] * len(cells)})
    pyarrow.parquet.write_table(table, folder / "inside/train.parquet")

    talks = {f"talk.{form}": encode(form, melody([300, 500, 700])) for form in forms}
    case("offsets", ",offset,duration", [[name, start, 1] for name in talks for start in (0, 1.1, 2.05)], talks)
    case("segments", ",start,end", [[name, start, start + 1] for name in talks for start in (0, 1)], talks)
    halves = {name: talks[name][: len(talks[name]) // 2] for name in ("talk.wav", "talk.mp3")}
    case("before-the-break", ",offset,duration", [[name, start, 0.5] for name in halves for start in (0, 0.5)], halves)

    clips = {f"{n}.wav": encode("wav", melody([300 + 100 * n])) for n in range(6)}
    case("cut-out", ",begin_time,end_time", [[name, 60 * n, 60 * n + 1] for n, name in enumerate(clips)], clips)
    case("whole-in-samples", ",duration,start,stop", [[name, 1, 0, 16_000] for name in clips], clips)
    case("dates", ",start", [[name, "2020-01-01"] for name in clips], clips)
    for name, more in {
        "joined": {"two.mp3": talks["talk.mp3"] * 2},
        "m4a": {"a.m4a": encode("m4a", melody([300]))},
        "truncated": halves,
    }.items():
        case(name, "", [[file] for file in clips | more], clips | more)


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The folder of the cases, and what the release makes of each, with and without a scan."""
    code, folder = extract(1, tmp_path_factory.mktemp("release")), tmp_path_factory.mktemp("speech")
    write_cases(folder)
    program = f"""
import json, trainnb
from trainnb.data.audio_corpus import load_corpus
assert trainnb.__file__.startswith({str(code)!r})
{inspect.getsource(describe)}
cases, folder = {RIGHT + WRONG}, {str(folder)!r}
print(json.dumps({{case: [describe(folder, case, verify, load_corpus) for verify in (False, True)] for case in cases}}))
"""
    env = os.environ | {"PYTHONPATH": str(code), "TRAINNB_CACHE": str(folder / "cache")}
    return folder, json.loads(subprocess.check_output([sys.executable, "-c", program], cwd=folder, env=env))


def now(folder, case, verify, **fields):
    from trainnb.data.audio.corpus import load_corpus

    return describe(folder, case, verify, load_corpus, **fields)


@pytest.mark.parametrize("case", RIGHT)
def test_what_was_read_rightly_keeps_its_rows_samples_and_run(released, case):
    folder, then = released
    assert [now(folder, case, verify) for verify in (False, True)] == then[case]


@pytest.mark.parametrize("case", WRONG)
def test_what_was_read_wrongly_is_restored_by_the_field_that_the_check_names(released, case):
    folder, then = released
    assert now(folder, case, True)["run"] != then[case][True]["run"]
    job = trainnb.preset("ebranchformer-tiny", data=folder / case, overrides={"task.max_dropped_fraction": 0.5})
    assert any("legacy_reading=true" in finding.message for finding in trainnb.check(job).findings)
    assert [now(folder, case, verify, legacy_reading=True) for verify in (False, True)] == then[case]
