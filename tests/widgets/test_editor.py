"""The editor, driven without a browser."""

import json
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
from trainnb.widgets.editor import preview as panel
from trainnb.widgets.editor.command import papermill_command
from trainnb.widgets.editor.state import FormState

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(autouse=True)
def _in_a_folder_and_offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def opened(source):
    editor = trainnb.edit(source)
    assert editor.widget.children
    assert editor._preview.done.wait(300)
    return editor


def fill(editor, path, text):
    """Open the field's group and type, and give the text of each tab."""
    form = editor.form
    form.widget.selected_index = [path in paths for paths in form.groups.values()].index(True)
    form.boxes[path].value = text
    assert editor._preview.done.wait(300)
    return dict(zip(panel.TITLES, (tab.value for tab in editor._preview.tabs), strict=True))


def click(editor, button, file=None):
    if file:
        editor.file.value = file
    editor.buttons[button].click()
    return editor.message.value


@pytest.mark.parametrize("name", preset_files())
def test_opening_and_saving_gives_the_same_job(name):
    job, editor = trainnb.preset(name), opened(name)
    for index in range(len(editor.form.groups)):
        editor.form.widget.selected_index = index
    assert editor.form.boxes.keys() == editor.form.state.fields.keys() - {"preset", "task.kind"}
    assert "Saved" in click(editor, "Save")
    assert trainnb.load_job("job.yaml") == editor.job == job

    # Nor does anything change if the text of every box is typed again.
    state = FormState(job)
    state.typed = {path: box.value for path, box in editor.form.boxes.items()}
    state.type("seed", state.typed["seed"])
    assert state.job == job


def test_an_edit_shows_in_every_tab(tiny_job):
    editor = opened(tiny_job(None, zero_stage=2))
    tabs = fill(editor, "global_batch_size", "4096")
    assert "4,096 examples an update" in tabs["Plan"] and "Learning rate, to update 10" in tabs["Plan"]
    assert "of the host memory" in tabs["Plan"]
    assert "train_batch_size&quot;: 4096" in tabs["DeepSpeed"] and "global_batch_size: 4096" in tabs["YAML"]
    assert (
        "-p global_batch_size 4096" in tabs["papermill"]
        and trainnb.check(editor.job).run_dir.path.name in tabs["Batch script"]
    )
    assert "Preset: 32" in editor.form.notes["global_batch_size"].value
    assert "4,096 examples an update" in editor._repr_html_()


@pytest.mark.parametrize(
    ("path", "text", "message"),
    [
        ("global_batch_size", "-3", "greater than or equal to 1"),
        ("global_batch_size", "1.5", "a whole number"),
        ("global_batch_size", "1,024", "Did you mean 1024?"),
        ("global_batch_size", "", "a whole number"),
        ("learning_rate", "0,001", "a number, such as 0.5"),
        ("learning_rate", "nan", "finite"),
        ("learning_rate", "[1", "learning_rate, line 1"),
        ("epochs", "", "exactly one of epochs and max_steps"),
        ("optimizer.betas", "0.9, 1.5", "less than 1"),
        ("schedule.hold_fraction", "0.95", "more than the whole run"),
        ("checkpoints.monitor", "acuracy", "Did you mean accuracy"),
        ("later_phases", "- seed: 1", "seed cannot differ"),
    ],
)
def test_an_invalid_value_stays_at_its_field_and_blocks_everything(tiny_job, path, text, message):
    editor = opened(tiny_job(None, epochs=1))
    fill(editor, path, text)
    fill(editor, "max_eval_examples", "7")
    assert editor.form.boxes[path].value == text and message in editor.form.notes[path].value
    assert list(editor.form.state.errors) == [path]
    with pytest.raises(trainnb.TrainnbError, match=message):
        _ = editor.job
    assert all(message in click(editor, button) for button in ("Save", "Run", "Submit"))
    assert not list(Path().iterdir())


