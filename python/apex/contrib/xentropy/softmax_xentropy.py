from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from apex._ops import ops


class SoftmaxCrossEntropyLoss(torch.autograd.Function):
    """Each row's cross entropy in fp32, keeping no probabilities for the backward.

    Rows labelled `padding_idx`, **by default 0**, or with a negative number have no loss and no
    gradient. `half_to_float` has no effect, since the loss and the saved sums are never 16-bit.
    """

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        labels: Tensor,
        smoothing: float = 0.0,
        padding_idx: int | None = 0,
        half_to_float: bool = False,
    ) -> Tensor:
        ctx.settings = smoothing, -1 if padding_idx is None else padding_idx
        loss, lse = ops.cross_entropy_forward.default(logits, labels, *ctx.settings)
        ctx.save_for_backward(logits, lse, labels)
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        logits, lse, labels = ctx.saved_tensors
        grad = ops.cross_entropy_backward.default(grad_loss, logits, lse, labels, *ctx.settings)
        return grad, None, None, None, None
