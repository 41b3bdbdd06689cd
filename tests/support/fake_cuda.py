"""A CUDA device without values, which notes every operation for which the host would wait.

Tensors on the host stay real. `install` cannot be undone, so it is for a process of its own.
"""

import ctypes
import subprocess
from pathlib import Path

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.utils import import_utils

DEVICE = torch.device("cuda", 0)
GUARD = """
#include <c10/core/impl/DeviceGuardImplInterface.h>
static c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA> guard;
static c10::impl::DeviceGuardImplRegistrar registrar(c10::DeviceType::CUDA, &guard);
"""
FAKE = FakeTensorMode(allow_non_fake_inputs=True)
aten = torch.ops.aten
_pinned = {}  # By address. They are kept, so that no address is used twice.


def _pin(tensor):
    copy = tensor.clone()
    _pinned[copy.untyped_storage().data_ptr()] = copy
    return copy


def install(folder):
    """Let a build of torch without CUDA accept the device's name."""
    root, library = Path(torch.__file__).parent, folder / "guard.so"
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{root}/include", f"-L{root}/lib", "-o", library]
    subprocess.run(["g++", *flags, "-x", "c++", "-", "-lc10"], input=GUARD, text=True, check=True)
    ctypes.CDLL(str(library))
    torch.cuda._lazy_init = lambda: None
    torch.Tensor.pin_memory = _pin
    torch._C._set_only_lift_cpu_tensors(True)  # `torch.tensor(..., device=...)` then shows its copy.
    import_utils.is_fake_tensor = lambda tensor: False  # Or transformers would leave out the reads that it makes.


def move(model):
    """Put a model's parameters and buffers on the device."""
    with FAKE:
        for module in model.modules():
            for tensors in (module._parameters, module._buffers):
                for name, old in tensors.items():
                    if old is not None:
                        new = torch.empty(old.shape, dtype=old.dtype, device=DEVICE)
                        tensors[name] = new.requires_grad_(old.requires_grad)
    return model


class ReadError(Exception):
    """A value on the device was asked for. There is none, so the pass cannot go on."""


class Operators(TorchDispatchMode):
    """Runs what touches the device on fake tensors. `waits` lists the blocking copies; a read raises `ReadError`."""

    def __init__(self):
        super().__init__()
        self.waits, self.seen = [], set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        host = [tensor for tensor in tensors if not isinstance(tensor, FakeTensor)]
        target = kwargs.get("device")
        if len(host) == len(tensors) and (target is None or target.type != "cuda"):
            return func(*args, **kwargs)
        self.seen.add(str(func.overloadpacket))
        if func is aten._to_copy.default and host:
            self._copy(host[0], kwargs.get("non_blocking"))
        elif func is aten.copy_.default and host:
            if host[0] is args[0]:
                raise ReadError(func)
            self._copy(host[0], any(args[2:]))
        elif (func is aten._to_copy.default and target and target.type == "cpu") or _needs_values(func, tensors):
            raise ReadError(func)
        elif any(tensor.ndim for tensor in host):  # Indexing copies such a tensor, and other operators refuse it.
            self.waits.append(f"host tensor in {func}")
        with FAKE:
            return func(*args, **kwargs)

    def _copy(self, source, non_blocking):
        if not non_blocking:
            self.waits.append("blocking copy")
        elif source.numel() and source.untyped_storage().data_ptr() not in _pinned:
            self.waits.append("copy from pageable memory")


def _needs_values(func, tensors):
    if func in (aten.index.Tensor, aten.index_put.default, aten.index_put_.default):
        return any(tensor.dtype == torch.bool for tensor in tensors[1:])
    return torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags


class Functions(TorchFunctionMode):
    """What `Operators` cannot see: fake tensors answer some reads themselves, and have no CTC."""

    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.Tensor.tolist, torch.Tensor.numpy) and args[0].is_cuda:
            raise ReadError(func.__name__)
        if func is torch.nn.functional.ctc_loss:
            log_probs, targets, *lengths = args
            if any(isinstance(length, FakeTensor) for length in lengths):
                raise ReadError("the lengths of ctc_loss")
            assert log_probs.is_cuda and targets.is_cuda and kwargs["reduction"] == "none"
            self.waits.append("ctc_loss")  # Its CUDA kernel takes lengths on the host, and copies them itself.
            return log_probs.sum((0, 2))
        return func(*args, **(kwargs or {}))


def watch(function, *, autocast=None):
    """Call `function`. Gives what the host would have waited for, and the operators that ran on the device."""
    torch.set_autocast_enabled("cuda", autocast is not None)
    torch.set_autocast_dtype("cuda", autocast or torch.float16)
    with Operators() as operators, Functions(operators.waits):
        try:
            function()
        except ReadError as error:
            operators.waits.append(f"read by {error}")
    torch.clear_autocast_cache()
    torch.set_autocast_enabled("cuda", False)
    return operators.waits, operators.seen
