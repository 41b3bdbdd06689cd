"""One JupyterLab and one browser for the tests of this folder. A test that uses them is marked `system`."""

import shutil

import pytest

import trainnb


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """For one file, since Playwright's event loop must not be running during other tests."""
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on PATH")
    from lab import jupyterlab

    with jupyterlab(tmp_path_factory.getbasetemp(), tmp_path_factory.mktemp("jupyter")) as opened:
        yield opened


@pytest.fixture
def notebook(lab, tmp_path):
    """`notebook("first cell", "second cell")` opens a `lab.Notebook` in `tmp_path`, with a kernel of its own."""
    yield lambda *cells, name="work.ipynb": lab.create(tmp_path / name, *cells)
    for heartbeat in list(tmp_path.glob("**/.control/heartbeat.json")):
        (run := trainnb.Run(heartbeat.parents[1])).cancel()
        run.wait(300)
    lab.close_all()
    assert lab.elsewhere == [], "the views must work offline"
