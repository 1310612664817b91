"""The scaled softmax, and its two passes without autograd."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from apex._dispatch import Axes, Layer, leading
from apex._ops import ops
from apex._ops.softmax import check, in_torch


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
        y = ops.softmax_forward.default(x, mask, scale, causal)
        ctx.save_for_backward(y)
        ctx.scale, ctx.causal = scale, causal
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (y,) = ctx.saved_tensors
        return ops.softmax_backward.default(dy, y, ctx.scale, ctx.causal), None, None, None


def _run(x: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    return _Softmax.apply(x, mask, scale, causal)


def _formula(x: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    check(x, mask, causal)
    return in_torch(x, mask, scale, causal).to(x.dtype)


def later_keys(scores: Tensor, start: int) -> Tensor:
    """Return what is hidden from the queries, the first of which sees the keys 0 to `start`."""
    return scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(start + 1)


def axes_of_scores(x: Tensor, mask: Tensor | None, causal: bool, on_shard: Any) -> Axes:
    rows = leading(x.dim() - 1)
    inputs = {0: rows}
    if mask is not None:
        own = range(x.dim() - mask.dim(), x.dim() - 1)
        inputs[1] = tuple(at if at >= 0 and n != 1 else None for at, n in zip(own, mask.shape))
    return Axes(inputs, [rows], x.dim() - 2 if causal else None, on_shard)


def _on_shard(
    layer: Layer, start: int, x: Tensor, mask: Tensor | None, scale: float, causal: bool
) -> Tensor:
    """The causal kernel's diagonal starts in the corner, so some of the queries take a mask."""
    queries, keys = x.shape[-2:] if causal else (0, 0)
    if queries == keys:
        return layer.call(x, mask, scale, causal)
    later = later_keys(x, start)[None, None]
    if mask is not None:
        return layer.call(x, mask.bool() | later, scale, False)
    scores = x.reshape(math.prod(x.shape[:-2]), 1, queries, keys)
    return layer.call(scores, later, scale, False).view(x.shape)


def _axes(x: Tensor, mask: Tensor | None, _: float, causal: bool) -> Axes:
    check(x, mask, causal)
    return axes_of_scores(x, mask, causal, partial(_on_shard, softmax))


def _forward_axes(x: Tensor, mask: Tensor | None, _: float, causal: bool) -> Axes:
    check(x, mask, causal)
    return axes_of_scores(x, mask, causal, partial(_on_shard, forward))


def _backward_on_shard(start: int, dy: Tensor, y: Tensor, scale: float, causal: bool) -> Tensor:
    if causal and y.shape[-2] != y.shape[-1]:
        return backward.call(dy.tril(start), y.tril(start), scale, False)
    return backward.call(dy, y, scale, causal)


def _backward_axes(_: Tensor, y: Tensor, __: float, causal: bool) -> Axes:
    check(y, None, causal)
    rows = leading(y.dim() - 1)
    return Axes({1: rows, 0: rows}, [rows], y.dim() - 2 if causal else None, _backward_on_shard)


_NAME = "scaled softmax"
softmax = Layer(_NAME, _run, _axes, _formula)
forward = Layer(_NAME, ops.softmax_forward.default, _forward_axes, _formula, differentiable=False)
backward = Layer(
    f"{_NAME}'s backward", ops.softmax_backward.default, _backward_axes, differentiable=False
)
