"""From files to the splits, classes and tokens of a classification job."""

import json
import shlex
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from trainnb.common.errors import TrainnbError
from trainnb.config.presets import preset
from trainnb.tasks.classify.prepare import inspect, prepare, preview

VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "rain", "sun", "snow"]
TRAIN = [{"sentence": text, "label": label} for text, label in [("rain", "10"), ("sun sun", "9"), ("snow", "10")] * 10]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINNB_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def make(tmp_path_factory):
    """Makes a job from its files' contents, and entries for its model's configuration."""

    def make(files, config=None, **parameters):
        data, model = tmp_path_factory.mktemp("data"), tmp_path_factory.mktemp("model")
        for name, content in files.items():
            text = content if isinstance(content, str) else "".join(json.dumps(row) + "\n" for row in content)
            (data / name).write_text(text, encoding="utf-8")
        (model / "vocab.txt").write_text("\n".join(VOCABULARY))
        (model / "config.json").write_text(json.dumps({"model_type": "bert", **(config or {})}))
        (model / "model.safetensors").touch()  # Nothing here reads weights.
        return preset("tnews", **{"data": str(data), "model": str(model), **parameters})

    return make


def examples(split):
    return [split.example(row) for row in range(len(split))]


def messages(job, level):
    return " ".join(finding.message for finding in inspect(job).findings if finding.level == level)


def test_real_tnews(make, shared):
    job = make({}, data=str(shared / "data/tnews"), max_train_examples=4)
    summary = inspect(job)
    assert summary.rows == {"train": 4, "validation": 10_000, "test": 10_000}
    warned = {finding.field for finding in summary.findings if finding.level != "note"}
    assert warned == {"max_train_examples", "model"}  # A tiny vocabulary.
    assert "Classes: 15" in preview(job).caption
    assert preview(job).table["class"][0] == "news_finance"


