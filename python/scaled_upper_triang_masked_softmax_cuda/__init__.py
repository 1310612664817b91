"""Causal softmax(scale * x), without autograd: row i covers the columns 0 to i."""

from __future__ import annotations

from torch import Tensor

from apex._dispatch import softmax as _layers


def forward(x: Tensor, scale: float | Tensor) -> Tensor:
    return _layers.forward.call(x, None, float(scale), True)


def backward(dy: Tensor, y: Tensor, scale: float | Tensor) -> Tensor:
    """Return dx."""
    return _layers.backward.call(dy, y, float(scale), True)
