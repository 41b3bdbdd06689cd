"""What a run leaves for others, in a browser: its notebook from a real papermill, and its HTML page."""

import json
import os
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import REPOSITORY, command, kill, last_step, wait_for
from lab import PATIENCE_MS
from playwright.sync_api import expect
from run_fixtures import MARKUP, fake_run

import trainnb
from trainnb.widgets.series import smoothed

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
    report = lab.open(failed_under_papermill(tiny_job(tmp_path / "run", learning_rate=1e30), tmp_path))
    training = lab.page.locator(".jp-NotebookPanel:visible .jp-Cell").filter(has_text="trainnb.train(job)")
    expect(training).to_contain_text("is not finite at update 2")
    expect(training.locator(".jp-RenderedImage img")).to_have_count(1)
    cells = json.loads(report.path.read_text())["cells"]
    prose = "".join(line for cell in cells if cell["cell_type"] == "markdown" for line in cell["source"])
    assert "Classifying text" in prose and "TNEWS" not in prose


def test_a_failure_that_is_caught_shows_nothing(notebook, tmp_path):
    fake_run(tmp_path / "run", trainnb.preset("tnews"), state="failed", error="Out of luck")
    start = "from trainnb.api.unfinished import RunDir, unfinished\nfiles = RunDir('run')\n"
    raising = "raise unfinished(files, files.read_status())"
    work = notebook(f"{start}try: {raising}\nexcept Exception as error: print('caught', error)", raising)
    caught, uncaught = work.run(0), work.run(1)
    expect(uncaught.locator(".jp-RenderedImage img")).to_have_count(1)
    expect(caught.locator(".jp-OutputArea-output")).to_have_text(
        ["caught Out of luck The logs are in " + str(tmp_path / "run/logs")]
    )


@pytest.fixture
def opened(lab):
    """Opens a run's page from its file, in a tab of its own. It must ask for nothing else, and raise no error."""
    page, asked, errors, own = lab.page.context.browser.new_page(), [], [], []
    page.set_default_timeout(PATIENCE_MS)
    page.on("request", lambda request: asked.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on(
        "console", lambda message: message.type == "error" and errors.append(message.text)
    )  # A refused request too.
    page.on("dialog", lambda dialog: errors.append(dialog.message) or dialog.dismiss())

    def open_page(run):
        own.append(run.save_page(run.path.parent / "page.html").as_uri())
        page.goto(own[-1])
        return page

    yield open_page
    page.close()
    assert (asked, errors) == (own, [])


def photograph(page, name):
    for theme, width in product(("light", "dark"), (1024, 1440)) if os.environ.get("TRAINNB_SCREENSHOTS") else ():
        page.emulate_media(color_scheme=theme)
        page.set_viewport_size({"width": width, "height": 900})
        page.wait_for_timeout(1000)
        page.screenshot(path=Path(os.environ["TRAINNB_SCREENSHOTS"], f"{name}-{theme}-{width}.png"), full_page=True)


def test_a_finished_runs_page_has_charts_that_work_offline(opened, tiny_job, tmp_path):
    run = trainnb.train(tiny_job(tmp_path / "run", max_steps=60, eval_every=10))
    page, kept, losses = opened(run), run.summary["model_step"], run.metrics["loss"].tolist()
    scores = page.get_by_role("row", name=f"Kept weights, of update {kept}")
    expect(scores).to_contain_text(f"{run.summary['eval']['accuracy']:.4f}")
    expect(page.get_by_role("region", name="Gradient norm").locator("svg").first).to_be_visible()
    photograph(page, "page")

    chart = page.get_by_role("region", name="Loss", exact=True)
    plot = chart.locator(".js-plotly-plot")

    def drawn(script):
        return plot.evaluate(f"plot => {script}")

    assert drawn("plot.data[0].y") == pytest.approx(losses, rel=1e-5)
    chart.locator(".nsewdrag").first.hover(force=True)
    expect(chart.locator(".hovertext")).to_contain_text("update")
    page.get_by_label("Smoothing").fill("0.5")
    wait_for(lambda: drawn("plot.data[1].name") == "training")
    assert drawn("plot.data[1].y") == pytest.approx(smoothed(np.array(losses), 0.5), rel=1e-5)
    for box, step in (("From update", "20"), ("To update", "22")):
        page.get_by_label(box).fill(step)
        page.get_by_label(box).press("Tab")
    wait_for(lambda: drawn("plot.data[0].x") == [19, 20, 21, 22, 23])
    chart.get_by_role("button", name="Log scale").click()
    wait_for(lambda: drawn("plot.layout.yaxis.type") == "log")
    page.get_by_label("More charts").check()
    expect(page.get_by_role("region", name="Seconds an update")).to_be_visible()


def test_a_users_text_stays_text_on_a_failed_runs_page(opened, tmp_path):
    text = f"</script></pre>{MARKUP}{{{{ 7 * 7 }}}}"
    job = trainnb.preset("tnews", overrides={"task.text_column": text})
    error = f'Rank 1 raised an error:\nTraceback (most recent call last):\n  File "hooks.py", line 4\nKeyError: {text}'
    files = fake_run(tmp_path / MARKUP, job, 5000, "failed", error=error, rank=1, total_steps=8000)
    files.rank_log(1).write_text(f"rank 1 is starting\n{error}\n")
    with open(files.metrics, "a") as file:
        file.write(json.dumps({"step": 5001, "loss": 1.0, text: 1.0}) + "\n")
    page = opened(trainnb.Run(files.path))
    expect(page.locator("h1")).to_have_text(f"{MARKUP} failed")
    expect(page.get_by_role("region", name=text, exact=True).locator("svg").first).to_be_visible()
    for part in (page.get_by_role("alert").locator("b"), page.locator(".log"), page.locator(".changed")):
        expect(part).to_contain_text(text)
    expect(page.locator("img")).to_have_count(0)
    photograph(page, "page-failed")
