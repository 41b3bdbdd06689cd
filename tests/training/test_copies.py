"""Runs that are copied or moved, finished or live."""

import os
import shutil
import subprocess
import threading
from contextlib import contextmanager

import pytest
from damage import contents
from helpers import assert_identical, last_step, wait_for

import trainnb
from trainnb.cluster.submit.status import Submission
from trainnb.rundir.files import RunDir, write_json
from trainnb.rundir.lock import machine_id
from trainnb.rundir.placement import place_checkpoints


@pytest.fixture
def job(tiny_job, tmp_path):
    overrides = {"schedule": {"decay": "none", "warmup_steps": 1}, "checkpoints.monitor": None}
    overrides["checkpoints.directory"] = tmp_path / "scratch"
    return lambda name, steps: tiny_job(tmp_path / name, overrides, max_steps=steps, checkpoint_every=2, eval_every=0)


def copy(run, name, flag="-r"):
    subprocess.run(["cp", flag, run.path, run.path.with_name(name)], check=True)
    return RunDir(run.path.with_name(name))


@pytest.mark.slow
def test_a_copy_and_its_original_go_their_own_ways(job):
    original = trainnb.train(job("run", 4))
    folder = (original.path / "checkpoints").resolve()
    before = contents(folder)
    copy(original, "copy"), copy(original, "late"), copy(original, "too-late")
    longer = trainnb.train(job("copy", 8))
    assert contents(folder) == before
    trainnb.train(job("run", 6))
    assert [path.name for path in original.checkpoints] == ["step-00000006", "step-00000004"]
    late = trainnb.train(job("late", 5))  # From update 4, though the folder has one of update 6 by now.
    assert "Resuming from update 4" in (late.path / "logs/events.log").read_text()
    assert_identical(trainnb.train(job("run", 8)), longer)
    assert (original.path / "checkpoints").resolve() == folder
    with pytest.raises(trainnb.TrainnbError, match="step-00000004 is gone. If this is a copy"):
        trainnb.train(job("too-late", 10))


@pytest.mark.slow
@pytest.mark.parametrize("released", [False, True])
def test_a_moved_run_keeps_its_folder_and_no_kind_of_copy_shares_it(job, released):
    run = RunDir(trainnb.train(job("run", 2)).path)
    if released:
        run.link_owner.unlink()
    folder, copies = run.checkpoints.resolve(), [copy(run, f"copy{flag}", flag) for flag in ("-r", "-a", "-rL")]
    moved = RunDir(run.path.rename(run.path.with_name("moved")))
    copies.append(copy(moved, "run"))  # In the original's former place.
    for one in (*copies, moved):
        place_checkpoints(one, job(one.path.name, 4))
        assert contents(one.checkpoints.resolve()) == contents(folder) != {}
    assert moved.checkpoints.resolve() == folder
    assert len({one.checkpoints.resolve() for one in copies} - {folder}) == 4
    assert trainnb.train(job("moved", 4)).checkpoints[0].resolve().parent == folder


@contextmanager
def meanwhile(run_dir, action):
    """Call `action` once the run has made some updates."""
    thread = threading.Thread(target=lambda: wait_for(lambda: last_step(run_dir) > 4, timeout=120) and action())
    thread.start()
    yield
    thread.join()


@pytest.mark.slow
def test_a_live_run_that_is_moved_says_so_and_its_copy_is_not_live(job, tmp_path):
    states = []

    def copy_and_move():
        subprocess.run(["cp", "-r", tmp_path / "run", tmp_path / "copy"])  # Some files vanish while it reads.
        states.extend(trainnb.Run(tmp_path / name).status["state"] for name in ("run", "copy"))
        os.rename(tmp_path / "run", tmp_path / "moved")

    with meanwhile(tmp_path / "run", copy_and_move):
        with pytest.raises(trainnb.RunFailed, match=f"was moved or deleted .* set run_dir to {tmp_path}/moved"):
            trainnb.train(job("run", 1_000_000))
    assert states == ["running", "failed"]
    steps = last_step(tmp_path / "moved") + 2
    assert trainnb.train(job("moved", steps)).summary["steps"] == steps
    assert not (tmp_path / "run").exists()


def test_a_copy_of_a_submitted_run_is_not_that_job(tmp_path):
    import psutil

    run = RunDir(tmp_path / "run")
    for folder in (run.logs, run.control):
        folder.mkdir(parents=True)
    run.update_status(state="queued")
    process = {"machine": machine_id(), "pid": os.getpid(), "created": psutil.Process().create_time()}
    write_json(Submission(run).terms, {"home": run.home()})
    write_json(Submission(run).ticket, {"process": process, "waits": False})
    shutil.copytree(run.path, tmp_path / "copy")
    assert [trainnb.Run(tmp_path / name).status["state"] for name in ("run", "copy")] == ["queued", "stopped"]
