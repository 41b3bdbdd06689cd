"""Profiles, scripts and launch commands, and submission without Slurm."""

import json
import os
import re
import shutil
import subprocess
import sys
from configparser import ConfigParser
from pathlib import Path

import pytest
import sandbox
from helpers import REPOSITORY, command, last_step, wait_for
from sandbox import held_in_mid_run, processes_of, starts, until, write_profile, write_recipe

import trainnb
from trainnb import TrainnbError
from trainnb.api.submission import make_request, recipe_and_job
from trainnb.api.sweeps import Sweep
from trainnb.cluster.launch.commands import worker_commands
from trainnb.cluster.site.files import example_files, load_profile
from trainnb.cluster.site.hostfile import read_hostfile
from trainnb.cluster.site.schema import Profile
from trainnb.cluster.slurm import commands as slurm
from trainnb.cluster.slurm.batch_script import render_script, render_sweep, resources
from trainnb.config.plan import Layout
from trainnb.rundir.files import RunDir, write_json

AWKWARD = ["plain", "a b", "it's", '"q"', "$(touch x) `touch x` $HOME", "100%j", "#{1}*", "back\\slash\\", "运行"]


def fake_command(folder, name, body):
    path = folder / name
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def test_every_script_passes_shellcheck(tmp_path):
    sandbox.require(shutil.which("shellcheck"), "shellcheck")
    sites = [load_profile(path) for path in example_files().values() if path.suffix == ".yaml"]
    cases = [(site, "run") for site in sites] + [(Profile(env={"A": text}, account=text), text) for text in AWKWARD]
    scripts = []
    for site, name in cases:
        run = RunDir(tmp_path / name)
        for asked in (resources(site, Layout(2, 4)), None):
            scripts += [render_script(run, site, asked, tmp_path / name), render_sweep([run, run], site, asked)]
    for index, script in enumerate(scripts):
        (tmp_path / f"{index}.sh").write_text(script)
    done = subprocess.run(["shellcheck", *tmp_path.glob("*.sh")], capture_output=True, text=True)
    assert len(sites) == 6 and done.returncode == 0, done.stdout


@pytest.mark.parametrize("text", AWKWARD)
def test_values_stay_text_in_the_script(tmp_path, text):
    python = fake_command(tmp_path, "python", 'printf "%s\\n" "$PWD" "$VALUE" "$4"')
    (tmp_path / text).mkdir()
    site = Profile(env={"VALUE": text}, python=str(python))
    script = render_script(RunDir(tmp_path / text), site, None, tmp_path / text)
    env = os.environ | site.variables(secret=True)
    done = subprocess.run(["bash"], input=script, capture_output=True, text=True, cwd=tmp_path, env=env)
    lines = done.stdout.splitlines()
    assert lines == [str(tmp_path / text), text, str(tmp_path / text)]
    assert not list(tmp_path.rglob("x"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('partition: "gpu\\ntouch x"', "partition=.*newline"),
        ('env: {A_KEY: "hush\\nhush"}', "env.A_KEY: it has a newline"),
        ("setup: ['export HF_TOKEN=hush']", "setup line 1 spells out a secret"),
        ("sbatch_options: {export: 'ALL,HF_TOKEN=hush'}", "holds a secret"),
        ("env: {'A;B': 1}", "not the name of a variable"),
        ("time: 2 hours", "12:00:00"),
        ("time: 5\nsave_margin_seconds: 600", "leaves nothing"),
        ("partion: gpu", "Did you mean partition"),
        ("container: {image: a.sif, runtime: docker}", "container.runtime='docker'"),
        ("container: {image: a.sif, options: [--cleanenv]}", "would drop the variables"),
        ("sbatch_options: {output: x.log}", "--output is set by"),
        ("partition: [", "line 1"),
        ("format_version: 99\nnewer_field: 1", "format_version 99, newer than"),
        ("launcher: deepspeed\nenv: {CUDA_VISIBLE_DEVICES: '4,5'}", "replaces CUDA_VISIBLE_DEVICES"),
    ],
)
def test_bad_profile_is_named_and_no_secret_is_repeated(tmp_path, text, message):
    (tmp_path / "site.yaml").write_text(text)
    with pytest.raises(TrainnbError, match=message) as caught:
        load_profile(tmp_path / "site.yaml")
    assert "site.yaml" in str(caught.value) and "hush" not in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_hostfile_as_people_save_it(tmp_path, encoding):
    (tmp_path / "hosts").write_bytes(
        "a\tslots = 8 max_slots=16\r\n\r\n  10.0.0.2 slots=8 # 二\r\na slots=8".encode(encoding)
    )
    assert read_hostfile(tmp_path / "hosts") == {"a": 8, "10.0.0.2": 8}


