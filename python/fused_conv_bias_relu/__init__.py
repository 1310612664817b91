"""The passes of apex.contrib.conv_bias_relu, without autograd or autocast.

Each takes a list of tensors, the padding and the stride. db is [1, K, 1, 1], in fp32 or fp64.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Callable

import torch
from torch import Tensor

from apex._ops import channels
from apex._ops._autocast import without_autocast
from apex._ops._tensors import Operands
from apex.contrib import conv_bias_relu
from apex.contrib.conv_bias_relu._epilogue import per_channel

_NAME = "fused_conv_bias_relu"


def _listed(inputs: Sequence[Tensor], names: str) -> Sequence[Tensor]:
    if isinstance(inputs, Tensor) or len(inputs) != len(names.split()):
        raise TypeError(f"{_NAME}: the first argument must be the list [{names}].")
    operands = Operands(_NAME, "x", inputs[0])
    for name, tensor in zip(names.split(", "), inputs):
        operands.present(name, tensor)
    return inputs


@torch.no_grad()
def _forward(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], padding: int, stride: int
) -> Tensor:
    with without_autocast(inputs[0]):
        return function(*inputs, padding, stride)


@torch.no_grad()
def _backward(
    x: Tensor,
    w: Tensor,
    scale: Tensor | None,
    y: Tensor | None,
    dy: Tensor,
    padding: int,
    stride: int,
) -> list[Tensor]:
    operands = Operands(_NAME, "x", x)
    operands.ranked("x", x, *"NCHW")
    operands.ranked("w", w, *"KCRS")
    sides = [(n + 2 * padding - k) // stride + 1 for n, k in zip(x.shape[2:], w.shape[2:])]
    for name, tensor in (("y", y), ("dy", dy)):
        if tensor is not None:
            operands.floating(name, tensor, (len(x), len(w), *sides))
    dy, scale = dy.to(x.dtype), None if scale is None else per_channel(_NAME, "scale", scale, dy)
    sums, *gated = channels.gated(dy, y, scale=scale, copies=0 if y is None else 1)
    geometry = [stride] * 2, [padding] * 2, [1, 1], False, [0, 0], 1
    with without_autocast(x):
        dx, dw, _ = torch.ops.aten.convolution_backward.default(
            gated[0] if gated else dy, x, w, None, *geometry, [True, True, False]
        )
    return [dx, dw, sums[0].view(1, -1, 1, 1)]


def forward(inputs: Sequence[Tensor], padding: int, stride: int) -> list[Tensor]:
    """Return [relu(conv + b)]."""
    return [_forward(conv_bias_relu.ConvBiasReLU, _listed(inputs, "x, w, b"), padding, stride)]


def forward_no_relu(inputs: Sequence[Tensor], padding: int, stride: int) -> list[Tensor]:
    """Return [conv + b]."""
    return [_forward(conv_bias_relu.ConvBias, _listed(inputs, "x, w, b"), padding, stride)]


def forward_mask(inputs: Sequence[Tensor], padding: int, stride: int) -> list[Tensor]:
    """Return [relu(conv + b)], but 0 where the mask is. `backward` is its backward too."""
    inputs = _listed(inputs, "x, w, b, mask")
    return [_forward(conv_bias_relu.ConvBiasMaskReLU, inputs, padding, stride)]


def forward_cscale_cbias_relu(inputs: Sequence[Tensor], padding: int, stride: int) -> Tensor:
    """Return relu(conv * scale + b), and not in a list."""
    inputs = _listed(inputs, "x, w, scale, b")
    return _forward(conv_bias_relu.ConvFrozenScaleBiasReLU, inputs, padding, stride)


def backward(inputs: Sequence[Tensor], padding: int, stride: int) -> list[Tensor]:
    """Return [dx, dw, db]."""
    x, w, y, dy = _listed(inputs, "x, w, y, dy")
    return _backward(x, w, None, y, dy, padding, stride)


def backward_no_relu(inputs: Sequence[Tensor], padding: int, stride: int) -> list[Tensor]:
    """Return [dx, dw, db]."""
    x, w, dy = _listed(inputs, "x, w, dy")
    return _backward(x, w, None, None, dy, padding, stride)


def backward_cscale_cbias_relu(inputs: Sequence[Tensor], padding: int, stride: int) -> list[Tensor]:
    """Return [dx, dw]."""
    x, w, scale, y, dy = _listed(inputs, "x, w, scale, y, dy")
    return _backward(x, w, scale, y, dy, padding, stride)[:2]
