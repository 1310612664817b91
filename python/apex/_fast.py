"""The fast path: csrc/host/binding, which reads tensors through PyTorch's stable C shim.

Each function returns None for a call that is out of the ordinary, and for every call while the path
is off. The base path, which knows only PyTorch's Python API, then makes the call or its error.

    is_direct(arguments)       True if no subclass, mode, tracer, transform or profiler would miss a
                               call that goes round the dispatcher
    read_lists(lists, device, sizes, arrays)
                               fills the two tables of an ApexTensorLists, given their addresses and
                               a tuple of tuples, and returns the slots that it has left out
    gradients(params)          each parameter's gradient or None, how many there are, and whether
                               one is fp64, if all are plain, floating and on one device
    norm_forward, norm_backward
                               as the operators; the first also takes whether statistics are wanted
"""

from __future__ import annotations

import ctypes
import os
import sys
from typing import Any, Callable

import torch
from torch import Tensor

from apex import _abi, _libraries, _loader
from apex._fit import BINDING

Function = Callable[..., Any]
DTYPES = {
    torch.float32: _abi.F32,
    torch.float16: _abi.F16,
    torch.bfloat16: _abi.BF16,
    torch.float64: _abi.F64,
}
_GETTERS = "data_ptr", "dim", "sizes", "strides", "dtype", "device_type", "device_index"


class _Off(Exception):
    """Its text says why the fast path is not taken."""


def _symbol(name: str) -> Any:
    if not (function := _libraries.from_torch(name)):
        raise _Off(f"PyTorch {torch.__version__} has no {name}")
    return function


def _slot() -> int:
    """Return where a Tensor object keeps its at::Tensor, in pointers from its start."""
    sample = torch.empty(0, device="cpu")
    words = (ctypes.c_void_p * (Tensor.__basicsize__ // 8)).from_address(id(sample))
    for slot in (2, 3):
        if words[slot] == sample._cdata:
            return slot
    raise _Off(f"the tensors of PyTorch {torch.__version__} are laid out in an unknown way")


def _facts() -> dict[str, Any]:
    """Return the fields of the struct Torch in binding.h."""
    c = torch._C
    functions = {name: _symbol(f"aoti_torch_get_{name}") for name in _GETTERS}
    functions["is_neg"] = _symbol("_ZN2at6native6is_negERKNS_6TensorE")
    dtypes = "float32", "float16", "bfloat16", "float64"
    has_gpu = torch.backends.cuda.is_built()
    return {
        **{name: _libraries.address_of(function) for name, function in functions.items()},
        **{name: _symbol(f"aoti_torch_dtype_{name}")() for name in dtypes},
        **{name: _symbol(f"aoti_torch_device_type_{name}")() for name in ("cpu", "cuda")},
        "layout": _libraries.address_of(_libraries.from_torch("aoti_torch_get_layout")),
        "strided_layout": _symbol("aoti_torch_layout_strided")(),
        "slot": _slot(),
        "parallel": _libraries.PARALLEL,
        "tensor_type": Tensor,
        "parameter_type": torch.nn.Parameter,
        "strided": torch.strided,
        "watchers": (
            c._len_torch_dispatch_stack,
            c._is_torch_function_mode_enabled,
            c._are_functorch_transforms_active,
            c._is_tracing,
            torch.autograd._profiler_enabled,
        ),
        "empty_like": torch.empty_like,
        "new_floats": lambda like, count: like.new_empty(count, dtype=torch.float32),
        "entry_point": lambda *which: _libraries.address_of(_libraries.entry_point(*which)),
        "thread_count": torch.get_num_threads,
        "current_gpu": c._cuda_getDevice if has_gpu else None,
        "stream": c._cuda_getCurrentRawStream if has_gpu else None,
    }


def _agrees_with_python(functions: dict[str, Function]) -> bool:
    """Read tensors of every dtype, and some that must be left out, in both ways."""
    memory = [torch.empty(25, dtype=dtype, device="cpu") for dtype in DTYPES]
    taken = [each[1:].view(2, 3, 4) for each in memory]
    taken += [taken[0].permute(2, 0, 1), memory[1][7], torch.nn.Parameter(memory[0])]
    left_out = [memory[0][::2], memory[0]._neg_view(), memory[0].view(torch.int32)]
    left_out.append(torch.empty(2, device="meta"))
    tensors = (*taken, *left_out)
    sizes, arrays = (ctypes.c_int64 * len(tensors))(), (_abi.Array * len(tensors))()
    unread = functions["read_lists"]((tensors,), -1, *map(ctypes.addressof, (sizes, arrays)))
    functions["is_direct"](tensors)
    return unread == list(range(len(taken), len(tensors))) and all(
        (size, array.data, array.dtype) == (tensor.numel(), tensor.data_ptr(), DTYPES[tensor.dtype])
        for tensor, size, array in zip(taken, sizes, arrays)
    )


def _start() -> dict[str, Function]:
    if os.environ.get("APEX_FAST_PATH") == "0":
        raise _Off("APEX_FAST_PATH is 0")
    if sys.implementation.name != "cpython" or "t" in sys.abiflags:
        raise _Off("it needs a CPython with the GIL")
    if not (path := _loader.find(BINDING)):
        raise _Off(f"{BINDING} is missing")
    facts = _facts()
    start = ctypes.PyDLL(str(path)).apex_binding
    start.argtypes, start.restype = (ctypes.py_object,), ctypes.py_object
    functions = {function.__name__: function for function in start(facts)}
    if not _agrees_with_python(functions):
        raise _Off(f"it reads the tensors of PyTorch {torch.__version__} wrongly")
    return {**functions, "current_gpu": facts["current_gpu"], "stream": facts["stream"]}


def _decline(*_: Any) -> None:
    return None


# None while the fast path is on, or why it is off.
off: str | None = None
try:
    _found = _start()
except Exception as doubt:
    _found, off = {}, str(doubt) if isinstance(doubt, _Off) else f"its check raised {doubt!r}"

is_direct: Function = _found.get("is_direct", _decline)
read_lists: Function = _found.get("read_lists", _decline)
gradients: Function = _found.get("gradients", _decline)
norm_forward: Function = _found.get("norm_forward", _decline)
norm_backward: Function = _found.get("norm_backward", _decline)
current_gpu: Function = _found.get("current_gpu") or torch.cuda.current_device
stream: Function = _found.get("stream") or (lambda gpu: torch.cuda.current_stream(gpu).cuda_stream)
