"""The fast path: csrc/host/binding, which reads tensors through PyTorch's stable C shim.

Each function returns None for a call that is out of the ordinary, and for every call while the path
is off. The base path, which knows only PyTorch's Python API, then makes the call or its error.

    is_direct(arguments)       True if no subclass, mode, tracer, transform or profiler would miss a
                               call that goes round the dispatcher
    read_lists(lists, of_gradients, device, sizes, arrays)
                               fills the two tables of an ApexTensorLists, given their addresses and
                               a tuple of tuples, and returns the slots that it has left out; with
                               of_gradients, the first list stands for its tensors' gradients
    gradients(params)          the parameters that have a gradient, and whether one of those is
                               fp64, if all are plain, floating and on one device
    states(params, state, keys, position)
                               each parameter's dict, a list of their values for each key, and the
                               position in `state` at which the next group's call should start
    norm_forward, norm_backward
                               as the operators; the first also takes the most tensors that the
                               statistics may fill, and the second takes a tensor that holds both
                               as both
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any, Callable

import torch
from torch import Tensor

from apex import _abi, _libraries, _loader
from apex._compat import torch_is_before
from apex._fit import BINDING

Function = Callable[..., Any]
DTYPES = {
    torch.float32: _abi.F32,
    torch.float16: _abi.F16,
    torch.bfloat16: _abi.BF16,
    torch.float64: _abi.F64,
}
_GETTERS = "data_ptr", "dim", "sizes", "strides", "dtype", "device_type", "device_index"


class GradientsOf(Sequence[Tensor]):
    """The gradients of what `gradients` returned, which `read_lists` takes without their objects.

    Making a gradient's Python object, and dropping it, costs more than the rest of its step.
    """

    def __init__(self, params: Sequence[Tensor]) -> None:
        self.params = tuple(params)

    def __len__(self) -> int:
        return len(self.params)

    def __iter__(self) -> Iterator[Tensor]:
        return map(attrgetter("grad"), self.params)

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index] if isinstance(index, slice) else self.params[index].grad


class _Off(Exception):
    """Its text says why the fast path is not taken."""


def _symbol(*names: str) -> Any:
    for name in names:
        if function := _libraries.from_torch(name):
            return function
    raise _Off(f"PyTorch {torch.__version__} has no {names[0]}")


def _words(address: int, count: int) -> list[int]:
    return list((ctypes.c_uint64 * count).from_address(address))


def _layout() -> dict[str, int]:
    """Find the at::Tensor in a sample's object, and the size and dispatch keys behind that."""
    sample = torch.empty(3, 37, device="cpu")
    keys = torch._C._dispatch_keys(sample).raw_repr()
    outer, inner = _words(id(sample), 4), _words(sample._cdata, 22)
    slots = [at for at in (2, 3) if outer[at] == sample._cdata]
    counts = [at for at, count in enumerate(inner) if count == sample.numel()]
    if not slots or not counts or _words(sample._cdata, counts[-1] + 3)[-1] != keys:
        raise _Off(f"the tensors of PyTorch {torch.__version__} are laid out in an unknown way")
    return {"slot": slots[0], "count_at": counts[-1]}


