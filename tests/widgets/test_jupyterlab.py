"""A real JupyterLab in chromium. The server listens on loopback only, and wants a token.

With TRAINNB_SCREENSHOTS naming a folder, pictures in both themes are left there.
"""

import json
import os
import re
import secrets
import shutil
import sys
import urllib.error
import urllib.request
from pathlib import Path

import nbformat
import psutil
import pytest
from helpers import kill, wait_for

import trainnb

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

PATIENCE_MS = 300_000
QUIET = "--disable-gpu --disable-quic --no-first-run --disable-sync "
QUIET += "--disable-background-networking --disable-component-update"
CELLS = [
    "import trainnb\n\neditor = trainnb.edit('start.yaml')\neditor",
    "print('the batch is', editor.job.global_batch_size)",
    "trainnb.runs()",
    "import trainnb\n\ntrainnb.Run('runs/submitted').watch()",
]


@pytest.fixture
def lab(tmp_path):
    """The folder that a server serves, and the server's address and token."""
    folder, home, token = tmp_path / "work", tmp_path / "jupyter", secrets.token_hex(16)
    folder.mkdir()
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)))
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, folder / "work.ipynb")
    settings = {
        "apputils-extension/notification": {"fetchNews": "false"},
        "apputils-extension/themes": {"adaptive-theme": True},
        "notebook-extension/tracker": {"windowingMode": "none"},
    }
    for name, values in settings.items():
        (file := home / f"config/lab/user-settings/@jupyterlab/{name}.jupyterlab-settings").parent.mkdir(
            parents=True, exist_ok=True
        )
        file.write_text(json.dumps(values))
    env = {f"JUPYTER_{name.upper()}_DIR": str(home / name) for name in ("config", "data", "runtime")}
    env |= {"JUPYTER_TOKEN": token, "IPYTHONDIR": str(home / "ipython"), "HF_HUB_OFFLINE": "1"}
    options = ["--ip=127.0.0.1", "--port=0", "--no-browser", "--allow-root", "--expose-app-in-browser"]
    options += [
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    options += ["--ServerApp.jpserver_extensions=jupyter_lsp=False"]
    with open(tmp_path / "lab.log", "w") as log:
        server = psutil.Popen(
            [sys.executable, "-m", "jupyterlab", *options], cwd=folder, env=os.environ | env, stdout=log, stderr=log
        )
    try:
        wait_for(lambda: server.poll() is not None or listening(server), period=0.5)
        assert server.poll() is None, (tmp_path / "lab.log").read_text()
        [(host, port)] = listening(server)
        assert host == "127.0.0.1"
        yield folder, f"http://{host}:{port}", token
    finally:
        for status in folder.glob("runs/*/status.json"):
            trainnb.Run(status.parent).cancel()
            trainnb.Run(status.parent).wait(300)
        if server.poll() is None:
            kill([*server.children(recursive=True), server])


def listening(process):
    return [connection.laddr for connection in process.net_connections() if connection.status == "LISTEN"]


@pytest.fixture
def page(lab):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=QUIET.split(), timeout=PATIENCE_MS)
        page = browser.new_page(viewport={"width": 1280, "height": 1000})
        page.set_default_timeout(PATIENCE_MS)
        expect.set_options(timeout=PATIENCE_MS)
        yield page
        browser.close()


def run_cell(page, index):
    script = """async index => {
        const panel = jupyterapp.shell.currentWidget;
        await panel.sessionContext.ready;
        await panel.sessionContext.session.kernel.info;
        panel.content.activeCellIndex = index;
        await jupyterapp.commands.execute("notebook:run-cell");
    }"""
    page.evaluate(script, index)
    return page.locator(".jp-CodeCell").nth(index)


def photograph(page, part, name):
    if folder := os.environ.get("TRAINNB_SCREENSHOTS"):
        for theme in ("dark", "light"):
            page.emulate_media(color_scheme=theme)
            expect(page.locator("body")).to_have_attribute("data-jp-theme-name", f"JupyterLab {theme.title()}")
            expect(page.locator("#jupyterlab-splash")).to_have_count(0)
            part.screenshot(path=Path(folder, f"{name}-{theme}.png"))


