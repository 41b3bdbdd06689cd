"""The editor, driven without a browser."""

import json
import os
import shlex
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from helpers import REPOSITORY, command, is_alive, last_step, wait_for

import trainnb
from trainnb.config.presets import resolve_parameters
from trainnb.config.registry import preset_files
from trainnb.widgets.editor import checker, files, preview
from trainnb.widgets.editor.command import papermill_command
from trainnb.widgets.editor.drafts import Draft
from trainnb.widgets.editor.editor import static_html
from trainnb.widgets.editor.state import FormState

MARKUP = "<img src=x onerror=alert(1)>"
SCRIPT = """#!/bin/bash
#SBATCH --gres=gpu:4 --partition=big
touch was-run
torchrun --nproc_per_node 4 run_glue.py --model_name_or_path /absent/bert --data_dir /absent/tnews \\
  --per_device_train_batch_size 16 --num_train_epochs 3 --odd_flag 1
"""


@pytest.fixture(autouse=True)
def _in_a_folder_and_offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


class Form:
    """Sends what the browser would, and waits for the check."""

    def __init__(self, source):
        self.editor = trainnb.edit(source)
        assert self.editor.widget.children
        self.controller, self.page = self.editor._controller, self.editor._controller.page
        self.do("dismiss")

    def do(self, *request):
        """The text of the notice that it leaves."""
        self.controller.handle(*request)
        wait_for(lambda: self.controller.checker.done.is_set() and not self.page.bar["busy"], period=0.01)
        return (self.page.bar["notice"] or self.page.bar["outcome"] or {}).get("text")

    def accept(self):
        return self.do("accept", self.page.bar["notice"]["id"])

    def findings(self, path):
        return [one["message"] for one in self.page.preview["findings"] if one["field"] == path]


@pytest.mark.parametrize("name", preset_files())
def test_opening_and_saving_gives_the_same_job(name):
    job, form = trainnb.preset(name), Form(name)
    assert form.do("save", "job.yaml") == "Saved job.yaml."
    assert trainnb.load_job("job.yaml") == form.editor.job == job
    assert next(preset["about"] for preset in form.page.outline["presets"] if preset["name"] == name)
    labels = [(box["group"], box["label"]) for box in form.page.outline["boxes"]]
    assert len(set(labels)) == len(labels)
    assert not [one for one in form.page.preview["findings"] if not one["field"] or " -p " in one["message"]]

    # Nor does anything change if the text of every box is typed again.
    state = FormState(job)
    state.typed = dict(form.page.rows["text"])
    state.refresh()
    assert state.job == job


def test_an_edit_shows_in_every_tab(tiny_job):
    form = Form(tiny_job(None, zero_stage=2))
    form.do("type", "global_batch_size", "4096")
    shown, run_dir = form.page.preview, trainnb.check(form.editor.job).run_dir.path
    assert "4,096 examples an update" in shown["plan"] and "Learning rate, to update 10" in shown["plan"]
    assert "Memory per host" in shown["plan"] and (shown["place"]["path"], shown["place"]["state"]) == (
        str(run_dir),
        "new",
    )
    assert (
        '"train_batch_size": 4096' in shown["deepspeed"]["text"] and "global_batch_size: 4096" in shown["yaml"]["text"]
    )
    assert "-p global_batch_size 4096" in shown["papermill"]["text"]
    assert form.page.script == {"text": trainnb.batch_script(form.editor.job), "remark": ""}
    assert form.page.rows["was"]["global_batch_size"] == "32"
    assert "4,096 examples an update" in form.editor._repr_html_()