def test_refusals_at_submission(tiny_job, tmp_path, monkeypatch):
    site = write_profile(tmp_path, partition="gpu", node_local=[str(tmp_path / "raid")])
    job = tiny_job(tmp_path / "run", cluster=site)
    monkeypatch.setenv("PATH", str(tmp_path))
    for changes, message in [
        ({}, "sbatch is not on PATH"),
        ({"run_dir": tmp_path / "raid" / "run"}, "the nodes do not share it"),
        ({"run_dir": tmp_path / "a\nb"}, "newline"),
        ({"data": tmp_path / "absent"}, "absent"),
        ({"nodes": 4, "processes": 4}, "less than the 16 workers"),
    ]:
        with pytest.raises(TrainnbError, match=message):
            trainnb.submit(job, **changes)
    assert os.listdir(tmp_path) == ["site.yaml"]
    assert "#SBATCH --partition=gpu" in trainnb.batch_script(job, data=tmp_path / "raid" / "data")


def test_a_run_named_before_its_data_could_be_read_is_found_again(tiny_job, tmp_path, monkeypatch):
    """As after `--prepare`: once the earlier run has finished, the same command can read the data."""
    monkeypatch.chdir(tmp_path)
    job, earlier = tiny_job(None, cluster=write_profile(tmp_path, scheduler="none")), RunDir("earlier")
    earlier.control.mkdir(parents=True)
    write_json(earlier.control / "terms.json", {"trains": False})

    def folder(*after):
        return make_request(*recipe_and_job(job, {}), after)[0].run

    by_content, by_path = folder(), folder(earlier)
    assert by_content.path != by_path.path
    by_path.path.mkdir(parents=True)
    by_path.update_status(state="stopped")
    write_json(by_path.data, {"fingerprints": trainnb.check(job).fingerprints})
    assert folder().path == by_path.path
    write_json(by_path.data, {"fingerprints": {"train": "what was there before"}})
    assert folder().path == by_content.path


def test_the_example_image_has_the_requirements():
    settings = ConfigParser()
    settings.read(REPOSITORY / "settings.ini")
    needed = set(re.findall(r"(?m)^[\w-]+", settings["package"]["requirements"] + "\n" + settings["extras"]["speech"]))
    only_outside = {"ipykernel", "papermill", "tree-sitter", "tree-sitter-bash", "typer"}
    only_outside |= {"anywidget", "ipywidgets", "plotly"}
    come_with_others = {"numpy", "tokenizers", "torch"}
    assert needed - set(re.findall(r"[\w-]+", example_files()["image"].read_text())) <= only_outside | come_with_others


def test_dry_run_needs_no_slurm_and_no_vendor_package(tiny_job, tmp_path):
    trainnb.save_job(tiny_job(tmp_path / "run", device="npu", processes=None), tmp_path / "job.yaml")
    site = write_profile(tmp_path, sbatch_options={"gres": "npu:4"}, time="10")
    arguments = ["submit", "tnews", "-p", "config", tmp_path / "job.yaml", "-p", "cluster", site, "--dry-run", "--json"]
    script = json.loads(command("trainnb", *arguments, env={**os.environ, "PATH": ""}).stdout)["script"]
    assert {"#SBATCH --ntasks-per-node=4", "#SBATCH --gres=npu:4", "#SBATCH --signal=B:USR1@150"} <= set(
        script.splitlines()
    )
    assert not (tmp_path / "run").exists()


def test_a_job_that_the_controller_has_forgotten(tmp_path, monkeypatch):
    """The test cluster has no accounting database, so these commands stand in for one."""
    monkeypatch.setenv("PATH", str(tmp_path))
    fake_command(tmp_path, "squeue", "echo 'slurm_load_jobs error: Invalid job id specified' >&2; exit 1")
    fake_command(tmp_path, "sacct", "echo 'CANCELLED by 1000'")
    assert slurm.job_state("7").state == "CANCELLED"
    fake_command(tmp_path, "sacct", "echo 'Slurm accounting storage is disabled' >&2; exit 1")
    assert slurm.job_state("7").state == "FORGOTTEN"

    run = RunDir(tmp_path)
    run.logs.mkdir()
    run.update_status(state="running")
    (run.logs / "submission.json").write_text('{"job_id": "7"}')
    assert "Slurm job 7 has ended" in trainnb.Run(tmp_path).status["error"]
    run.update_status(state="queued")
    fake_command(tmp_path, "squeue", "echo 'Unable to contact slurm controller' >&2; exit 1")
    assert trainnb.Run(tmp_path).status["state"] == "queued" and "contact" in trainnb.Run(tmp_path).status["warning"]


