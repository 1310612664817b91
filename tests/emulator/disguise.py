"""Lets CPU tensors pass for a GPU's, and sends apex's calls on them to the GPU library."""

from __future__ import annotations

import sys
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from apex import _abi
from apex._ops import mlp, transducer
from apex._ops._call import Call
from apex.contrib.peer_memory import _raw

CPU = torch.device("cpu")
_autocast, _GradScaler = torch.autocast.__init__, torch.amp.GradScaler


def _on_the_cpu(value: Any) -> Any:
    is_gpu = isinstance(value, (str, torch.device)) and str(value) in ("cuda", "cuda:0")
    return CPU if is_gpu else value


class GpuIsCpu(TorchFunctionMode):
    """Makes on the CPU what is asked for on the GPU."""

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        if function is Tensor.cuda:
            return arguments[0]
        options = {name: _on_the_cpu(value) for name, value in (options or {}).items()}
        options.pop("pin_memory", None)
        return function(*map(_on_the_cpu, arguments), **options)


def _answer(to_apex: bool) -> property:
    """What `is_cuda` or `is_cpu` says of a CPU tensor. PyTorch's own Python gets the truth."""

    def get(tensor: Tensor) -> bool:
        is_disguised = not sys._getframe(1).f_globals.get("__name__", "").startswith("torch")
        return tensor.device == CPU and to_apex == is_disguised

    return property(get)


def _run_on_the_gpu(call: Call, name: str, *arguments: Any) -> None:
    call._run(name, True, _abi.Queue(0, None), arguments)


def _are_plain(tensors: tuple[Tensor, ...]) -> bool:
    return all(type(tensor) is Tensor and torch._C._has_storage(tensor) for tensor in tensors)


def _skip() -> NoReturn:
    pytest.skip("not run: needs PyTorch's own GPU support")


def _autocast_on_the_cpu_alone(
    self: Any, device_type: str, dtype: Any = None, enabled: bool = True, *more: Any, **named: Any
) -> None:
    if device_type == "cuda" and enabled:
        _skip()
    _autocast(self, device_type, dtype, enabled, *more, **named)


def put_on(patch: pytest.MonkeyPatch) -> None:
    patch.setattr(Tensor, "is_cuda", _answer(to_apex=True), raising=False)
    patch.setattr(Tensor, "is_cpu", _answer(to_apex=False), raising=False)
    patch.setattr(Call, "run", _run_on_the_gpu)

    # These ask for the device in other ways.
    patch.setattr(_raw, "current_gpu", lambda: CPU)
    patch.setattr(transducer._Lattices, "_check_lengths", lambda *_: None)
    patch.setattr(torch.amp, "GradScaler", lambda _, *a, **named: _GradScaler("cpu", *a, **named))
    patch.setattr(torch.cuda.amp, "GradScaler", partial(_GradScaler, "cpu"))
    # Only the fast path launches the MLP's kernel, and it would see through the disguise.
    patch.setattr(mlp, "_fast", SimpleNamespace(is_direct=_are_plain))

    # Streams, memory statistics and autocast are not emulated.
    patch.setattr(torch.cuda, "_lazy_init", _skip)
    patch.setattr(torch.cuda, "reset_peak_memory_stats", _skip)
    patch.setattr(torch.autocast, "__init__", _autocast_on_the_cpu_alone)
