"""Encodings, workbooks, tables without a header and whole folders, as a job's check sees them."""

import csv
import datetime
import io
import re
import tracemalloc
import zipfile
from pathlib import Path
from unittest.mock import patch

import charset_normalizer
import openpyxl
import pytest

import trainnb
from trainnb.common.errors import TrainnbError
from trainnb.data.reading import Reading
from trainnb.data.tables.reader import Column, read_table
from trainnb.data.tables.sources import table_splits
from trainnb.data.text_files import read_lines
from trainnb.tasks.classify.data.rows import wanted_columns
from trainnb.tasks.classify.prepare import inspect
from trainnb.tasks.pretrain.prepare import inspect as inspect_corpus

HEADER = ("text", "label")


def reviews(start=0, count=20):
    return [(f"Slow service {n}", "neg") if n % 2 else (f"Good food {n}", "pos") for n in range(start, start + count)]


def table(rows, header=HEADER, separator=","):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows([header, *rows] if header else rows)
    return text.getvalue()


def workbook(change=None, **sheets):
    book, content = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    if change:
        change(book)
    book.save(content)
    return content.getvalue()


TRAIN, DEV = table(reviews()), table(reviews(100, 6))


@pytest.fixture
def make(tmp_path_factory):
    """Makes a job from the contents of its folder's files."""
    (model := tmp_path_factory.mktemp("model") / "config.json").write_text('{"model_type": "bert"}')

    def make(files, overrides=None, **parameters):
        data = tmp_path_factory.mktemp("data")
        for name, content in files.items():
            (data / name).parent.mkdir(parents=True, exist_ok=True)
            (data / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return trainnb.change(trainnb.preset("tnews", data=str(data), model=str(model)), overrides, **parameters)

    return make


def said(job, level="warning", field=None):
    findings, fields = inspect(job).findings, [field] if field else ["data", "encoding"]
    return "\n".join(one.message for one in findings if one.level == level and one.field in fields)


def texts(job, split="train"):
    reading, columns = Reading.of(job), wanted_columns(job.task, need_labels=True)
    return [row.values["text"] for row in table_splits(job.data, reading)[split].read(columns, reading)]


def test_the_windows_files_are_right_or_show_their_words(make, shared):
    for name, word in {"1252": "I’m happy", "1250": "Bardzo dobra obsługa"}.items():
        files = {"train.csv": (shared / f"cases/windows-{name}.csv").read_bytes(), "dev.csv": DEV}
        guessed, given = make(files), make(files, encoding=f"windows-{name}")
        first = texts(guessed)[0].split()[0]
        assert f"from line 2 of train.csv on: {first!r}" in said(guessed, field="encoding")
        assert word in texts(given) and not said(given, field="encoding")


def test_a_folder_gets_one_guess_and_its_unicode_files_none(make):
    chinese = [("球队夺得联赛冠军", "pos"), ("股市收盘大跌，投资者损失惨重", "neg"), ("新片今日上映", "pos")]
    files = {"train.csv": table(chinese).encode("gbk"), "dev.csv": table([("体育", "pos")]).encode("gbk")}
    job = make({**files, "test.csv": table([("天气", "pos")]).encode("utf-16")})
    with patch.object(charset_normalizer, "from_bytes", wraps=charset_normalizer.from_bytes) as guess:
        warnings = said(job, field="encoding")
    assert guess.call_count == 1
    assert "'体育'" in warnings and "'球队夺得联赛冠军'" in warnings and "test.csv" not in warnings
    assert said(job, field="encoding") == warnings  # From the cache.


@pytest.mark.parametrize(("text", "encoding"), [("Хорошая еда", "cp1251"), ("良い天気", "iso2022_jp")])
def test_the_field_reads_what_is_never_guessed_and_leaves_unicode_alone(make, text, encoding):
    files = {"train.csv": table([(text, "pos"), *reviews()]).encode(encoding), "dev.csv": table([("Café", "pos")])}
    job = make(files, encoding=encoding)
    assert texts(job)[0] == text
    assert texts(job, "dev")[0] == "Café"


def test_a_wrong_encoding_is_refused_or_shown(make):
    damaged = table([("Un café très réussi", "pos"), *reviews()]).encode() + b"\xff,neg\n"
    assert "'cafÃ©'" in said(make({"train.csv": damaged}, encoding="cp1252"), field="encoding")
    for encoding, message in {None: "line 23: .*not UTF-8", "ascii": "line 2: .*not ASCII"}.items():
        with pytest.raises(TrainnbError, match=message) as caught:
            inspect(make({"train.csv": damaged}, encoding=encoding))
        assert caught.value.field == "encoding"


def test_a_corpus_in_another_encoding_is_other_data(tmp_path):
    (path := tmp_path / "a.txt").write_text("Obsługa była dobra. Zupa była gorąca.\n\n" * 300, encoding="cp1250")
    jobs = [trainnb.preset("bert-tiny", data=str(path), global_batch_size=2, encoding=e) for e in (None, "cp1250")]
    guessed, given = map(inspect_corpus, jobs)
    assert guessed.fingerprints != given.fingerprints
    assert [any(one.field == "encoding" for one in data.findings) for data in (guessed, given)] == [True, False]


@pytest.mark.slow
def test_a_guess_needs_no_more_memory_for_a_larger_file(tmp_path):
    def peak(lines):
        (path := tmp_path / "a.txt").write_text("股市收盘大跌，投资者损失惨重\n" * lines, encoding="gbk")
        tracemalloc.start()
        try:
            assert sum(1 for _ in read_lines(path, Reading())) == lines
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(5000)  # The library fills its tables.
    assert peak(50_000) < 1.3 * peak(5000)


STRAY = {
    "to the end": ('text,label\n"Best ever,pos\n' + table(reviews(), None) + 'A screen of 5",neg\nFine,pos\n', 2, 22),
    "next line": (TRAIN + '"Best ever,pos\nA screen of 5",neg\n', 22, 2),
    "text last": (table([row[::-1] for row in reviews()], HEADER[::-1], ";") + 'pos;"Best, ever\nneg;5"\n', 22, 2),
}


@pytest.mark.parametrize("name", STRAY)
def test_stray_quotes(make, name):
    content, line, rows = STRAY[name]
    warnings = said(make({"train.csv": content, "dev.csv": DEV}))
    assert f"train.csv, line {line}: a quote opens" in warnings and f"{rows} lines that look like rows" in warnings


def test_the_case_of_stray_quotes_and_texts_of_several_lines(make, shared):
    assert "line 2: a quote" in said(
        make({"train.csv": (shared / "cases/stray-quotes.csv").read_bytes(), "dev.csv": DEV})
    )
    letters = [
        (n, f"Dear all,\n\nwe came, saw, and paid 1,{n}\nYours, Al", label) for n, (_, label) in enumerate(reviews())
    ]
    assert "quote" not in said(make({"train.csv": table(letters, ("id", *HEADER))}))


SHARDS = {
    "2 of 3; 1 missing, by number: 1": ["train-00000-of-00003", "train-00002-of-00003"],
    "1 of 2; 1 missing, by number: 1": ["data/train-00000-of-00002-ab12"],
    "2 of 3; 1 missing, by number: 2": ["train/part_1_of_3", "train/part_3_of_3"],
    "some are of 1 and some of 2": ["train-00000-of-00001", "train-00000-of-00002", "train-00001-of-00002"],
    "number 0 is there twice": ["train-00000-of-00001-ab", "train-00000-of-00001-cd"],
    "number 2 is beyond": ["train-00000-of-00002", "train-00002-of-00002"],
    "train.csv is there beside": ["train", "train-00000-of-00001"],
}


@pytest.mark.parametrize("message", SHARDS)
def test_shards_that_do_not_add_up(make, message):
    files = {f"{name}.csv": table(reviews(20 * n)) for n, name in enumerate(SHARDS[message])}
    with pytest.raises(TrainnbError, match=f"{message}.*legacy_reading"):
        inspect(make(files))
    assert sum(inspect(make(files, legacy_reading=True)).rows.values()) == 20 * len(files)


def test_shards_that_are_not_refused(make):
    whole = {"train-1-of-2.csv": TRAIN, "train-2-of-2.csv": table(reviews(20)), "extra-00001-of-00009.csv": DEV}
    assert inspect(job := make({**whole, "dev.csv": DEV})).rows == {"train": 40, "validation": 6} and not said(job)
    assert inspect(trainnb.change(job, data=f"{job.data}/train-2-of-2.csv")).rows["train"] == 18
    parts = {f"train/part-0000{n}.csv": table(reviews(20 * n)) for n in (0, 1, 3)}
    assert "gap: 1 missing, by number: 2" in said(make(parts))


def test_a_corpus_with_a_missing_shard(tmp_path):
    (tmp_path / "c4-train.00001-of-00004.json").write_text('{"text": "It rains."}')
    with pytest.raises(TrainnbError, match="1 of 4"):
        inspect_corpus(trainnb.preset("bert-tiny", data=str(tmp_path)))


@pytest.mark.parametrize("name", ["dev.txt", "valid.jsonl.zst", "train/more.txt", "train/2024/more.csv", "train_2.csv"])
def test_data_that_is_not_read_gets_a_warning(make, name):
    assert name in said(make({"train/a.csv": TRAIN, name: DEV}))


def test_other_files_get_a_note_or_nothing(make):
    quiet = dict.fromkeys(["README.txt", "LICENSE", "train.py", "~$dev.xlsx", ".dev.csv"], "x")
    noted = dict.fromkeys(["train.zip", "train.xlsx", "notes.txt", "costs.xlsx", "train_old.csv"], "x")
    job = make({"train.csv": TRAIN, "dev.csv": DEV, **quiet, **noted})
    assert [name for name in {**quiet, **noted} if name in said(job, "note")] == list(noted) and not said(job)
    assert "dev.csv" in said(make({"train.csv": TRAIN, "validation.csv": DEV, "dev.csv": DEV}))


@pytest.mark.slow
def test_tnews_and_the_sample_get_no_warning(make, shared):
    job = make({}, data=str(shared / "data/tnews"))
    assert not said(job) and "test1.0.json" in said(job, "note")
    assert not said(trainnb.change(job, {"data": None}, sample=True))


def test_a_workbook_beside_or_among_other_files(make):
    book = workbook(Sheet1=[HEADER, *reviews(100, 6)])
    beside = make({"train.csv": TRAIN, "dev.xlsx": book})
    assert inspect(beside).fingerprints == inspect(make({"train.csv": TRAIN, "dev.csv": DEV})).fingerprints
    assert "legacy_reading" in said(beside, "note") and not said(beside)
    assert sum(inspect(make({"train/a.csv": TRAIN, "train/dev.xlsx": book})).rows.values()) == 26


def test_the_cells_of_a_workbook(make):
    def change(book):
        book["Data"].merge_cells("A1:C1")
        book["Data"].merge_cells("C4:C5")
        book["Old"].sheet_state = "hidden"

    rows = [["Reviews"], [], [None, "Text", "Label"], [None, " a ", 102], [None, 3.5], [], [None, "c", 7.0, "see me"]]
    rows += [[None, datetime.date(2024, 1, 2), "7"], [None, None, None, "a remark"], [None, "e", "#N/A"]]
    book = workbook(change, Old=[HEADER, ["x", 1]], Notes=[["Made in May"]], Empty=[], Data=rows)
    job, reading = make({"a.xlsx": book}), Reading()
    read = list(read_table(Path(job.data, "a.xlsx"), {key: Column((key,)) for key in HEADER}, reading))
    expected = [("a", "102"), ("3.5", "102"), ("c", "7"), ("2024-01-02", "7"), ("e", "#N/A")]
    assert [tuple(row.values.values()) for row in read] == expected
    assert read[2].place == "a.xlsx, sheet 'Data', row 7"
    told = "\n".join(map(str, reading.findings))
    assert "not read: 'Notes', 'Old'" in told and "header is in row 3" in told and "1 merged cell" in told
    assert "warning: a.xlsx, sheet 'Data': 1 cell(s) are dates" in told


def test_formulas_give_their_saved_results(make):
    book, computed = workbook(Data=[HEADER, *reviews(), ["=A2", "=B2"]]), io.BytesIO()
    with pytest.raises(TrainnbError, match="row 22: the formula in A22 has no saved result"):
        inspect(make({"train.xlsx": book}))
    with zipfile.ZipFile(io.BytesIO(book)) as before, zipfile.ZipFile(computed, "w") as after:
        for name in before.namelist():
            after.writestr(name, re.sub(rb"(><f>\w+</f>)<v ?(/>|></v>)", rb' t="str"\1<v>pos</v>', before.read(name)))
    assert texts(make({"train.xlsx": computed.getvalue(), "dev.csv": DEV}))[-1] == "pos"


def test_sheets_as_splits(make):
    first, second = [HEADER, *reviews()], [HEADER, *reviews(100, 6)]
    for name in ("Train", "Sheet1"):
        assert inspect(make({"a.xlsx": workbook(Dev=second, **{name: first})})).rows == {"train": 20, "validation": 6}
    months = make({"a.xlsx": workbook(May=first, June=second)})
    assert "'May' is read, but not 'June'" in said(months) and "splits.train='May+June'" in said(months)
    assert sum(inspect(trainnb.change(months, {"splits.train": "May+June"})).rows.values()) == 26


def test_sheets_stand_in_for_a_column_of_splits(tmp_path):
    (path := tmp_path / "a.xlsx").write_bytes(workbook(train=[["path"], ["a.wav"]], test=[["path"], ["b.wav"]]))
    rows = read_table(path, {"audio": Column(("path",)), "split": Column(("split",), required=False)})
    assert [tuple(row.values.values()) for row in rows] == [("a.wav", "train"), ("b.wav", "test")]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: workbook(Data=[HEADER, *reviews()])[:-200], "train.xlsx is not a readable workbook"),
        (lambda: workbook(Data=[]), "train.xlsx is empty"),
        (lambda: workbook(Data=[("Comment", "Verdict"), *reviews()]), "sheet 'Data', in the header: no column 'text'"),
        (lambda: workbook(Data=[HEADER, *reviews(), ["Fine"]]), "row 22: the label is missing"),
        (
            lambda: workbook(lambda book: book["Data"].cell(1_000_000, 16_000, "x"), Data=[HEADER]),
            "limit of 50,000,000",
        ),
    ],
)
def test_broken_workbooks(make, damage, message):
    with pytest.raises(TrainnbError, match=message):
        inspect(make({"train.xlsx": damage()}))