def test_slurm_that_is_only_installed_is_no_cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    fake_command(tmp_path, "sbatch", "echo 'sbatch: fatal: Could not establish a configuration source' >&2; exit 1")
    assert not slurm.has_slurm()
    with pytest.raises(TrainnbError, match="^Slurm is installed here, but set up for no cluster"):
        slurm.require_acceptable("#!/bin/bash", os.environ)
    fake_command(tmp_path, "sbatch", "echo slurm 22.05.8")
    assert slurm.has_slurm()


def test_what_pyxis_is_told(tiny_job, tmp_path, monkeypatch):
    """Pyxis cannot be installed here. Its options belong to srun, and so go before the command."""
    fake_command(tmp_path, "scontrol", "echo dgx1; echo dgx2")
    fake_command(tmp_path, "srun", "true")
    granted = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "dgx[1-2]", "SLURM_JOB_NUM_NODES": "2", "PATH": str(tmp_path)}
    for name, value in granted.items():
        monkeypatch.setenv(name, value)
    container = {"runtime": "pyxis", "image": "nvcr.io/nvidia/pytorch:26.01-py3", "binds": ["/raid:/data:ro"]}
    job = tiny_job(
        tmp_path / "run", cluster=write_profile(tmp_path, container=container, env={"A": "1", "A_KEY": "hush"})
    )
    run = RunDir(job.run_dir)
    run.control.mkdir(parents=True)
    [launched] = worker_commands(job, run, Layout(2, 8))
    argv = list(launched.argv)
    options = dict(option.partition("=")[::2] for option in argv[1 : argv.index("env")])
    assert argv[0] == "srun" and all(name.startswith("--") for name in options)
    assert (options["--container-image"], options["--ntasks"]) == ("nvcr.io#nvidia/pytorch:26.01-py3", "16")
    mounts = [mount.split(":") for mount in options["--container-mounts"].split(",")]
    assert ["/raid", "/data", "ro"] in mounts
    for path in (job.data, job.model, job.run_dir):
        assert any(source == target and Path(path).is_relative_to(source) for source, target, *_ in mounts)
    assert (launched.env["MASTER_ADDR"], launched.env["A_KEY"]) == ("dgx1", "hush")
    assert "A=1" in argv and "hush" not in " ".join(argv)
    assert (run.path / "snapshot" / "code" / "trainnb" / "training" / "worker.py").is_file()


def test_workers_get_set_up_threads_and_their_own_cores(tiny_job, tmp_path):
    """The launch's real commands, with an interpreter that only reports where it finds itself."""
    if len(granted := os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two CPUs")
    names = "'OMP_NUM_THREADS', 'FROM_SETUP'"
    code = "import os, trainnb.cluster.launch.ranks as r; r.enter();"
    code += f"print(*map(os.getenv, ({names})), *os.sched_getaffinity(0))"
    python = fake_command(tmp_path, "python", f'exec {sys.executable} -c "{code}"')
    site = write_profile(tmp_path, python=str(python), binding="numa", threads=3, setup=["export FROM_SETUP=7"])
    commands = worker_commands(tiny_job(tmp_path, cluster=site), RunDir(tmp_path), Layout(1, 2))
    first, second = ([*map(int, subprocess.check_output(one.argv, env=one.env).split())] for one in commands)
    assert first[:2] == second[:2] == [3, 7]
    assert sorted(first[2:] + second[2:]) == sorted(granted)


@pytest.mark.slow
def test_without_slurm_runs_are_detached_restarted_and_in_turn(tiny_job, tmp_path):
    """The submitter's whole process group is killed, as at a logout; later so is a worker."""
    job = tiny_job(
        tmp_path / "sweep", cluster=write_profile(tmp_path, scheduler="none"), checkpoint_every=2, eval_every=0
    )
    trainnb.save_job(job, tmp_path / "job.yaml")
    write_recipe(tmp_path / "recipe.ipynb")
    code = "import os, trainnb; trainnb.sweep('recipe.ipynb', {'max_steps': [40, 7, 2]}, config='job.yaml')"
    code += "; os.killpg(0, 9)"
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path, start_new_session=True).returncode == -9
    sweep = Sweep(tmp_path / "sweep")
    first, second, third = sweep.runs
    second.cancel()
    until(first, lambda: last_step(first) > 2)
    with held_in_mid_run(first, attempt=1) as worker:
        assert [run.status["state"] for run in sweep.runs] == ["running", "stopped", "queued"]
        worker.kill()
    table = sweep.wait(600)
    assert table[["state", "step"]].values.tolist() == [["finished", 40], ["stopped", 0], ["finished", 2]]
    assert len(starts(first, 0)) == 2 and "Resuming from update" in (first.path / "logs" / "events.log").read_text()
    wait_for(lambda: not processes_of(sweep.path), period=0.5)
