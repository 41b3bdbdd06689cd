"""The monitor, and what all views share, in a real JupyterLab."""

import urllib.error
import urllib.request

import pytest
from playwright.sync_api import expect

import trainnb

pytestmark = pytest.mark.system(reason="JupyterLab in a browser takes minutes")


def test_the_server_wants_its_token(lab):
    with pytest.raises(urllib.error.HTTPError, match="403"):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{lab.address}/api/contents")


def test_without_its_kernel_a_notebook_shows_the_static_form(lab, notebook, tiny_job, tmp_path):
    trainnb.save_job(tiny_job(None), tmp_path / "start.yaml")
    book = notebook("import trainnb\n\ntrainnb.edit('start.yaml')")
    cell = book.run(0)
    expect(cell.locator(".trainnb")).to_contain_text("12 examples an update")
    book.photograph(cell, "editor")
    book.save()
    book.restart()
    lab.reload()
    expect(book.show().cell(0).get_by_text("12 examples an update")).to_be_visible()
    expect(lab.page.locator(".trainnb")).to_have_count(0)


def test_edit_save_and_run(notebook, tiny_job, tmp_path):
    job = tiny_job(tmp_path / "run", max_steps=10**6, eval_every=50)
    trainnb.save_job(job, tmp_path / "start.yaml")
    book = notebook(
        "import trainnb\n\neditor = trainnb.edit('start.yaml')\neditor", "editor.job.global_batch_size + 700"
    )
    editor = book.run(0).locator(".trainnb").first
    editor.get_by_label("global_batch_size").fill("20")
    expect(editor).to_contain_text("20 examples an update")
    expect(book.run(1)).to_contain_text("720")
    editor.get_by_label("learning_rate").fill("-1")
    expect(editor.get_by_role("alert")).to_contain_text("it should be greater than or equal to 0")
    editor.get_by_label("learning_rate").fill("1e-3")
    expect(editor).to_contain_text("peak learning rate of 0.001")
    editor.get_by_role("button", name="Save").click()
    expect(editor).to_contain_text("Saved start.yaml")
    assert trainnb.load_job(tmp_path / "start.yaml") == trainnb.change(job, global_batch_size=20, learning_rate=1e-3)
    editor.get_by_role("button", name="Run", exact=True).click()
    expect(editor).to_contain_text(f"of {10**6:,}")
