"""Files as people save them give the rows of a clean one, and broken ones name their line."""

import csv
import gzip
import io
import json
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainnb.common.errors import TrainnbError
from trainnb.data.reading import Reading
from trainnb.data.tables.reader import Column, read_table
from trainnb.data.text_files import MAX_RECORD, read_lines

COLUMNS = {"text": Column(("sentence",), field="task.text_column"), "label": Column(("label",))}
ROWS = [("新片今日上映，票房破千萬", "102"), ('他說"好", 然後走了; 真的', "100"), ("股市收盤\n明日再看", "114")]
RECORDS = [{"sentence": text, "label": label} for text, label in ROWS]


def delimited(rows=ROWS, header=("sentence", "label"), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return text.getvalue()


def json_lines(records=RECORDS):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def read(path, content=None, reading=None):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [tuple(row.values.values()) for row in read_table(path, COLUMNS, reading)]


FORMS = {
    "lines.json": json_lines(),
    "blank_lines.jsonl": "\n" + json_lines().replace("}\n", "}\r\n \r\n"),
    "key_case.jsonl": json_lines().replace('"label"', '"Label "'),
    "joined_with_marks.jsonl": "".join("\ufeff" + line for line in json_lines().splitlines(keepends=True)),
    "array.json": json.dumps(RECORDS),
    "indented.json": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"version": "1", "data": RECORDS, "size": 3}),
    "json_by_another_name.txt": json_lines(),
    "plain.csv": delimited(),
    "crlf.csv": delimited().replace("\n", "\r\n"),
    "cr.csv": delimited().replace("\n", "\r"),
    "semicolons.csv": "sep=;\n" + delimited(delimiter=";"),
    "tabs.csv": delimited(delimiter="\t"),
    "bars.csv": delimited(delimiter="|"),
    "plain.tsv": delimited(delimiter="\t"),
    "header_case.csv": delimited(header=(" SENTENCE", "Label ")),
    "title.csv": "Headlines by label, 2018\n,\n" + delimited() + ",\n\n",
    "joined.csv": delimited(ROWS[:1]) + delimited(ROWS[1:]),
    "spare_columns.csv": delimited([(*row, "", "") for row in ROWS], ("sentence", "label", "", "")),
    "packed.jsonl.gz": gzip.compress(json_lines().encode()),
}


@pytest.mark.parametrize("name", FORMS)
def test_forms(tmp_path, name):
    assert read(tmp_path / name, FORMS[name]) == ROWS


@pytest.mark.parametrize("name", ["lines.json", "title.csv"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "gbk", "big5"])
def test_encodings(tmp_path, name, encoding):
    reading = Reading()
    assert read(tmp_path / name, FORMS[name].encode(encoding), reading) == ROWS
    assert sum("not UTF-8" in note.message for note in reading.findings) == (encoding in ("gbk", "big5"))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("오늘 날씨가 정말 좋습니다", "cp949"), ("今日は天気がとても良いです", "cp932"), ("Größe “über” déjà", "cp1252")],
)
def test_other_legacy_encodings_are_not_read_as_chinese(tmp_path, text, encoding):
    (path := tmp_path / "a.txt").write_text(text, encoding=encoding)
    assert list(read_lines(path)) == [(1, text)]


def test_five_real_headlines_are_enough_to_tell_gbk(tmp_path, shared):
    rows = read_table(shared / "data/tnews/dev.json", COLUMNS)
    for _ in range(40):
        texts = [next(rows).values["text"] for _ in range(5)]
        (path := tmp_path / "a.txt").write_text("\n".join(texts), encoding="gb18030")
        assert [line for _, line in read_lines(path)] == texts


def test_parquet(tmp_path):
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == ROWS


def test_what_is_passed_over_is_noted(tmp_path):
    reading = Reading()
    read(tmp_path / "a.csv", "Title\n" + FORMS["joined.csv"], reading)
    assert [
        "header is on line 2" in reading.findings[0].message,
        "1 line(s) that repeat" in reading.findings[1].message,
    ] == [True, True]


def test_unquoted_tsv_keeps_its_quotation_marks(tmp_path):
    rows = [('"Stop', "1"), ("now", "2"), ('he said"', "3")]
    assert read(tmp_path / "a.tsv", "sentence\tlabel\n" + "".join(f"{a}\t{b}\n" for a, b in rows)) == rows


