"""LayerNorm and RMSNorm, and their two passes without autograd."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from apex._dispatch import Axes, Layer, leading
from apex._ops import operator, ops
from apex._ops.norm import in_torch

Shape = Sequence[int]


def axes(x: Tensor, shape: Shape, *_: Any) -> Axes:
    rows = leading(x.dim() - len(shape))
    return Axes({0: rows}, [rows])


def _forward_formula(x: Tensor, *rest: Any) -> list[Tensor]:
    y, *statistics = in_torch(x, *rest[:5])
    return [y.to(rest[5] or x.dtype), *statistics]


def _formula(*arguments: Any) -> Tensor:
    return _forward_formula(*arguments)[0]


def _forward_on_shard(_: int, x: Tensor, shape: Shape, *rest: Any) -> list[Tensor]:
    """A DTensor's statistics keep its leading axes, since no placement describes them flat."""
    y, *statistics = forward.call(x, shape, *rest)
    return [y, *[each.view(x.shape[: -len(shape)]) for each in statistics]]


def _forward_axes(x: Tensor, shape: Shape, *_: Any) -> Axes:
    rows = leading(x.dim() - len(shape))
    return Axes({0: rows}, [rows] * 3, on_shard=_forward_on_shard)


def _backward_on_shard(_: int, dy: Tensor, mean: Any, invvar: Tensor, *rest: Any) -> list[Tensor]:
    return backward.call(dy, None if mean is None else mean.flatten(), invvar.flatten(), *rest)


def _backward_axes(dy: Tensor, mean: Any, invvar: Tensor, x: Tensor, shape: Shape, *_: Any) -> Axes:
    rows = leading(x.dim() - len(shape))
    return Axes({3: rows, 0: rows, 1: rows, 2: rows}, [rows, (), ()], on_shard=_backward_on_shard)


_NAME = "fused norm"
_PASS = {"differentiable": False, "nests": False, "folds": False}
norm = Layer(_NAME, operator("norm"), axes, _formula)
forward = Layer(_NAME, ops.norm_forward.default, _forward_axes, _forward_formula, **_PASS)
backward = Layer(f"{_NAME}'s backward", ops.norm_backward.default, _backward_axes, None, **_PASS)
