"""The two passes of `apex.contrib.layer_norm`, without autograd, for rows of any width."""

from __future__ import annotations

import torch
from torch import Tensor

from apex._dispatch import norm as _layers

_forward = _layers.forward.call
_backward = _layers.backward.call
# To work back from the output is to divide by the weights. Those nearer zero count as this.
_LEAST_WEIGHT = 1e-5


def ln_fwd(x: Tensor, w: Tensor, b: Tensor | None, eps: float) -> list[Tensor]:
    """Return [y, mean, invvar]. y has w's dtype."""
    return _forward(x, w.shape, w, b, eps, False, w.dtype)


def ln_bwd(
    dy: Tensor,
    x_or_y: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    memory_efficient: bool = False,
) -> list[Tensor]:
    """Return [dx, dw, db, parts of dw, parts of db], from x or with `memory_efficient` from y.

    The parts are fp32 rows that add up to the gradient. Here there is one row of each.
    """
    if b is None:  # Its gradient is returned all the same. Its values matter only beside y.
        b = torch.zeros_like(w) if memory_efficient else w
    dx, dw, db = _backward(
        dy, mean, invvar, x_or_y, w.shape, w, b, _LEAST_WEIGHT, False, memory_efficient, True
    )
    return [dx, dw, db, *(grad.to(torch.float32, copy=True).view(1, -1) for grad in (dw, db))]
