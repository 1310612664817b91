"""The scaled softmax over the last axis: plain, masked, causal, or both."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from apex import _abi
from apex._ops._call import Call
from apex._ops._registry import define
from apex._ops._tensors import Operands, aligned, arithmetic_of, has_work, in_kernel


def _checked(name: str, x: Tensor, causal: bool) -> Operands:
    operands = Operands("scaled softmax", name, x)
    if x.dim() == 0:
        raise operands.error("the input is a scalar. Give it at least one axis.")
    if causal and (x.dim() < 2 or x.shape[-1] != x.shape[-2]):
        raise RuntimeError(
            f"causal softmax: the input has shape {list(x.shape)}, but its last two sizes must be "
            "equal. Use the masked softmax instead."
        )
    return operands


def _check_mask(operands: Operands, x: Tensor, mask: Tensor) -> None:
    operands.present("the mask", mask)
    if mask.dtype not in (torch.bool, torch.uint8):
        raise operands.error(
            f"the mask is {mask.dtype}. Use bool or uint8, true where a position is hidden."
        )
    if not (
        x.dim() == mask.dim() == 4
        and mask.shape[3] == x.shape[3]
        and all(own in (1, size) for own, size in zip(mask.shape, x.shape))
    ):
        raise operands.error(
            f"the input has shape {list(x.shape)} and the mask {list(mask.shape)}. Both must be "
            "[batch, heads, queries, keys], though the mask may have 1 for any of the first three."
        )


def check(x: Tensor, mask: Tensor | None, causal: bool) -> None:
    operands = _checked("the input", x, causal)
    if mask is not None:
        _check_mask(operands, x, mask)


def in_torch(x: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    """The formula, in the arithmetic's dtype. Exporters can trace it."""
    scores = x.to(arithmetic_of(x.dtype)) * scale
    hidden = None if mask is None else mask.bool()
    if causal:
        steps = torch.arange(x.shape[-1], device=x.device)
        later = steps > steps[:, None]
        hidden = later if hidden is None else hidden | later
    if hidden is None:
        return scores.softmax(-1)
    # A wholly hidden row gets finite scores, so that no NaN reaches a gradient.
    scores = scores.masked_fill(hidden, -math.inf).masked_fill(hidden.all(-1, True), 0)
    return scores.softmax(-1).masked_fill(hidden, 0)


@define("(Tensor x, Tensor? mask, float scale, bool causal) -> Tensor")
def softmax_forward(x: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    check(x, mask, causal)
    y = x.new_empty(x.shape)
    if not has_work(x):
        return y
    if not in_kernel(x):
        return y.copy_(in_torch(x, mask, scale, causal))

    call = Call(x.device)
    settings = _abi.Softmax(x.numel() // x.shape[-1], x.shape[-1], scale, causal)
    if mask is not None:
        # An expanded mask is copied, if at all, in its small form.
        for axis in range(3):
            if mask.stride(axis) == 0:
                mask = mask.narrow(axis, 0, 1)
        mask = aligned(mask)
        settings.mask, settings.heads, settings.queries = mask.data_ptr(), x.shape[1], x.shape[2]
        settings.mask_strides = tuple(0 if mask.shape[a] == 1 else mask.stride(a) for a in range(3))
    call.run("apex_softmax_forward", settings, call.array(aligned(x)), call.array(y))
    return y


@define("(Tensor dy, Tensor y, float scale, bool causal) -> Tensor")
def softmax_backward(dy: Tensor, y: Tensor, scale: float, causal: bool) -> Tensor:
    _checked("the output", y, causal).floating("the output's gradient", dy, y.shape)
    dx = y.new_empty(y.shape)
    if not has_work(y):
        return dx
    if not in_kernel(y) or dy.dtype is not y.dtype:
        wide = y.to(arithmetic_of(y.dtype))
        terms = (wide * dy).tril_() if causal else wide * dy
        dx.copy_(terms.addcmul_(wide, terms.sum(-1, True), value=-1).mul_(scale))
        return dx.tril_() if causal else dx
    call = Call(y.device)
    settings = _abi.Softmax(y.numel() // y.shape[-1], y.shape[-1], scale, causal)
    call.run("apex_softmax_backward", settings, *map(call.array, (aligned(dy), aligned(y), dx)))
    return dx
