"""What `check` says of a folder's files, and of columns given by position."""

import pytest

import trainnb


def table(start=0, header="text,label\n"):
    return header + "".join(f"text {number},{'ab'[number % 2]}\n" for number in range(start, start + 60))


@pytest.fixture
def said(tmp_path, tiny_job):
    """The errors and warnings about some files, but for unknown tokens."""

    def said(files, overrides=None):
        for name, content in files.items():
            (path := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        findings = trainnb.check(tiny_job(tmp_path / "run", overrides, data=tmp_path / "data")).findings
        return "\n".join(
            f"{one.level}: {one.message}" for one in findings if one.level != "note" and one.field != "model"
        )

    return said


@pytest.mark.parametrize("name", ["dev_set.csv", "my-test.tsv", "dev.csv.part", "dev.jsonlines", "train2.xlsx"])
def test_a_file_that_was_meant_for_a_split_is_named(said, name):
    assert name in said({"train.csv": table(), name: table(100)})


def test_spare_files_get_no_warning(said):
    spare = dict.fromkeys(["dev_old.csv", "train_without_test.csv", "train.csv.dvc"], table(200))
    assert said({"train.csv": table(), "dev_set.csv": table(100), **spare}, {"splits.validation": "dev_set"}) == ""


@pytest.mark.parametrize(("name", "level"), [("train/{}of4.csv", "error"), ("train/{:04}.csv", "warning")])
def test_other_names_of_shards(said, name, level):
    message = said({name.format(number): table(100 * number) for number in (1, 2, 4)})
    assert message.startswith(level) and "1 missing, by number: 3" in message
    assert said({name.format(3): table(300)}) == ""


def test_files_that_are_not_read_explain_a_missing_split(said):
    message = said({"train.txt": table(), "dev.csv": table(100)})
    assert "no split 'train'" in message and "not read: train.txt" in message


def test_a_guessed_encoding_explains_a_missing_column(said):
    files, overrides = {"train.csv": table(header="отзыв,label\n").encode("cp1251")}, {"task.text_column": "отзыв"}
    message = said(files, overrides)
    assert "no column 'отзыв'" in message and "set encoding" in message
    assert said(files, {**overrides, "encoding": "cp1251"}) == ""


def test_positions_as_numbers(said):
    files = {"train.csv": table(header=""), "dev.csv": table(100, "")}
    assert said(files, {"task.text_column": 1, "task.label_column": 2}) == ""
    assert "counted from 1 to 2" in said(files, {"task.text_column": 0, "task.label_column": 1})


@pytest.mark.parametrize("name", ["tnews", "bert-tiny", "ebranchformer-tiny"])
def test_a_position_is_the_same_as_a_number_or_as_text(name):
    number, text = (trainnb.preset(name, overrides={"task.text_column": value}) for value in (2, "2"))
    assert number == text
    with pytest.raises(trainnb.TrainnbError, match="yes-or-no"):
        trainnb.change(text, {"task.text_column": True})


@pytest.mark.parametrize(
    ("words", "encoding"),
    [
        ("這家餐廳的菜很好吃", "cp950"),
        ("服務態度非常差", "cp950"),
        ("物流速度很快", "cp950"),
        ("Größe passt", "cp1252"),
    ],
)
def test_one_short_text_is_read_rightly(said, words, encoding):
    assert repr(words.split()[0]) in said({"train.csv": f"{table()}{words},a\n".encode(encoding)})
