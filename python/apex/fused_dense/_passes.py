"""The passes of the dense layers, without autocast or autograd."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex.mlp._layers import NONE, gradients, outputs_of


def dense(x: Tensor, weight: Tensor, biases: list[Tensor]) -> Tensor:
    return outputs_of(x, [weight], biases, NONE)[0]


def dense_gradients(dy: Tensor, x: Tensor, weight: Tensor, wanted: Sequence[bool]) -> list[Any]:
    """Return whichever of dx, dw and db are wanted, and None for the others."""
    return gradients(dy, x, [weight], [], NONE, wanted)


def gelu(x: Tensor) -> Tensor:
    return torch.nn.functional.gelu(x, approximate="tanh")


def dense_gelu_dense_gradients(
    x: Tensor,
    gelu_in: Tensor,
    gelu_out: Tensor,
    w1: Tensor,
    w2: Tensor,
    dy: Tensor,
    wanted: Sequence[bool],
) -> list[Any]:
    """Return whichever of dx, dw1, db1, dw2 and db2 are wanted, and None for the others."""
    hidden, *second = dense_gradients(dy, gelu_out, w2, [any(wanted[:3]), *wanted[3:]])
    if hidden is None:
        return [None, None, None, *second]
    hidden = torch.ops.aten.gelu_backward(hidden, gelu_in, approximate="tanh")
    return [*dense_gradients(hidden, x, w1, wanted[:3]), *second]
