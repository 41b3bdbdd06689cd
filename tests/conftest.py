"""Fixtures that all tests share: a tiny model, a small data set, and the folder with the real data."""

import os
from pathlib import Path

import pytest

pytest.register_assert_rewrite("helpers")

from helpers import make_tiny_bert, write_headlines  # noqa: E402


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


def pytest_collection_modifyitems(items):
    """The longest files start first, so that no process is left to run one of them alone at the end."""
    longest = ("test_cluster", "test_kills", "test_resume", "test_layouts")
    items.sort(key=lambda item: item.path.stem not in longest)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI, where everything is installed, a test may skip only for want of an accelerator."""
    report = yield
    if os.environ.get("CI") and report.skipped and "cuda" not in f"{report.nodeid} {report.longrepr}".lower():
        report.outcome, report.longrepr = "failed", f"Nothing may skip in CI, and this did: {report.longrepr}"
    return report
