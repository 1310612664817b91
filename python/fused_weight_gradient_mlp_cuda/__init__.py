"""Adds a linear layer's weight gradient to a buffer: `main_grad += dy.T @ x`.

`x` is [..., in], `dy` is [..., out] and `main_grad` is [out, in]. Autograd does not see the call.
"""

from __future__ import annotations

import torch
from torch import Tensor

from apex._ops import operator as _operator

_accumulate = _operator("weight_gradient")
_16_BIT = (torch.float16, torch.bfloat16)


def wgrad_gemm_accum_fp32(x: Tensor, dy: Tensor, main_grad: Tensor) -> None:
    """Accumulate in fp32. The product of 16-bit inputs is not rounded to 16 bits."""
    if isinstance(main_grad, Tensor) and main_grad.dtype in _16_BIT:
        raise RuntimeError(
            f"wgrad_gemm_accum_fp32 needs a float32 main_grad, but got {main_grad.dtype}. "
            "Call wgrad_gemm_accum_fp16."
        )
    _accumulate(x, dy, main_grad)


def wgrad_gemm_accum_fp16(x: Tensor, dy: Tensor, main_grad: Tensor) -> None:
    """Accumulate where all three are fp16, or all three bf16."""
    if isinstance(main_grad, Tensor) and main_grad.dtype not in _16_BIT:
        raise RuntimeError(
            f"wgrad_gemm_accum_fp16 needs a float16 or bfloat16 main_grad, but got "
            f"{main_grad.dtype}. Call wgrad_gemm_accum_fp32."
        )
    _accumulate(x, dy, main_grad)
