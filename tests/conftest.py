"""The tiers of tests, and what all share: warm workers, a tiny model, a small data set, and the real data's folder."""

import os
from collections import Counter
from pathlib import Path

import pytest

pytest.register_assert_rewrite("helpers")
# Two tests run at once, and threads that wait for each other on busy cores slow both down severalfold.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import warm  # noqa: E402
from helpers import make_tiny_bert, write_headlines  # noqa: E402


@pytest.fixture(scope="session", autouse=True)
def warm_server():
    with warm.Server().installed() as server:
        yield server


@pytest.fixture(autouse=True)
def _cold_if_marked(request, warm_server):
    """This holds for the test and its own fixtures. A run that a module shares is warm, whichever test is first."""
    warm_server.enabled = not request.node.get_closest_marker("cold")
    yield
    warm_server.enabled = True


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache."""
    os.environ["TRAINNB_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shared():
    """The folder with real data and launch scripts, which is not part of the repository."""
    folder = os.environ.get("TRAINNB_SHARED")
    if not folder:
        pytest.skip("TRAINNB_SHARED does not name the folder with the real data")
    return Path(folder).absolute()


@pytest.fixture(scope="session")
def headlines(tmp_path_factory):
    """A folder with 45 training rows, 13 for validation and 7 without labels. No batch size divides them."""
    return write_headlines(tmp_path_factory.mktemp("headlines"))


@pytest.fixture(scope="session")
def tiny_bert(tmp_path_factory):
    """The folder of a two-layer BERT with random weights."""
    return make_tiny_bert(tmp_path_factory.mktemp("tiny-bert"))


@pytest.fixture(scope="session")
def tiny_job(headlines, tiny_bert):
    """Makes a quick classification job in `run_dir`: ten updates of 12 rows, across two short last batches."""
    import trainnb

    def make(run_dir, overrides=None, **parameters):
        start = trainnb.preset("tnews", data=headlines, model=tiny_bert, global_batch_size=12, max_steps=10)
        start = trainnb.change(start, learning_rate=3e-3, dropout=0, processes=1, device="cpu")
        return trainnb.change(start, overrides, run_dir=run_dir, **parameters)

    return make


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests marked `system`, as CI does")


@pytest.hookimpl(tryfirst=True)  # Before `-m` reads the marks.
def pytest_collection_modifyitems(config, items):
    everything, weights = config.getoption("--all") or os.environ.get("CI"), Counter()
    for item in items:
        if system := item.get_closest_marker("system"):
            item.add_marker("slow")
            if not everything:
                item.add_marker(pytest.mark.skip(reason=f"{system.kwargs['reason']}; `make test-all` runs it"))
        weights[item.path] += 100 if system else bool(item.get_closest_marker("slow"))
    # The longest files start first, so that no process is left to run one of them alone at the end.
    items.sort(key=lambda item: -weights[item.path])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI, where everything is installed, a test may skip only for want of an accelerator."""
    report = yield
    if os.environ.get("CI") and report.skipped and "cuda" not in f"{report.nodeid} {report.longrepr}".lower():
        report.outcome, report.longrepr = "failed", f"Nothing may skip in CI, and this did: {report.longrepr}"
    return report
