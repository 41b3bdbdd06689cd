"""Data that a release read keeps its rows, splits and run directory: unasked if read rightly, else by a field."""

import io
import json
import os
import subprocess
import sys

import openpyxl
import pytest
from releases import RELEASES, extract

pytestmark = pytest.mark.slow

WORDS = {
    "gb18030": ["球队夺得联赛冠军", "股市收盘大跌，投资者损失惨重", "新片今日上映"],
    "cp950": ["球隊奪得聯賽冠軍", "股市收盤大跌，投資者損失慘重", "新片今日上映"],
    "cp932": ["今日は天気がとても良いです", "料理はおいしかった", "サービスが遅い"],
    "cp949": ["오늘 날씨가 정말 좋습니다", "음식이 맛있어요", "서비스가 너무 느려요"],
    "cp1252": ["Un café très réussi", "Não é muito bom", "El niño está aquí"],
}
WIDE = ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


def table(words=("Good food", "Slow service", "Fine"), start=0, encoding="utf-8"):
    rows = (f"{words[n % len(words)]} {n},{'pos' if n % 2 else 'neg'}\r\n" for n in range(start, start + 20))
    return ("text,label\r\n" + "".join(rows)).encode(encoding)


def splits(words, encoding):
    return {"train.csv": table(words, 0, encoding), "dev.csv": table(words, 100, encoding)}


def book():
    workbook, content = openpyxl.Workbook(), io.BytesIO()
    for row in [("text", "label"), ("From a sheet", "pos"), ("Another", "neg")]:
        workbook.active.append(row)
    workbook.save(content)
    return content.getvalue()


def corpus(encoding):
    return {"a.txt": ((". ".join(WORDS[encoding]) + ".\n\n") * 400).encode(encoding)}


RIGHT = {
    **{encoding: splits(words, encoding) for encoding, words in WORDS.items()},
    **{encoding: splits(WORDS["gb18030"], encoding) for encoding in WIDE},
    "unicode-and-not": {**splits(WORDS["gb18030"], "gbk"), "test.csv": table(WORDS["cp949"], 200, "utf-16")},
    "same-name": {"train.csv": table(), "train.xlsx": book(), "dev.csv": table(start=100), "validation.xlsx": book()},
    "same-name-inside": {"train/a.csv": table(), "train/a.xlsx": book(), "train.xlsx": book()},
    "only-file": {"reviews.csv": table(), "reviews.xlsx": book(), "costs.xlsx": book()},
    "stray-quotes": {"train.csv": table() + b'"Best,pos\nOf 5",neg\n'},
    "corpus-gbk": corpus("gb18030"),
    "corpus-western": {**corpus("cp1252"), "a.xlsx": book(), "index.xlsx": book()},
}
LEGACY = {"legacy_reading": True}
RESTORED = {
    "dev-workbook": ({"train.csv": table(), "dev.xlsx": book()}, LEGACY),
    "workbook-inside": ({"train/a.csv": table(), "train/b.xlsx": book()}, LEGACY),
    "missing-shard": ({"train-00000-of-00003.csv": table(), "train-00002-of-00003.csv": table(start=20)}, LEGACY),
    "wide": ({"train.csv": table().replace(b"\r\n", b",0" * 17_000 + b"\n")}, LEGACY),
    "two-encodings": (
        {"train.csv": table(WORDS["cp949"], 0, "cp949"), "dev.csv": table(WORDS["cp1252"], 0, "cp1252")},
        LEGACY,
    ),
    "taken-for-japanese": (
        {"train.csv": table(["I’m happy with the food and I’d be back"], 0, "cp1252")},
        {"encoding": "cp932"},
    ),
    "corpus-dev-workbook": ({"train.txt": corpus("cp1252")["a.txt"], "more-train.xlsx": book()}, LEGACY),
}
FILES = RIGHT | {name: files for name, (files, _) in RESTORED.items()}

DESCRIBE = """
import pathlib
import trainnb

def check(folder, **fields):
    if folder.name.startswith("corpus"):
        job = trainnb.preset("bert-tiny", data=str(folder), global_batch_size=2, **fields)
    else:
        job = trainnb.preset("tnews", data=str(folder), model=str(folder.parent / "config.json"), **fields)
    return trainnb.check(job)

def identity(check):
    return [[data.rows for data in check.data], check.fingerprints, check.run_dir.path.name] if check.data else None
"""
present = {}
exec(DESCRIBE, present)


@pytest.fixture(scope="module", params=RELEASES, ids="release-{}".format)
def released(request, tmp_path_factory):
    """The folder of the cases, and what the release made of each."""
    code, root = extract(request.param, tmp_path_factory.mktemp("release")), tmp_path_factory.mktemp("cases")
    (root / "config.json").write_text('{"model_type": "bert"}')
    for case, files in FILES.items():
        for name, content in files.items():
            (root / case / name).parent.mkdir(parents=True, exist_ok=True)
            (root / case / name).write_bytes(content)
    program = f"""{DESCRIBE}
import json, sys
assert trainnb.__file__.startswith({str(code)!r})
print(json.dumps({{case: identity(check(pathlib.Path({str(root)!r}, case))) for case in sys.argv[1:]}}))
"""
    env = os.environ | {"TRAINNB_CACHE": str(code / "cache")}
    done = subprocess.run([sys.executable, "-c", program, *FILES], cwd=code, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    stored = json.loads(done.stdout.splitlines()[-1])
    assert all(stored.values()), stored
    return root, stored


@pytest.mark.parametrize("case", RIGHT)
def test_what_was_read_rightly_is_the_same_run(released, case):
    root, stored = released
    assert present["identity"](present["check"](root / case)) == stored[case]


@pytest.mark.parametrize("case", RESTORED)
def test_the_field_that_a_message_names_restores_the_run(released, case):
    (root, stored), fields = released, RESTORED[case][1]
    check = present["check"](root / case)
    assert present["identity"](check) != stored[case]
    assert any(name in finding.message for finding in check.findings for name in fields)
    assert present["identity"](present["check"](root / case, **fields)) == stored[case]
