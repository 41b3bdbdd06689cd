"""Lists of labels and numbers, as people save them."""

import json

import numpy as np
import pandas as pd
import pytest

import trainnb
from trainnb.tasks.classify import prepare as classify

TEXTS = ["今天", "新闻", "很多", "人说"]
LISTS = [["anger"], ["anger", "joy"], [], ["fear", "joy"]]
NAMES = ["anger", "fear", "joy"]
FLAGS = [[int(name in labels) for name in NAMES] for labels in LISTS]
MULTI, NUMBER = {"task.problem": "multi_label"}, {"task.problem": "regression"}


@pytest.fixture
def make(tmp_path, tiny_job):
    """A job on a training file with these columns, and a validation and a test file with the same or `test`."""

    def make(columns, overrides, form="csv", test=None):
        folder = tmp_path / f"data-{len(list(tmp_path.iterdir()))}"
        folder.mkdir()
        for number, (name, own) in enumerate({"train": columns, "dev": columns, "test": test or columns}.items(), 1):
            frame, file = pd.DataFrame({"text": [text * number for text in TEXTS], **own}), folder / f"{name}.{form}"
            if form == "jsonl":
                frame.to_json(file, orient="records", lines=True)
            else:
                getattr(frame, "to_excel" if form == "xlsx" else f"to_{form}")(file, index=False)
        return tiny_job(tmp_path / "run", overrides, data=folder)

    return make


def problems(job):
    return [finding.message for finding in trainnb.check(job).findings if finding.level != "note"]


@pytest.mark.parametrize(
    ("spell", "form"),
    [
        *((list, form) for form in ("jsonl", "parquet", "csv", "xlsx")),
        *((spell, "csv") for spell in (np.array, json.dumps, tuple, lambda labels: [np.str_(one) for one in labels])),
        *((join, "csv") for join in (",".join, "; ".join, "|".join, "\n".join, lambda one: ",".join(one[::-1] * 2))),
        (lambda labels: ",".join(labels) or None, "jsonl"),
    ],
)
def test_lists_are_the_same_in_any_spelling(make, spell, form):
    job, clean = make({"labels": list(map(spell, LISTS))}, MULTI, form), make({"labels": LISTS}, MULTI, "jsonl")
    data = classify.prepare(job)
    assert (list(data.classes.labels), data.splits["train"].labels.tolist()) == (NAMES, FLAGS)
    assert classify.inspect(job).fingerprints == classify.inspect(clean).fingerprints


@pytest.mark.parametrize("form", ["csv", "xlsx", "jsonl"])
@pytest.mark.parametrize("spell", [int, float, bool, lambda flag: "x" if flag else None, ["No", "Yes"].__getitem__])
def test_a_column_for_each_label(make, spell, form):
    columns = {name: [spell(row[at]) for row in FLAGS] for at, name in enumerate(NAMES)}
    data = classify.prepare(make(columns, MULTI | {"task.label_columns": "joy, fear, anger"}, form, {"id": range(4)}))
    assert data.classes.labels == ("joy", "fear", "anger") and not data.splits["test"].labelled
    assert data.splits["train"].labels[:, ::-1].tolist() == FLAGS


@pytest.mark.parametrize(("spell", "form"), [(list, "jsonl"), (list, "csv"), (lambda row: np.array(row, float), "csv")])
def test_a_flag_for_each_label_in_one_cell(make, spell, form):
    data = classify.prepare(make({"labels": list(map(spell, FLAGS))}, MULTI, form))
    assert (data.classes.labels, data.splits["train"].labels.tolist()) == ((0, 1, 2), FLAGS)


def test_a_data_set_names_its_numbered_labels(tiny_job, tmp_path):
    import datasets

    features = datasets.Features(
        text=datasets.Value("string"), labels=datasets.Sequence(datasets.ClassLabel(names=NAMES))
    )
    numbers = [[NAMES.index(name) for name in labels] for labels in LISTS]
    table = datasets.Dataset.from_dict({"text": TEXTS, "labels": numbers}, features)
    table.to_parquet(tmp_path / "train.parquet")
    classes = classify.prepare(tiny_job(None, MULTI, data=tmp_path / "train.parquet")).classes
    assert (classes.labels, list(classes.names)) == ((0, 1, 2), NAMES)


