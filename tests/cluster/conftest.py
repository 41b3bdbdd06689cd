"""What the tests of clusters share."""

import pytest
import sandbox


@pytest.fixture(scope="module")
def cluster():
    """Two nodes with Slurm, started anew for each file of tests."""
    with sandbox.cluster() as started:
        yield started
