"""The layers and functions that are known to treat all channels alike.

Axes count from the end, since a graph does not say how many a tensor has. For that reason
BatchNorm1d is not here: its channels are the last axis or the one before.
"""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.nn import functional as F

from apex.normalization import FusedLayerNorm, FusedRMSNorm


class Side(NamedTuple):
    """A layer's input or output channels."""

    axis: int
    size: int
    # The layer's tensors that have an entry for each channel, and along which of their axes.
    tensors: dict[str, int]


_PRODUCTS = {nn.Linear: -1, nn.Conv1d: -2, nn.Conv2d: -3, nn.Conv3d: -4}
_BATCH_NORMS = {nn.BatchNorm2d: -3, nn.BatchNorm3d: -4}
_LAYER_NORMS = nn.LayerNorm, getattr(nn, "RMSNorm", None), FusedLayerNorm, FusedRMSNorm
_PER_CHANNEL = {"weight": 0, "bias": 0}


def sides(layer: Any) -> tuple[Side | None, Side] | None:
    """Return a layer's input and output. They are one object if it keeps the channels apart."""
    kind = type(layer)
    if kind in _PRODUCTS:
        axis, groups = _PRODUCTS[kind], getattr(layer, "groups", 1)
        outputs, inputs = layer.weight.shape[:2]
        output = Side(axis, outputs, _PER_CHANNEL)
        if groups == 1:
            return Side(axis, inputs, {"weight": 1}), output
        return (output, output) if inputs == 1 and outputs == groups else None
    if kind is nn.Embedding and not layer.sparse:
        return None, Side(-1, layer.weight.size(1), {"weight": 1})
    if kind in _BATCH_NORMS:
        tensors = {**_PER_CHANNEL, "running_mean": 0, "running_var": 0}
        side = Side(_BATCH_NORMS[kind], layer.num_features, tensors)
    elif kind in _LAYER_NORMS and len(layer.normalized_shape) == 1:
        side = Side(-1, layer.normalized_shape[0], _PER_CHANNEL)
    else:
        return None
    return side, side


def _named(owner: Any, names: str) -> list[Any]:
    return [getattr(owner, name) for name in names.split()]


_METHODS = "add add_ sub sub_ mul mul_ div div_ neg relu relu_ sigmoid tanh clone contiguous"
_ELEMENTWISE = [
    *_named(nn, "Identity Dropout ReLU ReLU6 LeakyReLU ELU SELU GELU SiLU Mish Sigmoid Tanh"),
    *_named(nn, "Hardswish Hardsigmoid Hardtanh Softplus"),
    *_named(F, "dropout relu relu6 leaky_relu elu selu gelu silu mish sigmoid tanh"),
    *_named(F, "hardswish hardsigmoid hardtanh softplus"),
    *_named(torch, "add sub mul div neg relu sigmoid tanh"),
    *_named(operator, "add sub mul truediv neg"),
    *_METHODS.split(),
]
# How many of the last axes each operation mixes.
_MIXED_AXES = dict.fromkeys(_ELEMENTWISE, 0) | {
    pool: n
    for n in (1, 2, 3)
    for pool in (
        *_named(nn, f"MaxPool{n}d AvgPool{n}d AdaptiveMaxPool{n}d AdaptiveAvgPool{n}d"),
        *_named(F, f"max_pool{n}d avg_pool{n}d adaptive_max_pool{n}d adaptive_avg_pool{n}d"),
    )
}


def keeps_channels(operation: Any, axis: int) -> bool:
    """Take a layer's class, a function, or the name of a method."""
    return operation in _MIXED_AXES and axis < -_MIXED_AXES[operation]


def reads_no_values(node: fx.Node) -> bool:
    if node.op == "call_method":
        return node.target in ("size", "dim", "numel")
    return node.target is getattr and node.args[1] in ("shape", "ndim", "dtype", "device")