def test_the_sample_is_announced_and_needs_no_torch(make):
    script = (
        "import sys; from trainnb.config.presets import preset; from trainnb.tasks.classify.prepare import inspect;"
        "print(inspect(preset('tnews', model=sys.argv[1]))); assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, make({}).model], text=True)
    assert "'train': 315, 'validation': 60, 'test': 30" in printed and "model-written" in printed


def test_tokens_labels_and_ids(make):
    test = [{"id": "007", "sentence": "sun"}, {"id": 7, "sentence": "rain " * 9}]
    names = [{"label": 9, "label_desc": "fair"}, {"label": 10, "label_desc": "foul"}]
    files = {"train.json": TRAIN, "dev.json": TRAIN[:2], "test.json": test, "labels.json": names}
    prepared = prepare(make(files, overrides={"task.max_length": 5}))
    assert (prepared.classes.labels, prepared.classes.names) == (("9", "10"), ("fair", "foul"))
    validation, test = prepared.splits["validation"], prepared.splits["test"]
    assert (validation.labels.tolist(), validation.labelled, test.labelled) == ([1, 0], True, False)
    assert [validation.id(1), test.id(0), test.id(1)] == [1, "007", 7]
    ids, _, lengths = test.packed(np.array([1, 0]))
    assert (ids.tolist(), lengths.tolist()) == ([2, 5, 5, 5, 3, 2, 6, 3], [5, 3])


def test_pairs(make):
    table = "premise\thypothesis\tlabel\nrain\tsun\tno\nsnow\t\tyes\n"
    job = make({"train.tsv": table, "dev.tsv": table})
    ids, types, _ = prepare(job).splits["train"].packed(np.arange(2))
    assert (ids.tolist(), types.tolist()) == ([2, 5, 3, 6, 3, 2, 7, 3], [0, 0, 0, 1, 1, 0, 0, 0])
    assert "train.tsv, line 3" in messages(job, "warning")
    single = make({"train.tsv": table, "dev.tsv": table}, overrides={"task.pair_column": ""})
    assert prepare(single).splits["train"].lengths(np.arange(2)).tolist() == [3, 3]


def test_the_fingerprint_follows_content_not_form(make):
    clean = inspect(make({"train.json": TRAIN})).fingerprints
    numbers = [{"text": row["sentence"], "label": float(row["label"]), "spare": 1} for row in TRAIN]
    table = "Weather\n\nLabel;Sentence\r\n" + "".join(f"{row['label']};{row['sentence']}\r\n" for row in TRAIN)
    shards = {"train-0-of-2.json": TRAIN[:7], "train-1-of-2.json": TRAIN[7:]}
    for files in ({"train.jsonl": numbers}, {"weather.csv": table}, shards):
        assert inspect(make(files)).fingerprints == clean
    assert inspect(make({"train.json": TRAIN[::-1]})).fingerprints["train"] != clean["train"]


def test_an_edited_file_is_read_again(make, tmp_path):
    (path := tmp_path / "a.csv").write_text("text,label\nrain,1\nsun,2\nsnow,1\n")
    job = make({}, data=str(path))
    before = inspect(job).fingerprints
    path.write_text("text,label\nrain,1\nsun,2\nsnow,2\nsnow,2\n")
    assert inspect(job).fingerprints != before


def test_a_carved_split_depends_on_the_seed_but_not_on_limits(make):
    def ids(**parameters):
        splits = prepare(make({"train.json": TRAIN}, **parameters)).splits
        return [[row.id for row in examples(splits[name])] for name in ("train", "validation")]

    train, validation = ids()
    assert sorted(train + validation) == list(range(30)) and len(validation) == 3
    assert ids(max_train_examples=1) == [train[:1], validation]
    assert ids(seed=1)[1] != validation


def test_splits_are_chosen_and_joined(make):
    files = {"train.json": TRAIN, "dev.json": TRAIN[:3], "test.json": TRAIN[:2], "test1.0.json": TRAIN[:1]}
    overrides = {"splits.train": "train+validation", "splits.validation": "test", "splits.test": ["test1.0"]}
    assert inspect(make(files, overrides=overrides)).rows == {"train": 33, "validation": 2, "test1.0": 1}


FAULTS = {
    'dev.json, line 2: label "117" is not among the 2 training labels': [TRAIN[0], {"text": "a", "label": 117}],
    "dev.json, line 1: no column 'label'": [{"text": "a"}],
    "dev.json, line 1: the label is missing": [{"text": "a", "label": None}],
    "dev.json, line 1: the label must be one text or number": [{"text": "a", "label": [9, 10]}],
    "dev.json, line 1: the text .* is null": [{"text": None, "label": 9}],
    "dev.json, line 1: has half of a": [{"text": "\ud83d", "label": 9}],
    "train has no second sentences, but validation has": [{"text": "a", "text_b": "b", "label": 9}],
    "dev.json is empty": [],
}


@pytest.mark.parametrize("message", FAULTS)
def test_faults_in_a_split(make, message):
    with pytest.raises(TrainnbError, match=message):
        inspect(make({"train.json": TRAIN, "dev.json": FAULTS[message]}))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train.json": TRAIN, "train.csv": "text,label\na,1"}, "several forms"),
        ({"dev.json": TRAIN, "test.json": TRAIN}, "no split 'train'"),
        ({"train.json": TRAIN[::3]}, "at least two classes"),
        ({"train.csv": "id,label,text\n1,1,a\n2,2,b\nTotal,3,\n"}, 'line 4: label "3" has no text'),
        ({}, "has no file that ends in"),
    ],
)
def test_faults_in_a_folder(make, files, message):
    with pytest.raises(TrainnbError, match=message):
        inspect(make(files))


def test_a_spreadsheets_own_columns_get_one_message_with_the_parameter_to_fill_in(make):
    files = {"survey.csv": "Spring survey;;\r\nNo.;What did you think?;Verdict\r\n1;rain, sun;good\r\n2;snow;bad\r\n"}
    with pytest.raises(TrainnbError, match=r"columns are 'No.', 'What did you think\?', 'Verdict'") as caught:
        inspect(make(files))
    *_, flag, name, value = shlex.split(str(caught.value))
    value = value.replace("NAME", "What did you think?", 1).replace("NAME", "Verdict")
    assert flag == "-p" and inspect(make(files, **{name: value})).rows == {"train": 1, "validation": 1}


def test_a_model_that_does_not_fit(make):
    with pytest.raises(TrainnbError, match="vocab_size is 6"):
        prepare(make({"train.json": TRAIN}, {"vocab_size": 6}))
    with pytest.raises(TrainnbError, match="at most 64 tokens"):
        inspect(make({"train.json": TRAIN}, {"max_position_embeddings": 64}))


