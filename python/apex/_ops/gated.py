"""y = activation(gate) * up. If `up` is None, the two are the halves of each row of `gate`."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from apex import _abi
from apex._ops._call import Call
from apex._ops._registry import compose, define, is_differentiated, operator
from apex._ops._tensors import Operands, arithmetic_of, dense, has_work, in_kernel, is_batched

_OPERANDS = "Tensor gate, Tensor? up, int activation"


def _halves(gate: Tensor, up: Tensor | None = None) -> tuple[Tensor, Tensor]:
    if up is not None:
        return gate, up
    half = gate.shape[-1] // 2
    return gate[..., :half], gate[..., half:]


def _checked(gate: Tensor, up: Tensor | None, activation: int) -> tuple[Operands, tuple[int, ...]]:
    """Also return the shape of y."""
    operands = Operands("swiglu" if activation == _abi.SILU else "geglu", "gate", gate)
    if activation not in (_abi.SILU, _abi.GELU, _abi.GELU_TANH):
        raise operands.error(f"activation is {activation}. Use 0, 1 or 2.")
    if up is None:
        if gate.dim() == 0 or gate.shape[-1] % 2:
            raise operands.error(
                f"gate has shape {list(gate.shape)}, which has no halves. Pass up."
            )
        return operands, (*gate.shape[:-1], gate.shape[-1] // 2)
    operands.floating("up", up, gate.shape)
    if up.dtype is not gate.dtype:
        raise operands.error(f"gate is {gate.dtype}, but up is {up.dtype}. Cast them to one dtype.")
    return operands, gate.shape


def _activated(a: Tensor, activation: int) -> Tensor:
    if activation == _abi.SILU:
        return torch.nn.functional.silu(a)
    return torch.nn.functional.gelu(a, approximate="none" if activation == _abi.GELU else "tanh")


def formula(gate: Tensor, up: Tensor | None, activation: int) -> Tensor:
    _checked(gate, up, activation)
    a, b = _halves(gate, up)
    return (_activated(a.to(arithmetic_of(a.dtype)), activation) * b).to(a.dtype)


def _gradients_in_torch(
    dy: Tensor, gate: Tensor, up: Tensor | None, activation: int
) -> list[Tensor]:
    a, b, dy = (each.to(arithmetic_of(gate.dtype)) for each in (*_halves(gate, up), dy))
    if activation == _abi.SILU:
        opening = a.sigmoid()
        da = dy * b * opening * (1 + a * (1 - opening))
    else:
        kind = "none" if activation == _abi.GELU else "tanh"
        da = torch.ops.aten.gelu_backward(dy * b, a, approximate=kind)
    both = [each.to(gate.dtype) for each in (da, dy * _activated(a, activation))]
    return [torch.cat(both, -1)] if up is None else both


def _launch(activation: int, *tensors: Tensor | None) -> None:
    """The tensors are gate, up, y, dy, dgate and dup. Those that are written have even rows."""
    first: Any = tensors[0]
    call, cols = Call(first.device), math.prod(first.shape[-1:])

    def described(tensor: Tensor | None) -> Any:
        if tensor is None:
            return _abi.Rows()
        if tensor.is_contiguous() and not tensor.is_neg():
            return _abi.Rows(call.array(tensor), cols)
        matrix = tensor.reshape(-1, cols)
        if (cols > 1 and matrix.stride(1) != 1) or matrix.is_neg():
            matrix = dense(matrix)
        return _abi.Rows(call.array(matrix), matrix.stride(0))

    settings = _abi.Gated(first.numel() // cols, cols, activation, *map(described, tensors))
    call.run("apex_gated", settings)


@define(f"({_OPERANDS}) -> Tensor")
def gated_forward(gate: Tensor, up: Tensor | None, activation: int) -> Tensor:
    y = gate.new_empty(_checked(gate, up, activation)[1])
    if has_work(gate) and in_kernel(gate):
        _launch(activation, *_halves(gate, up), y)
    elif has_work(gate):
        y.copy_(formula(gate, up, activation))
    return y


@define(f"(Tensor dy, {_OPERANDS}, bool with_y) -> Tensor[]")
def gated_backward(
    dy: Tensor, gate: Tensor, up: Tensor | None, activation: int, with_y: bool
) -> list[Tensor]:
    """Return the gradient of gate, that of up if it is given, and then y if it is asked for."""
    operands, shape = _checked(gate, up, activation)
    operands.floating("the output's gradient", dy, shape)
    results = [gate.new_empty(gate.shape) for _ in range(1 if up is None else 2)]
    y = gate.new_empty(shape) if with_y else None
    if has_work(gate) and in_kernel(gate):
        _launch(activation, *_halves(gate, up), y, dy.to(gate.dtype), *_halves(*results))
    elif has_work(gate):
        for result, values in zip(results, _gradients_in_torch(dy, gate, up, activation)):
            result.copy_(values)
        if y is not None:
            y.copy_(formula(gate, up, activation))
    return results if y is None else [*results, y]


forward, _backward = operator("gated_forward"), operator("gated_backward")


def gradients(
    dy: Tensor, gate: Tensor, up: Tensor | None, activation: int, with_y: bool = False
) -> tuple[Tensor, Tensor | None, Any]:
    """Return dgate, dup and y, in a form that serves second derivatives and `vmap` too."""
    if is_grad_enabled() or is_batched(dy):
        found = _gradients_in_torch(dy, gate, up, activation)
        found += [formula(gate, up, activation)] if with_y else []
    else:
        found = _backward(dy, gate, up, activation, with_y)
    return found[0], None if up is None else found[1], found[-1] if with_y else None


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor | None, activation: int) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        return forward(gate, up, activation)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        return *gradients(dy, gate, up, ctx.activation)[:2], None


@compose(f"({_OPERANDS}) -> Tensor")
def gated(gate: Tensor, up: Tensor | None, activation: int) -> Tensor:
    return (_Gated.apply if is_differentiated(gate, up) else forward)(gate, up, activation)
