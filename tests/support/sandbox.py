"""A real two-node Slurm cluster for tests, and what the tests of submitted runs share."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from helpers import last_step, wait_for

from trainnb.common.yaml_files import dump_yaml
from trainnb.config.presets import PARAMETERS

SCRIPT = Path(__file__).with_name("slurm-sandbox")
SYSTEM = pytest.mark.system(reason="jobs on a real Slurm cluster take minutes")


def require(condition, what):
    """Skip where `what` is missing; in CI, which installs everything, fail."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


class Cluster:
    def __init__(self, folder):
        self.folder = folder

    def on(self, host, *command):
        """The command that runs `command` on head, node1 or node2."""
        return [str(SCRIPT), "exec", self.folder, host, *map(str, command)]

    def slurm(self, *command):
        return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout.strip()

    def job(self, job_id, column="State"):
        return self.slurm("squeue", "-h", "-t", "all", "-j", job_id, "-O", f"{column}:200")


@contextmanager
def cluster(**variables):
    """The cluster, with its commands on PATH."""
    require(os.geteuid() == 0 and Path("/usr/sbin/slurmctld").exists(), "root and Slurm")
    folder = tempfile.mkdtemp(prefix="slurm-", dir="/tmp")  # Short, since sockets go there.
    subprocess.run([SCRIPT, "up", folder], env={**os.environ, **variables}, check=True, stdout=subprocess.DEVNULL)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SLURM_CONF", f"{folder}/slurm.conf")
            patch.setenv("PATH", f"{folder}/bin", prepend=os.pathsep)
            patch.setenv("HF_HUB_OFFLINE", "1")
            yield Cluster(folder)
    finally:
        subprocess.run([SCRIPT, "down", folder], check=True)
        shutil.rmtree(folder, ignore_errors=True)


def write_profile(folder, **values):
    path = Path(folder, "site.yaml")
    path.write_text(dump_yaml(values))
    return path


def write_recipe(path, first="pass", last="trainnb.train(job)"):
    """A recipe without a report, which is quicker than the real ones."""
    sources = [
        "\n".join(f"{name} = None" for name in PARAMETERS),
        f"import trainnb\n{first}\njob = trainnb.from_parameters(globals())",
        last,
    ]
    blank = {"cell_type": "code", "execution_count": None, "outputs": [], "metadata": {}}
    cells = [{**blank, "source": source} for source in sources]
    cells[0]["metadata"] = {"tags": ["parameters"]}
    path.write_text(json.dumps({"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": 4}))
    return path


def starts(run, rank):
    """The process id and host of each worker that has had `rank`."""
    log = Path(run, "logs", f"rank-{rank}.log")
    return re.findall(r"is process (\d+) on (\S+)", log.read_text()) if log.exists() else []


def processes_of(run):
    """The live processes whose command line or environment names the run."""
    found = psutil.process_iter(["cmdline", "environ"])
    words = {
        process: [*(process.info["cmdline"] or ()), *(process.info["environ"] or {}).values()] for process in found
    }
    return [process for process in words if any(os.fspath(run) in word for word in words[process])]


def until(run, condition):
    """Wait for `condition`, and fail with the cause if the run ends first."""
    ended = Path(run, ".control", "attempts.json")
    wait_for(lambda: condition() or ended.exists() and json.loads(ended.read_text()).get("ended"), period=0.03)
    assert condition(), run.status


@contextmanager
def held_in_mid_run(run, attempt):
    """Pauses rank 0 once the given attempt has made an update, so that the run cannot end too soon."""
    until(run, lambda: len(starts(run, 0)) >= attempt)
    worker, step = psutil.Process(int(starts(run, 0)[-1][0])), last_step(run)
    until(run, lambda: last_step(run) > step)
    worker.suspend()
    try:
        yield worker
    finally:
        if worker.is_running():
            worker.resume()
