"""A chain of dense layers, as apex.mlp, apex.fused_dense and their extension modules call it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from apex._compat import get_autocast_dtype, is_autocast_enabled, is_compiling
from apex._dispatch import Axes, Layer, is_ordinary, is_special, is_wrapped, leading
from apex._ops import operator, ops
from apex._ops.mlp import NONE, RELU, check_activation

# An activation's number is its place here.
ACTIVATIONS = ("none", "relu", "sigmoid")

_mlp = operator("mlp")


def split(bias: int, tensors: Sequence[Tensor]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """Return the input, the weights and the biases."""
    layers, spare = divmod(len(tensors) - 1, 2 if bias else 1)
    if layers < 1 or spare:
        rest = "one or more weights, then as many biases" if bias else "one or more weights"
        raise ValueError(f"Expected the input, then {rest}, but got {len(tensors)} tensors.")
    return tensors[0], list(tensors[1 : 1 + layers]), list(tensors[1 + layers :])


def listed(bias: Tensor | None) -> list[Tensor]:
    return [] if bias is None else [bias]


def autocast(input: Tensor, *lists: list[Tensor]) -> tuple[Any, ...]:
    """Cast the arguments as autocast would for a Linear on the input's device."""
    device = "cuda" if input.is_cuda else "cpu"
    if input.is_meta or not is_autocast_enabled(device):
        return input, *lists
    dtype = get_autocast_dtype(device)

    def cast(t: Tensor) -> Tensor:
        return t.to(dtype) if t.is_floating_point() and t.dtype != torch.float64 else t

    return cast(input), *([cast(t) for t in tensors] for tensors in lists)


def needs_plain_torch(input: Tensor) -> bool:
    """Exporters, transforms and sharded weights know only torch's operators."""
    return is_compiling() or torch._C._is_tracing() or is_special(input)


def _run_flat(input: Tensor, bias: bool, activation: int, *parameters: Tensor) -> Tensor:
    return run(*split(bias, (input, *parameters)), activation)


def _axes(input: Tensor, *_: Any) -> Axes:
    rows = leading(input.dim() - 1)
    return Axes({0: rows}, [rows])


_by_rows = Layer("dense layer", _run_flat, _axes, _run_flat)


def _is_whole(parameter: Any) -> bool:
    return not is_wrapped(parameter) or all(p.is_replicate() for p in parameter.placements)


def run(input: Tensor, weights: list[Tensor], biases: list[Tensor], activation: int) -> Tensor:
    """Return the last layer's output, with autocast and autograd."""
    if not needs_plain_torch(input):
        return _mlp(*autocast(input, weights, biases), activation)
    if is_wrapped(input) and all(_is_whole(each) for each in (*weights, *biases)):
        return _by_rows.call(input, bool(biases), activation, *weights, *biases)
    check_activation(activation)
    for layer, weight in enumerate(weights):
        input = functional.linear(input, weight, biases[layer] if biases else None)
        if activation != NONE:
            input = input.relu() if activation == RELU else input.sigmoid()
    return input


def wanted_of(ctx: Any, *args: object) -> list[bool]:
    """In an autograd class's forward, return which of its arguments need a gradient."""
    if is_compiling():
        # PyTorch 2.5's compiler denies it for the result of another autograd class.
        return [isinstance(arg, Tensor) for arg in args]
    return list(ctx.needs_input_grad)


def _refuse_wrapped(input: Tensor) -> None:
    if not is_ordinary(input) and is_wrapped(input):
        raise RuntimeError(
            "The separate passes of a dense layer take no DTensor or nested tensor. Use the "
            "functions or modules of apex.fused_dense or apex.mlp."
        )


def outputs_of(
    input: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor], activation: int
) -> list[Tensor]:
    """Return each layer's output, without autocast or autograd."""
    _refuse_wrapped(input)
    return ops.mlp_forward.default(input, weights, biases, activation)


def gradients(
    grad: Tensor,
    input: Tensor,
    weights: Sequence[Tensor],
    outputs: Sequence[Tensor],
    activation: int,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """Return the gradients of the input, the weights and the biases, or None where not wanted."""
    _refuse_wrapped(input)
    found = iter(ops.mlp_backward.default(grad, input, weights, outputs, activation, wanted))
    return [next(found) if flag else None for flag in wanted]
