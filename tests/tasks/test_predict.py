"""`trainnb.predict` gives, for every task, what the run itself predicted for the same rows."""

import csv
import json
import shutil
import warnings
from importlib.resources import files

import pandas as pd
import pytest
from causal_fixtures import causal_job, make_tiny_lm, write_chats, write_rows
from helpers import read_lines
from pretrain_fixtures import SIZES
from test_asr_runs import SIZES as SPEECH_SIZES
from test_custom_task import job as custom_job
from whisper_fixtures import make_checkpoint, make_corpus, tones

import trainnb
from trainnb.cli.main import main
from trainnb.config.registry import task_kinds, task_module

pytestmark = pytest.mark.slow
QUICK = dict(processes=1, device="cpu", max_steps=2, global_batch_size=4, max_train_examples=8, eval_every=0)


@pytest.fixture(scope="module")
def run(tiny_job, tmp_path_factory):
    return trainnb.train(tiny_job(tmp_path_factory.mktemp("classifier") / "run", max_steps=30))


def cli(capsys, *arguments):
    """The command's exit code and its JSON document."""
    with pytest.raises(SystemExit) as end:
        main(["predict", *map(str, arguments), "--json"])
    return end.value.code, json.loads(capsys.readouterr().out)


def without_note(run, folder):
    """The run's model as another tool would have saved it."""
    ours = shutil.ignore_patterns("trainnb.json", "checksums.json", "prompting.json")
    shutil.copytree(run.path / "model", folder, ignore=ours)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if not k.startswith("trainnb")}))
    return folder


@pytest.mark.parametrize("kind", task_kinds())
def test_every_built_in_task_predicts(kind):
    assert {"read_inputs", "make_predictor"} <= vars(task_module(kind, "inference")).keys()


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl", "out.parquet"])
def test_a_classifier_repeats_its_run_in_each_format(run, headlines, tmp_path, capsys, name):
    answer = cli(capsys, run.path, headlines / "test.json", "-o", tmp_path / name, "--batch-size", 3)
    assert answer == (0, {"rows": 7, "path": str(tmp_path / name)})
    read = {".csv": pd.read_csv, ".parquet": pd.read_parquet, ".jsonl": lambda path: pd.DataFrame(read_lines(path))}
    table, own = read[(tmp_path / name).suffix](tmp_path / name), run.predictions
    assert list(table) == ["id", "label", "score"] and [file.name for file in tmp_path.iterdir()] == [name]
    assert (table.id.tolist(), table.label.astype(str).tolist()) == (own.id.tolist(), own.label.tolist())
    assert table.score.tolist() == pytest.approx(own.score.tolist(), abs=1e-5)


def test_a_file_a_frame_a_list_and_lines_agree_with_the_pipeline(run, headlines, tmp_path):
    from transformers import pipeline

    frame = pd.DataFrame(read_lines(headlines / "dev.json"))
    (tmp_path / "lines.txt").write_text("\n".join(f"{text}," for text in frame.sentence))
    frame.sentence += ","
    frame.assign(label=frame.label.astype(int)).to_excel(tmp_path / "dev.xlsx", index=False)
    theirs = pd.DataFrame(pipeline("text-classification", str(run.path / "model"))(frame.sentence.tolist()))
    for data in (tmp_path / "dev.xlsx", frame, frame.sentence, list(frame.sentence), tmp_path / "lines.txt"):
        table = trainnb.predict(run, data, batch_size=4)
        assert (table.id.tolist(), table.label.tolist()) == (list(range(13)), theirs.label.tolist())
        assert table.score.tolist() == pytest.approx(theirs.score.tolist(), abs=1e-5)
    frame.to_csv(tmp_path / "commas.txt", index=False)
    frame.to_csv(tmp_path / "tabs.txt", index=False, header=False, sep="\t")
    frame.to_json(tmp_path / "json.txt", orient="records", lines=True)
    for name in ("dev.xlsx", "commas.txt", "tabs.txt", "json.txt"):
        assert trainnb.predict(run, tmp_path / name).reference.tolist() == frame.label.tolist()
    assert trainnb.predict(run, []).empty


