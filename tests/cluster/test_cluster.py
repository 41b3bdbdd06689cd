"""Real jobs on a real two-node Slurm cluster. Its GPUs are pretend, so the workers train on the CPU."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import sandbox
from helpers import (
    REPOSITORY,
    assert_same_training,
    assert_stopped_and_saved,
    command,
    last_step,
    make_tiny_bert,
    updates,
    wait_for,
)
from sandbox import held_in_mid_run, processes_of, starts, until, write_profile, write_recipe

import trainnb
from trainnb import TrainnbError
from trainnb.cluster.launch.ssh import remote_script, shell_on
from trainnb.cluster.site.schema import Profile

pytestmark = [sandbox.SYSTEM, pytest.mark.cold]

TNEWS = REPOSITORY / "recipes" / "tnews.ipynb"
STEPS = 150
AWKWARD = 'it\'s "100%j" $HOME #{1}'
TRAIN = "import sys, trainnb; trainnb.train(trainnb.load_job(sys.argv[1]))"


@pytest.fixture(scope="module")
def make_job(tiny_job):
    return lambda run_dir, **fields: tiny_job(
        run_dir, **{"max_steps": STEPS, "learning_rate": 2e-4, "eval_every": 0, **fields}
    )


@pytest.fixture(scope="module")
def local(make_job, tmp_path_factory):
    return trainnb.train(make_job(tmp_path_factory.mktemp("local")))


@pytest.fixture
def config(make_job, tmp_path, monkeypatch):
    """Writes the job's file, for a run in `run` unless another is named. The test works in its own folder."""
    monkeypatch.chdir(tmp_path)

    def write(name="run", **fields):
        path = tmp_path / f"job-{len(list(tmp_path.glob('job-*')))}.yaml"
        trainnb.save_job(make_job(tmp_path / name, **{"processes": None, **fields}), path)
        return path

    return write


@pytest.fixture
def recipe(tmp_path):
    return write_recipe(tmp_path / "recipe.ipynb")


def assert_ran_on_both_nodes(run, local):
    status = run.wait(600)
    assert (status["state"], status["error"]) == ("finished", None)
    assert run.summary["world_size"] == 2
    assert [starts(run, rank)[0][1] for rank in (0, 1)] == ["node1", "node2"]
    assert_same_training(run, local)


def test_submitted_recipe(cluster, config, local, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "secret-from-the-shell")
    seen = "printenv HF_TOKEN WANDB_API_KEY | wc -l >secrets.txt"
    env = {"ODD": AWKWARD, "WANDB_API_KEY": "secret-from-the-profile"}
    site = write_profile(tmp_path, partition="gpu", gpus_per_node=1, job_name=AWKWARD, env=env, setup=[seen])
    answer = command(
        "trainnb", "submit", TNEWS, "-p", "config", config(AWKWARD), "-p", "nodes", 2, "-p", "cluster", site, "--json"
    )
    assert answer.returncode == 0, answer.stderr
    submitted = json.loads(answer.stdout)
    run = trainnb.Run(submitted["run_dir"])
    assert_ran_on_both_nodes(run, local)
    assert [cluster.job(submitted["job_id"], column) for column in ("State", "Name")] == ["COMPLETED", AWKWARD]
    report = json.loads((run.path / "report.ipynb").read_text())
    assert any("image/png" in output.get("data", {}) for cell in report["cells"] for output in cell.get("outputs", ()))
    assert "The run has finished" in (run.path / "logs" / "batch.log").read_text()
    assert (tmp_path / "secrets.txt").read_text().strip() == "2"
    assert [path for path in run.path.rglob("*") if path.is_file() and b"secret-from-the" in path.read_bytes()] == []
    assert trainnb.submit(TNEWS, config=config(AWKWARD), nodes=2, cluster=site).job_id == submitted["job_id"]


def test_hand_written_batch_script(cluster, config, local, tmp_path):
    papermill = shlex.join(
        [str(Path(sys.executable).with_name("papermill")), str(TNEWS), "-p", "config", str(config())]
    )
    (tmp_path / "job.sh").write_text(
        f"#!/bin/bash\n#SBATCH -N2 --ntasks-per-node=1 -c4 --gpus-per-task=2\n{papermill}\n"
    )
    done = subprocess.run(["sbatch", "--wait", "--output=out.log", "job.sh"], capture_output=True)
    assert done.returncode == 0, (tmp_path / "out.log").read_text()[-3000:]
    assert_ran_on_both_nodes(trainnb.Run("run"), local)