def _facts() -> dict[str, Any]:
    """Return the fields of the struct Torch in binding.h."""
    c = torch._C
    functions = {name: _symbol(f"aoti_torch_get_{name}") for name in _GETTERS}
    functions["is_neg"] = _symbol("_ZN2at6native6is_negERKNS_6TensorE")
    functions["grad"] = _symbol("_ZNK3c1010TensorImpl4gradEv")
    functions["empty_strided"] = _symbol("aoti_torch_empty_strided")
    functions["delete_handle"] = _symbol("aoti_torch_delete_tensor_object")
    # It takes a reference or, in older releases, a value. Both are passed as an address.
    functions["wrap"] = _symbol(*(f"_Z16THPVariable_Wrap{r}N2at10TensorBaseE" for r in ("RK", "")))
    dtypes = "float32", "float16", "bfloat16", "float64"
    has_gpu = torch.backends.cuda.is_built()
    return {
        **{name: _libraries.address_of(function) for name, function in functions.items()},
        **{name: _symbol(f"aoti_torch_dtype_{name}")() for name in dtypes},
        **{name: _symbol(f"aoti_torch_device_type_{name}")() for name in ("cpu", "cuda")},
        **_layout(),
        "parallel": _libraries.PARALLEL,
        "tensor_type": Tensor,
        "parameter_type": torch.nn.Parameter,
        "gradients_type": GradientsOf,
        "strided": torch.strided,
        "watchers": (
            c._len_torch_dispatch_stack,
            c._is_torch_function_mode_enabled,
            c._are_functorch_transforms_active,
            c._is_tracing,
            torch.autograd._profiler_enabled,
        ),
        "entry_point": lambda *which: _libraries.address_of(_libraries.entry_point(*which)),
        "thread_count": torch.get_num_threads,
        "current_gpu": c._cuda_getDevice if has_gpu else None,
        "stream": c._cuda_getCurrentRawStream if has_gpu else None,
    }


def _agrees_with_python(read_lists: Function) -> bool:
    """Read tensors of every dtype, and some that must be left out, in both ways."""
    memory = [torch.empty(25, dtype=dtype, device="cpu") for dtype in DTYPES]
    plain = memory[0]
    taken = [*memory, *(each[1:].view(2, 3, 4) for each in memory), memory[1][7], plain[:0]]
    taken += [taken[4].permute(2, 0, 1), torch.nn.Parameter(plain)]
    left_out = [plain[::2], plain._neg_view(), plain.view(torch.int32), plain.to("meta")]
    tensors = (*taken, *left_out)
    owners = tuple(torch.empty_like(each) for each in memory)
    for owner, each in zip(owners, memory):
        owner.grad = each

    def agrees(given: tuple[Tensor, ...], of_gradients: bool, expected: list[Tensor]) -> bool:
        sizes, arrays = (ctypes.c_int64 * len(given))(), (_abi.Array * len(given))()
        unread = read_lists((given,), of_gradients, -1, *map(ctypes.addressof, (sizes, arrays)))
        return unread == list(range(len(expected), len(given))) and all(
            (size, array.data or 0, array.dtype) == (t.numel(), t.data_ptr(), DTYPES[t.dtype])
            for t, size, array in zip(expected, sizes, arrays)
        )

    return agrees(tensors, False, taken) and agrees(owners, True, memory)


def _allocates_as_python(norm_forward: Function) -> bool:
    """It declines while anything watches, as it may during the import."""
    x = torch.ones(2, 3, dtype=torch.bfloat16, device="cpu")
    found = norm_forward(x, (3,), None, None, 0.0, True, None, 0)
    return not found or (
        type(found[0]) is Tensor and found[0].stride() == x.stride() and found[0].equal(x)
    )


def _start() -> dict[str, Function]:
    if os.environ.get("APEX_FAST_PATH") == "0":
        raise _Off("APEX_FAST_PATH is 0")
    if sys.implementation.name != "cpython" or "t" in sys.abiflags:
        raise _Off("it needs a CPython with the GIL")
    if torch_is_before(2, 5):
        raise _Off("it needs PyTorch 2.5 or later")
    if not (path := _loader.find(BINDING)):
        raise _Off(f"{BINDING} is missing")
    facts = _facts()
    start = ctypes.PyDLL(str(path)).apex_binding
    start.argtypes, start.restype = (ctypes.py_object,), ctypes.py_object
    functions = {function.__name__: function for function in start(facts)}
    if not (
        _agrees_with_python(functions["read_lists"])
        and _allocates_as_python(functions["norm_forward"])
    ):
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
states: Function = _found.get("states", _decline)
norm_forward: Function = _found.get("norm_forward", _decline)
norm_backward: Function = _found.get("norm_backward", _decline)
current_gpu: Function = _found.get("current_gpu") or torch.cuda.current_device
stream: Function = _found.get("stream") or (lambda gpu: torch.cuda.current_stream(gpu).cuda_stream)
