"""From a laptop to the real test cluster, through ssh. The laptop's commands see neither its files nor Slurm."""

import csv
import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from pathlib import Path

import pytest
import sandbox
from helpers import REPOSITORY, assert_same_losses, last_step, losses, read_lines, wait_for, weights
from sandbox import starts, write_profile, write_recipe

import trainnb
from trainnb.cluster.remote import mirror
from trainnb.rundir.files import RunDir

pytestmark = [sandbox.SYSTEM, pytest.mark.cold]

SECRET = "hunter2-Zq81xLm0Pa"


@pytest.fixture(scope="module")
def pythons(tmp_path_factory):
    """One with trainnb's requirements and without trainnb, and one with nothing."""
    folder = tmp_path_factory.mktemp("pythons")
    for name in ("whole", "bare"):
        venv.create(folder / name, symlinks=True)
    next(folder.glob("whole/lib/*/site-packages")).joinpath("all.pth").write_text(sysconfig.get_path("purelib"))
    return {name: str(folder / name / "bin" / "python") for name in ("whole", "bare")}


class Laptop:
    def __init__(self, cluster, folder, python):
        self.cluster, self.folder, self.line, self.far = cluster, folder, folder / "line", folder / "far"
        self.remote_dir, self.python = self.far / 'it\'s "my" $HOME', python
        for path in (self.line, self.far, folder / "bin"):
            path.mkdir()
        for name in ("up", "down"):
            (self.line / name).touch()
        (folder / "bin" / "ssh").symlink_to(shutil.which("ssh"))
        relay = cluster.on("head", sys.executable, REPOSITORY / "tests/support/relay.py", self.line, "node1")
        proxy = shlex.join(["/usr/bin/env", "PATH=/usr/bin:/bin", *relay])
        (folder / "ssh_config").write_text(f"ProxyCommand {proxy}\nInclude {cluster.folder}/ssh/config\n")
        self.profile()

    def profile(self, *options, **values):
        far = {"login": "node1", "remote_dir": str(self.remote_dir), "python": self.python, "cpus_per_node": 2}
        env = {"TRAINNB_CACHE": str(self.far / "cache"), "HF_HUB_OFFLINE": "1", "MY_TOKEN": SECRET}
        ssh_options = [*options, "-F", str(self.folder / "ssh_config")]
        return write_profile(self.folder, **far | {"env": env, "ssh_options": ssh_options} | values)

    def start(self, *arguments):
        hidden = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0"; PATH=$1; shift; exec "$@"', self.far]
        argv = [*hidden, self.folder / "bin", Path(sys.executable).with_name("trainnb"), *arguments, "--json"]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(list(map(str, argv)), text=True, **pipes)

    def trainnb(self, *arguments):
        output, self.said = self.start(*arguments).communicate(timeout=600)
        assert output, self.said
        return json.loads(output)

    def submit(self, *arguments):
        return self.trainnb(
            "submit", "recipe.ipynb", "-p", "config", "job.yaml", "-p", "cluster", "site.yaml", *arguments
        )

    def carried(self, way):
        return (self.line / way).stat().st_size

    def jobs(self):
        listed = self.cluster.slurm("squeue", "-h", "-t", "all", "-O", "STDOUT:999").splitlines()
        return [line for line in listed if str(self.far) in line]


