"""Cross entropy with label smoothing, without autograd.

A row with a negative label has no loss and no gradient. A label past the last class gives a loss
of NaN.
"""

from __future__ import annotations

from torch import Tensor

import apex
from apex._dispatch import cross_entropy as _layers

__version__ = apex.__version__


def forward(logits: Tensor, labels: Tensor, smoothing: float, half_to_float: bool) -> list[Tensor]:
    """Return each row's [loss, logsumexp]. The latter has the logits' dtype, or else is fp32."""
    loss, lse = _layers.forward.call(logits, labels, smoothing, -1)
    return [loss, lse if half_to_float else lse.to(logits.dtype)]


def backward(
    dloss: Tensor, logits: Tensor, lse: Tensor, labels: Tensor, smoothing: float
) -> Tensor:
    """Return the gradient of the logits."""
    return _layers.backward.call(dloss, logits, lse, labels, smoothing, -1)
