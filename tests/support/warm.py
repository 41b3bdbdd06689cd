"""Warm workers: each is a fresh process, forked from a server that has imported torch and transformers.

Only the start of the process is replaced. The command, the supervisor and the worker's program are the real ones.
Workers of a `trainnb.train` in another process (papermill, `helpers.Training`, Slurm) are always cold, and so is one
whose command or environment would have made the imports go differently.
"""

import inspect
import io
import multiprocessing
import multiprocessing.forkserver
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import psutil
from helpers import is_alive, kill

from trainnb.cluster.launch.supervise import supervise

WORKER = [sys.executable, "-P", "-m", "trainnb.training.worker"]
READ_ON_IMPORT = (
    *("PYTHON", "LD_", "MALLOC_", "XDG_", "HOME", "LANG", "LC_", "OMP_", "MKL_", "OPENBLAS_", "ONEDNN_", "ATEN_"),
    *("CUDA_", "TORCH", "PYTORCH_", "HF_", "TRANSFORMERS_"),
)
# The server is offline, as any worker may be. The others are set by importing torch or DeepSpeed.
HARMLESS = ("HF_HUB_OFFLINE", "TORCHINDUCTOR_CACHE_DIR", "PYTORCH_NVML_BASED_CUDA_CHECK")
HARMLESS += ("ONEDNN_PRIMITIVE_CACHE_CAPACITY",)  # Set by `load_model`, to what a worker would set itself.


def read_on_import(env):
    return {name: value for name, value in env.items() if name.startswith(READ_ON_IMPORT) and name not in HARMLESS}


class Server:
    """Starts with the first worker, in the environment that this object was made in."""

    def __init__(self):
        self.env, self.enabled = dict(os.environ), True

    def suits(self, argv, env):
        return (
            list(argv[:-1]) == WORKER
            and read_on_import(env) == read_on_import(self.env)
            and (env["TRAINNB_THREADS"], env["TRAINNB_BINDING"]) == (self.env["OMP_NUM_THREADS"], "none")
        )

    def popen(self, argv, *, env, **options):
        if not (self.enabled and self.suits(argv, env)):
            return subprocess.Popen(argv, env=env, **options)
        multiprocessing.set_forkserver_preload(["warm_server"])
        path = os.pathsep.join(filter(None, [str(Path(__file__).parent), self.env.get("PYTHONPATH")]))
        own = {"PYTHONPATH": path, "PYTHONSAFEPATH": "1", "HF_HUB_OFFLINE": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
        with patch.dict(os.environ, self.env | own, clear=True):
            multiprocessing.forkserver.ensure_running()
        return Forked(argv, env)

    @contextmanager
    def installed(self):
        replacement = SimpleNamespace(**vars(subprocess) | {"Popen": self.popen})
        with patch.object(inspect.getmodule(supervise), "subprocess", replacement):
            yield self
        for child in psutil.Process().children():
            if is_alive(child) and "warm_server" in " ".join(child.cmdline()):
                kill([*child.children(recursive=True), child])


class Forked:
    """What the supervisor uses of `subprocess.Popen`."""

    def __init__(self, argv, env):
        self.args, self.stdin = argv, io.BytesIO()
        ours, theirs = multiprocessing.Pipe(duplex=False)
        with ours:
            with theirs:
                names = {"module": argv[-2], "arguments": argv[-1:], "env": dict(env), "output": theirs}
                # As source, since this process is not to import what the server has.
                source = "import warm_server; warm_server.become(module, arguments, env, output)"
                self.process = multiprocessing.get_context("forkserver").Process(target=exec, args=(source, names))
                self.process.start()
            ours.recv_bytes()  # It has its own session now, so the supervisor can kill the group.
            self.stdout = open(os.dup(ours.fileno()), "rb")
        self.pid, self.terminate = self.process.pid, self.process.terminate

    def poll(self):
        return self.process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        self.process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode
