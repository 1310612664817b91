"""main_grad += dy^T x.

Where 16-bit operands meet an fp32 main_grad, the product must not be rounded to 16 bits. The first
of three routes that can do that takes the call: ATen, cuBLAS, or fp32 copies of the operands. Their
operands are matrices with a row for each token, and a route that declines has written nothing.
"""

from __future__ import annotations

import math
from ctypes import POINTER, c_float, c_int, c_void_p
from functools import cache
from typing import Any

import torch
from torch import Tensor

from apex._compat import torch_is_before
from apex._fast import DTYPES
from apex._libraries import from_torch
from apex._ops._autocast import without_autocast
from apex._ops._registry import define
from apex._ops._tensors import (
    arithmetic_of,
    check_supported,
    check_writable,
    dense,
    fills_its_memory,
    has_work,
)

_OP = "wgrad_gemm_accum"
# The values of cuBLAS's enums.
_PLAIN, _TRANSPOSED = 0, 1
_CUBLAS_DTYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14}
_COMPUTE_FLOAT, _ANY_ALGORITHM = 68, -1
_OLD_GPU, _NOT_SUPPORTED = 8, 15


def _by_aten(x: Tensor, dy: Tensor, total: Tensor) -> bool:
    # addmm has out_dtype from 2.8, but until 2.10 it may insist on a 16-bit addend. And it could
    # take a single row or column for a 16-bit bias.
    if torch_is_before(2, 10) or 1 in total.shape:
        return False
    try:
        torch.addmm(total, dy.t(), x, out_dtype=torch.float32, out=total)
    except torch.cuda.OutOfMemoryError:
        raise
    except RuntimeError:
        # What it refuses varies with the release: ROCm, older GPUs, TunableOp, fp16 accumulation.
        return False
    return True


@cache
def _gemm() -> Any:
    """Return cublasGemmEx of the cuBLAS that makes PyTorch's handles, or None."""
    if gemm := from_torch("cublasGemmEx"):
        matrix, factor = (c_void_p, c_int, c_int), POINTER(c_float)
        gemm.argtypes = c_void_p, *[c_int] * 5, factor, *matrix * 2, factor, *matrix, c_int, c_int
    return gemm


def _by_cublas(x: Tensor, dy: Tensor, total: Tensor) -> bool:
    if not _gemm() or max(*x.shape, dy.shape[1]) >= 2**31:
        return False
    tensors = dense(x), dense(dy), dense(total)
    # cuBLAS reads by columns, so it sees each matrix transposed.
    a, b, c = ((t.data_ptr(), _CUBLAS_DTYPES[t.dtype], t.shape[1]) for t in tensors)
    sizes, one = (x.shape[1], dy.shape[1], x.shape[0]), c_float(1)
    with torch.cuda.device(x.device):
        status = _gemm()(
            *(torch.cuda.current_blas_handle(), _PLAIN, _TRANSPOSED, *sizes),
            *(one, *a, *b, one, *c, _COMPUTE_FLOAT, _ANY_ALGORITHM),
        )
    if status in (_OLD_GPU, _NOT_SUPPORTED):
        return False
    if status:
        raise RuntimeError(f"{_OP}: cublasGemmEx failed with status {status}.")
    if tensors[2] is total:
        torch.autograd.graph.increment_version(total)
    else:
        total.copy_(tensors[2])
    return True


def _by_widening(x: Tensor, dy: Tensor, total: Tensor) -> None:
    """Products of 16-bit values are exact in fp32, and in TF32 too."""
    wide = total.float()
    # Limits the copies to about 64 MB, unless that would make the products too thin.
    rows = max(1024, 2**24 // (x.shape[1] + dy.shape[1]))
    for inputs, slopes in zip(x.split(rows), dy.split(rows)):
        wide.addmm_(slopes.float().t(), inputs.float())
    if wide is not total:
        total.copy_(wide)


def _accumulate(x: Tensor, dy: Tensor, total: Tensor, route: str | None) -> None:
    # Some of ATen's CPU kernels for 16 bits round every partial sum.
    if total.dtype is x.dtype and (x.is_cuda or x.element_size() > 2):
        total.addmm_(dy.t(), x)
        return
    for name, attempt in (("aten", _by_aten), ("cublas", _by_cublas)):
        if x.is_cuda and route in (None, name) and attempt(x, dy, total):
            return
    if route not in (None, "widening"):
        raise NotImplementedError(
            f"{_OP}: the route '{route}' cannot take this call. Leave out the route."
        )
    _by_widening(x, dy, total)


def _check(x: Tensor, dy: Tensor, main_grad: Tensor) -> None:
    for tensor in (x, dy, main_grad):
        if not isinstance(tensor, Tensor):
            raise RuntimeError(f"{_OP}: an argument is {tensor}, but three tensors are needed.")
        check_supported(_OP, tensor)
        if tensor.device != x.device:
            raise RuntimeError(
                f"{_OP}: got tensors on {x.device} and {tensor.device}. "
                "Move all three to one device."
            )
    if x.dtype not in DTYPES or dy.dtype is not x.dtype:
        raise RuntimeError(
            f"{_OP}: the input is {x.dtype} and the output's gradient {dy.dtype}. Cast both to one "
            "of float32, float16, bfloat16 and float64."
        )
    if main_grad.dtype not in (x.dtype, arithmetic_of(x.dtype)):
        raise RuntimeError(
            f"{_OP}: main_grad is {main_grad.dtype}, but the input is {x.dtype}. It must have the "
            "input's dtype, or float32 beside a 16-bit input."
        )
    if 0 in (x.dim(), dy.dim()) or math.prod(x.shape[:-1]) != math.prod(dy.shape[:-1]):
        raise RuntimeError(
            f"{_OP}: the input has shape {list(x.shape)} and the output's gradient "
            f"{list(dy.shape)}. They must be [..., in] and [..., out], with equally many rows."
        )
    if main_grad.shape != (shape := (dy.shape[-1], x.shape[-1])):
        raise RuntimeError(
            f"{_OP}: main_grad has shape {list(main_grad.shape)}, but must have the weight's, "
            f"{list(shape)}."
        )


def _overlap(a: Tensor, b: Tensor) -> bool:
    """Whether the two are known to share memory."""
    ends = (t.data_ptr() + t.numel() * t.element_size() for t in (a, b))
    meet = max(a.data_ptr(), b.data_ptr()) < min(ends)
    return meet and fills_its_memory(a) and fills_its_memory(b)


@define("(Tensor x, Tensor dy, Tensor(a!) main_grad, str? route=None) -> ()")
def weight_gradient(x: Tensor, dy: Tensor, main_grad: Tensor, route: str | None = None) -> None:
    """`route` admits only "aten", "cublas" or "widening", so that each can be tested and timed."""
    _check(x, dy, main_grad)
    if not has_work(x) or not has_work(dy):
        return
    check_writable(_OP, main_grad)
    if _overlap(main_grad, x) or _overlap(main_grad, dy):
        raise RuntimeError(f"{_OP}: main_grad shares memory with an operand. Clone that first.")
    x, dy = x.reshape(-1, x.shape[-1]), dy.reshape(-1, dy.shape[-1])
    # Given an operand of 2^32 elements, cuBLAS has been seen to leave out its last rows.
    rows = max(1, 2**30 // max(main_grad.shape))
    with without_autocast(x):
        for parts in [(x, dy)] if len(x) <= rows else zip(x.split(rows), dy.split(rows)):
            _accumulate(*parts, main_grad, route)