@pytest.mark.parametrize("launcher", ["torchrun", "deepspeed"])
def test_hostfile(cluster, config, local, recipe, tmp_path, launcher):
    (tmp_path / "hosts").write_text("# appended to twice\nnode1\nnode2\nnode1\nnode2\n")
    found = {"OMPI_MCA_orte_default_hostfile": str(tmp_path / "hosts"), "OMPI_MCA_orte_set_default_slots": "1"}
    job = config(cluster=write_profile(tmp_path, launcher=launcher))
    submit = cluster.on("head", Path(sys.executable).with_name("trainnb"), "submit", recipe, "-p", "config", job)
    subprocess.run(submit, env={**os.environ, **found}, check=True)
    run = trainnb.Run("run")
    assert run.job_id is None
    assert_ran_on_both_nodes(run, local)
    wait_for(lambda: not processes_of(run), period=0.5)


def test_platform_that_starts_each_node(cluster, config, local):
    job, told = config(), {**os.environ, "NNODES": "2", "MASTER_ADDR": "node1"}
    nodes = [
        subprocess.Popen(
            cluster.on(f"node{rank + 1}", sys.executable, "-c", TRAIN, job), env={**told, "NODE_RANK": str(rank)}
        )
        for rank in (1, 0)
    ]
    assert [node.wait(600) for node in nodes] == [0, 0]
    assert_ran_on_both_nodes(trainnb.Run("run"), local)


