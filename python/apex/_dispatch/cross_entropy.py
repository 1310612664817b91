"""The two passes of cross entropy, without autograd."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from apex._dispatch import Axes, Layer
from apex._ops import ops
from apex._ops._tensors import arithmetic_of
from apex._ops.cross_entropy import checked, sorted_out

NAME, _ROWS = "cross entropy", (0,)


def axes(*_: Any) -> Axes:
    return Axes({0: _ROWS, 1: _ROWS}, [_ROWS, _ROWS])


def formula(
    logits: Tensor, labels: Tensor, smoothing: float, ignored: int
) -> tuple[Tensor, Tensor]:
    checked(logits, labels, smoothing)
    columns, uncounted, too_large = sorted_out(labels, logits.shape[1], ignored)
    wide = logits.to(arithmetic_of(logits.dtype))
    # A row that does not count may hold anything, and no NaN may reach its gradient.
    counted = wide.masked_fill(uncounted.unsqueeze(1), 0)
    loss = counted.logsumexp(1) - (1 - smoothing) * counted.gather(1, columns).squeeze(1)
    if smoothing:
        loss = loss - smoothing * counted.mean(1)
    return loss.masked_fill(too_large, math.nan).masked_fill(uncounted, 0), wide.detach().logsumexp(
        1
    )


def _backward_axes(*_: Any) -> Axes:
    return Axes({1: _ROWS, 0: _ROWS, 2: _ROWS, 3: _ROWS}, [_ROWS])


forward = Layer(NAME, ops.cross_entropy_forward.default, axes, formula, differentiable=False)
backward = Layer(
    f"{NAME}'s backward", ops.cross_entropy_backward.default, _backward_axes, differentiable=False
)
