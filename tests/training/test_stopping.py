"""Stops, failures and hangs end every worker, and say why."""

import json
import signal
import sys

import psutil
import pytest
from helpers import REPOSITORY, Training, assert_stopped_and_saved, command, is_alive, kill, last_step, wait_for

import trainnb

ENDLESS = dict(max_steps=1_000_000, eval_every=0)


@pytest.mark.slow
@pytest.mark.cold
def test_every_kind_of_stop_saves_and_the_run_goes_on(tiny_job, tmp_path):
    job = tiny_job(tmp_path / "run", processes=2, loader_workers=1, **ENDLESS)

    def cancel(training):
        with pytest.raises(trainnb.TrainnbError, match=f"in use by a live run .process {training.process.pid} "):
            trainnb.train(job)
        assert json.loads(command("trainnb", "status", job.run_dir, "--json").stdout)["state"] == "running"
        assert json.loads(command("trainnb", "cancel", job.run_dir, "--json").stdout)["state"] == "stopped"

    ways = {
        "SIGTERM": lambda training: [child.terminate() for child in training.process.children(recursive=True)],
        "SIGUSR1": lambda training: training.workers()[1].send_signal(signal.SIGUSR1),
        "interrupted": lambda training: training.process.send_signal(signal.SIGINT),
        "cancelled": cancel,
    }
    for reason, stop in ways.items():
        target = last_step(job.run_dir) + 3
        with Training(job) as training:
            training.until(lambda target=target: last_step(job.run_dir) >= target)
            family = training.process.children(recursive=True)
            stop(training)
            assert "RunStopped" in training.end()
        assert_stopped_and_saved(job.run_dir, reason)
        wait_for(lambda family=family: not any(map(is_alive, family)), timeout=30)
    assert "rank 1 is process" in command("trainnb", "logs", job.run_dir, "--rank", 1).stdout


@pytest.mark.slow
@pytest.mark.cold
def test_no_worker_outlives_papermill(tiny_job, tmp_path):
    trainnb.save_job(tiny_job(tmp_path / "run", **ENDLESS), tmp_path / "job.yaml")
    arguments = [REPOSITORY / "recipes/tnews.ipynb", tmp_path / "out.ipynb", "-p", "config", tmp_path / "job.yaml"]
    papermill = psutil.Popen([sys.executable, "-m", "papermill", *arguments])
    family = [papermill]
    try:
        wait_for(lambda: last_step(tmp_path / "run") or papermill.poll() is not None)
        family += papermill.children(recursive=True)
        papermill.kill()
        wait_for(lambda: not any(map(is_alive, family)), timeout=60)
    finally:
        kill(family)
    assert_stopped_and_saved(tmp_path / "run", "its kernel is gone")


@pytest.mark.slow
@pytest.mark.cold
def test_interrupting_the_cell_saves_and_stops(tiny_job, tmp_path):
    from jupyter_client.manager import start_new_kernel

    trainnb.save_job(tiny_job(tmp_path / "run", **ENDLESS), tmp_path / "job.yaml")
    manager, client = start_new_kernel(startup_timeout=120, cwd=tmp_path)
    try:
        client.execute("import trainnb; trainnb.train(trainnb.load_job('job.yaml'))")
        wait_for(lambda: last_step(tmp_path / "run"))
        manager.interrupt_kernel()
        while (reply := client.get_shell_msg(timeout=120))["msg_type"] != "execute_reply":
            pass
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    (line,) = reply["content"]["traceback"]
    assert line.startswith("RunStopped: The run stopped at update")
    assert_stopped_and_saved(tmp_path / "run", "interrupted")


@pytest.mark.slow
@pytest.mark.cold
def test_the_first_real_error_is_shown_with_its_rank(tiny_job, tmp_path, monkeypatch):
    # Python imports sitecustomize at start-up, which lets the test plant a fault in one real worker.
    (tmp_path / "sitecustomize.py").write_text(
        "import os\n"
        "if os.environ.get('RANK') == '1':\n"
        "    import trainnb.config.schedules as schedules\n"
        "    rate = schedules.learning_rate\n"
        "    schedules.learning_rate = lambda job, step, total: rate(job, step, total) / (step != 3)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(trainnb.RunFailed, match="(?s)^Rank 1 raised an error.*ZeroDivisionError"):
        trainnb.train(tiny_job(tmp_path / "run", processes=2))
    status = trainnb.Run(tmp_path / "run").status
    assert (status["state"], status["rank"]) == ("failed", 1)
    assert not [one for one in psutil.process_iter(["cmdline"]) if str(tmp_path / "run") in (one.info["cmdline"] or ())]


@pytest.mark.slow
@pytest.mark.cold
def test_a_hang_ends_with_the_stacks(tiny_job, tmp_path):
    job = tiny_job(tmp_path / "run", processes=2, hang_timeout_minutes=0.15, **ENDLESS)
    with Training(job) as training:
        training.until(lambda: last_step(job.run_dir))
        workers = training.workers()
        workers[1].suspend()
        said = training.end()
    assert "no progress for 9 s" in said and "Rank 1:\n  (it did not answer)" in said
    assert "trainer.py" in said.partition("Rank 0:")[2]
    assert not any(map(is_alive, workers))
    assert trainnb.Run(job.run_dir).status["reason"] == "hang"


def test_a_loss_that_is_not_finite_spares_the_checkpoints(tiny_job, tmp_path):
    import numpy as np
    from safetensors.numpy import load_file

    job = tiny_job(tmp_path / "run", learning_rate=1e30, checkpoint_every=1, eval_every=0, log_every=5)
    with pytest.raises(trainnb.RunFailed, match="is not finite at update 2"):
        trainnb.train(job)
    (checkpoint,) = trainnb.Run(job.run_dir).checkpoints
    assert checkpoint.name == "step-00000001"
    assert all(np.isfinite(value).all() for value in load_file(checkpoint / "model.safetensors").values())
