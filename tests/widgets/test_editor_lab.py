"""The editor in a real JupyterLab."""

import re
import shutil
from pathlib import Path

import pytest
from helpers import REPOSITORY

import trainnb

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = [pytest.mark.system(reason="JupyterLab in a browser takes minutes"), pytest.mark.timeout(900)]

SCRIPT = """#!/bin/bash
#SBATCH --gres=gpu:4
torchrun --nproc_per_node 4 run_glue.py --model_name_or_path /absent/bert --data_dir /absent/tnews \\
  --per_device_train_batch_size 16 --num_train_epochs 3 --odd_flag 1
"""


class Form:
    """An editor of `source` in a notebook's first cell. The second prints its learning rate; the third never ends."""

    def __init__(self, notebook, source):
        self.notebook = notebook(
            f"import trainnb\n\neditor = trainnb.edit({source!r})\neditor",
            "print('rate', editor.job.learning_rate)",
            "import time\n\ntime.sleep(3600)",
        )
        self.cell, self.keys = self.notebook.run(0), self.notebook.page.keyboard
        self.node = self.cell.locator(".te-editor")
        self.panel, self.header, self.footer = (
            self.node.locator(f".te-{part}") for part in ("panel", "header", "footer")
        )

    def box(self, path):
        return self.node.locator(f"[name='{path}']")

    def alert(self, path):
        return self.node.locator(f"[data-path='{path}']").get_by_role("alert")

    def button(self, name):
        return self.node.get_by_role("button", name=name, exact=True)

    def tab(self, name):
        return self.node.get_by_role("tab", name=name, exact=True)

    def enter(self, path, text):
        self.box(path).fill(text)
        self.box(path).press("Enter")

    def load(self, file):
        self.node.get_by_label("File", exact=True).fill(file)
        self.button("Load").click()
        expect(self.header).to_contain_text(f"Loaded {file}.")

    def photograph(self, name):
        self.notebook.photograph(self.cell.locator(".trainnb").first, name)


def test_a_script_is_seen_whole_and_save_loses_nothing(notebook, tmp_path):
    (tmp_path / "train.sh").write_text(SCRIPT)
    job, site = tmp_path / "train.yaml", tmp_path / "train.site.yaml"
    form = Form(notebook, "train.sh")
    expect(form.panel).to_contain_text("odd_flag")
    form.button("Save").dblclick()
    expect(form.header).to_contain_text("Saved train.yaml. The script's site profile is in train.site.yaml.")
    form.photograph("editor-import")
    form.tab("papermill").click()
    expect(form.panel.locator("pre")).to_have_text(re.compile("^papermill .* -r config train.yaml$"))

    site.write_text(by_hand := site.read_text() + "partition: mine\n")
    form.box("epochs").fill("5")
    form.button("Save").click()
    expect(form.header).to_contain_text("train.site.yaml was there already")
    assert site.read_text() == by_hand and trainnb.load_job(job).epochs == 5

    form.button("Use as Cluster").click()
    form.tab("Batch script").click()
    expect(form.alert("data")).to_contain_text("/absent/tnews")
    expect(form.panel.locator("pre")).to_contain_text("#SBATCH --partition=mine")
    form.button("Copy this text").click()
    expect(form.button("Copy this text")).to_have_text("Copied")
    assert form.notebook.evaluate("return navigator.clipboard.readText()") == form.panel.locator("pre").text_content()
    form.photograph("editor-script")

    before = job.read_text()
    form.node.get_by_label("Preset").select_option("bert-large-two-phase")
    expect(form.header).to_contain_text("NVIDIA's BERT-large")
    form.node.get_by_label("File", exact=True).fill("train.yaml")
    form.button("Save").dblclick()
    form.button("Save").click()
    expect(form.header).to_contain_text("train.yaml holds text that was not saved from this form")
    expect(form.notebook.run(1)).to_contain_text("rate 0.006")  # So the kernel has had every click.
    assert job.read_text() == before
    form.tab("Plan").click()
    form.photograph("editor-replace")
    form.button("Replace").click()
    expect(form.header).to_contain_text("kept as train.yaml.1.bak")
    assert trainnb.load_job(job).preset == "bert-large-two-phase" and Path(f"{job}.1.bak").read_text() == before


def test_findings_are_at_their_fields_stay_fresh_and_move_nothing(notebook, tmp_path, tiny_job, headlines):
    trainnb.save_job(tiny_job(None, device="auto"), tmp_path / "job.yaml")
    form = Form(notebook, "job.yaml")
    expect(form.panel).to_contain_text("45 train")
    parts = form.box("global_batch_size"), form.box("cluster"), form.button("Run")
    places = [part.bounding_box() for part in parts]

    form.enter("data", "./later")
    expect(form.alert("data")).to_contain_text("later")
    form.box("processes").fill("4")
    form.box("global_batch_size").fill("2")
    words = "Global batch size = 2 is less than the 4 workers (Nodes = 1 x Processes = 4)."
    expect(form.alert("global_batch_size")).to_contain_text(words)
    expect(form.footer).to_contain_text("2 errors")
    assert [part.bounding_box() for part in parts] == places
    form.photograph("editor-findings")
    form.box("global_batch_size").press_sequentially("048")
    expect(form.panel).to_contain_text("2,048 examples an update")
    expect(form.box("global_batch_size")).to_have_value("2048")

    shutil.copytree(headlines, tmp_path / "later")
    expect(form.panel).to_contain_text("45 train")
    expect(form.node.get_by_role("alert")).to_have_count(0)

    (tmp_path / "sites").mkdir()
    (site := tmp_path / "sites/big.yaml").write_text("gpus_per_node: 2\n")
    form.button("Browse for Cluster").click()
    form.button("sites").click()
    expect(form.button("big.yaml")).to_be_visible()
    form.photograph("editor-picker")
    form.button("big.yaml").click()
    expect(form.box("cluster")).to_have_value("./sites/big.yaml")
    expect(form.alert("processes")).to_contain_text("the profile asks for 2 accelerators")
    site.write_text("gpus_per_node: 4\ncpus_per_node: 32\nmemory: 64G\ndevice_memory: 16G\n")
    expect(form.panel).to_contain_text(re.compile(r"Memory per device.*of 16(\.0)? GiB"))
    expect(form.node.get_by_role("alert")).to_have_count(0)

    form.node.get_by_label("Preset").select_option("bert-large-two-phase")
    expect(form.node.locator("[data-path=data]")).to_contain_text("Give the folder or file to train on.")
    assert "-p " not in form.node.inner_text()


