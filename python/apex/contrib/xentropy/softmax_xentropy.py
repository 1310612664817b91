from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.autograd.function import once_differentiable

from apex._dispatch import Layer, RoutedFunction
from apex._dispatch import cross_entropy as _layers
from apex._exporting import exportable, is_exporting


def _formula(logits: Tensor, labels: Tensor, smoothing: float, ignored: int) -> Tensor:
    return _layers.formula(logits, labels, smoothing, ignored)[0]


def _run(*arguments: Any) -> Tensor:
    if is_exporting():
        return _formula(*arguments)
    return _Unrouted.apply(*arguments)


_loss = Layer(_layers.NAME, _run, _layers.axes, _formula)


class SoftmaxCrossEntropyLoss(RoutedFunction):
    """Each row's cross entropy in fp32, keeping no probabilities for the backward.

    Rows labelled `padding_idx`, **by default 0**, or with a negative number have no loss and no
    gradient. `half_to_float` has no effect, since the loss and the saved sums are never 16-bit.
    """

    @staticmethod
    def _function(
        logits: Tensor,
        labels: Tensor,
        smoothing: float = 0.0,
        padding_idx: int | None = 0,
        half_to_float: bool = False,
    ) -> Tensor:
        return _loss.call(logits, labels, smoothing, -1 if padding_idx is None else padding_idx)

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
        loss, lse = _layers.forward.call(logits, labels, *ctx.settings)
        ctx.save_for_backward(logits, lse, labels)
        return exportable(loss, _formula, logits, labels, *ctx.settings)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        logits, lse, labels = ctx.saved_tensors
        grad = _layers.backward.call(grad_loss, logits, lse, labels, *ctx.settings)
        return grad, None, None, None, None


class _Unrouted(SoftmaxCrossEntropyLoss):
    """For the calls that have been brought down to plain tensors."""

    _function = None  # type: ignore[assignment]