HEADERLESS = {
    "a.tsv": lambda: table(reviews(), None, "\t"),
    "label_first.csv": lambda: table([row[::-1] for row in reviews()], None),
    "sources.csv": lambda: table(
        [(f"s{n % 3}", label, "", text) for n, (text, label) in enumerate(reviews())], None, ";"
    ),
    "a.xlsx": lambda: workbook(Sheet1=reviews()),
}


@pytest.mark.parametrize("name", HEADERLESS)
def test_tables_without_a_header(make, name):
    job = make({name: HEADERLESS[name]()})
    assert inspect(job).fingerprints == inspect(make({"a.csv": TRAIN})).fingerprints
    assert "without a header, by position" in said(job) and "task.text_column" in said(job)


def test_the_case_without_a_header(make, shared):
    job = make({"a.tsv": (shared / "cases/headerless.tsv").read_bytes()})
    assert sum(inspect(job).rows.values()) == 4 and "the text is column 1 ('good hotel')" in said(job)


def test_positions_that_the_user_chooses(make):
    rows = [(f"t{n}", n % 2 + 1, text) for n, (text, _) in enumerate(reviews())]
    job = make({"a.csv": table(rows, None)}, {"task.text_column": "1", "task.label_column": "2"})
    assert texts(job, "a")[0].startswith("t") and sum(inspect(job).rows.values()) == 20
    assert "Not read: column 3" in said(job, "note") and "header" not in said(job)


