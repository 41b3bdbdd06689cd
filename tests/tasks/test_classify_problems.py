"""Class weights, smoothing, several labels and regression, beside torch, transformers, scikit-learn and SciPy."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from helpers import TOPICS, assert_same_training, read_lines, slow
from scipy import stats
from sklearn import metrics
from sklearn.preprocessing import MultiLabelBinarizer
from sklearn.utils.class_weight import compute_class_weight

import trainnb
from trainnb.models.bert import PackedClassifier
from trainnb.models.weights import fill, meta_parameters
from trainnb.rundir.metrics import scalars
from trainnb.tasks.classify.task import make_task
from trainnb.training.hooks.runner import users_losses

ROWS = np.arange(45)
MULTI = {"task.problem": "multi_label", "task.label_column": "topics"}
NUMBER = {"task.problem": "regression", "task.label_column": "share"}
WEIGHTS = [0.01, 0.002, 0.05]  # No batch's weights add up to 1.


@pytest.fixture(scope="module")
def data(headlines, tmp_path_factory):
    """The headlines, with uneven classes, a list of the topics whose first character they have, and a number."""
    folder = tmp_path_factory.mktemp("problems")
    for name in ("train", "dev", "test"):
        rows = read_lines(headlines / f"{name}.json")
        for number, row in enumerate(rows if name != "test" else ()):
            row["label"] = "100" if number % 2 else row["label"]
            row["topics"] = [int(label) for label, signs in TOPICS.items() if signs[0] in row["sentence"]]
            row["topics"] += [7] * (len(row["sentence"]) > 8)
            row["share"] = len(row["sentence"]) / 7
        (folder / f"{name}.json").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


@pytest.fixture(scope="module")
def job(tiny_job, data):
    return partial(tiny_job, data=data, global_batch_size=11)


def build(job):
    task = make_task(job, None)
    with meta_parameters():
        model = task.build_model()
    fill(model, task.initial_weight)
    return task, model


def mean_loss(task, model):
    """As the trainer computes it, from two uneven micro-batches."""
    batches = [task.splits["train"].batch(rows, None) for rows in (ROWS[:4], ROWS[4:])]
    return sum(task.loss(model, one.inputs)["loss"] for one in batches) / sum(one.targets["loss"] for one in batches)


def stock_output(model, data, tiny_bert, labels=None):
    stock = hf.BertForSequenceClassification(model.config)
    stock.load_state_dict(model.state_dict())
    texts = [row["sentence"] for row in read_lines(data / "train.json")]
    return stock, stock(
        **hf.AutoTokenizer.from_pretrained(tiny_bert)(texts, padding=True, return_tensors="pt"), labels=labels
    )


def column(data, name):
    return [row[name] for row in read_lines(data / "train.json")]


def flags(lists):
    return MultiLabelBinarizer(classes=[7, 100, 104, 106]).fit_transform(lists)


@pytest.mark.parametrize("smoothing", [0, 0.2])
@pytest.mark.parametrize("given", [None, WEIGHTS, {104: 0.002, "100": 0.01, "106.0": 0.05}, "balanced"])
def test_the_weighted_loss_is_torchs(job, data, tiny_bert, given, smoothing):
    task, model = build(job(None, {"task.class_weights": given, "task.label_smoothing": smoothing}))
    labels = np.array([list(TOPICS).index(label) for label in column(data, "label")])
    weights = compute_class_weight("balanced", classes=np.arange(3), y=labels) if given == "balanced" else WEIGHTS
    weight = given and torch.tensor(weights, dtype=torch.float32)
    logits = stock_output(model, data, tiny_bert)[1].logits
    expected = F.cross_entropy(logits, torch.tensor(labels), weight, label_smoothing=smoothing)
    torch.testing.assert_close(mean_loss(task, model), expected)
    records = task.predict(model, task.splits["train"].batch(ROWS, None).inputs, bool)
    assert task.score("train", records)["loss"] == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.parametrize("overrides", [MULTI, NUMBER])
def test_the_fast_path_has_the_stock_models_loss_and_gradients(job, data, tiny_bert, overrides):
    task, model = build(job(None, overrides))
    labels = flags(column(data, "topics")) if overrides is MULTI else column(data, "share")
    stock, output = stock_output(model, data, tiny_bert, torch.tensor(labels, dtype=torch.float32))
    (loss := mean_loss(task, model)).backward()
    output.loss.backward()
    ours, theirs = ({name: value.grad for name, value in one.named_parameters()} for one in (model, stock))
    assert isinstance(model, PackedClassifier)
    torch.testing.assert_close((loss, ours), (output.loss, theirs), atol=1e-5, rtol=1e-3)


def test_balanced_and_smoothed_lists(job, data, tiny_bert):
    task, model = build(job(None, MULTI | {"task.class_weights": "balanced", "task.label_smoothing": 0.2}))
    labels, logits = torch.tensor(flags(column(data, "topics"))), stock_output(model, data, tiny_bert)[1].logits
    weight = (labels == 0).sum(0) / labels.sum(0)
    expected = F.binary_cross_entropy_with_logits(logits, torch.where(labels == 1, 0.9, 0.1), pos_weight=weight)
    torch.testing.assert_close(mean_loss(task, model), expected)


@pytest.mark.parametrize(
    ("overrides", "usual"),
    [
        ({"task.class_weights": WEIGHTS}, partial(F.cross_entropy, reduction="none")),
        (MULTI, lambda logits, labels: F.binary_cross_entropy_with_logits(logits, labels, reduction="none").mean(1)),
        (NUMBER, lambda values, labels: (values - labels) ** 2),
    ],
)
def test_a_criterion_replaces_the_loss(job, overrides, usual):
    task, model = build(job(None, overrides))
    before = mean_loss(task, model)
    task.criterion = lambda logits, labels: 3 * usual(logits, labels)
    torch.testing.assert_close(mean_loss(task, model), 3 * before)
    assert len(task.predict(model, task.splits["test"].batch(ROWS[:7], None).inputs, bool)) == 7
    task.criterion = partial(users_losses, lambda logits, labels: usual(logits, labels).mean())
    with pytest.raises(trainnb.TrainnbError, match="one value for each of the 4 targets"):
        mean_loss(task, model)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"task.class_weights": {"105": 2}}, "'105', which is not a class. Did you mean"),
        ({"task.class_weights": [1, 2]}, "2 weights for 3 classes, in the order 100, 104, 106"),
        ({"task.class_weights": "{100: -1}"}, "numbers of 0 or more"),
        (NUMBER | {"task.class_weights": "balanced"}, "task.class_weights has no meaning for task.problem=regression"),
        (NUMBER | {"checkpoints.monitor": "accuracy"}, "'accuracy' is not a score"),
        (MULTI | {"splits.stratify": True}, "needs one class for each row"),
        ({"task.threshold": 0.3}, "task.threshold has no meaning"),
    ],
)
def test_settings_that_do_not_fit_are_refused_before_training(job, tmp_path, overrides, message):
    with pytest.raises(trainnb.TrainnbError, match=message):
        trainnb.train(job(tmp_path / "run", overrides))
    assert not (tmp_path / "run/logs").exists()


def test_weights_of_labels_are_not_lost_in_a_users_loss(job, tmp_path):
    class Own(trainnb.Hooks):
        name, version = "own", 1

        def loss(self, logits, labels):
            return (logits - labels).abs().mean(1)

    assert not trainnb.check(Own.attach(job(tmp_path, MULTI))).errors
    (finding,) = trainnb.check(Own.attach(job(tmp_path, MULTI | {"task.class_weights": "balanced"}))).errors
    assert finding.field == "task.class_weights"


def test_the_monitored_score_follows_the_problem(job):
    assert [job(None, given).checkpoints.monitor for given in ({}, MULTI, NUMBER)] == [
        "accuracy",
        "micro_f1",
        "pearson",
    ]
    assert trainnb.change(job(None, {"checkpoints.monitor": "loss"}), NUMBER).checkpoints.monitor == "loss"


def test_rows_of_like_length_share_a_batch(job):
    split = make_task(job(None, {"task.length_pool_batches": 2}), None).splits["train"]
    batches = [split.order(ROWS[start : start + 11], seed=1, epoch=0) for start in range(0, 45, 11)]
    assert (
        list(np.concatenate(batches))
        == list(split.order(ROWS, seed=1, epoch=0))
        != list(split.order(ROWS, seed=1, epoch=1))
    )
    assert sorted(np.concatenate(batches)) == list(ROWS)
    for pool in (batches[:2], batches[2:4]):
        short, long = sorted(map(split.lengths, pool), key=sum)
        assert short.max() <= long.min()


RUNS = {
    "weighted": {"task.class_weights": WEIGHTS, "task.label_smoothing": 0.1, "task.length_pool_batches": 2},
    "multi": MULTI | {"task.threshold": 0.3},
    "number": NUMBER,
}


@pytest.fixture(scope="module")
def trained(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return lambda name: trainnb.train(job(folder / name, RUNS[name] | {"splits.test": ["dev", "test"]}))


@pytest.mark.parametrize("name", ["weighted", slow("multi"), slow("number")])
def test_two_workers_make_the_same_updates(job, trained, tmp_path, name):
    run = trainnb.train(job(tmp_path / "run", RUNS[name], processes=2, micro_batch_size=4))
    assert_same_training(run, trained(name))
    assert run.summary["eval"]["loss"] == pytest.approx(trained(name).summary["eval"]["loss"], abs=1e-4)


def outputs(run, data):
    """The validation rows' predictions, and what the pipeline and `load_model` make of their texts."""
    rows = read_lines(data / "dev.json")
    texts, pipeline = [row["sentence"] for row in rows], hf.pipeline("text-classification", str(run.path / "model"))
    assert [line["reference"] for line in read_lines(run.path / "predictions-test.jsonl")] == [None] * 7
    assert list(run.summary["splits"]) == ["dev"]
    return (
        rows,
        read_lines(run.path / "predictions.jsonl"),
        pipeline(texts, top_k=None),
        trainnb.load_model(run.path)(texts),
    )


