"""The sigmoid focal loss of dense detectors, from class numbers instead of one-hot targets."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex._dispatch import RoutedFunction
from apex._dispatch import contrib as _layers
from apex._ops.focal_loss import backward, save

__all__ = ["FocalLoss", "focal_loss"]


def _divisor(number: Tensor | float, logits: Tensor) -> Tensor:
    if isinstance(number, Tensor):
        return number.detach()
    dtype = torch.promote_types(logits.dtype, torch.float32)
    return torch.full((), number, dtype=dtype, device=logits.device)


def focal_loss(
    cls_output: Tensor,
    cls_targets_at_level: Tensor,
    num_positive_sum: Tensor | float,
    num_real_classes: int,
    alpha: float,
    gamma: float,
    label_smoothing: float = 0.0,
) -> Tensor:
    """Return the sum of the losses of the logits [..., classes], divided by `num_positive_sum`.

    A target is an anchor's class, -1 for background, or -2 to leave the anchor out. Classes from
    `num_real_classes` on are padding.
    """
    tensors = cls_output, cls_targets_at_level, _divisor(num_positive_sum, cls_output)
    return _layers.focal_loss.call(*tensors, num_real_classes, alpha, gamma, label_smoothing)


class FocalLoss(RoutedFunction):
    """`focal_loss` as an autograd class."""

    _function = staticmethod(focal_loss)

    @staticmethod
    def forward(
        ctx: Any,
        cls_output: Tensor,
        cls_targets_at_level: Tensor,
        num_positive_sum: Tensor | float,
        num_real_classes: int,
        alpha: float,
        gamma: float,
        label_smoothing: float = 0.0,
    ) -> Tensor:
        tensors = cls_output, cls_targets_at_level, _divisor(num_positive_sum, cls_output)
        inputs = *tensors, num_real_classes, alpha, gamma, label_smoothing
        save(ctx, inputs)
        return _layers.focal_loss.call(*inputs)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return backward(ctx, grad_output)
