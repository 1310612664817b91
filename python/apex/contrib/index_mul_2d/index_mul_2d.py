"""A gather and a product in one pass."""

from __future__ import annotations

from torch import Tensor

from apex._dispatch.contrib import index_mul

__all__ = ["index_mul_2d"]


def index_mul_2d(in1: Tensor, in2: Tensor, idx1: Tensor) -> Tensor:
    """Return `in1[idx1] * in2`, for matrices `in1` and `in2` and a vector `idx1`."""
    return index_mul.call(in2, in1, idx1)
