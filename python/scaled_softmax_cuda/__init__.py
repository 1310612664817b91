"""softmax(scale * x) over the last axis, without autograd. The scale may be a tensor."""

from __future__ import annotations

from torch import Tensor

from apex._ops import ops as _ops


def forward(x: Tensor, scale: float | Tensor) -> Tensor:
    return _ops.softmax_forward.default(x, None, float(scale), False)


def backward(dy: Tensor, y: Tensor, scale: float | Tensor) -> Tensor:
    """Return dx."""
    return _ops.softmax_backward.default(dy, y, float(scale), False)
