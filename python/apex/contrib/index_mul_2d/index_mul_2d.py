"""A gather and a product in one pass."""

from __future__ import annotations

from torch import Tensor

from apex._ops import ops

__all__ = ["index_mul_2d"]


def index_mul_2d(in1: Tensor, in2: Tensor, idx1: Tensor) -> Tensor:
    """Return `in1[idx1] * in2`, for matrices `in1` and `in2` and a vector `idx1`."""
    return ops.index_mul_gather.default(in1, in2, idx1)