@pytest.fixture
def laptop(cluster, pythons, tiny_job, headlines, tmp_path, monkeypatch):
    """Its folder has a CSV, a model, a recipe, a profile, and a job of ten updates."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    with open("my $data.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("text", "label"), *(row.values() for row in read_lines(headlines / "train.json"))])
    shutil.copytree(tiny_job(None).model, "model")
    trainnb.save_job(
        tiny_job(None, {"checkpoints.monitor": None}, data="my $data.csv", model="./model", eval_every=0), "job.yaml"
    )
    write_recipe(tmp_path / "recipe.ipynb")
    with tempfile.TemporaryDirectory(dir="/tmp") as sockets:
        monkeypatch.setenv("XDG_RUNTIME_DIR", sockets)
        yield (made := Laptop(cluster, tmp_path, pythons["whole"]))
        (made.line / "cut").touch()  # Ends the shared connection.


def far_run(found):
    return Path(json.loads(Path(found["run_dir"], "remote.json").read_text())["path"])


def test_a_two_node_run_on_a_local_file_gives_a_local_runs_losses(laptop):
    local = trainnb.train(trainnb.load_job("job.yaml"))
    found = laptop.submit("-p", "nodes", 2, "--wait")
    run = trainnb.Run(found["run_dir"])
    assert found["state"] == "finished" and "Sending my $data.csv" in laptop.said and run.path != local.path
    assert [host for rank in (0, 1) for _, host in starts(run, rank)] == ["node1", "node2"]
    assert_same_losses(run, local)
    assert (run.path / "report.ipynb").exists() and len(run.predictions) and not run.checkpoints
    with pytest.raises(trainnb.TrainnbError, match="still on the cluster"):
        trainnb.load_model(run)
    assert laptop.trainnb("fetch", run.path) == {"path": str(run.path / "model")}
    assert trainnb.load_model(run)("球队比赛")["score"] == pytest.approx(
        trainnb.load_model(local)("球队比赛")["score"], abs=1e-4
    )

    before = laptop.carried("up")
    assert laptop.submit("-p", "nodes", 2)["run_dir"] == found["run_dir"] and "already finished" in laptop.said
    assert "Sending" not in laptop.said and laptop.carried("up") - before < 40_000 and len(laptop.jobs()) == 1
    written = [*laptop.far.rglob("*"), *run.path.rglob("*"), *(laptop.folder / "state").rglob("*")]
    assert [path for path in written if path.is_file() and SECRET.encode() in path.read_bytes()] == []

    first = weights(run)
    laptop.submit("-p", "nodes", 2, "-p", "max_steps", 12, "--wait")
    with pytest.raises(trainnb.TrainnbError, match="still on the cluster"):
        trainnb.load_model(run)
    assert (
        len(losses(run)) == 12 and run.fetch() and (weights(run)["classifier.bias"] != first["classifier.bias"]).any()
    )


SBATCH = """#!/bin/bash
/usr/bin/sbatch "$@" || exit
if [[ $1 == --parsable ]]; then touch {cut}; sleep 3; {then}; fi
"""


@pytest.mark.parametrize("then", ["true", "kill -9 $PPID"], ids=["the agent goes on", "the agent is killed"])
def test_cuts_in_the_upload_in_sbatch_and_in_mid_run_leave_one_finished_run(laptop, then):
    cut, sbatch = laptop.line / "cut", laptop.far / "sbatch"
    sbatch.write_text(SBATCH.format(cut=cut, then=then))
    sbatch.chmod(0o755)
    laptop.profile(setup=[f"export PATH={laptop.far}:$PATH"])
    Path("model/large.bin.txt").write_bytes(os.urandom(30_000_000))
    (laptop.line / "limit").write_text("20000000")
    command = ("-p", "max_steps", 400)
    assert "never makes a second job" in laptop.submit(*command)["error"] and laptop.jobs() == []
    cut.unlink()
    assert "never makes a second job" in laptop.submit(*command)["error"] and len(laptop.jobs()) == 1
    assert laptop.carried("up") < 45_000_000  # With trainnb's 5 MB, and at most one piece twice.
    cut.unlink()
    found = laptop.submit(*command)
    with sandbox.held_in_mid_run(trainnb.Run(far_run(found)), 1):
        assert laptop.trainnb("status", found["run_dir"])["state"] == "running"
        cut.touch()
        time.sleep(1)
        status = laptop.trainnb("status", found["run_dir"])
    assert (status["state"], status["failure"]) == ("running", None) and "Last seen" in status["warning"]
    wait_for(lambda: RunDir(far_run(found)).read_status()["state"] == "finished")
    cut.unlink()
    assert laptop.submit(*command, "--wait")["state"] == "finished" and len(losses(found["run_dir"])) == 400
    assert len(laptop.jobs()) == len(list(laptop.remote_dir.glob("runs/*"))) == len(starts(found["run_dir"], 0)) == 1


def test_stop_in_the_monitor_stops_it_and_a_million_steps_are_sent_once(laptop):
    run = trainnb.submit("recipe.ipynb", config="job.yaml", cluster="site.yaml", max_steps=10**7, run_dir="mine")
    monitor, far = run.watch(), far_run({"run_dir": run.path})
    assert monitor.widget
    with sandbox.held_in_mid_run(trainnb.Run(far), 1):
        line, step = read_lines(far / "metrics.jsonl")[0], last_step(far)
        with open(far / "metrics.jsonl", "a") as file:
            file.writelines(json.dumps({**line, "step": step + more}) + "\n" for more in range(1, 10**6))
        wait_for(lambda: run.status and last_step(run) == last_step(far), period=0.5)
        before = laptop.carried("down")
        with open(far / "metrics.jsonl", "a") as file:
            file.write(json.dumps({**line, "step": 2 * 10**6}) + "\n")
        assert laptop.trainnb("status", "mine")["state"] == "running" and last_step(run) == 2 * 10**6
        assert before > 10**8 and laptop.carried("down") - before < 20_000
    monitor.stop_button.click()
    assert (run.wait(120)["state"], run.status["reason"]) == ("stopped", "cancelled")
    assert (run.path / "metrics.jsonl").read_bytes() == (far / "metrics.jsonl").read_bytes()
    assert "rank 0 is process" in run.logs() and trainnb.Run(far).checkpoints


def test_a_run_that_was_missing_for_a_while_is_followed_again(laptop):
    found = laptop.submit()
    far, link = far_run(found), RunDir(found["run_dir"]).link
    assert trainnb.Run(far).wait(600)["state"] == "finished" and json.loads(link.read_text())["active"]
    away = far.rename(far.with_name("away"))
    status = laptop.trainnb("status", found["run_dir"])
    assert status["state"] == "stopped" and "no longer on node1" in status["warning"]
    away.rename(far)
    status = laptop.trainnb("status", found["run_dir"])
    assert status["state"] == "finished" and not status.get("warning") and len(losses(found["run_dir"])) == 10


def test_each_trouble_is_named_before_anything_is_queued(laptop, pythons, cluster):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "other"], check=True)
    config = (laptop.folder / "ssh_config").read_text().splitlines()[0]
    known = f"UserKnownHostsFile {cluster.folder}/ssh/known_hosts"
    Path("other_key").write_text(f"{config}\n{known}\nIdentityFile {laptop.folder}/other\nIdentitiesOnly yes\n")
    small = f"mkdir -p {laptop.far}/small; mount -t tmpfs -o size=64k none {laptop.far}/small"
    cases = {
        "Cannot reach node1": dict(ssh_options=["-oProxyCommand=sleep 60", "-F/dev/null"], ssh_timeout_seconds=1),
        "Permission denied": dict(ssh_options=["-F", "other_key"]),
        "Host key verification failed": dict(ssh_options=["-oUserKnownHostsFile=/dev/null", "-F", "ssh_config"]),
        "is full": dict(setup=[small], remote_dir=f"{laptop.far}/small"),
        f"{pythons['bare']} -m pip install 'accelerate": dict(python=pythons["bare"]),
        "no-such-module: command not found": dict(setup=["no-such-module load"]),
        "invalid partition": dict(partition="nowhere"),
    }
    for cause, values in cases.items():
        laptop.profile(**values)
        assert cause in laptop.submit()["error"]
    laptop.profile()
    assert "/no/such.csv" in laptop.submit("-p", "data", "remote:/no/such.csv")["error"]
    Path("my $data.csv").write_text("text,label\na,1\nb,2,3,4\n")
    assert "my $data.csv" in (error := laptop.submit()["error"]) and "/files/" not in error
    assert laptop.jobs() == [] and not Path("runs").exists()


def test_doctor_says_what_is_missing_there_and_runs_the_smoke_test(laptop, pythons):
    laptop.profile(python=pythons["bare"])
    found = laptop.trainnb("doctor", "site.yaml")
    assert not found["healthy"] and "-m pip install" in found["findings"][-1]["message"]
    laptop.profile()
    found = laptop.trainnb("doctor", "site.yaml")
    assert found["healthy"] and {"login", "slurm", "queue", "resume"} <= {one["field"] for one in found["findings"]}


def test_without_slurm_a_sweep_hooks_and_a_chain_work_with_the_clusters_own_data(laptop, monkeypatch):
    laptop.profile(scheduler="none", cpus_per_node=None)
    shutil.move("my $data.csv", laptop.far / "theirs.csv")
    Path("my_limits.py").write_text("LAST = 3")
    monkeypatch.syspath_prepend(laptop.folder)
    import my_limits

    class Brief(trainnb.Hooks):
        name, version = "brief", 1

        def on_update(self, event):
            if event.step == my_limits.LAST:
                event.stop()

    job = trainnb.change(trainnb.load_job("job.yaml"), data=f"remote:{laptop.far}/theirs.csv", cluster="site.yaml")
    assert "is checked on node1" in repr(trainnb.check(job))
    trainnb.save_job(Brief.attach(job), "job.yaml")
    sweep = trainnb.sweep("recipe.ipynb", {"seed": [1, 2]}, config="job.yaml")
    Path("my_limits.py").rename("kept.py")
    assert sweep.wait(600).state.tolist() == ["finished"] * 2 and sweep.table.step.tolist() == [3, 3]
    trainnb.save_job(job, "job.yaml")
    start = {"init_from": sweep.runs[0].path}
    second = trainnb.submit("recipe.ipynb", config="job.yaml", overrides=start, max_steps=1, after=sweep.runs[0])
    assert second.wait(600)["state"] == "finished" and laptop.jobs() == []
    with pytest.raises(trainnb.TrainnbError, match="Use trainnb.submit"):
        trainnb.train(job)


def test_someone_elses_mirror_connects_nowhere(tmp_path, monkeypatch):
    from trainnb.cluster.site.schema import Profile

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "theirs"))
    site = Profile(login="hpc", remote_dir="runs", ssh_options=[f"-oProxyCommand=touch {tmp_path}/ran"])
    mirror.link_mirror(RunDir(tmp_path / "run"), site, "/runs/one")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "mine"))
    assert "submit its job again" in trainnb.Run(tmp_path / "run").status["warning"] and not (tmp_path / "ran").exists()