@pytest.mark.parametrize(
    ("path", "text", "message"),
    [
        ("global_batch_size", "-3", "greater than or equal to 1"),
        ("global_batch_size", "1.5", "a whole number"),
        ("global_batch_size", "1,024", "Did you mean 1024?"),
        ("global_batch_size", "", "a whole number"),
        ("learning_rate", "0,001", "a number, such as 0.5"),
        ("learning_rate", "nan", "finite"),
        ("learning_rate", "[1", "line 1"),
        ("epochs", "", "exactly one of epochs and"),
        ("optimizer.betas", "0.9, 1.5", "less than 1"),
        ("schedule.hold_fraction", "0.95", "more than the whole run"),
        ("checkpoints.monitor", "acuracy", "Did you mean accuracy"),
        ("later_phases", "- seed: 1", "seed cannot differ"),
    ],
)
def test_an_invalid_value_stays_at_its_field_and_blocks_everything(tiny_job, path, text, message):
    form = Form(tiny_job(None, epochs=1))
    form.do("type", path, text)
    form.do("type", "max_eval_examples", "7")
    assert form.page.rows["text"][path] == text and message in form.page.rows["error"][path]
    assert list(form.page.rows["error"]) == [path] and "leaves that edit out" in form.editor._repr_html_()
    with pytest.raises(trainnb.TrainnbError, match=message):
        _ = form.editor.job
    assert all(message in form.do(*request) for request in (["save", "job.yaml"], ["run"], ["submit"]))
    assert not list(Path().iterdir())


def test_slow_data_does_not_hold_up_the_plan(tiny_job, monkeypatch):
    form, go, check = Form(tiny_job(None)), threading.Event(), preview.check_job
    monkeypatch.setattr(
        preview, "check_job", lambda job, read_data: (read_data and go.wait(), check(job, read_data=read_data))[1]
    )
    for size in "56":
        form.controller.handle("type", "global_batch_size", size)
    wait_for(lambda: "6 examples an update" in form.page.preview["plan"])
    assert not form.page.preview["whole"]
    go.set()
    form.do("dismiss")
    assert "6 examples an update" in form.page.preview["plan"] and "45 train" in form.page.preview["plan"]


def test_the_layouts_that_fit_follow_the_plan(tiny_job):
    form = Form(tiny_job(None, processes=2))
    assert "recommended" in form.page.layouts and "recommended" not in form.page.preview["plan"]
    form.do("type", "processes", "1")
    assert not form.page.layouts


def test_a_column_that_is_not_found_is_asked_for_at_its_field_until_the_file_has_it(tiny_job, monkeypatch):
    monkeypatch.setattr(checker.Checker, "POLL_SECONDS", 0.05)
    Path("data").mkdir()
    rows = "".join(f"row {number},{number % 2}\n" for number in range(40))
    Path("data/train.csv").write_text(f"odd,label\n{rows}")
    form = Form(tiny_job(None, data="data"))
    form.do("appear", "view", True)
    assert form.findings("task.text_column")[0].endswith("Say which to use: Text column.")
    Path("data/train.csv").write_text(f"text,label\n{rows}")
    wait_for(lambda: "36 train" in form.page.preview["plan"])
    assert not form.findings("task.text_column")
    form.do("appear", "view", False)


def test_a_remote_profile_starts_no_process(tiny_job, monkeypatch):
    Path("site.yaml").write_text("login: cluster.invalid\nremote_dir: /scratch/me\n")
    started = []
    monkeypatch.setattr(subprocess.Popen, "__init__", lambda self, *arguments, **options: started.append(arguments))
    form = Form(tiny_job(None, cluster="site.yaml"))
    form.do("type", "data", "remote:/data/news")
    assert (
        "checked on cluster.invalid" in form.findings("data")[0]
        and "made on cluster.invalid" in form.page.script["remark"]
    )
    assert form.page.preview["place"]["about"] == "Named on cluster.invalid at submission." and not started


def test_presets_keep_their_edits_and_loading_over_them_asks():
    form = Form("bert-large-two-phase")
    form.do("type", "seed", "7")
    form.do("pick", "bert-1.5b-gaudi")
    assert form.editor.job == trainnb.preset("bert-1.5b-gaudi")
    form.do("pick", "bert-large-two-phase")
    form.do("save", "job.yaml")
    form.do("pick", "bert-1.5b-gaudi")
    assert form.do("load", "absent.yaml") == "There is no absent.yaml."
    assert form.do("load", "job.yaml") == "Loaded job.yaml."
    assert (form.editor.job.seed, form.page.bar["preset"]) == (7, "bert-large-two-phase")
    assert not form.do("type", "seed", "8")
    assert all("are not saved" in form.do("load", "job.yaml") for _ in range(2)) and form.editor.job.seed == 8
    assert "Loaded" in form.accept() and form.editor.job.seed == 7
    with pytest.raises(trainnb.TrainnbError, match=r"this Editor is not one\. Pass its \.job"):
        trainnb.train(form.editor)


