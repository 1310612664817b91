"""Causal softmax(scale * x), without autograd: row i covers the columns 0 to i."""

from __future__ import annotations

from torch import Tensor

from apex._ops import ops as _ops


def forward(x: Tensor, scale: float | Tensor) -> Tensor:
    return _ops.softmax_forward.default(x, None, float(scale), True)


def backward(dy: Tensor, y: Tensor, scale: float | Tensor) -> Tensor:
    """Return dx."""
    return _ops.softmax_backward.default(dy, y, float(scale), True)