def test_apptainer(cluster, config, local, recipe, tmp_path, monkeypatch):
    """The image borrows this machine's system and Python, but cannot see trainnb's source."""
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:/opt/apptainer/bin")
    sandbox.require(shutil.which("apptainer"), "Apptainer")
    root = tmp_path / "root"
    for name in ("etc", "tmp", "proc", "sys", "dev", "usr/bin", "var/tmp"):
        (root / name).mkdir(parents=True)
    for name in ("bin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    for name in ("passwd", "group"):
        shutil.copy(f"/etc/{name}", root / "etc")
    for file in ["/bin/sh", *(word for word in cluster.slurm("ldd", "/bin/sh").split() if word.startswith("/"))]:
        (root / file[1:]).parent.resolve().mkdir(parents=True, exist_ok=True)
        shutil.copy(file, root / file[1:])
    monkeypatch.setenv("APPTAINER_NO_PRIVS", "1")
    cluster.slurm("apptainer", "build", "image.sif", root)
    binds = [f"{folder}:{folder}:ro" for folder in dict.fromkeys(["/usr", sys.base_prefix, sys.prefix])]
    container = {"image": "image.sif", "python": sys.executable, "binds": binds, "options": ["--contain"]}
    site = write_profile(tmp_path, container=container, env={"ODD": AWKWARD}, binding="numa", threads=1)
    run = trainnb.submit(recipe, config=config("a, b $c"), nodes=2, cluster=site)
    with held_in_mid_run(run, attempt=1) as worker:
        assert Path(f"/proc/{worker.pid}/root/.singularity.d").is_dir()
        assert not Path(f"/proc/{worker.pid}/root{REPOSITORY}/trainnb").exists()
        assert worker.environ()["ODD"] == AWKWARD
    assert_ran_on_both_nodes(run, local)


def test_restarts_and_a_chain(cluster, config, local, recipe, tmp_path, monkeypatch):
    """One job meets its time limit, preemption and the loss of a node. Another waits through all three."""
    site = write_profile(tmp_path, partition="scavenge")
    with monkeypatch.context() as patch:
        patch.setenv("SLURM_TIME_FORMAT", "%a %T")  # The job inherits it, and must still see that it is preempted.
        run = trainnb.submit(recipe, config=config(), nodes=2, cluster=site)
    second = trainnb.submit(recipe, config=config("second", max_steps=2, init_from=run.path), after=run)
    with held_in_mid_run(run, attempt=1):
        cluster.slurm("scancel", "--batch", "--signal=USR1", run.job_id)
        until(run, (run.path / ".control" / "stop.json").exists)
    until(run, lambda: cluster.job(run.job_id) == "PENDING")
    assert run.status["state"] == "queued" and 0 < run.status["step"] < STEPS
    with held_in_mid_run(run, attempt=2):
        cluster.slurm("sbatch", "--exclusive", "--nodes=2", "--output=/dev/null", "--wrap=true")
        until(run, lambda: cluster.job(run.job_id, "PreemptTime")[0].isdigit())
    with held_in_mid_run(run, attempt=3):
        assert not cluster.job(run.job_id, "PreemptTime")[0].isdigit()
        assert (second.status["state"], second.status["reason"]) == ("queued", "Dependency")
        cluster.slurm("scontrol", "update", "NodeName=node2", "State=DOWN", "Reason=test")
        subprocess.run(["scontrol", "update", "NodeName=node2", "State=RESUME"])  # Refused if it is back already.
    assert_ran_on_both_nodes(run, local)
    assert cluster.job(run.job_id, "RestartCnt") == "3"
    log = (run.path / "logs" / "batch.log").read_text()
    assert (
        log.count("Starting Slurm job") == 4 and "Restarting: the time limit" in log and "Restarting: preempted" in log
    )
    assert log.count("Resuming from update") == 3
    assert second.wait(600)["state"] == "finished"


def test_a_mesh_across_both_nodes_is_requeued(cluster, config, recipe, tmp_path):
    small = {"model": make_tiny_bert(tmp_path / "model", intermediate_size=32), "max_steps": 20}
    job = config(overrides={"parallel.tensor": 2, "parallel.fsdp": True}, processes=2, **small)
    run = trainnb.submit(recipe, config=job, nodes=2, cluster=write_profile(tmp_path, partition="scavenge"))
    with held_in_mid_run(run, attempt=1):
        cluster.slurm("scancel", "--batch", "--signal=USR1", run.job_id)
        until(run, (run.path / ".control" / "stop.json").exists)
    assert (run.wait(600)["state"], cluster.job(run.job_id, "RestartCnt")) == ("finished", "1")
    assert "Resuming from update" in (run.path / "logs" / "batch.log").read_text()
    assert [starts(run, rank)[-1][1] for rank in range(4)] == ["node1", "node1", "node2", "node2"]
    assert run.summary["parallel"] == {"data": 2, "tensor": 2, "pipeline": 1, "context": 1, "fsdp": 2}
    assert_same_training(run, trainnb.train(trainnb.load_job(config("one", processes=1, **small))))


def assert_cancelled_for_good(cluster, run):
    assert run.wait(600)["state"] == "stopped"
    assert [cluster.job(run.job_id, column) for column in ("State", "RestartCnt")] == ["CANCELLED", "0"]


def test_cancel_saves_and_leaves_nothing(cluster, config, recipe):
    run = trainnb.submit(recipe, config=config(max_steps=10**6))
    until(run, lambda: last_step(run) > 0)
    assert run.status["state"] == "running" and processes_of(run)
    run.cancel()
    assert_cancelled_for_good(cluster, run)
    assert processes_of(run) == []
    assert_stopped_and_saved(run.path, "cancelled")


def test_scancel_saves_where_slurm_waits_and_leaves_nothing(config, recipe):
    """The other tests' cluster kills 5 s after its SIGTERM, which a busy machine can miss."""
    with sandbox.cluster(SANDBOX_KILL_WAIT="300") as cluster:
        run = trainnb.submit(recipe, config=config(max_steps=10**6))
        until(run, lambda: last_step(run) > 0)
        assert run.status["state"] == "running" and processes_of(run) and not run.checkpoints
        cluster.slurm("scancel", run.job_id)
        assert_cancelled_for_good(cluster, run)
        if "proctrack/cgroup" in cluster.slurm("scontrol", "show", "config"):
            assert processes_of(run) == []
            assert_stopped_and_saved(run.path, "SIGTERM")
        else:  # This machine has no freezer of cgroup v1, so the cluster is that of the next test.
            wait_for(lambda: not processes_of(run), period=0.5)


def test_scancel_keeps_the_last_checkpoint_and_leaves_nothing_where_slurm_has_no_cgroups(config, recipe):
    """There its SIGTERM reaches srun, which may kill the workers before they have saved."""
    with sandbox.cluster(SANDBOX_PROCTRACK="linuxproc") as cluster:
        run = trainnb.submit(recipe, config=config(max_steps=10**6, checkpoint_every=20))
        until(run, lambda: run.checkpoints)
        cluster.slurm("scancel", run.job_id)
        assert_cancelled_for_good(cluster, run)
        wait_for(lambda: not processes_of(run), period=0.5)
        step = last_step(run)
        trainnb.train(trainnb.change(run.job, run_dir=run.path, max_steps=step + 2))
    assert "Resuming from update" in (run.path / "logs" / "events.log").read_text()
    assert [record["step"] for record in updates(run)] == list(range(1, step + 3))


def test_a_remote_command_ends_with_its_connection(cluster, tmp_path):
    with subprocess.Popen(cluster.on("head", *shell_on("node2", Profile())), stdin=subprocess.PIPE) as ssh:
        marker = tmp_path / "begun"
        ssh.stdin.write(
            remote_script(Profile(), {"MARK": str(marker)}, ["sh", "-c", 'touch "$MARK"; sleep 3600']).encode()
        )
        ssh.stdin.close()
        wait_for(marker.exists)
        assert processes_of(marker)
        ssh.kill()
    wait_for(lambda: not processes_of(marker), period=0.5)


def test_sweep_is_an_array(cluster, config, recipe):
    sweep = trainnb.sweep(recipe, {"learning_rate": [1e-3, 0]}, config=config(max_steps=3), max_parallel=1)
    array = sweep.runs[0].job_id.partition("_")[0]
    assert [run.job_id for run in sweep.runs] == [f"{array}_0", f"{array}_1"]
    table = sweep.wait(600)
    assert table[["learning_rate", "state"]].values.tolist() == [[1e-3, "finished"], [0, "finished"]]
    assert table["eval.loss"].tolist() == [run.summary["eval"]["loss"] for run in sweep.runs]
    assert table["eval.loss"].nunique() == 2


def test_snapshot_and_a_failed_first_job(cluster, config, tmp_path):
    """What is edited while the job waits changes nothing; and its failure cancels the job that waits for it."""
    (tmp_path / "mine.py").write_text("from other import WORD")
    (tmp_path / "other.py").write_text("WORD = 'as submitted'")
    recipe = write_recipe(tmp_path / "recipe.ipynb", "import mine", "raise ValueError(mine.WORD, job.seed)")
    job, site = config(seed=5), write_profile(tmp_path, sbatch_options={"hold": True})
    run = trainnb.submit(recipe, config=job, cluster=site)
    second = trainnb.submit(recipe, config=config("second"), after=run)
    assert (run.status["state"], run.status["reason"][:7], run.job.seed) == ("queued", "JobHeld", 5)
    assert trainnb.submit(recipe, config=job, cluster=site).job_id == run.job_id
    for changes, message in [({"seed": 6}, "seed was 5"), ({"nodes": 2}, "nodes was null and is now 2")]:
        with pytest.raises(TrainnbError, match=f"under way with other settings: {message}"):
            trainnb.submit(recipe, config=job, **changes)
    with pytest.raises(TrainnbError, match=f"has been submitted, as Slurm job {run.job_id}"):
        trainnb.train(trainnb.load_job(job))
    for path in (recipe, job, site, tmp_path / "other.py"):
        path.write_text("WORD = 'edited'")
    cluster.slurm("scontrol", "release", run.job_id)
    assert [run.wait(600)[key] for key in ("state", "error")] == ["failed", "ValueError: ('as submitted', 5)"]
    assert second.wait(600)["reason"] == "cancelled: the run that it waited for did not finish"
    assert cluster.job(second.job_id) == "CANCELLED"


def test_resubmits_where_requeue_is_forbidden_up_to_the_cap(cluster, config, tmp_path):
    recipe = write_recipe(tmp_path / "recipe.ipynb", "open('begun', 'w'); import time; time.sleep(3600)")
    run = trainnb.submit(recipe, config=config(), cluster=write_profile(tmp_path, max_restarts=1))
    second, first_id = trainnb.submit(recipe, config=config("second"), after=run), run.job_id
    cluster.slurm("scontrol", "update", f"JobId={first_id}", "Requeue=0")
    for attempt in range(2):
        until(run, (tmp_path / "begun").exists)
        (tmp_path / "begun").unlink()
        assert (run.job_id != first_id) == bool(attempt)
        assert cluster.job(second.job_id, "Dependency") == f"afterok:{run.job_id}(unfulfilled)"
        cluster.slurm("scancel", "--batch", "--signal=USR1", run.job_id)
    assert run.wait(600)["error"].startswith("Gave up after 1 restarts")
    assert second.wait(600)["state"] == "stopped"


def test_cancelling_in_the_queue_and_failing_in_set_up(cluster, config, recipe, tmp_path):
    run = trainnb.submit(recipe, config=config(), cluster=write_profile(tmp_path, sbatch_options={"hold": True}))
    run.cancel()
    assert [run.wait(60)[key] for key in ("state", "reason")] == ["stopped", "cancelled"]
    run = trainnb.submit(recipe, config=config(), cluster=write_profile(tmp_path, setup=["no-such-conda activate"]))
    status = run.wait(600)
    assert status["state"] == "failed" and "ended as FAILED" in status["error"] and "no-such-conda" in status["error"]


def test_preparing_takes_one_node_and_no_gpu(cluster, config, recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINNB_CACHE", str(tmp_path / "cache"))
    site = write_profile(tmp_path, gpus_per_node=2, cpus_per_node=4)
    run = trainnb.submit(recipe, config=config(), nodes=2, cluster=site, prepare=True)
    assert [run.wait(600)[key] for key in ("state", "error")] == ["finished", None]
    assert [cluster.job(run.job_id, column) for column in ("NumNodes", "NumCPUs", "tres-per-node")] == ["1", "4", "N/A"]
    assert any((tmp_path / "cache").iterdir())


@pytest.mark.parametrize(
    ("site", "nodes", "message"),
    [
        ({"partition": "gpus"}, 1, "(?s)invalid partition specified: gpus.*  gpu: 2 nodes"),
        ({}, 3, "(?s)--nodes=3.*debug: 2 nodes"),
    ],
)
def test_refused_before_the_queue(cluster, config, recipe, tmp_path, site, nodes, message):
    with pytest.raises(TrainnbError, match=message):
        trainnb.submit(recipe, config=config(), nodes=nodes, cluster=write_profile(tmp_path, **site))
    assert not (tmp_path / "run").exists()


def test_unreachable_host(cluster, config, recipe, tmp_path):
    (tmp_path / "hosts").write_text("node1\nnode9\n")
    job = config(cluster=write_profile(tmp_path, hostfile="hosts"))
    submit = cluster.on("head", Path(sys.executable).with_name("trainnb"), "submit", recipe, "-p", "config", job)
    done = subprocess.run(submit, capture_output=True, text=True)
    assert done.returncode == 1 and "node9: ssh: Could not resolve" in done.stderr and "node1" not in done.stderr


@pytest.mark.parametrize("asked", ["--exclusive", "--gpus=4", "--gpus-per-node=2", "--gres=gpu:2 --cpus-per-gpu=2"])
def test_workers_see_their_gpus_on_fewer_nodes_than_the_job_has(cluster, tmp_path, asked):
    code = "import os, subprocess; from trainnb.cluster.slurm.allocation import *; job = current_allocation(); "
    code += "step = srun(job, job.hosts()[:1], 2, {}) + ['printenv', 'CUDA_VISIBLE_DEVICES']; "
    code += "subprocess.run(step, env=step_environment(os.environ))"
    wrap = shlex.join([sys.executable, "-c", code])
    logs = [f"--output={tmp_path}/out.log", f"--error={tmp_path}/err.log"]  # srun has remarks of its own.
    cluster.slurm("sbatch", "--wait", "-N2", *asked.split(), *logs, f"--wrap={wrap}")
    assert (tmp_path / "out.log").read_text().split() == ["0,1", "0,1"], (tmp_path / "err.log").read_text()


def test_mistakes_inside_an_allocation(cluster, config, tmp_path):
    """From a step of its own, as JupyterLab would be. A private mount stands for a disk that only one node has."""
    (tmp_path / "private").mkdir()
    lacking = write_profile(tmp_path, node_local=[str(tmp_path / "absent")])
    jobs = [config(nodes=3), config("private/run"), config(cluster=lacking)]
    code = "import sys, trainnb\nfor job in map(trainnb.load_job, sys.argv[1:]):\n"
    code += " try: trainnb.train(job)\n except trainnb.TrainnbError as error: print(error)"
    private = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs private && exec "$@"', "sh"]
    step = shlex.join(["srun", "-N1", "-n1", *private, sys.executable, "-c", code, *map(str, jobs)])
    copies = shlex.join(["srun", "-n2", sys.executable, "-c", code, str(jobs[2])])
    cluster.slurm("sbatch", "--wait", "-N2", "--output=out.log", f"--wrap={step}; {copies}")
    output = (tmp_path / "out.log").read_text()
    assert "nodes=3, but Slurm job" in output and "has 2." in output
    assert "private/run is not shared with node1, node2" in output
    assert "absent does not exist on node1, node2" in output
    assert output.count("srun has started 2 copies") == 2
