"""The forward and backward passes of LayerNorm and RMSNorm, without autograd.

A backward takes the forward's input, or with `memory_efficient` its output. The output has the
input's dtype, or in the `mixed_dtypes` forms the weight's.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from apex._dispatch import norm as _layers

_forward = _layers.forward.call
_backward = _layers.backward.call


def forward(x: Tensor, shape: Sequence[int], eps: float) -> list[Tensor]:
    """Return [y, mean, invvar]."""
    return _forward(x, shape, None, None, eps, False, None)


def forward_affine(
    x: Tensor, shape: Sequence[int], w: Tensor, b: Tensor, eps: float
) -> list[Tensor]:
    """Return [y, mean, invvar]."""
    return _forward(x, shape, w, b, eps, False, None)


def forward_affine_mixed_dtypes(
    x: Tensor, shape: Sequence[int], w: Tensor, b: Tensor, eps: float
) -> list[Tensor]:
    """Return [y, mean, invvar]."""
    return _forward(x, shape, w, b, eps, False, w.dtype)


def backward(
    dy: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    x_or_y: Tensor,
    shape: Sequence[int],
    eps: float,
    memory_efficient: bool = False,
) -> Tensor:
    """Return dx."""
    return _backward(
        dy, mean, invvar, x_or_y, shape, None, None, eps, False, memory_efficient, False
    )[0]


def backward_affine(
    dy: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    x_or_y: Tensor,
    shape: Sequence[int],
    w: Tensor,
    b: Tensor,
    eps: float,
    memory_efficient: bool = False,
) -> list[Tensor]:
    """Return [dx, dw, db]."""
    return _backward(dy, mean, invvar, x_or_y, shape, w, b, eps, False, memory_efficient, True)


def rms_forward(x: Tensor, shape: Sequence[int], eps: float) -> list[Tensor]:
    """Return [y, invvar]."""
    return _forward(x, shape, None, None, eps, True, None)


def rms_forward_affine(x: Tensor, shape: Sequence[int], w: Tensor, eps: float) -> list[Tensor]:
    """Return [y, invvar]."""
    return _forward(x, shape, w, None, eps, True, None)


def rms_forward_affine_mixed_dtypes(
    x: Tensor, shape: Sequence[int], w: Tensor, eps: float
) -> list[Tensor]:
    """Return [y, invvar]."""
    return _forward(x, shape, w, None, eps, True, w.dtype)


def rms_backward(
    dy: Tensor,
    invvar: Tensor,
    x_or_y: Tensor,
    shape: Sequence[int],
    eps: float,
    memory_efficient: bool = False,
) -> Tensor:
    """Return dx."""
    return _backward(
        dy, None, invvar, x_or_y, shape, None, None, eps, True, memory_efficient, False
    )[0]


def rms_backward_affine(
    dy: Tensor,
    invvar: Tensor,
    x_or_y: Tensor,
    shape: Sequence[int],
    w: Tensor,
    eps: float,
    memory_efficient: bool = False,
) -> list[Tensor]:
    """Return [dx, dw]."""
    return _backward(dy, None, invvar, x_or_y, shape, w, None, eps, True, memory_efficient, True)