def test_doubtful_rows_are_reported(make):
    train = [*TRAIN, {"sentence": "Total", "label": 290}]
    warnings = messages(make({"train.json": train, "test.json": [TRAIN[0], {"sentence": ""}]}), "warning")
    for expected in ("No text in 1 of the 2 rows of test", "No label in 1 of", 'line 31: label "290" occurs only here'):
        assert expected in warnings


def test_scoring_takes_the_labels_from_the_model(make):
    tuned = prepare(make({"train.json": [{**row, "label": int(row["label"])} for row in TRAIN]})).classes.config()
    unlabelled = prepare(make({"new.csv": "text\nrain\nsun\n"}, tuned, max_steps=0))
    assert (unlabelled.classes.labels, unlabelled.classes.from_model) == ((9, 10), True)
    assert {name: (len(split), split.labelled) for name, split in unlabelled.splits.items()} == {
        "validation": (2, False)
    }
    assert prepare(make({"test.json": TRAIN[:1]}, tuned, max_steps=0)).splits["validation"].labels.tolist() == [1]
    with pytest.raises(TrainnbError, match="not among the 2 labels of the model"):
        inspect(make({"test.json": [{"text": "a", "label": 0}]}, tuned, max_steps=0))
    assert "not a fine-tuned classifier" in messages(make({"test.json": TRAIN}, max_steps=0), "warning")


@pytest.mark.parametrize(("head", "labels", "reused"), [(["10", "9"], ("10", "9"), True), ("ab", ("9", "10"), False)])
def test_training_keeps_a_head_only_for_the_same_labels(make, head, labels, reused):
    config = {"architectures": ["BertForSequenceClassification"], "id2label": dict(enumerate(head))}
    classes = prepare(make({"train.json": TRAIN}, config)).classes
    assert (classes.labels, classes.from_model) == (labels, reused)


def test_a_saved_data_set_and_its_parquet_export(make, tmp_path):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["foul", "fair"]))
    labels = {"train": [0, 1], "validation": [1, 0], "test": [-1, -1]}
    splits = {
        name: datasets.Dataset.from_dict({"text": ["rain", "sun"], "label": values}, features)
        for name, values in labels.items()
    }
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    for name, split in splits.items():
        split.to_parquet(tmp_path / "clone" / "data" / f"{name}-00000-of-00001.parquet")
    jobs = [make({}, data=str(tmp_path / name)) for name in ("saved", "clone")]
    saved, clone = map(inspect, jobs)
    assert replace(saved, findings=()) == replace(clone, findings=())  # Findings name their own files.
    for prepared in map(prepare, jobs):
        assert (prepared.classes.labels, prepared.classes.names) == ((0, 1), ("foul", "fair"))
        assert {name: split.labels.tolist() for name, split in prepared.splits.items()} == labels


def test_a_hub_name_is_loaded_once(make, monkeypatch):
    """The hub itself is stood in for."""
    datasets = pytest.importorskip("datasets")
    asked = []

    def load_dataset(**arguments):
        asked.append(arguments)
        if arguments["path"] != "some/news":
            raise ConnectionError("no network")
        return datasets.DatasetDict(train=datasets.Dataset.from_list(TRAIN))

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    job = make({}, data="some/news:zh@v2")
    first = inspect(job)
    assert (first.rows["train"], asked[0]) == (27, {"path": "some/news", "name": "zh", "revision": "v2"})
    asked.clear()
    assert (inspect(job), asked) == (first, [])
    with pytest.raises(TrainnbError, match="not a file or folder.*no network"):
        inspect(make({}, data="other/news"))


def test_markup_in_a_preview_stays_text(make):
    html = preview(make({"train.json": [{**row, "sentence": "<b>$1</b>"} for row in TRAIN]}))._repr_html_()
    assert "&lt;b&gt;" in html and "<b>" not in html


def test_scoring_with_init_from_takes_the_labels_of_that_run(make, tmp_path):
    (tmp_path / "run/model").mkdir(parents=True)
    (tmp_path / "run/model/config.json").write_text(json.dumps({"trainnb_labels": ["c", "b", "a"]}))
    job = make({"dev.json": [{"sentence": "a", "label": "a"}]}, max_steps=0, init_from=tmp_path / "run")
    assert list(preview(job).counts) == ["a"] and "Classes: 3" in preview(job).caption
