"""The released code, from git history, and what is needed to run it."""

import compileall
import io
import os
import subprocess
import tarfile
from pathlib import Path

import pytest

RELEASES = {1: "4dc3fb8deca59383bdc1d7c6f3c409c5562e00dd"}
"""The commit of each release, by the format that it writes."""

HERE = Path(__file__).parent


def extract(release, folder):
    """Put a release's package, recipes and docs into `folder`, or skip the test if the history does not have it."""
    git, commit = ["git", "-C", HERE.parent.parent], RELEASES[release]
    try:
        subprocess.run([*git, "cat-file", "-e", commit], check=True, capture_output=True)
    except (FileNotFoundError, subprocess.CalledProcessError):
        pytest.skip(f"release {release} is commit {commit[:7]}, which needs a git clone with its whole history")
    archive = subprocess.check_output([*git, "archive", commit, "trainnb", "recipes", "docs/*.md"])
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        tar.extractall(folder)
    compileall.compile_dir(folder / "trainnb", quiet=1)
    return folder


_WITNESS = """
import os, sys

class Witness:
    def find_spec(name, path=None, target=None):
        if name.startswith("trainnb."):
            root = os.path.normpath(os.path.join(path[0], *[".."] * name.count(".")))
            with open(os.path.join(os.path.dirname(__file__), "imports"), "a") as file:
                file.write(f"{'worker' if 'RANK' in os.environ else 'launcher'} {root}\\n")

sys.meta_path.insert(0, Witness)
"""


class Witness:
    """Notes where each Python process that has `folder` on its PYTHONPATH takes trainnb's modules from."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        (folder / "sitecustomize.py").write_text(_WITNESS)

    def assert_all_imported(self, root):
        """Workers and the processes above them have run, and on nothing but the trainnb in `root`."""
        assert set((self.folder / "imports").read_text().splitlines()) == {f"launcher {root}", f"worker {root}"}


_SLURM = {
    "sbatch": """case $1 in
        --version) echo "slurm 24.05.0" ;;
        --test-only) cat >/dev/null ;;
        *) id=$(($(ls "$jobs" | wc -l) + 1)); cat >/dev/null; echo PENDING >"$jobs/$id"; echo $id ;;
        esac""",
    "squeue": 'while [ $# -gt 1 ] && [ "$1" != -j ]; do shift; done; echo "$(cat "$jobs/${2%_*}") N/A Priority"',
    "scancel": 'echo CANCELLED >"$jobs/${1%_*}"',
    "sinfo": "echo batch",
}


class IdleSlurm:
    """Stands in for a cluster that accepts every job and starts none. `path` is the PATH that leads to it."""

    def __init__(self, folder):
        self.jobs, self.path = folder / "jobs", f"{folder}{os.pathsep}{os.environ['PATH']}"
        self.jobs.mkdir(parents=True)
        for name, body in _SLURM.items():
            (folder / name).write_text(f'#!/bin/sh\njobs=$(dirname "$0")/jobs\n{body}\n')
            (folder / name).chmod(0o755)

    def submitted(self):
        return sorted(job.name for job in self.jobs.iterdir())

    def complete(self, job_id):
        (self.jobs / job_id).write_text("COMPLETED\n")
