"""A head and its cross entropy: the checks, the axes and the formula.

Each function takes x, weight, bias and target, and then the fields of `Settings`.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apex._dispatch import Axes, cross_entropy, leading
from apex._ops._autocast import without_autocast
from apex._ops._tensors import Operands, arithmetic_of

NAME = "linear_cross_entropy"


class Settings(NamedTuple):
    ignored: int
    smoothing: float
    softcap: float | None
    z_loss: float
    # Autocast's, to which the operands of the products are cast.
    dtype: torch.dtype | None
    chunk_size: int | None


def checked(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, cast: torch.dtype | None
) -> torch.dtype:
    """Return the dtype of the products."""
    operands = Operands(NAME, "x", x)
    operands.floating("weight", weight)
    operands.ranked("weight", weight, "classes", "width")
    if x.dim() == 0 or x.shape[-1] != weight.shape[1] or weight.shape[0] == 0:
        raise operands.error(
            f"x has shape {list(x.shape)} and weight {list(weight.shape)}. They must be "
            "[..., width] and [classes, width], with at least one class."
        )
    operands.integral("target", target, x.shape[:-1])
    if bias is not None:
        operands.floating("bias", bias, weight.shape[:1])
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and _cast(tensor, cast) is not _cast(x, cast):
            raise operands.error(
                f"x is {x.dtype}, but {name} is {tensor.dtype}. Cast them to one dtype."
            )
    return _cast(x, cast)


def _cast(tensor: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    return tensor.dtype if dtype is None or tensor.dtype is torch.float64 else dtype


def labels_of(target: Tensor, classes: int, ignored: int) -> Tensor:
    """Return a flat target in which an ignored row has -1, and one out of range has `classes`."""
    labels = target.reshape(-1).long()
    outside = (labels < 0) | (labels > classes)
    return labels.masked_fill(outside, classes).masked_fill(labels == ignored, -1)


def row_axes(x: Tensor, *_: Any) -> Axes:
    rows = leading(x.dim() - 1)
    return Axes({0: rows, 3: rows}, [rows])


def sum_axes(x: Tensor, *_: Any) -> Axes:
    return Axes(row_axes(x).inputs, [(), ()])


def formula(x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, *rest: Any) -> Tensor:
    """Return each row's loss, from the whole logits."""
    settings = Settings(*rest)
    dtype = checked(x, weight, bias, target, settings.dtype)
    labels = labels_of(target, weight.shape[0], settings.ignored)
    rows = x.reshape(labels.shape[0], x.shape[-1])
    with without_autocast(x):
        logits = torch.nn.functional.linear(
            rows.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        ).to(arithmetic_of(dtype))
    if settings.softcap is not None:
        logits = (logits / settings.softcap).tanh() * settings.softcap
    loss = cross_entropy.formula(logits, labels, settings.smoothing, -1)[0]
    if settings.z_loss:
        loss = loss + settings.z_loss * logits.logsumexp(1).masked_fill(labels < 0, 0).square()
    return (loss * poison(labels, weight.shape[0], loss.dtype)).reshape(target.shape)


def poison(labels: Tensor, classes: int, dtype: torch.dtype) -> Tensor:
    """Return a factor for each row that spoils the gradient where the label is out of range."""
    return torch.ones_like(labels, dtype=dtype).masked_fill(labels == classes, math.nan)
