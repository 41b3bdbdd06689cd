"""A run's scores by class, confused pairs and mistakes, beside scikit-learn and the model's own predictions."""

import json
import shutil
import subprocess
import sys
from collections import Counter

import jiwer
import numpy as np
import pandas as pd
import pytest
from helpers import TOPICS, read_lines
from sklearn.metrics import precision_recall_fscore_support
from sklearn.preprocessing import MultiLabelBinarizer
from test_asr_runs import SIZES
from whisper_fixtures import make_checkpoint, make_corpus, tones

import trainnb

pytestmark = pytest.mark.slow
SCORES = ["precision", "recall", "f1", "support"]


@pytest.fixture(scope="module")
def data(headlines, tmp_path_factory):
    """Every fourth label is wrong, so there are mistakes. The test split has no labels, and gets predictions.jsonl."""
    folder = shutil.copytree(headlines, tmp_path_factory.mktemp("mistakes") / "data")
    for name in ("train", "dev"):
        rows = read_lines(folder / f"{name}.json")
        for number, row in enumerate(rows):
            row["label"] = row["label"] if number % 4 else "100"
            row["topics"] = [label for label, signs in TOPICS.items() if set(signs[:2]) & set(row["sentence"])]
            row["share"] = len(row["sentence"]) / 7
        (folder / f"{name}.json").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


@pytest.fixture
def scored(tiny_job, data, tmp_path):
    """Trains a run, and gives it with its model's predictions for the validation rows and their text."""

    def train(overrides=None):
        run = trainnb.train(tiny_job(tmp_path / "run", overrides, data=data, max_steps=30))
        texts = [row["sentence"] for row in read_lines(data / "dev.json")]
        return run, trainnb.predict(run, data / "dev.json").assign(text=texts)

    return train


def test_one_label(scored):
    run, table = scored()
    theirs = precision_recall_fscore_support(table.reference, table.label, zero_division=0)
    assert run.class_scores().label.tolist() == list(TOPICS)
    np.testing.assert_allclose(run.class_scores()[SCORES].values.T, theirs)
    wrong = table[table.label != table.reference].sort_values("score", ascending=False)
    pairs = run.confusions()
    assert {(one["reference"], one["label"]): one["count"] for one in pairs.to_dict("records")} == Counter(
        zip(wrong.reference, wrong.label, strict=True)
    )
    assert pairs["count"].is_monotonic_decreasing and len(run.confusions(1)) == 1
    columns = ["id", "text", "label", "reference"]
    assert run.mistakes(None)[columns].values.tolist() == wrong[columns].values.tolist()
    assert 2 == len(run.mistakes(2)) < len(wrong)
    for call, message in [
        (lambda: run.mistakes(0), "n=0"),
        (lambda: run.class_scores("test"), "no scores for a split"),
    ]:
        with pytest.raises(trainnb.TrainnbError, match=message):
            call()
    code = "import sys, trainnb; run = trainnb.Run(sys.argv[1]); run.mistakes(), run.confusions(), run.class_scores()"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules", run.path], check=True)


def test_several_labels(scored, capsys):
    run, table = scored({"task.problem": "multi_label", "task.label_column": "topics"})
    flags = MultiLabelBinarizer(classes=list(TOPICS)).fit_transform
    theirs = precision_recall_fscore_support(flags(table.reference), flags(table.label), zero_division=0)
    np.testing.assert_allclose(run.class_scores()[SCORES].values.T, theirs)
    mistakes, true, given = run.mistakes(None), table.reference.map(set), table.label.map(set)
    assert sorted(mistakes.id) == table.id[true != given].tolist() != [] and mistakes.loss.is_monotonic_decreasing
    for row in mistakes.itertuples():
        assert (set(row.missed), set(row.extra)) == (true[row.id] - given[row.id], given[row.id] - true[row.id])
    assert run.confusions().empty and "only where each row has one class" in capsys.readouterr().err


def test_regression(scored, capsys):
    run, table = scored({"task.problem": "regression", "task.label_column": "share"})
    worst = (table.label - table.reference).abs().idxmax()
    assert run.mistakes(1)[["id", "text"]].values.tolist() == [[worst, table.text[worst]]]
    assert run.class_scores().empty and "has no classes" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["asr", "whisper"])
def test_the_worst_clips_add_up_to_the_error_rate(kind, tmp_path):
    data = make_corpus(
        tmp_path / "data", [row | {"text": f"{row['text']} a " * (1 + n % 3)} for n, row in enumerate(tones())]
    )
    if kind == "asr":
        sizes = {"task.vocab_size": 24, "task.decoding.max_length": 6}
        job = trainnb.preset("ebranchformer-tiny", overrides=sizes, architecture=SIZES)
    else:
        job = trainnb.preset("whisper-tiny", model=make_checkpoint(tmp_path / "model"))
    quick = dict(processes=1, device="cpu", max_steps=1, global_batch_size=4)
    run = trainnb.train(trainnb.change(job, data=data, run_dir=tmp_path / "run", **quick))
    for split, scores in {"validation": run.summary["eval"], "test": run.summary["splits"]["test"]}.items():
        worst = run.mistakes(None, split)
        assert worst.errors.sum() / scores["words"] == pytest.approx(scores["wer"])
        assert worst.errors.is_monotonic_decreasing and worst.errors.nunique() > 1
    assert len(pd.merge(worst, run.predictions, on=["id", "text", "reference"])) == len(worst)
    if kind == "asr":
        assert worst.wer[0] == jiwer.wer(worst.reference[0], worst.text[0])