def test_a_folder_gives_its_splits_and_the_run_s_accuracy(run, headlines):
    table = trainnb.predict(run, headlines)
    assert table.split.value_counts().to_dict() == {"train": 45, "dev": 13, "test": 7}
    assert table[table.split == "test"].reference.isna().all()
    dev = trainnb.predict(run, headlines, split="dev")
    assert (dev.label == dev.reference).mean() == run.summary["eval"]["accuracy"]


def test_order_is_kept_across_chunks(run, headlines):
    texts = [row["sentence"] for row in read_lines(headlines / "train.json")]
    once, often = trainnb.predict(run, texts), trainnb.predict(run, texts * 4, batch_size=2)
    assert often.id.tolist() == list(range(180))
    assert often.score.tolist() == pytest.approx(once.score.tolist() * 4, abs=1e-5)


def test_top_k(run):
    (row,) = trainnb.predict(run, ["球队"], top_k=5).to_dict("records")
    ranked = trainnb.load_model(run, top_k=3, batch_size=2)("球队")
    assert [row["label"], row["label_2"], row["label_3"]] == [one["label"] for one in ranked] and "label_4" not in row
    assert row["score"] >= row["score_2"] >= row["score_3"] and sum(one["score"] for one in ranked) == pytest.approx(1)


def test_text_is_no_formula_and_numbers_stay(run, tmp_path):
    ids = ["=1+1", "@SUM(A1)", "-2+3", "+x", -7, "-1.5", "plain"]
    write_rows(tmp_path / "new.jsonl", [{"id": one, "text": "球队", "label": "=A1"} for one in ids])
    assert trainnb.predict(run, tmp_path / "new.jsonl", output=tmp_path / "out.csv").id.tolist() == ids
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [row["id"] for row in rows] == ["'=1+1", "'@SUM(A1)", "'-2+3", "'+x", "-7", "-1.5", "plain"]
    assert {row["reference"] for row in rows} == {"'=A1"}


def test_bad_input_is_named_and_nothing_is_lost(run, tmp_path, capsys):
    (data := tmp_path / "data").mkdir()
    write_rows(good := data / "new.jsonl", [{"words": "球队"}])
    write_rows(bad := tmp_path / "bad.jsonl", [{"text": "球队"}] * 300 + [{"text": ["a"]}])
    (empty := tmp_path / "empty.csv").write_text("text\n")
    (out := tmp_path / "out.csv").write_text("earlier")
    (tmp_path / "link.jsonl").symlink_to(good)
    before = {file: file.read_bytes() for file in (*tmp_path.rglob("*.*"), run.path / "predictions.jsonl")}
    for arguments, message in [
        ((good, "-o", good), "is the input"),
        ((good, "-o", tmp_path / "link.jsonl"), "is the input"),
        ((data, "-o", data / "out.csv"), "is inside the input"),
        ((good, "-o", run.path / "predictions.jsonl"), "the run's own results"),
        ((good, "-o", tmp_path / "out.txt"), "ends in .csv"),
        ((good, "-o", tmp_path / "absent/out.csv"), "no folder"),
        ((tmp_path / "absent.csv", "-o", out), "does not exist"),
        ((empty, "-o", out), "empty"),
        ((bad, "-o", out), "bad.jsonl, line 301"),
        ((good, "-o", out), "task.text_column"),
        ((good, "-o", out, "-p", "task.text_column", "words", "--top-k", 0), "top_k=0"),
        ((good, "-o", out, "--split", "dev"), "no split 'dev'"),
        ((good, "-o", out, "-p", "epochs", 3), "epochs cannot be set"),
    ]:
        code, document = cli(capsys, run.path, *arguments)
        assert code == 1 and message in document["error"]
    assert {file: file.read_bytes() for file in {*before, *tmp_path.rglob("*.*")}} == before
    assert cli(capsys, run.path, good, "-o", out, "-p", "overrides", '{"task.text_column": "words"}')[1]["rows"] == 1
    with pytest.raises(trainnb.TrainnbError, match="item 1: Give a text"):
        trainnb.predict(run, ["球队", None])


