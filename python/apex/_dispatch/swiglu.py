"""The two passes of SwiGLU, which are one operator."""

from __future__ import annotations

import torch
from torch import Tensor

from apex._dispatch import Axes, Layer, leading
from apex._ops import ops
from apex._ops._tensors import arithmetic_of
from apex._ops.swiglu import check


def _axes(x: Tensor, *_: Tensor | None) -> Axes:
    rows = leading(x.dim() - 1)
    return Axes({0: rows, 2: rows}, [rows])


def _formula(x: Tensor, bias: Tensor | None, dy: Tensor | None) -> Tensor:
    check(x, bias, dy)
    wide = x.to(arithmetic_of(x.dtype))
    a, b = (wide if bias is None else wide + bias.flatten()).chunk(2, -1)
    gate = a.sigmoid()
    if dy is None:
        return (a * gate * b).to(x.dtype)
    return torch.cat([dy * b * gate * (1 + a * (1 - gate)), dy * a * gate], -1).to(x.dtype)


either_pass = Layer("fused_bias_swiglu", ops.swiglu.default, _axes, _formula, differentiable=False)
