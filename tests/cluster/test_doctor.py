"""`trainnb doctor` with real workers, on this machine and on a real two-node Slurm cluster."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import sandbox
from helpers import command, wait_for
from sandbox import processes_of, write_profile

from trainnb.doctor.installation import check_slurm
from trainnb.doctor.smoke_test import smoke_test, trial_job
from trainnb.training.selftest import build_obstacle

pytestmark = pytest.mark.cold

BIN = Path(sys.executable).parent
# A file that is no image is refused by Apptainer; where that is not on PATH, srun names the missing program.
NO_CONTAINER = "image format not recognized" if shutil.which("apptainer") else "apptainer"


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def doctor(*arguments, **variables):
    """The findings by stage, and what went to standard error."""
    done = command("trainnb", "doctor", *arguments, "--json", env={**os.environ, **variables})
    report = json.loads(done.stdout)
    assert done.returncode == int(not report["healthy"]), done.stderr
    assert report["healthy"] == all(finding["level"] != "error" for finding in report["findings"])
    return {finding["field"]: finding for finding in report["findings"]}, done.stderr


def assert_fails_at(stage, findings, *words):
    assert [name for name, finding in findings.items() if finding["level"] == "error"] == [stage], findings
    assert list(findings)[-1] == stage
    message = findings[stage]["message"]
    assert all(word in message for word in words) and "Traceback" not in message, message


@pytest.mark.slow
def test_a_laptop_without_slurm_or_compiler_is_healthy(tmp_path):
    done = command("trainnb", "doctor", env={**os.environ, "PATH": str(BIN)})
    assert done.returncode == 0, done.stdout + done.stderr
    lines = {line.split()[1]: line for line in done.stdout.splitlines() if line[0] != " "}
    assert lines["slurm"].startswith("ok") and "not on PATH" in lines["slurm"]
    assert lines["all-reduce"].startswith("ok") and "2 workers" in lines["all-reduce"]
    assert "; bus bandwidth " in lines["all-reduce"] and lines["all-reduce"].endswith(" GB/s")
    assert "Attention kernel: FlashAttention" in done.stdout
    assert lines["deepspeed"].startswith("warning") and "cannot build" in lines["deepspeed"]
    assert done.stdout.endswith("Ready to train.\n")
    assert list(tmp_path.glob("trainnb-doctor-*")) == []


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("PATH", str(BIN), prepend=os.pathsep)
    monkeypatch.setenv("CXX", "/absent/c++")
    obstacle = build_obstacle()
    assert "/absent/c++" in obstacle and "Install g++" in obstacle


@pytest.mark.slow
def test_a_broken_torch(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('libcudart.so.12: cannot open shared object file')")
    findings, _ = doctor(PYTHONPATH=str(tmp_path), PATH=str(BIN))
    assert_fails_at("packages", findings, "libcudart.so.12", "pip check")
    (kept,) = tmp_path.glob("trainnb-doctor-*")
    assert str(kept) in findings["packages"]["message"]
    assert any("Traceback" in log.read_text() for log in kept.glob("logs/rank-*.log"))


@pytest.mark.slow
def test_a_smoke_test_that_never_ends_is_cancelled(tmp_path):
    """Without Slurm. Its workers' Python hangs."""
    (tmp_path / "torch.py").write_text("import time; time.sleep(3600)")
    site = write_profile(tmp_path, scheduler="none", env={"PYTHONPATH": str(tmp_path)})
    *_, last = smoke_test(trial_job({"cluster": str(site)}), queue_minutes=1, minutes=0.15)
    assert last.level == "error" and "has not ended after 0.15 min" in last.message
    wait_for(lambda: not processes_of(tmp_path / "runs"), timeout=60, period=0.5)


@sandbox.SYSTEM
def test_smoke_test_on_slurm(cluster, tmp_path):
    site = write_profile(tmp_path, partition="gpu", time="2-00:00:00", save_margin_seconds=3600)
    findings, _ = doctor(site, HF_HOME=str(tmp_path / "empty"))
    stages = ["submit", "queue", "set-up", "paths", "workers", "packages", "devices", "all-reduce", "deepspeed"]
    assert list(findings)[-11:] == [*stages, "save", "resume"], findings
    assert findings["resume"]["level"] == "note" and "update 5" in findings["resume"]["message"]
    assert findings["all-reduce"]["message"].startswith("node1, node2: 2 workers")
    assert ("builds" in findings["deepspeed"]["message"]) == bool(shutil.which("c++"))
    assert "debug, gpu" in findings["slurm"]["message"]
    job_id = findings["submit"]["message"].split()[2].rstrip(",")
    assert [cluster.job(job_id, column) for column in ("State", "TimeLimit")] == ["COMPLETED", "20:00"]
    assert list(Path("runs").iterdir()) == []


@sandbox.SYSTEM
@pytest.mark.parametrize(
    "stage, site, words",
    [
        ("submit", {"partition": "absent"}, ["Slurm refuses", "debug"]),
        ("set-up", {"setup": ["module-that-is-absent load cuda"]}, ["command not found", "`setup`"]),
        ("paths", {"node_local": ["/absent"]}, ["/absent does not exist on node1, node2"]),
        ("container", {"container": "site.yaml"}, [NO_CONTAINER, "trainnb site image"]),
    ],
)
def test_a_broken_site(cluster, tmp_path, stage, site, words):
    findings, _ = doctor(write_profile(tmp_path, **site))
    assert_fails_at(stage, findings, *words)
    assert cluster.slurm("squeue", "-h") == ""


@sandbox.SYSTEM
def test_nodes_that_cannot_meet(cluster, tmp_path):
    findings, _ = doctor(write_profile(tmp_path, env={"GLOO_SOCKET_IFNAME": "absent0"}))
    assert_fails_at("all-reduce", findings, "absent0", "GLOO_SOCKET_IFNAME")


@sandbox.SYSTEM
def test_a_job_is_not_left_in_the_queue(cluster, tmp_path):
    site = write_profile(tmp_path, sbatch_options={"begin": "now+1hour"})
    findings, said = doctor(site, "--queue-minutes", 0.03)
    assert_fails_at("queue", findings, "did not begin", "--queue-minutes")
    assert "waits in the queue" in said and cluster.slurm("squeue", "-h") == ""
    with subprocess.Popen([BIN / "trainnb", "doctor", site], stderr=subprocess.PIPE, text=True) as waiting:
        assert any("waits in the queue" in line for line in waiting.stderr)
        waiting.send_signal(signal.SIGTERM)
        assert waiting.wait(60) != 0
    assert cluster.slurm("squeue", "-h") == ""


@sandbox.SYSTEM
def test_half_a_slurm(cluster, tmp_path, monkeypatch):
    """sbatch is there, but sinfo is not."""
    (tmp_path / "sbatch").symlink_to("/usr/bin/sbatch")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert [check_slurm(needed=needed).level for needed in (True, False)] == ["error", "warning"]
