"""What the server of `warm.py` imports, and how a fork of it becomes a worker.

DeepSpeed is left to the worker, which has to choose its accelerator first. With torch's compiler there, it is quick.
"""

# ruff: noqa: E402
import gc
import multiprocessing
import os
import runpy
import sys
import tempfile

gc.disable()  # Collecting is a quarter of the time that the imports take.

import cpuinfo
import numpy as np
import torch
import transformers

import trainnb.training.setup  # noqa: F401

for name in ("AutoModel", "AutoTokenizer", "BertModel", "BertTokenizer", "WhisperModel", "WhisperTokenizer"):
    getattr(transformers, name)
torch.compile(lambda: None)  # Imports the compiler, as a decorator in DeepSpeed does. Nothing is compiled.
cpuinfo.get_cpu_info = cpuinfo.get_cpu_info().copy  # DeepSpeed asks, and the answer takes over a second.

assert not torch.cuda.is_initialized(), "a fork could not use it"

gc.freeze()
gc.enable()
PATH = sys.path[1:]  # Without this folder, which a worker does not see.


def become(module, arguments, env, output):
    """Undo what multiprocessing and the fork have handed down, and run `python -m module arguments`."""
    os.setsid()
    output.send_bytes(b"")
    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)
    output.close()
    os.environ.clear()
    os.environ.update(env)
    sys.path[:], sys.argv[1:], tempfile.tempdir = PATH, arguments, None
    multiprocessing.set_start_method(None, force=True)
    # Else all workers would draw the same numbers, and code that forgets its seed would pass for reproducible.
    np.random.seed()
    torch.default_generator.seed()
    runpy.run_module(module, run_name="__main__", alter_sys=True)