def test_save_replaces_only_its_own_text_or_what_was_agreed_to():
    trainnb.save_job(trainnb.preset("bert-large-two-phase"), real := Path("real.yaml"))
    Path("job.yaml").symlink_to(real)
    form = Form("job.yaml")
    for seed in "12":
        form.do("type", "seed", seed)
        assert form.do("save", "job.yaml") == "Saved job.yaml."
    assert Path("job.yaml").is_symlink() and trainnb.load_job(real).seed == 2

    real.write_text(commented := "# why\npreset: bert-large-two-phase\n")
    form = Form("job.yaml")
    assert "not saved from this form" in form.do("save", "job.yaml")
    question = form.page.bar["notice"]["id"]
    form.do("type", "seed", "3")
    form.do("accept", question)
    assert real.read_text() == commented, "an edit takes the question back"
    form.do("save", "job.yaml")
    real.write_text(commented + "# more\n")
    assert "not saved from this form" in form.accept(), "the answer was about other text"
    assert "kept as real.yaml.1.bak" in form.accept()
    assert Path("real.yaml.1.bak").read_text() == commented + "# more\n" and trainnb.load_job(real).seed == 3

    Path("folder.yaml").mkdir()
    refusals = {
        " ": "Type a file's name",
        "folder.yaml": "Is a directory",
        "no/job.yaml": "Cannot write",
        "a.sh": "ends in .yaml",
    }
    assert all(message in form.do("save", name) for name, message in refusals.items())


def test_a_launch_script_is_loaded_and_saved_with_its_site():
    Path("train.sh").write_text(SCRIPT)
    form = Form("bert-large-two-phase")
    form.do("load", "train.sh")
    assert form.editor.job == trainnb.edit("train.sh").job and form.page.rows["text"]["global_batch_size"] == "64"
    form.do("type", "epochs", "5")
    assert "save it first" in form.page.preview["papermill"]["text"]
    form.do("save", "my train.yaml")
    assert form.page.preview["papermill"]["text"].startswith("papermill")
    assert form.page.preview["papermill"]["text"].endswith("-r config 'my train.yaml'")
    assert trainnb.load_job("my train.yaml").epochs == 5 and "partition: big" in Path("my train.site.yaml").read_text()
    assert "odd_flag" in str(form.page.outline["remarks"]) and "odd_flag" in form.editor._repr_html_()
    assert Path("train.sh").read_text() == SCRIPT and not Path("was-run").exists()


def test_resetting(tiny_job):
    form = Form(job := tiny_job(None))
    form.do("type", "learning_rate", "fast")
    for path in ("learning_rate", "max_steps"):
        form.do("reset", path)
    preset = trainnb.preset("tnews")
    assert form.editor.job == (partly := trainnb.change(job, learning_rate=preset.learning_rate, epochs=preset.epochs))
    form.do("reset_all")
    assert form.editor.job == preset and not form.page.rows["was"]
    form.accept()
    assert form.editor.job == partly


def test_resetting_takes_the_presets_model_from_the_present_folder(tmp_path, monkeypatch):
    name = trainnb.preset("tnews").model
    for folder in (tmp_path / "first", tmp_path / "second"):
        (folder / name).mkdir(parents=True)
        monkeypatch.chdir(folder)
        form = Form("tnews")
        form.do("reset_all")
        assert form.editor.job.model == str(folder / name)


def test_only_a_run_dir_that_the_user_did_not_give_is_let_go(tiny_job):
    Path("run").mkdir()
    trainnb.save_job(job := tiny_job("run"), "run/config.yaml")
    trainnb.save_job(job, "job.yaml")
    for source, run_dir in [("run", None), ("run/config.yaml", None), (job, None), ("job.yaml", job.run_dir)]:
        form = Form(source)
        assert form.editor.job == job and form.page.bar["file"] == "job.yaml"
        form.do("type", "seed", "1")
        assert form.editor.job.run_dir == run_dir


