"""The warm workers that most tests use behave as the cold ones that users get."""

import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from helpers import assert_identical, is_alive, last_step, wait_for
from sandbox import starts
from warm import WORKER

import trainnb


def spying_job(folder, **parameters):
    """Its worker writes down how it was started, and draws numbers without a seed."""

    class Draw:
        def __reduce__(self):  # Drawn as the task is unpickled, which is before the worker seeds anything.
            return eval, ("[__import__('numpy').random.random(), __import__('torch').rand(()).item()]",)

    class Spy(trainnb.CustomTask):
        name, version, draw = "spy", 1, Draw()

        def data(self):
            return {"train": [1.0, 2.0] * 5}

        def model(self):
            import multiprocessing

            import torch

            seen = {
                "warm": "warm_server" in sys.modules,
                "draw": self.draw,
                "main": sys.modules["__main__"].__spec__.name,
                "session": os.getsid(0) == os.getpid(),
                "threads": torch.get_num_threads(),
                "start_method": multiprocessing.get_start_method(),
                "cwd": os.getcwd(),
                "word": os.environ.get("WORD"),
            }
            (folder / "seen.json").write_text(json.dumps(seen))
            return torch.nn.Linear(1, 1)

        def collate(self, examples):
            import torch

            return {"x": torch.tensor(examples)[:, None]}

        def loss(self, model, batch):
            return model(batch["x"]).square().sum()

    folder.mkdir()
    settings = {"global_batch_size": 2, "max_steps": 1, "processes": 1, "device": "cpu", **parameters}
    return Spy.attach(trainnb.preset("custom", run_dir=folder / "run", **settings))


def seen_by_a_worker(folder):
    trainnb.train(spying_job(folder))
    return json.loads((folder / "seen.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{}, {"processes": 2, "zero_stage": 3}], ids=["torch", "zero-3"])
def test_warm_and_cold_runs_are_identical(layout, warm_server, tiny_job, tmp_path):
    warm = trainnb.train(tiny_job(tmp_path / "warm", dropout=0.1, max_steps=5, **layout))
    warm_server.enabled = False
    cold = trainnb.train(tiny_job(tmp_path / "cold", dropout=0.1, max_steps=5, **layout))
    assert_identical(warm, cold)
    assert warm.summary["eval"] == cold.summary["eval"] and warm.predictions.equals(cold.predictions)


@pytest.mark.slow
@pytest.mark.cold
def test_a_marked_test_has_cold_workers_that_find_what_warm_ones_do(warm_server, tmp_path):
    cold = seen_by_a_worker(tmp_path / "cold")
    warm_server.enabled = True
    warm = seen_by_a_worker(tmp_path / "warm")
    assert {name for name in warm if warm[name] != cold[name]} == {"warm", "draw"} and warm["warm"]


def test_each_warm_worker_has_the_folder_and_variables_of_its_test(tmp_path, monkeypatch):
    first = seen_by_a_worker(tmp_path / "first")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WORD", "later")
    second = seen_by_a_worker(tmp_path / "second")
    assert (second["warm"], Path(second["cwd"]), second["word"]) == (True, tmp_path, "later")
    assert not set(first["draw"]) & set(second["draw"])


@pytest.mark.parametrize("name", ["PYTHONPATH", "OMP_NUM_THREADS", "TRAINNB_THREADS", "TRAINNB_BINDING", "HF_HOME"])
def test_a_variable_that_imports_depend_on_makes_a_worker_cold(name, warm_server):
    env = {**os.environ, "TRAINNB_THREADS": os.environ["OMP_NUM_THREADS"], "TRAINNB_BINDING": "none"}
    assert warm_server.suits([*WORKER, "run"], env)
    assert not warm_server.suits([*WORKER, "run"], {**env, name: "77"})


def test_the_signal_that_ends_a_warm_worker_is_told_and_none_is_left(tmp_path):
    job = spying_job(tmp_path / "spy", processes=2, max_steps=10**6, eval_every=0)
    with ThreadPoolExecutor() as pool:
        training = pool.submit(trainnb.train, job)
        try:
            wait_for(lambda: last_step(job.run_dir) or training.done())
            workers = [psutil.Process(int(starts(job.run_dir, rank)[0][0])) for rank in (0, 1)]
            workers[0].suspend()
            workers[1].send_signal(signal.SIGKILL)
            with pytest.raises(trainnb.RunFailed, match="^Rank 1 was killed by SIGKILL"):
                training.result(120)
        finally:
            trainnb.Run(job.run_dir).cancel()
    assert not any(map(is_alive, workers))