def test_another_tool_s_classifier_is_known_by_its_configuration(run, tiny_bert, tmp_path):
    folder = without_note(run, tmp_path / "model")
    assert trainnb.load_model(folder)("球队") == trainnb.load_model(run)("球队")
    assert trainnb.predict(folder, ["球队"]).equals(trainnb.predict(run, ["球队"]))
    with pytest.raises(trainnb.TrainnbError, match="is a BertModel.*Fine-tune it"):
        trainnb.load_model(tiny_bert)


def test_predictions_can_be_assigned_to_a_filtered_frame(run, headlines):
    frame = pd.DataFrame(read_lines(headlines / "dev.json")).iloc[::-2].copy()
    for data in (frame, frame.sentence):
        frame["p"] = trainnb.predict(run, data).score
        assert frame.p.tolist() == pytest.approx(trainnb.predict(run, list(frame.sentence)).score.tolist(), abs=1e-5)


def test_a_choice_between_columns_is_told(run, tmp_path, capsys):
    (tmp_path / "new.csv").write_text("title,content\n球队,比赛\n")
    trainnb.predict(run, tmp_path / "new.csv")
    assert "read from the column 'content', not 'title'" in capsys.readouterr().err


def test_pairs_and_single_texts_are_not_mistaken_for_each_other(run, headlines, tiny_job, tmp_path):
    frame = pd.DataFrame(read_lines(headlines / "dev.json")).assign(sentence2="比赛")
    paired = trainnb.train(trainnb.change(tiny_job(tmp_path / "run", max_steps=1), data=frame))
    with pytest.warns(UserWarning, match="trained on pairs"):
        trainnb.predict(paired, frame.rename(columns={"sentence2": "answer"}))
    with pytest.warns(UserWarning, match="trained on single texts"):
        trainnb.load_model(run)(("球队", "比赛"))
    with warnings.catch_warnings(action="error", category=UserWarning):
        trainnb.predict(paired, frame)
        trainnb.predict(run, frame, overrides={"task.pair_column": ""})


def test_a_task_without_the_functions_says_so(run, monkeypatch):
    monkeypatch.delattr(task_module("classify", "inference"), "make_predictor")
    with pytest.raises(trainnb.TrainnbError, match="'classify' cannot predict.*lacks make_predictor"):
        trainnb.predict(run, ["球队"])


def test_whisper(tmp_path):
    model, data = make_checkpoint(tmp_path / "model", init_std=0.5), make_corpus(tmp_path / "data", tones())
    job = trainnb.preset("whisper-tiny", overrides={"task.language": "english"}, model=model, data=data, **QUICK)
    run = trainnb.train(trainnb.change(job, run_dir=tmp_path / "run"))
    own, table = run.predictions, trainnb.predict(run, data, batch_size=3)
    assert table[table.id.isin(own.id)][list(own)].values.tolist() == own.values.tolist()
    assert own.text.nunique() > 1
    (bare := tmp_path / "bare").mkdir()
    names = [f"{name.removeprefix('clip')}.wav" for name in own.id]
    for name in names:
        shutil.copy(data / name, bare)
    assert dict(trainnb.predict(run, bare).values) == dict(zip(names, own.text, strict=True))
    for given in (bare / names[0], [bare / names[0]]):
        assert trainnb.predict(without_note(run, tmp_path / type(given).__name__), given).text[0] == own.text[0]
    (bare / "broken.wav").write_text("no audio")
    with pytest.raises(trainnb.TrainnbError, match="1 clip.* cannot be read.*broken.wav"):
        trainnb.predict(run, bare)
    with pytest.raises(trainnb.TrainnbError, match="takes no top_k"):
        trainnb.load_model(run, top_k=2)


def test_asr(tmp_path):
    data, sizes = make_corpus(tmp_path / "data", tones()), {"task.vocab_size": 24, "task.decoding.max_length": 6}
    job = trainnb.preset("ebranchformer-tiny", overrides=sizes, architecture=SPEECH_SIZES, data=data, **QUICK)
    run = trainnb.train(trainnb.change(job, run_dir=tmp_path / "run"))
    own, table = run.predictions, trainnb.predict(run, data)
    assert table[table.id.isin(own.id)][list(own)].values.tolist() == own.values.tolist() != []


