"""What follows a convolution, in one pass each way: scale, bias, residual, mask and ReLU."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex._ops import channels
from apex._ops._tensors import Operands, is_batched
from apex.mlp._layers import needs_plain_torch


class _Epilogue(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        z: Tensor | None,
        bias: Tensor,
        scale: Tensor | None,
        z_scale: Tensor | None,
        mask: Tensor | None,
        relu: bool,
    ) -> Tensor:
        y = channels.affine(x, None, scale, bias, z, z_scale, mask, relu)
        ctx.save_for_backward(y if relu else None, scale, z_scale)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        y, scale, z_scale = ctx.saved_tensors
        _, needs_dz, needs_dbias = ctx.needs_input_grad[:3]
        copies = 2 if needs_dz else int(y is not None or scale is not None)
        is_plain = torch.is_grad_enabled() or is_batched(dy)
        gated = channels.plain_gated if is_plain else channels.gated
        sums, *scaled = gated(dy, y, None, None, scale, z_scale, copies)
        dx, dz = scaled[0] if scaled else dy, scaled[1] if needs_dz else None
        return dx, dz, sums[0] if needs_dbias else None, None, None, None, None


def per_channel(op: str, name: str, vector: Tensor, x: Tensor) -> Tensor:
    """Return [1, K, 1, 1] or [K] as the latter, where K is the channels of the convolution x."""
    operands = Operands(op, "the convolution", x)
    operands.ranked("the convolution", x, *"NKHW")
    operands.floating(name, vector)
    if vector.shape != x.shape[1:2]:
        operands.shaped(name, vector, (1, x.shape[1], 1, 1))
    return vector.reshape(-1)


def check_mask(op: str, mask: Tensor, x: Tensor) -> None:
    operands = Operands(op, "the convolution", x)
    operands.present("mask", mask)
    operands.shaped("mask", mask, x.shape)


def epilogue(
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor,
    z: Tensor | None = None,
    z_scale: Tensor | None = None,
    mask: Tensor | None = None,
    relu: bool = True,
) -> Tensor:
    """Return relu(x * scale + bias + z * z_scale). Scales are constants. A mask needs the ReLU."""
    scale, z_scale = (None if by is None else by.detach() for by in (scale, z_scale))
    if needs_plain_torch(x):
        return channels.plain_affine(x, None, scale, bias, z, z_scale, mask, relu)
    return _Epilogue.apply(x, z, bias, scale, z_scale, mask, relu)
