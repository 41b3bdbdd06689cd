"""The tagger against transformers' own, and whole runs."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from encoder_fixtures import SAMPLE, make_encoder, sentences, tagging_job, write_rows
from helpers import REPOSITORY, assert_same_training, command, read_lines, slow, weights

import trainnb
from trainnb.models.weights import fill
from trainnb.tasks.tagging.data.pieces import Splitter, word_tokenizer
from trainnb.tasks.tagging.data.schemes import entities
from trainnb.tasks.tagging.data.scores import entity_scores
from trainnb.tasks.tagging.task import make_task

FAMILIES = ["bert", "roberta", "xlm-roberta", "megatron-bert", "distilbert", "deberta-v2", "modernbert", "gpt2"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_encoder(tmp_path_factory.mktemp("encoder"))


def built(job, folder):
    task = make_task(job, folder)
    fill(ours := task.build_model(), task.initial_weight)
    return task, ours


def stock_logits(task, ours, rows, folder):
    """The stock model with our weights, and its logits and labels for each word, one sentence at a time."""
    task.export(folder)
    stock = transformers.AutoModelForTokenClassification.from_config(transformers.AutoConfig.from_pretrained(folder))
    stock.eval().load_state_dict(ours.state_dict())
    tokenizer, logits, labels = transformers.AutoTokenizer.from_pretrained(folder), [], []
    for words, tags in rows:
        encoded = tokenizer(" ".join(words), return_tensors="pt")
        starts = np.cumsum([0, *(len(word) + 1 for word in words[:-1])]).tolist()
        logits.append(stock(**encoded).logits[0, [encoded.char_to_token(start) for start in starts]])
        labels += [stock.config.label2id[tag] for tag in tags]
    return stock, torch.cat(logits), torch.tensor(labels)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        *((family, {}) for family in FAMILIES),
        ("bert", {"fixed_shapes": True}),
        ("bert", {"activation_checkpointing": True}),
        ("bert", {"task.class_weights": {"O": 0.25}, "task.label_smoothing": 0.1}),
    ],
)
def test_loss_and_gradients_are_the_stock_model_s(family, overrides, tmp_path):
    job = tagging_job(make_encoder(tmp_path / "model", family), overrides)
    task, ours = built(job, tmp_path)
    batch = task.splits["train"].batch(np.arange(6), None)
    (loss := task.loss(ours, batch.inputs)["loss"] / batch.targets["loss"]).backward()
    stock, logits, labels = stock_logits(task, ours, sentences()[:6], tmp_path)
    weight = torch.tensor([0.25, *[1] * 6]) if job.task.class_weights else None
    (expected := F.cross_entropy(logits, labels, weight, label_smoothing=job.task.label_smoothing)).backward()
    torch.testing.assert_close(loss, expected)
    theirs = {name: one.grad for name, one in stock.named_parameters()}
    torch.testing.assert_close({name: one.grad for name, one in ours.named_parameters()}, theirs, atol=1e-5, rtol=1e-4)


def test_a_criterion_replaces_the_loss(model, tmp_path):
    task, ours = built(tagging_job(model), tmp_path)
    task.criterion = lambda logits, labels: F.multi_margin_loss(logits, labels, reduction="none")
    _, logits, labels = stock_logits(task, ours, sentences()[:6], tmp_path)
    loss = task.loss(ours, task.splits["train"].batch(np.arange(6), None).inputs)["loss"]
    torch.testing.assert_close(loss, F.multi_margin_loss(logits, labels, reduction="sum"))


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta"])
@pytest.mark.parametrize("max_length", [8, 21, 512])
def test_every_word_is_read_once_at_its_first_token(family, max_length, tmp_path):
    tokenizer = word_tokenizer(make_encoder(tmp_path, family))
    splitter = Splitter(tokenizer.backend_tokenizer, max_length)
    rows = [
        ["", "Marta", "\u200b", "\ufe0f", "n" * 70, " ", "New York", "</s>", "[SEP]", "Kiel", ""],
        [],
        sentences()[0][0],
    ]
    pieces = splitter.pieces(rows)
    batch = splitter.windows(pieces)
    assert [len(firsts) for _, firsts in pieces] == list(map(len, rows)) and (np.diff(batch.read) > 0).all()
    assert batch.ids[batch.read].tolist() == [ids[first] for ids, firsts in pieces for first in firsts]
    read = dict(zip(rows[0], tokenizer.convert_ids_to_tokens(batch.ids[batch.read].tolist()), strict=False))
    assert [read[word] for word in ("Marta", "New York", "Kiel")] == list("▁▁▁" if family == "xlm-roberta" else "MNK")
    assert batch.lengths.max() <= max_length
    if family != "xlm-roberta":  # Its special tokens are ordinary pieces too.
        assert (batch.ids == tokenizer.sep_token_id).sum() == len(batch.lengths)
    assert splitter.cost(np.array([len(ids) for ids, _ in pieces])).sum() == len(batch.ids)


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    """Long enough to find entities, in windows that no sentence fits."""
    folder = tmp_path_factory.mktemp("run")
    return trainnb.train(tagging_job(model, {"task.max_length": 24}, max_steps=80, learning_rate=1e-2, run_dir=folder))


def test_long_sentences_are_scored_and_predicted_whole(run):
    lines = read_lines(run.path / "predictions.jsonl")
    assert [(line["id"], line["tokens"], line["reference"]) for line in lines] == [
        (number, *row) for number, row in enumerate(sentences("test"))
    ]
    scores = entity_scores([(line["reference"], line["tags"]) for line in lines], "iob2")
    assert scores["f1"] > 0 and scores.items() <= run.summary["splits"]["test"].items()
    found = trainnb.load_model(run.path)([line["tokens"] for line in lines], batch_size=3)
    assert [one["tags"] for one in found] == [line["tags"] for line in lines]


def test_scores_by_type_and_mistakes(run):
    scores, lines = run.summary["splits"]["test"], run.predictions
    assert run.class_scores("test").set_index("label").drop(columns="name").to_dict("index") == scores["by_class"]
    wrong = [row.id for row in lines.itertuples() if entities(row.tags, "iob2") != entities(row.reference, "iob2")]
    mistakes = run.mistakes(None, "test")
    assert sorted(mistakes.id) == wrong != [] and mistakes.loss.is_monotonic_decreasing


def test_the_export_works_in_a_pipeline(run):
    pipe = transformers.pipeline("token-classification", model=run.path / "model", aggregation_strategy="first")
    tag, texts = trainnb.load_model(run.path), ["Marta is in Oslo .", "the road to Cape Town", "Sven has the van"]
    ours = [[(one["type"], one["start"], one["end"]) for one in tag(text)["entities"]] for text in texts]
    assert any(ours) and ours == [
        [(one["entity_group"], one["start"], one["end"]) for one in pipe(text)] for text in texts
    ]


def test_predicting_for_files(run, tmp_path):
    table, lines = trainnb.predict(run.path, SAMPLE / "test.conll", batch_size=3), run.predictions
    assert table[list(lines)].values.tolist() == lines.values.tolist()
    (tmp_path / "new.txt").write_text("Marta is in Oslo.\n\nFog came\n")
    (tmp_path / "new.csv").write_text("text\nMarta is in Oslo.\nFog came\n")
    (tmp_path / "new.conll").write_text("Marta\nis\nin\nOslo\n.\n\nFog\ncame\n")
    expected = trainnb.load_model(run.path, batch_size=1)([["Marta", "is", "in", "Oslo", "."], ["Fog", "came"]])
    for name, output in {"new.txt": "out.csv", "new.csv": "out.parquet", "new.conll": "out.jsonl"}.items():
        table = trainnb.predict(run.path, tmp_path / name, output=tmp_path / output)
        assert table[["tokens", "tags"]].values.tolist() == [[one["tokens"], one["tags"]] for one in expected]


def test_a_tagger_from_another_tool(tmp_path):
    folder = make_encoder(tmp_path, "roberta", "ForTokenClassification", id2label={0: "DET", 1: "NOUN"})
    found = trainnb.load_model(folder)("the ferry " * 300)
    assert len(found["tags"]) == len(found["entities"]) == 600


def test_a_tagger_scores_other_data_with_its_own_head(run, tmp_path):
    data = tmp_path / "data"
    data.mkdir()
    write_rows(data / "dev.jsonl", [{"tokens": words, "tags": tags} for words, tags in sentences("test")])
    write_rows(data / "test.jsonl", [{"id": "a", "tokens": []}, {"id": "b", "tokens": ["Oslo"]}])
    job = tagging_job(run.path / "model", {"task.max_length": 24}, data=data, max_steps=0, run_dir=tmp_path / "run")
    scored = trainnb.train(job)
    assert scored.summary["eval"]["f1"] == run.summary["splits"]["test"]["f1"] and scored.summary["splits"] == {}
    lines = read_lines(scored.path / "predictions.jsonl")
    assert [(line["id"], len(line["tags"]), line["reference"]) for line in lines] == [("a", 0, None), ("b", 1, None)]
    others = write_rows(tmp_path / "others.jsonl", [{"tokens": list("abcdefg"), "tags": list("ACDFGHJ")}] * 3)
    new = make_task(tagging_job(run.path / "model", data=others), tmp_path).new_weights
    assert list(new) == ["classifier.weight", "classifier.bias"]


@pytest.mark.parametrize(
    ("family", "layout"),
    [slow("distilbert", {}), slow("bert", {"parallel.tensor": 2}), slow("bert", {"zero_stage": 3})],
)
def test_two_workers_agree_with_one(family, layout, tmp_path):
    job = tagging_job(
        make_encoder(tmp_path / "model", family), {"task.class_weights": "balanced", "task.max_length": 32}
    )
    one = trainnb.train(trainnb.change(job, run_dir=tmp_path / "one"))
    two = trainnb.train(trainnb.change(job, layout, run_dir=tmp_path / "two", processes=2, micro_batch_size=3))
    assert two.summary["eval"]["loss"] == pytest.approx(one.summary["eval"]["loss"], abs=1e-4)
    assert_same_training(two, one)


@pytest.mark.slow
def test_the_adapter_loads_in_peft(model, tmp_path):
    import peft

    run = trainnb.train(tagging_job(model, {"lora.rank": 2}, run_dir=tmp_path))
    base = transformers.AutoModelForTokenClassification.from_pretrained(model, num_labels=7)
    merged = peft.PeftModel.from_pretrained(base, run.path / "adapter").merge_and_unload().state_dict()
    torch.testing.assert_close(dict(merged), {name: torch.from_numpy(one) for name, one in weights(run).items()})


@pytest.mark.parametrize("family", ["bert", slow("distilbert")])
def test_the_plan_counts_the_parameters(family, tmp_path):
    job = tagging_job(make_encoder(tmp_path / "model", family))
    assert trainnb.check(job).plan.parameters == sum(one.numel() for one in built(job, tmp_path)[1].parameters())


@pytest.mark.slow
def test_the_recipe(model, tmp_path):
    options = ["-p", "model", model, "-p", "max_steps", 2, "-p", "run_dir", "run"]
    done = command("papermill", REPOSITORY / "recipes/tagging.ipynb", "out.ipynb", *options, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "Marta Ellingsen (PER)" in (tmp_path / "out.ipynb").read_text()
    assert trainnb.Run(tmp_path / "run").summary["eval"]["examples"] == 20
