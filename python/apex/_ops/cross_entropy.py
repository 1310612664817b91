"""The cross entropy of each row of logits, with label smoothing."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from apex import _abi
from apex._ops._call import Call
from apex._ops._registry import define
from apex._ops._tensors import Operands, aligned, arithmetic_of, dense, has_work, in_kernel


def checked(logits: Tensor, labels: Tensor, smoothing: float) -> Operands:
    operands = Operands("cross entropy", "logits", logits)
    operands.present("labels", labels)
    if logits.dim() != 2 or logits.shape[1] == 0 or labels.shape != logits.shape[:1]:
        raise operands.error(
            f"logits has shape {list(logits.shape)} and labels {list(labels.shape)}. "
            "Reshape them to [rows, classes] and [rows]."
        )
    if labels.dtype is not torch.int64:
        raise operands.error(f"labels is {labels.dtype}. Use int64.")
    if not 0 <= smoothing <= 1:
        raise operands.error(f"smoothing is {smoothing:g}. Use a value from 0 to 1.")
    return operands


def _describe(call: Call, logits: Tensor, labels: Tensor, lse: Tensor, *settings: float) -> Any:
    arrays = call.array(aligned(logits)), call.address(dense(labels)), call.address(lse)
    return _abi.CrossEntropy(*logits.shape, *arrays, *settings)


def sorted_out(labels: Tensor, classes: int, ignored: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return a column for each row, the rows that do not count, and those past the last class."""
    columns = labels.clamp(0, classes - 1).unsqueeze(1)
    return columns, (labels < 0) | (labels == ignored), labels >= classes


@define("(Tensor logits, Tensor labels, float smoothing, int ignored) -> (Tensor, Tensor)")
def cross_entropy_forward(
    logits: Tensor, labels: Tensor, smoothing: float, ignored: int
) -> tuple[Tensor, Tensor]:
    """Return the losses, and the logarithm of each row's sum of exponentials."""
    checked(logits, labels, smoothing)
    arithmetic = arithmetic_of(logits.dtype)
    loss, lse = (logits.new_empty(labels.shape, dtype=arithmetic) for _ in range(2))
    if not has_work(logits):
        return loss, lse
    if in_kernel(logits):
        call = Call(logits.device)
        settings = _describe(call, logits, labels, lse, ignored, smoothing)
        call.run("apex_cross_entropy_forward", settings, loss.data_ptr())
        return loss, lse
    wide = logits.to(arithmetic)
    columns, uncounted, too_large = sorted_out(labels, logits.shape[1], ignored)
    lse.copy_(wide.logsumexp(1))
    loss.copy_(lse).sub_(wide.gather(1, columns).squeeze(1), alpha=1 - smoothing)
    if smoothing:
        loss.sub_(wide.mean(1), alpha=smoothing)
    return loss.masked_fill_(too_large, math.nan).masked_fill_(uncounted, 0), lse


@define(
    "(Tensor dloss, Tensor logits, Tensor lse, Tensor labels, float smoothing, int ignored)"
    " -> Tensor"
)
def cross_entropy_backward(
    dloss: Tensor, logits: Tensor, lse: Tensor, labels: Tensor, smoothing: float, ignored: int
) -> Tensor:
    operands = checked(logits, labels, smoothing)
    operands.floating("the loss's gradient", dloss, labels.shape)
    operands.floating("the log-sum-exp", lse, labels.shape)
    dx = logits.new_empty(logits.shape)
    if not has_work(logits):
        return dx
    arithmetic = arithmetic_of(logits.dtype)
    dloss, lse = dloss.to(arithmetic), lse.to(arithmetic)
    if in_kernel(logits):
        call = Call(logits.device)
        settings = _describe(call, logits, labels, aligned(lse), ignored, smoothing)
        arrays = call.address(aligned(dloss)), call.array(dx)
        call.run("apex_cross_entropy_backward", settings, *arrays)
        return dx
    columns, uncounted, too_large = sorted_out(labels, logits.shape[1], ignored)
    slopes = (logits.to(arithmetic) - lse.unsqueeze(1)).exp_()
    if smoothing:
        slopes.sub_(smoothing / logits.shape[1])
    slopes.scatter_add_(1, columns, (~too_large).to(arithmetic).mul_(smoothing - 1).unsqueeze(1))
    return dx.copy_(slopes.mul_(dloss.unsqueeze(1)).masked_fill_(uncounted.unsqueeze(1), 0))