def test_a_multi_label_run(trained, data):
    rows, lines, piped, loaded = outputs(run := trained("multi"), data)
    above = [[one for one in results if one["score"] > 0.3] for results in piped]
    assert len({len(results) for results in above}) > 1
    for line, own, row, results in zip(lines, loaded, rows, above, strict=True):
        assert line["label"] == own["label"] == [int(one["label"]) for one in results]
        assert line["score"] == pytest.approx([one["score"] for one in results], abs=1e-4)
        assert line["reference"] == sorted(row["topics"])
    true, predicted = flags(row["topics"] for row in rows), flags(line["label"] for line in lines)
    for mean in ("micro", "macro"):
        expected = metrics.f1_score(true, predicted, average=mean, zero_division=0)
        assert 0 < run.summary["eval"][f"{mean}_f1"] == pytest.approx(expected)


def test_a_regression_run(trained, data):
    rows, lines, piped, loaded = outputs(run := trained("number"), data)
    true, predicted = [row["share"] for row in rows], [line["label"] for line in lines]
    assert [line["reference"] for line in lines] == true
    assert predicted == pytest.approx([results[0]["score"] for results in piped], abs=1e-4)
    assert predicted == pytest.approx([one["label"] for one in loaded], abs=1e-4)
    expected = {"pearson": stats.pearsonr(true, predicted)[0], "spearman": stats.spearmanr(true, predicted)[0]}
    expected |= dict.fromkeys(("mse", "loss"), metrics.mean_squared_error(true, predicted))
    assert run.summary["eval"] == pytest.approx(expected | {"examples": 13}, abs=1e-5)