def test_a_language_model(tmp_path):
    data, asked = write_chats(tmp_path / "data"), {"task.generate_examples": 13, "task.max_new_tokens": 5}
    run = trainnb.train(
        causal_job(
            make_tiny_lm(tmp_path / "model", initializer_range=0.5), data, asked, run_dir=tmp_path / "run", **QUICK
        )
    )
    own, table = run.predictions, trainnb.predict(run, data, split="dev", batch_size=4)
    assert table[["text", "reference"]].equals(own[["text", "reference"]]) and own.text.nunique() > 1
    prompts = ["tide boat", "rope sail gull"]
    answers = trainnb.load_model(run, batch_size=1)(prompts)
    (tmp_path / "new.txt").write_text("\n".join(prompts))
    for data in (prompts, pd.DataFrame({"question": prompts}), tmp_path / "new.txt"):
        assert trainnb.predict(run, data).to_dict("list") == {"id": [0, 1], "text": answers}
    assert trainnb.load_model(without_note(run, tmp_path / "plain"))(prompts) == answers
    with pytest.raises(trainnb.TrainnbError, match="item 1: A prompt has"):
        trainnb.predict(run, ["tide", "boat " * 200])


def test_a_masked_language_model(tmp_path):
    sizes = {"architecture": {**SIZES, "vocab_size": 304}, "task.max_length": 16}
    run = trainnb.train(trainnb.preset("bert-tiny", overrides=sizes, run_dir=tmp_path / "run", **QUICK))
    texts = ["The [MASK] bakes.", "In the morning the baker goes to the [MASK]."]
    table, fills = trainnb.predict(run, texts, top_k=2), list(map(trainnb.load_model(run, top_k=2), texts))
    assert table[["text", "text_2"]].values.tolist() == [[one["token_str"] for one in row] for row in fills]
    assert table.score.tolist() == pytest.approx([row[0]["score"] for row in fills], rel=1e-4)
    file = next((files("trainnb") / "samples/village").glob("*.txt"))
    table = trainnb.predict(run, file)
    assert len(table) == sum(bool(line.strip()) for line in file.read_text().splitlines())
    assert table.text.str.split().map(len).equals(table.reference.str.split().map(len))


def define_line():
    import torch

    class Line(trainnb.CustomTask):
        name, version = "line", 1

        def data(self):
            with open(self.job.data) as file:
                return {"train": [float(line) for line in file]}

        def model(self):
            return torch.nn.Linear(1, 1)

        def collate(self, examples):
            return {"x": torch.tensor(examples)[:, None]}

        def loss(self, model, batch):
            return (model(batch["x"]) - 2 * batch["x"]).square().sum()

        def predict(self, model, batch):
            return [{"y": y} for y in model(batch["x"])[:, 0]]

    return Line


def test_a_custom_task(tmp_path):
    (tmp_path / "train.txt").write_text("\n".join(map(str, range(20))))
    (tmp_path / "new.txt").write_text("3\n-10\n0.5\n")
    job = trainnb.preset("custom", data=tmp_path / "train.txt", run_dir=tmp_path / "run", **QUICK)
    run = trainnb.train(define_line().attach(job))
    weight, bias = (trainnb.load_model(run)[name].item() for name in ("weight", "bias"))
    for data in (tmp_path / "new.txt", [3.0, -10.0, 0.5]):
        assert trainnb.predict(run, data).y.tolist() == pytest.approx([weight * x + bias for x in (3, -10, 0.5)])
    with pytest.raises(trainnb.TrainnbError, match="folder alone does not have its code"):
        trainnb.predict(shutil.copytree(run.path / "model", tmp_path / "copy"), [1.0])
    fixed = trainnb.train(custom_job(tmp_path / "fixed", max_steps=1))
    with pytest.raises(trainnb.TrainnbError, match="Doubling.data does not read"):
        trainnb.predict(fixed, tmp_path / "new.txt")