def see_the_curve_advance_and_stop(page, monitor, path):
    curve = monitor.get_by_role("img", name="Loss, to update")
    expect(curve).not_to_have_attribute("alt", curve.get_attribute("alt"))
    expect(monitor).to_contain_text(re.compile(r"running.*about [\d:]+ left"))
    expect(monitor).to_contain_text("Validation at update")
    photograph(page, monitor, f"monitor-{path.name}")
    monitor.get_by_role("button", name="Stop").click()
    expect(monitor).to_contain_text("stopped (cancelled)")
    assert trainnb.Run(path).status["state"] == "stopped" and trainnb.Run(path).checkpoints


@pytest.mark.system(reason="JupyterLab in a browser takes minutes")
@pytest.mark.timeout(1800)
def test_edit_save_run_watch_and_stop(lab, page, tiny_job):
    folder, address, token = lab
    with pytest.raises(urllib.error.HTTPError, match="403"):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{address}/api/contents")
    (folder / "site.yaml").write_text("scheduler: none\n")
    job = tiny_job(folder / "runs/first", max_steps=10**6, eval_every=50, cluster=folder / "site.yaml")
    job = trainnb.change(job, {"schedule.warmup_steps": 50})
    trainnb.save_job(job, folder / "start.yaml")
    page.goto(f"{address}/lab/tree/work.ipynb?token={token}")
    expect(page.locator(".jp-CodeCell")).to_have_count(len(CELLS))
    page.wait_for_function("jupyterapp.shell.currentWidget?.sessionContext?.session?.kernel")

    cell = run_cell(page, 0)
    editor, plan = cell.locator(".trainnb").first, cell.locator(".trainnb-panel")
    expect(plan).to_contain_text("12 examples an update")
    editor.get_by_label("global_batch_size").fill("20")
    expect(plan).to_contain_text("20 examples an update")
    expect(cell.get_by_text("20 examples an update").filter(visible=True)).to_have_count(1)
    expect(run_cell(page, 1)).to_contain_text("the batch is 20")

    rate = editor.get_by_label("learning_rate")
    rate.fill("-1")
    expect(editor.get_by_role("alert")).to_contain_text("learning_rate=-1: it should be greater than or equal to 0")
    expect(rate).to_have_value("-1")
    photograph(page, editor, "invalid")
    rate.fill("")
    rate.press_sequentially("1e-3")
    expect(plan).to_contain_text("peak learning rate of 0.001")
    expect(editor.get_by_role("alert")).to_have_count(0)
    editor.get_by_role("button", name="Save").click()
    expect(editor).to_contain_text("Saved start.yaml")
    assert trainnb.load_job(folder / "start.yaml") == trainnb.change(job, global_batch_size=20, learning_rate=1e-3)

    editor.get_by_label("Preset").select_option("bert-tiny")
    expect(editor.get_by_label("global_batch_size")).to_have_value(str(trainnb.preset("bert-tiny").global_batch_size))
    editor.get_by_label("global_batch_size").fill("128")
    editor.get_by_label("micro_batch_size").fill("48")
    expect(plan).to_contain_text("128 examples an update, in 3 micro-batches of at most 48")
    expect(plan).not_to_contain_text("Reading the data")
    photograph(page, editor, "editor")
    editor.get_by_label("Preset").select_option("tnews")
    expect(plan).to_contain_text("20 examples an update")

    editor.get_by_role("button", name="Run", exact=True).click()
    see_the_curve_advance_and_stop(page, editor.locator(".trainnb"), folder / "runs/first")

    editor.locator(".jupyter-widget-Collapse-header", has_text="Running and logging").click()
    editor.get_by_label("run_dir").fill("runs/submitted")
    editor.get_by_role("button", name="Submit").click()
    expect(editor.locator(".trainnb")).to_contain_text("runs/submitted")
    table = run_cell(page, 2).locator(".trainnb")
    expect(table).to_contain_text("stopped")
    photograph(page, table, "runs")

    # Without its kernel the notebook shows the static forms, and the submitted run can be watched again.
    page.evaluate("jupyterapp.shell.currentWidget.context.save()")
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    page.reload()
    expect(cell.get_by_text("20 examples an update")).to_be_visible()
    expect(page.locator(".trainnb")).to_have_count(0)
    expect(page.get_by_text(re.compile("Error displaying widget|Loading widget")).filter(visible=True)).to_have_count(0)
    photograph(page, cell, "static")
    page.wait_for_function("jupyterapp.shell.currentWidget?.sessionContext?.session?.kernel")
    see_the_curve_advance_and_stop(page, run_cell(page, 3).locator(".trainnb"), folder / "runs/submitted")
