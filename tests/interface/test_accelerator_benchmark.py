"""`benchmarks/accelerator.py`: all of it at its small sizes, and what it does with a case that goes wrong."""

import json
import os
import subprocess
import sys
import time
from importlib import import_module

import psutil
import pytest
from helpers import REPOSITORY

FOLDER = REPOSITORY / "benchmarks"
CASES = """
import json, os, subprocess, sys, time

def raises(folder, small):
    return {"first": lambda done: 1 / 0, "second": lambda done: {"saw": list(done)}}

def differs(folder, small):
    return {"first": lambda done: {"passed": False}}

def dies(folder, small):
    return {"first": lambda done: os._exit(3)}

def reads(folder, small):
    return {"first": lambda done: json.loads((folder.parent / "results.json").read_text())}

def hangs(folder, small):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"], start_new_session=True)
    return {"first": lambda done: {"pid": child.pid}, "second": lambda done: time.sleep(60)}
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the named cases, and gives them as the file has them."""
    (tmp_path / "made_up_cases.py").write_text(CASES)
    for folder in (FOLDER, tmp_path):
        monkeypatch.syspath_prepend(folder)

    def run(names, seconds):
        cases, file = {name: getattr(import_module("made_up_cases"), name) for name in names}, tmp_path / "results.json"
        run_cases = import_module("accelerator_suite.runner").run_cases
        run_cases(cases, file, {}, tmp_path, small=True, deadline=time.monotonic() + seconds)
        return json.loads(file.read_text())["cases"]

    return run


def test_a_failing_case_is_recorded_and_the_next_still_runs(run):
    results = run(["raises", "differs", "dies", "reads"], 600)
    assert [result["state"] for result in results.values()] == ["failed", "failed", "failed", "passed"]
    assert "ZeroDivisionError" in results["raises"]["stages"]["first"]["error"]
    assert results["raises"]["stages"]["second"]["saw"] == ["first"]
    assert results["dies"]["stages"]["process"]["exit_code"] == 3
    meanwhile = results["reads"]["stages"]["first"]["cases"]
    assert [result["state"] for result in meanwhile.values()] == ["failed", "failed", "failed", "running"]
    assert "raises failed at first: ZeroDivisionError" in import_module("accelerator_suite.report").summary(results)


@pytest.mark.slow
def test_a_case_that_overruns_is_ended_with_its_workers_and_leaves_time_for_the_next(run):
    results = run(["hangs", "reads"], 10)
    stages = results["hangs"]["stages"]
    assert "ran out of its 5 s" in stages["process"]["error"]
    assert results["reads"]["state"] == "passed"
    pid = stages["first"]["pid"]
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.mark.slow
def test_a_wrong_gradient_in_one_tensor_fails_the_comparison(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    workload = import_module("accelerator_suite.tasks.classify").make(tmp_path, small=True)

    def wrong(job):
        stock = workload.stock(job)
        stock.model.bert.encoder.layer[0].output.dense.weight.register_hook(lambda gradient: 1.05 * gradient)
        return stock

    figures = import_module("accelerator_suite.gradients").compare_gradients(workload.job, wrong, tmp_path)
    assert not figures["passed"]
    assert figures["fp32"]["loss"] < 1e-6 and figures["fp32"]["worst_tensor"] == pytest.approx(0.05 / 1.05, rel=1e-3)


def command(folder, *arguments):
    arguments = [sys.executable, FOLDER / "accelerator.py", "--small", "--json", "results.json", *arguments]
    env = {**os.environ, "HF_HOME": str(folder / "empty")}
    ended = subprocess.run(arguments, cwd=folder, env=env, capture_output=True, text=True)
    return ended, json.loads((folder / "results.json").read_text())["cases"]


def test_a_failed_case_fails_the_command(tmp_path):
    ended, results = command(tmp_path, "--only", "asr", "--minutes", "0")
    assert (ended.returncode, list(results)) == (1, ["asr"])
    assert "asr failed at process" in ended.stdout


@pytest.mark.system(reason="five tasks, each killed, resumed, compiled and timed beside the Trainer, take minutes")
def test_every_task_is_proved_and_measured(tmp_path):
    ended, results = command(tmp_path, "--minutes", "20")
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert list(results) == ["classify", "pretrain", "causal_lm", "asr", "whisper"]
    for result in results.values():
        gradients, ours, trainer, compiled = result["stages"].values()
        assert gradients["fp32"]["gradient"] < 1e-4 < gradients["bf16"]["gradient"]
        assert 0 < ours["resumed_from"] < ours["killed_at"] and ours["repeated_loss_change"] == 0
        assert min(ours["utilisation"], ours["peak_bytes"], trainer["trainnb_ratio"]) > 0
        assert ours["forecast_bytes"] > 0
        assert compiled["trainnb_ratio"] > 0 and compiled["recompiles"] <= 3
    # Whisper's two kinds of layer are one function to torch, so here the count must show.
    assert results["whisper"]["stages"]["compiled"]["recompiles"] > 0
