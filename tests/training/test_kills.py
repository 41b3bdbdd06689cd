"""Workers are killed at seeded moments, and the run still ends exactly where an uninterrupted one does."""

import random
import time

import pytest
from helpers import Training, assert_identical, is_alive, kill, last_step, wait_for

import trainnb
from trainnb.rundir.checkpoints import saved_step

KILLS = 20


@pytest.mark.system(reason="twenty restarts take minutes")
@pytest.mark.cold
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("layout", [{}, {"zero_stage": 3, "processes": 2}], ids=["torch", "zero-3"])
def test_twenty_kills_change_nothing(layout, tiny_job, tmp_path):
    # Far more updates than the kills need: a kill may land several updates late on a busy machine.
    steps = 110 if layout else 400
    settings = dict(max_steps=steps, dropout=0.1, checkpoint_every=2, eval_every=7, global_batch_size=8, **layout)
    reference = trainnb.train(tiny_job(tmp_path / "reference", **settings))
    job, rng = tiny_job(tmp_path / "killed", **settings), random.Random(0)
    run_dir, inside_a_save = tmp_path / "killed", 0

    def saving():
        return any((run_dir / "checkpoints").glob(".step-*.partial"))

    for kill_number in range(KILLS):
        with Training(job) as training:
            workers = wait_for(lambda: len(found := training.workers()) == job.processes and found)
            target = last_step(run_dir) + rng.randint(3, 4)  # Past the next checkpoint.
            training.until(lambda target=target: last_step(run_dir) >= target)
            training.until(lambda target=target: saved_step(run_dir / "checkpoints") >= target - 2)
            if kill_number % 2:
                training.until(saving, period=0)
                kill([training.process, *workers])
                inside_a_save += saving()
            else:
                time.sleep(rng.uniform(0, 0.02))
                kill([rng.choice(workers)])
                assert "was killed by SIGKILL" in training.end()
        assert not any(map(is_alive, workers))
        assert trainnb.Run(run_dir).wait(60)["state"] == "failed"

    assert inside_a_save
    run = trainnb.train(job)
    assert (run_dir / "logs/events.log").read_text().count("Resuming from update") == KILLS
    assert_identical(run, reference)
    assert run.summary["eval"] == reference.summary["eval"]
    assert run.metrics["eval.loss"].equals(reference.metrics["eval.loss"])
    assert len(run.path.joinpath("metrics.jsonl").read_text().splitlines()) == steps + steps // 7 + 1