def test_predicting_for_a_file(trained, data):
    run = trained("multi")
    table, known = trainnb.predict(run.path, data / "dev.json"), run.predictions
    assert list(table.label) == list(known.label) and list(map(sorted, table.reference)) == list(known.reference)
    low = trainnb.predict(run.path, data / "test.json", overrides={"task.threshold": 1e-6})
    ranked = trainnb.predict(run.path, data / "test.json", top_k=2)
    assert list(low) == ["id", "label", "score"] and {len(labels) for labels in low.label} == {4}
    assert list(ranked.score_2) == pytest.approx([scores[1] for scores in low.score])
    table, known = trainnb.predict(trained("number").path, data / "dev.json"), trained("number").predictions
    assert list(table) == list(known) and table.to_numpy() == pytest.approx(known.to_numpy(), abs=1e-4)
    with pytest.raises(trainnb.TrainnbError, match="^A regression.*takes no top_k"):
        trainnb.predict(trained("number").path, data / "dev.json", top_k=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["multi", "number"])
def test_a_model_predicts_alike_away_from_its_run(trained, data, tmp_path, name):
    copy = shutil.copytree(trained(name).path / "model", tmp_path / "copy")
    away = trainnb.predict(copy, data / "dev.json", overrides={"task.label_column": RUNS[name]["task.label_column"]})
    at_home = trainnb.predict(trained(name), data / "dev.json")
    assert away.reference.equals(at_home.reference) and away.label.equals(at_home.label)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["multi", "number"])
def test_an_export_scores_as_its_run_did(job, trained, tmp_path, name):
    run = trained(name)
    again = trainnb.train(job(tmp_path / "run", RUNS[name], model=run.path / "model", max_steps=0))
    assert scalars(again.summary["eval"]) == pytest.approx(scalars(run.summary["eval"]), abs=1e-5)
    with pytest.raises(trainnb.TrainnbError, match="was trained with task.problem"):
        trainnb.train(job(tmp_path / "other", model=run.path / "model", max_steps=0))