def test_the_snapshot_does_not_claim_that_a_run_still_runs():
    for state, shown in {"running": "last seen running", "queued": "last seen queued", "failed": "failed"}.items():
        checked = preview.Preview(place=preview.Place("run", state))
        assert f"run ({shown})" in static_html(Draft(trainnb.preset("tnews")), checked, preview.Code(), "")


def test_the_picker_lists_a_large_folder_in_part_and_any_name(tmp_path):
    for number in range(files.MOST_ENTRIES + 5):
        Path(f"clip-{number}.wav").touch()
    Path(os.fsdecode(b"\xff.csv")).touch()
    Path("loop").symlink_to("loop")
    assert (files.listing("")["more"], files.listing("a/b/c")["folder"]) == (7, str(tmp_path))
    assert [entry["value"] for entry in files.listing("P-304")["entries"]] == ["clip-304.wav"]
    page, sent = Form("bert-large-two-phase").page, []
    page.send = sent.append
    page.ask("receive", id="1", request=["browse", "csv"]).result()
    assert sent[0]["result"]["entries"][0]["name"] == "\ufffd.csv"


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("tnews", {"data": "007", "learning_rate": 1.23e-7, "max_steps": 5, "optimizer.betas": [0.9, 0.95]}),
        ("tnews", {"data": "/a b/it's $HOME", "checkpoints.monitor": None, "schedule.warmup_steps": 3}),
        ("tnews-3.9b", {"zero_stage": "off", "micro_batch_size": None, "task.pair_column": "", "model": "a/b"}),
        ("tnews-3.9b", {"architecture.hidden_size": 64, "optimizer.epsilon": 1e-6, "task.text_column": "标题"}),
        ("bert-large-two-phase", {"later_phases.0.max_steps": 4, "epochs": 0.5}),
    ],
)
def test_the_papermill_command_gives_the_same_job(name, changes):
    from papermill.cli import _resolve_type

    job = trainnb.preset(name, overrides=changes)
    words = shlex.split(papermill_command(job).replace("\\\n", ""))[3:]
    triples = zip(words[::3], words[1::3], words[2::3], strict=True)
    assert (
        resolve_parameters({key: _resolve_type(text) if flag == "-p" else text for flag, key, text in triples}) == job
    )


def test_markup_stays_text(tiny_job):
    form = Form(tiny_job(None, data=MARKUP.replace(" ", "/"), overrides={"task.text_column": MARKUP}))
    form.do("type", "seed", MARKUP)
    for page in (form.editor._repr_html_(), form.page.preview["plan"]):
        assert "&lt;img" in page and "<img src=x" not in page and "<img/" not in page


@pytest.mark.slow
def test_a_run_from_the_button_saves_and_stops_when_its_kernel_is_killed(tiny_job, tmp_path):
    import psutil

    trainnb.save_job(tiny_job(tmp_path / "run", max_steps=10**6, eval_every=0), "job.yaml")
    code = "import sys, trainnb; e = trainnb.edit('job.yaml'); e.widget; e._controller.handle('run'); sys.stdin.read()"
    with psutil.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE) as kernel:
        try:
            wait_for(lambda: last_step("run"), timeout=600)
        finally:
            children = kernel.children(recursive=True)
            kernel.kill()
    wait_for(lambda: not any(map(is_alive, children)))
    run = trainnb.Run("run")
    assert run.status["state"] == "stopped" and run.checkpoints


@pytest.mark.slow
def test_the_tutorial_under_papermill_has_only_static_forms(tiny_bert):
    Path("site.yaml").write_text("scheduler: none\n")
    tutorial = REPOSITORY / "docs/tutorial.ipynb"
    result = command("papermill", tutorial, "out.ipynb", "-r", "model", tiny_bert, "-r", "cluster", "site.yaml")
    assert result.returncode == 0, result.stderr
    cells = json.loads(Path("out.ipynb").read_text(encoding="utf-8"))["cells"]
    shown = {
        "".join(cell["source"]).splitlines()[-1]: json.dumps(cell["outputs"]) for cell in cells if cell.get("outputs")
    }
    assert not any("widget-view" in output for output in shown.values())
    assert "Learning rate, to update" in shown["editor"] and "progressbar" in shown["run.watch()"]
    assert shown['trainnb.runs("runs")'].count(">finished<") == 2
    assert "news_" in list(shown.values())[-1]