def test_slow_data_does_not_hold_up_the_plan(tiny_job, monkeypatch):
    editor, go, check = opened(tiny_job(None)), threading.Event(), panel.check_job
    monkeypatch.setattr(
        panel, "check_job", lambda job, read_data: (read_data and go.wait(), check(job, read_data=read_data))[1]
    )
    for size in "56":
        editor.form.boxes["global_batch_size"].value = size
    plan = editor._preview.tabs[0]
    assert "6 examples an update" in plan.value and "Reading the data" in plan.value
    go.set()
    assert editor._preview.done.wait(300)
    assert "6 examples an update" in plan.value and "45 train" in plan.value


def test_presets_keep_their_edits_and_files_are_not_replaced_unasked():
    editor = opened("bert-large-two-phase")
    fill(editor, "seed", "7")
    editor.presets.value = "bert-1.5b-gaudi"
    assert editor.job == trainnb.preset("bert-1.5b-gaudi")
    editor.presets.value = "bert-large-two-phase"
    Path("job.yaml").write_text("mine")
    assert "Click Save again" in click(editor, "Save") and Path("job.yaml").read_text() == "mine"
    assert "error" in click(editor, "Load", "absent.yaml")
    assert "Click Save again" in click(editor, "Save", "job.yaml"), "an earlier question is not an answer"
    assert "Saved" in click(editor, "Save")
    editor.presets.value = "bert-1.5b-gaudi"
    assert "Loaded" in click(editor, "Load")
    assert (editor.job.seed, editor.presets.value) == (7, "bert-large-two-phase")
    fill(editor, "seed", "8")
    assert not editor.message.value
    assert "Click Load again" in click(editor, "Load") and editor.job.seed == 8
    assert "Loaded" in click(editor, "Load") and editor.job.seed == 7
    with pytest.raises(trainnb.TrainnbError, match=r"this Editor is not one\. Pass its \.job"):
        trainnb.train(editor)


def test_a_launch_script_is_loaded_and_saved_with_its_site(tiny_bert):
    script = f"""#!/bin/bash
#SBATCH --gres=gpu:4 --partition=big
touch was-run
torchrun --nproc_per_node 4 run_glue.py --model_name_or_path {tiny_bert} --data_dir /data/tnews \\
  --per_device_train_batch_size 16 --num_train_epochs 3 --odd_flag 1
"""
    Path("train.sh").write_text(script)
    editor = opened("bert-large-two-phase")
    click(editor, "Load", "train.sh")
    assert editor.job == trainnb.edit("train.sh").job and editor.form.boxes["global_batch_size"].value == "64"
    fill(editor, "epochs", "5")
    assert "ends in .yaml" in click(editor, "Save", "train.sh")
    click(editor, "Save", "train.yaml")
    assert trainnb.load_job("train.yaml").epochs == 5 and "partition: big" in Path("train.site.yaml").read_text()
    assert "odd_flag" in editor.remarks.value and "odd_flag" in editor._repr_html_()
    assert Path("train.sh").read_text() == script and not Path("was-run").exists()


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


@pytest.mark.slow
def test_a_run_from_the_button_saves_and_stops_when_its_kernel_is_killed(tiny_job, tmp_path):
    import psutil

    trainnb.save_job(tiny_job(tmp_path / "run", max_steps=10**6, eval_every=0), "job.yaml")
    code = "import sys, trainnb; e = trainnb.edit('job.yaml'); e.widget; e.buttons['Run'].click(); sys.stdin.read()"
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


def test_markup_stays_text(tiny_job):
    job = tiny_job(None, data=MARKUP.replace(" ", "/"), overrides={"task.text_column": MARKUP})
    editor = opened(job)
    fill(editor, "seed", MARKUP)
    click(editor, "Load", MARKUP)
    for page in (editor._repr_html_(), editor.message.value, *(tab.value for tab in editor._preview.tabs)):
        assert "&lt;img" in page and "<img src=x" not in page and "<img/" not in page
