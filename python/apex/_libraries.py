"""Finds functions in apex's two libraries, and in those that PyTorch has loaded."""

from __future__ import annotations

import ctypes
import os
import re
from functools import cache
from typing import Any

import torch

from apex import _abi, _loader
from apex._fit import GPU_LIBRARY

# A lookup here also searches every library that PyTorch's module depends on.
_TORCH = ctypes.CDLL(getattr(torch._C, "__file__", None))
_OF_HIP = "__hipRegisterFatBinary"


def from_torch(name: str) -> Any:
    """Return a C function of PyTorch or of a library that it uses, or None."""
    try:
        return _TORCH[name]
    except AttributeError:
        return None


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


# Through this, the CPU's kernels run on PyTorch's threads.
PARALLEL = address_of(from_torch("GOMP_parallel"))


class _SymbolInfo(ctypes.Structure):
    """glibc's Dl_info."""

    _fields_ = (("file", ctypes.c_char_p), ("rest", ctypes.c_void_p * 3))


def hip_runtime() -> str | None:
    """Return the file of the HIP runtime that PyTorch uses, if any.

    It is known by a symbol, since its name and its folder vary with PyTorch's packaging.
    """
    process, info = ctypes.CDLL(None), _SymbolInfo()
    function = from_torch(_OF_HIP) or getattr(process, _OF_HIP, None)
    if function and process.dladdr(function, ctypes.byref(info)):
        return os.fsdecode(info.file)
    return None


@cache
def gpu() -> ctypes.CDLL:
    """Open the kernels at their first use, so that `import apex` needs no driver."""
    if not (path := _loader.find(GPU_LIBRARY)):
        raise RuntimeError(
            f"apex was given a GPU tensor, but this is its CPU build: it has no {GPU_LIBRARY}. "
            "Install the GPU build: `python -m apex.doctor` gives the command."
        )
    runtime = hip_runtime()
    try:
        if runtime:
            # The HIP library links no runtime, and calls one as it loads. This makes the symbols of
            # PyTorch's visible to it, and cannot load another.
            ctypes.CDLL(runtime, os.RTLD_NOLOAD | os.RTLD_GLOBAL)
        return ctypes.CDLL(str(path))
    except OSError as error:
        cause = str(error)
        if lacked := re.search(r"undefined symbol: ((__)?hip\w+)", cause):
            lack = f"{runtime} lacks {lacked[1]}" if runtime else "it has loaded none"
            cause = f"they need the HIP runtime of PyTorch {torch.__version__}, but {lack}"
        raise RuntimeError(
            f"apex cannot load its GPU kernels: {cause}. `python -m apex.doctor` gives the remedy."
        ) from None


@cache
def entry_point(name: str, on_gpu: bool) -> Any:
    library = gpu() if on_gpu else _loader.cpu
    try:
        function = library[name]
    except AttributeError:
        raise RuntimeError(
            f"{library._name} has no {name}: it is older than the rest of apex. Reinstall apex."
        ) from None
    function.argtypes = _abi.Queue, *_abi.ENTRY_POINTS[name]
    return function


def last_error(on_gpu: bool) -> str:
    function = (gpu() if on_gpu else _loader.cpu)["apex_last_error"]
    function.restype = ctypes.c_char_p
    return function().decode(errors="replace")