def test_a_lone_column_may_hold_either_separator(tmp_path):
    """Excel quotes only the separator of its locale."""
    (path := tmp_path / "a.csv").write_text('sentence\nGood, but long\n"Dull; long"\nShort; fun\n"Yes, ""fun"""\n')
    texts = [row.values["text"] for row in read_table(path, {"text": COLUMNS["text"]})]
    assert texts == ["Good, but long", "Dull; long", "Short; fun", 'Yes, "fun"']


GOOD = '{"sentence": "今天天气很好", "label": 1}\n'
BROKEN = {
    "cut.jsonl": (GOOD * 3000 + GOOD[:-3] + "\n" + GOOD, "line 3001: not valid JSON"),
    "list.jsonl": (GOOD + "[1, 2]\n", "line 2: a row must be a JSON object"),
    "twice.jsonl": (GOOD + '{"sentence": "a", "label": 1, "label": 2}', "line 2: the key 'label' appears twice"),
    "key.jsonl": (GOOD + '{"headline": "a", "label": 1}', "line 2: no column 'sentence'.*'headline'.*task.text_column"),
    "open.json": ("[\n" + GOOD, "ends before its array is closed"),
    "two_lists.json": (json.dumps({"data": RECORDS, "more": RECORDS}), "'more' is a second list"),
    "deep.jsonl": ('{"sentence": "a", "label": 1, "x": ' + "[" * 70 + "]" * 70 + "}", "line 1: .*64 levels"),
    "deeper.jsonl": (GOOD + '{"x": ' + "[" * 1_000_000, "line 2: .*64 levels"),
    "long.jsonl": (GOOD + '{"sentence": "' + "a" * 2 * MAX_RECORD + '"}', "line 2: .*limit of 4,000,000"),
    "long.csv": ("sentence,label\n" + "a" * 2 * MAX_RECORD, "line 2: .*limit of 4,000,000"),
    "wide.csv": ("sentence,label\na,1\nb, c,2\n", "line 3: 3 cells"),
    "narrow.csv": ('sentence,label\n"a\nb",1\nc\n', "line 4: 1 cell,"),
    "quote.csv": ('sentence,label\na,1\n"b,2\nc,3\n', "line 3: a quoted cell"),
    "same_name.csv": ("sentence,label,label\na,1,2\n", "2 columns are called 'label'"),
    "no_header.csv": ("a,1\nb,2\n", "no column 'sentence'"),
    "mixed.jsonl": (GOOD.encode() + GOOD.encode("gbk") * 50, "line 2: these bytes are not UTF-8"),
    "damaged.jsonl": (GOOD.encode() * 5000 + b'{"\xff": 1}', "line 5001: these bytes are not UTF-8"),
    "accents.csv": ("sentence,label\ncafé,1\ntrès,2\n".encode() + b"a\xff,1", "line 4: these bytes are not UTF-8"),
    "cut_utf16.csv": (delimited().encode("utf-16")[:-1], "line 5: these bytes are not UTF-16"),
    "book.csv": (b"PK\x03\x04....", "is a workbook"),
    "cut.parquet": (b"PAR1....", "not a readable Parquet file"),
    "cut.jsonl.gz": (gzip.compress(GOOD.encode() * 100)[:-20], "Cannot read"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_broken(tmp_path, name):
    content, message = BROKEN[name]
    with pytest.raises(TrainnbError, match=message) as caught:
        read(tmp_path / name, content)
    assert name in str(caught.value)


cells = st.text('ab新 ,;|"\\\n{}[]\u2028', min_size=1).map(str.strip).filter(bool)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=5), st.sampled_from(",;\t|"))
def test_any_text_survives(tmp_path_factory, rows, separator):
    folder = tmp_path_factory.mktemp("round-trip")
    assert read(folder / "a.csv", delimited(rows, delimiter=separator)) == rows
    assert read(folder / "a.json", json_lines({"sentence": text, "label": label} for text, label in rows)) == rows


@pytest.mark.slow
@pytest.mark.parametrize("name", ["array.json", "lines.jsonl", "plain.csv"])
def test_ten_times_the_rows_need_no_more_memory(tmp_path, name):
    def peak(copies):
        forms = {"array.json": json.dumps, "lines.jsonl": json_lines}
        rows = [(text * 10, label) for text, label in ROWS] * copies  # Even the few fill several read buffers.
        records = [{"sentence": text, "label": label} for text, label in rows]
        text = forms[name](records) if name in forms else delimited(rows)
        (tmp_path / name).write_text(text, encoding="utf-8")
        tracemalloc.start()
        try:
            assert sum(1 for _ in read_table(tmp_path / name, COLUMNS)) == 3 * copies
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(10_000) < 1.3 * peak(1_000)
