"""The executed notebook of a run that was stopped or has failed, from a real papermill."""

import json
import shutil
import subprocess
import sys

import psutil
import pytest
from helpers import REPOSITORY, command, kill, last_step, wait_for

import trainnb

RECIPE = REPOSITORY / "recipes/tnews.ipynb"
ENDLESS = {"max_steps": 10**6, "overrides": {"schedule.warmup_steps": 50}}

pytestmark = pytest.mark.system(reason="it runs papermill three times, and JupyterLab in a browser")


def stopped_under_papermill(job, folder):
    trainnb.save_job(job, folder / "job.yaml")
    words = [sys.executable, "-m", "papermill", RECIPE, "stopped.ipynb", "-p", "config", "job.yaml"]
    process = psutil.Popen(words, cwd=folder, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    try:
        wait_for(lambda: last_step(job.run_dir) > 2 or process.poll() is not None)
        trainnb.Run(job.run_dir).cancel()
        assert "RunStopped: The run stopped" in process.communicate(timeout=300)[1] and process.returncode == 1
    finally:
        if process.poll() is None:
            kill([*process.children(recursive=True), process])
    wait_for(lambda: "An Exception" not in (folder / "stopped.ipynb").read_text(), timeout=60)
    return folder / "stopped.ipynb"


def stopped_after_submitting(job, folder):
    (folder / "site.yaml").write_text("scheduler: none\n")
    run = trainnb.submit(trainnb.change(job, cluster=folder / "site.yaml"))
    try:
        wait_for(lambda: last_step(run.path) > 2 or run.status["state"] == "failed")
    finally:
        run.cancel()
    assert run.wait(300).items() >= {"state": "stopped", "reason": "cancelled", "error": None}.items()
    return shutil.copy(run.path / "report.ipynb", folder / "submitted.ipynb")


def failed_under_papermill(job, folder):
    trainnb.save_job(job, folder / "job.yaml")
    done = command("papermill", RECIPE, "failed.ipynb", "-p", "config", "job.yaml", cwd=folder)
    assert done.returncode == 1 and "RunFailed" in done.stderr
    return folder / "failed.ipynb"


@pytest.mark.parametrize("stop", [stopped_under_papermill, stopped_after_submitting])
def test_a_stopped_run_opens_with_a_note_and_has_its_curves(stop, lab, notebook, tiny_job, tmp_path):
    from playwright.sync_api import expect

    report = lab.open(stop(tiny_job(tmp_path / "run $a$ <b>", **ENDLESS), tmp_path))
    cells = lab.page.locator(".jp-NotebookPanel:visible .jp-Cell")
    step = trainnb.Run(tmp_path / "run $a$ <b>").status["step"]
    expect(cells.first).to_contain_text(f"The run stopped at update {step:,} (cancelled)", use_inner_text=True)
    expect(cells.first.locator(".jp-RenderedMarkdown")).to_contain_text("run $a$ <b>")
    expect(cells.filter(has_text="trainnb.train(job)").locator(".jp-RenderedImage img")).to_have_count(1)
    expect(cells.filter(has_text="exception")).to_have_count(0)
    expect(cells.locator("[data-mime-type='application/vnd.jupyter.stderr'], [data-mime-type$=error]")).to_have_count(0)
    report.photograph(lab.page.locator(".jp-NotebookPanel:visible"), stop.__name__)


def test_a_failed_run_has_its_curves_and_own_data_no_word_of_tnews(lab, notebook, tiny_job, tmp_path):
    from playwright.sync_api import expect

    report = lab.open(failed_under_papermill(tiny_job(tmp_path / "run", learning_rate=1e30), tmp_path))
    training = lab.page.locator(".jp-NotebookPanel:visible .jp-Cell").filter(has_text="trainnb.train(job)")
    expect(training).to_contain_text("is not finite at update 2")
    expect(training.locator(".jp-RenderedImage img")).to_have_count(1)
    cells = json.loads(report.path.read_text())["cells"]
    prose = "".join(line for cell in cells if cell["cell_type"] == "markdown" for line in cell["source"])
    assert "Classifying text" in prose and "TNEWS" not in prose