@pytest.mark.parametrize(
    "cells", [[0.5, 2.667, -1, 1200], ["0,5", "2,667", "-1", "1.200,0"], ["50%", "2.667", "−1", "$1,200.00"]]
)
def test_numbers_are_the_same_in_any_spelling(make, cells):
    assert classify.prepare(make({"score": cells}, NUMBER)).splits["train"].labels.tolist() == [0.5, 2.667, -1, 1200]


@pytest.mark.parametrize(
    ("cells", "overrides", "withheld"), [(LISTS, MULTI, ""), ([1, 2, 3, 4], NUMBER, -1.0), ([1, 2, 3, 4], NUMBER, "NA")]
)
def test_withheld_labels_are_not_scored(make, cells, overrides, withheld):
    job = make({"label": cells}, overrides, test={"label": [withheld] * 4})
    assert [split.labelled for split in classify.prepare(job).splits.values()] == [True, True, False]
    assert problems(job) == []


@pytest.mark.parametrize(
    ("columns", "overrides", "said"),
    [
        (
            {"labels": ["a,b", "b", "", "a"]},
            MULTI,
            "1 of 4 rows have an empty cell for their labels; the first is train.csv, line 4",
        ),
        ({"labels": ["a,b", "b", "a|b", "a"]}, MULTI, "train.csv, line 4: 'a|b' has '|'"),
        ({"labels": ["a b", "b", "b a", "a"]}, MULTI, "Set task.label_separator"),
        ({"labels": ["a", "b", "b", "a"]}, MULTI, "No training row has more than one label"),
        ({"a": [1, 0, 1, 1], "b": [1, 0, 0, 0]}, MULTI, "list them in task.label_columns"),
        ({"a": [1, 0, 1, 1], "b": [1, 0, 0, 0]}, MULTI | {"task.label_columns": ["a", "c"]}, "no column 'c'"),
        (
            {"a": [1, 0, 1, 1], "b": [1, 2, 0, 0]},
            MULTI | {"task.label_columns": ["a", "b"]},
            "line 3: '2' is not a flag",
        ),
        ({"a": [1, 0, 1, 1], "b": [0] * 4}, MULTI | {"task.label_columns": ["a", "b"]}, 'has 1 of the 2 labels: "b"'),
        ({"score": [1, 2, "high", 4]}, NUMBER, "train.csv, line 4: the label 'high' is not a number"),
        ({"score": [1, 2, "", 4]}, NUMBER, "train.csv, line 4: the label is missing"),
        ({"score": [1, 2, "1,200", 4]}, NUMBER, "train.csv, line 4: the label '1,200' may be 1.2 or 1200"),
        ({"score": [1, 2, 250000, 4]}, NUMBER, "such as 250000 at train.csv, line 4"),
        ({"text": [*TEXTS[:3], "Total"], "score": [1, 2, 3, 6]}, NUMBER, "line 5 looks like a row of totals"),
        (
            {"a": [1, 0, "", 1], "b": [1, 0, 0, 0]},
            MULTI | {"task.label_columns": ["a", "b"]},
            "1 of 4 rows have an empty",
        ),
        ({"score": [2] * 4}, NUMBER, "There is nothing to learn"),
    ],
)
def test_what_check_says(make, columns, overrides, said):
    assert said in "\n".join(problems(make(columns, overrides)))


def test_a_label_that_training_lacks(make):
    (message,) = problems(make({"labels": LISTS}, MULTI, test={"labels": [["joy"], ["joy", "awe"], [], []]}))
    assert 'test.csv, line 3: label "awe" is not among the 3 training labels' in message


def test_previews(make):
    assert trainnb.preview(make({"labels": LISTS}, MULTI)).counts == {"anger": 2, "joy": 2, "fear": 1}
    shown = trainnb.preview(make({"score": [0.5, 3, 1, 2]}, NUMBER))
    assert shown.caption.endswith("Labels: from 0.5 to 3.") and list(shown.table["label"]) == [0.5, 3, 1, 2]


@pytest.mark.slow
def test_real_data(tiny_job, shared):
    pairs = classify.prepare(tiny_job(None, NUMBER, data=shared / "data/stsb")).splits["train"]
    assert (len(pairs), pairs.labels.min(), pairs.labels.max()) == (5749, 0, 5) and pairs.type_ids.max() == 1
    emotions = classify.prepare(tiny_job(None, MULTI, data=shared / "data/goemotions")).splits["train"]
    assert emotions.labels.shape == (43410, 28) and emotions.labels.sum(1).min() == 1
