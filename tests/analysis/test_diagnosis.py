"""The first cause of a failure, in logs that real processes wrote and in model-written ones."""

import socket
import subprocess
import sys

import pytest

import trainnb
from trainnb.analysis.logs.diagnosis import kind_of


def steps(first, last, loss="2.5"):
    line = " iteration {}/ 100 | elapsed time per iteration (ms): 700.0 | lm loss: {} |\n"
    return "".join(line.format(step, loss) for step in range(first, last + 1))


def crash(last_line, prefix=""):
    lines = ["Traceback (most recent call last):", '  File "train.py", line 9', "    raise RuntimeError(x)", last_line]
    return "".join(f"{prefix}{line}\n" for line in lines)


def slurm(why=""):
    return f"slurmstepd: error: *** JOB 7 ON node1 CANCELLED AT 2026-01-15T10:00:00{why} ***\n"


TIMEOUT = "[rank0]:[E ProcessGroupNCCL.cpp:683] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=2)\n"
LAUNCH = "Setting OMP_NUM_THREADS environment variable for each process to be 1 in default\n"
LAUNCHER = crash("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")
OOM_KILL = "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0. Some of the step tasks have been OOM Killed.\n"
NAN = " iteration 6/ 100 | elapsed time per iteration (ms): 700.0 | number of nan iterations:   1 |\n"

CASES = {
    "healthy": ("", None),
    "time limit": (slurm(" DUE TO TIME LIMIT"), ("time_limit", 1)),
    "time limit after its signal": (
        crash("a.SignalException: got signal: 15") + slurm(" DUE TO TIME LIMIT"),
        ("time_limit", 5),
    ),
    "preempted": (slurm(" DUE TO PREEMPTION"), ("cancelled", 1)),
    "interrupted": (crash("KeyboardInterrupt"), ("cancelled", 4)),
    "node": (slurm(" DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS"), ("node_failure", 1)),
    "node after a time-out's echo": (
        crash("RuntimeError: Connection reset by peer") + "srun: error: Node failure on n2\n",
        ("node_failure", 5),
    ),
    "time-out": (TIMEOUT + LAUNCHER + slurm(), ("collective_timeout", 1)),
    "exception, then time-out": (crash("KeyError: 'x'", " 3: [rank3]: ") + TIMEOUT, ("exception", 4)),
    "exception before another node starts": (crash("KeyError: 'x'") + LAUNCH + TIMEOUT, ("exception", 4)),
    "exception, then time limit": (crash("pkg.BadShard: 7") + slurm(" DUE TO TIME LIMIT"), ("exception", 4)),
    "device memory": (crash("torch.OutOfMemoryError: CUDA out of memory.") + TIMEOUT, ("out_of_memory", 4)),
    "Ascend's memory": (crash("RuntimeError: NPU out of memory. Tried to allocate 2.00 GiB"), ("out_of_memory", 4)),
    "host memory": (LAUNCHER + OOM_KILL, ("out_of_memory", 5)),
    "chained": (
        crash("KeyError: 'x'") + "\nDuring handling of the above exception:\n\n" + crash("torch.OutOfMemoryError: x"),
        ("out_of_memory", 11),
    ),
    "NCCL's reason": (
        crash("a.DistBackendError: x") + "Last error:\nCuda failure 2 'out of memory'\n",
        ("out_of_memory", 6),
    ),
    "nan raised": (crash("ValueError: NaN loss detected"), ("not_finite", 4)),
    "a printed sample": ("The laptop ran Out of memory\n", None),
    "only the launcher": (LAUNCHER, ("exception", 4)),
    "segmentation fault": ("srun: error: n1: task 0: Segmentation fault\n", ("exception", 1)),
    "nan, then time limit": (steps(6, 20, "nan") + slurm(" DUE TO TIME LIMIT"), ("not_finite", 1)),
    "nan counted": (NAN, ("not_finite", 1)),
    "nan asserted": (crash("AssertionError: Rank 0: found NaN in local forward loss calculation."), ("not_finite", 4)),
    "nan outlived": (NAN + steps(7, 20), None),
    "output after the traceback": (crash("KeyError: 'x'") + steps(6, 7), ("exception", 4)),
    "requeued": (slurm(" DUE TO TIME LIMIT") + steps(6, 20), None),
    "restarted a moment ago": (crash("KeyError: 'x'") + LAUNCH + steps(6, 6), None),
    "restarted and failed anew": (crash("KeyError: 'x'") + steps(3, 3, "2.4") + slurm(), ("cancelled", 6)),
    "ignored": ("Exception ignored in: <function close>\n" + crash("OSError: closed"), None),
    "warnings": (
        "[W socket.cpp:436] The server socket has failed to bind (errno: 98 - Address already in use).\n"
        "WARNING: out of memory in a batch, skipping it\n[INFO] timeout set to 600\nword error rate: 0.2\n"
        "[deepspeed] OVERFLOW! Rank 0 Skipping step.\nUserWarning: ImportError: no apex\n",
        None,
    ),
}


def failure_of(tmp_path, text):
    (tmp_path / "log").write_text(text)
    return trainnb.throughput(tmp_path / "log").failure


@pytest.mark.parametrize("name", CASES)
def test_the_first_cause(tmp_path, name):
    ending, expected = CASES[name]
    failure = failure_of(tmp_path, steps(1, 5) + ending)
    assert (failure and (failure.kind, failure.line - 5)) == expected


@pytest.mark.slow
def test_what_torch_really_prints(tmp_path):
    program = """
import sys, traceback, datetime, torch, torch.distributed as dist
for attempt in (
    lambda: torch.empty(2**60, dtype=torch.uint8),
    lambda: dist.TCPStore("127.0.0.1", int(sys.argv[1]), is_master=True),
    lambda: dist.TCPStore("127.0.0.1", 0, 2, is_master=True, timeout=datetime.timedelta(seconds=0.2)),
):
    try:
        attempt()
    except Exception:
        traceback.print_exc()
    print("=====", file=sys.stderr)
"""
    with socket.create_server(("127.0.0.1", 0)) as taken:
        arguments = [sys.executable, "-c", program, str(taken.getsockname()[1])]
        logs = subprocess.run(arguments, capture_output=True, text=True).stderr.split("=====")[:3]
    assert [failure_of(tmp_path, log).kind for log in logs] == ["out_of_memory", "port_in_use", "collective_timeout"]
    assert [kind_of(log) == "out_of_memory" for log in logs] == [True, False, False]
