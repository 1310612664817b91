"""The sigmoid focal loss, summed over a matrix of logits."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from apex import _abi
from apex._ops._call import Call
from apex._ops._registry import define, ops
from apex._ops._tensors import Operands, arithmetic_of, dense, has_work, kernel_dtype

_PARAMETERS = (
    "Tensor logits, Tensor targets, Tensor divisor, SymInt classes, float alpha, float gamma,"
    " float smoothing"
)


def checked(
    logits: Tensor,
    targets: Tensor,
    divisor: Tensor,
    classes: int,
    alpha: float,
    gamma: float,
    smoothing: float,
) -> Operands:
    operands = Operands("focal_loss", "cls_output", logits)
    if logits.dim() == 0:
        raise operands.error("cls_output needs a last dimension, of classes.")
    operands.integral("cls_targets_at_level", targets, logits.shape[:-1])
    operands.present("num_positive_sum", divisor)
    if divisor.numel() != 1:
        raise operands.error(
            f"num_positive_sum has shape {list(divisor.shape)}, but must have one element. "
            "Sum it first."
        )
    if not 0 <= classes <= logits.shape[-1]:
        raise operands.error(
            f"num_real_classes is {classes}, but must be from 0 to cls_output's last size, "
            f"{logits.shape[-1]}."
        )
    if not (0 <= alpha <= 1 and 0 <= smoothing <= 1 and gamma >= 0):
        raise operands.error(
            "alpha and label_smoothing must be from 0 to 1, and gamma at least 0, but they are "
            f"{alpha:g}, {smoothing:g} and {gamma:g}."
        )
    return operands


def _describe(
    call: Call, logits: Tensor, targets: Tensor, divisor: Tensor, classes: int, *settings: float
) -> Any:
    return _abi.FocalLoss(
        *(targets.numel(), logits.shape[-1], classes),
        call.array(dense(logits, kernel_dtype(logits, logits.dtype))),
        call.address(dense(targets, torch.int64)),
        call.address(dense(divisor, arithmetic_of(logits.dtype))),
        *settings,
    )


def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor | None = None) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.settings = inputs[3:]


@once_differentiable
def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grad_logits = ops.focal_loss_backward.default(grad, *ctx.saved_tensors, *ctx.settings)
    return grad_logits, None, None, None, None, None, None


@define(f"({_PARAMETERS}) -> Tensor", save, backward)
def focal_loss(logits: Tensor, *rest: Any) -> Tensor:
    checked(logits, *rest)
    loss = logits.new_empty((), dtype=arithmetic_of(logits.dtype))
    if not has_work(logits):
        return loss.zero_()
    call = Call(logits.device)
    call.run("apex_focal_loss_forward", _describe(call, logits, *rest), loss.data_ptr())
    return loss


@define(f"(Tensor dloss, {_PARAMETERS}) -> Tensor")
def focal_loss_backward(dloss: Tensor, logits: Tensor, *rest: Any) -> Tensor:
    checked(logits, *rest).floating("the loss's gradient", dloss, ())
    if not has_work(logits):
        return logits.new_empty(logits.shape)
    call = Call(logits.device)
    result = logits.new_empty(logits.shape, dtype=kernel_dtype(logits, logits.dtype))
    arrays = call.address(dense(dloss, arithmetic_of(logits.dtype))), call.array(result)
    call.run("apex_focal_loss_backward", _describe(call, logits, *rest), *arrays)
    return result.to(logits.dtype)