def test_a_header_is_never_silently_a_row(make):
    numbered = table([(text, n % 2) for n, (text, _) in enumerate(reviews())], ("0", "1"))
    for content in (table(reviews(), ("Comment", "Verdict")) * 2, table(reviews(), ("text", "Verdict")), numbered):
        with pytest.raises(TrainnbError, match="no column.*give positions"):
            inspect(make({"a.csv": content}))
    assert (
        sum(inspect(make({"a.csv": numbered}, {"task.text_column": "0", "task.label_column": "1"})).rows.values()) == 20
    )
    files = {"train.csv": table(reviews(), ("Comment", "Verdict")), "dev.csv": table(reviews(100, 6), None)}
    assert "('Comment')" in said(make(files, {"task.text_column": "1", "task.label_column": "2"}))


def test_a_label_that_is_a_usual_name_of_a_column_is_no_header(make):
    rows = [(text, label.replace("pos", "question")) for text, label in reviews()]
    job = make({"train.csv": table(rows), "test.csv": table(rows, None)})
    assert inspect(job).rows["test"] == 20 and "test.csv is read as a table without a header" in said(job)


@pytest.mark.parametrize("last", [("", "807"), ("", "-")])
def test_totals_and_units_in_a_workbook_are_no_class(make, last):
    with pytest.raises(TrainnbError, match="row 22"):
        inspect(make({"train.xlsx": workbook(Data=[HEADER, *reviews(), last])}))


def test_a_manifest_without_a_header(tmp_path):
    (path := tmp_path / "a.tsv").write_text("a.wav\t1.5\tyes\nb.wav\t2.25\tno\n")
    rows = read_table(path, {"audio": Column(("audio", "path")), "text": Column(("text", "sentence"), required=False)})
    assert [tuple(row.values.values()) for row in rows] == [("a.wav", "yes"), ("b.wav", "no")]


@pytest.mark.parametrize("header", [HEADER, pytest.param(("Good", "pos"), marks=pytest.mark.slow)])
def test_fifty_thousand_columns(make, header):
    content = table([(*row, *"0" * 49_998) for row in reviews(0, 4)], (*header, *map(str, range(49_998))))
    with pytest.raises(TrainnbError, match="50,000 columns, more than the limit of 16,384.*legacy_reading"):
        inspect(make({"a.csv": content}))