def test_a_finished_run_says_so_and_can_be_closed_and_varied(notebook, tmp_path, tiny_job):
    first = trainnb.train(tiny_job(tmp_path / "runs/first"))
    trainnb.save_job(tiny_job(None, seed=3), tmp_path / "other.yaml")
    form = Form(notebook, "runs/first")
    monitor = form.cell.locator(".trainnb .trainnb")
    expect(form.footer).to_contain_text(re.compile("runs/first.*finished"))
    form.button("Run").click()
    expect(form.footer).to_contain_text("This job has already finished, so nothing was trained.")
    expect(monitor).to_contain_text("finished")
    form.photograph("editor-finished")
    form.button("Close monitor").click()
    expect(monitor).to_have_count(0)
    form.button("Submit").click()
    expect(monitor).to_contain_text("finished")
    expect(form.footer).to_contain_text("This job has already finished")

    form.load("other.yaml")
    expect(form.footer).to_contain_text(re.compile(r"runs/tnews-\w{8}new"))
    expect(monitor).to_have_count(0)
    expect(form.cell.get_by_text("finished").filter(visible=True)).to_have_count(0)

    form.load("runs/first")
    form.box("learning_rate").fill("1e-3")
    expect(form.panel).to_contain_text("peak learning rate of 0.001")
    expect(form.footer).to_contain_text(re.compile(r"runs/tnews-\w{8}new"))
    form.button("Run").click()
    expect(form.footer).to_contain_text(re.compile(r"runs/tnews-\w{8}finished"))
    expect(monitor).to_contain_text("finished")
    form.button("Copy the run directory").click()
    expect(form.button("Copy the run directory")).to_have_text("Copied")
    varied = trainnb.Run(form.notebook.evaluate("return navigator.clipboard.readText()"))
    assert (varied.job.learning_rate, first.job.learning_rate, varied.status["step"]) == (1e-3, 3e-3, 10)


def test_the_keyboard_reaches_everything_and_the_tutorial_leaves_a_valid_job(notebook, tmp_path, tiny_job):
    trainnb.save_job(tiny_job(None), tmp_path / "job.yaml")
    form = Form(notebook, "job.yaml")
    expect(form.panel).to_contain_text("45 train")
    form.photograph("editor")
    form.button("Save").focus()
    for key in ("Tab", "Tab", *["ArrowRight"] * 7, "d", "d", "a"):  # The last three are JupyterLab's commands.
        form.keys.press(key)
    expect(form.tab("Optimizer")).to_be_focused()
    form.keys.press("Tab")
    expect(form.box("optimizer.name")).to_be_focused()
    assert form.notebook.evaluate("return panel.content.widgets.length") == 3
    for key in ("Shift+Tab", "End"):
        form.keys.press(key)
    expect(form.box("dropout")).to_be_visible()
    expect(form.box("seed")).to_be_hidden()

    form.keys.press("Shift+Tab")
    form.keys.type("warmup steps")
    expect(form.node.locator(".te-row:visible")).to_have_count(1)
    form.keys.press("Enter")
    form.keys.type("3")
    expect(form.box("schedule.warmup_fraction")).to_have_value("")
    form.node.get_by_label("Search fields").fill("rate")
    form.photograph("editor-search")

    form.tab("Common").click()
    tutorial = (REPOSITORY / "docs/tutorial.ipynb").read_text(encoding="utf-8")
    wrong, right = re.findall("`(.+?)`", re.search(".*as the learning rate.*", tutorial)[0])
    form.box("learning_rate").fill(wrong)
    expect(form.alert("learning_rate")).to_contain_text("a number")
    expect(form.box("learning_rate")).to_have_value(wrong)
    form.box("learning_rate").fill(right)
    form.box("zero_stage").select_option("2")
    form.panel.get_by_role("tab", name="DeepSpeed").click()
    expect(form.panel).to_contain_text('"stage": 2')
    form.button("Reset ZeRO stage").click()
    expect(form.box("zero_stage")).to_have_value("off")
    expect(form.notebook.run(1)).to_contain_text(f"rate {float(right)}")

    form.notebook.run(2, wait=False)
    form.button("Reset").click()
    expect(form.box("global_batch_size")).to_have_value("32")
    form.button("Undo").click()
    expect(form.box("global_batch_size")).to_have_value("12")
