"""Does the work of Linear modules that nothing has changed, with a cheaper backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from apex._compat import get_autocast_dtype, is_autocast_enabled
from apex._ops import gated
from apex._ops._autocast import without_autocast
from apex._ops._registry import is_differentiated
from apex._patch._rule import foreign_method, is_plain_call, is_unwatched


def _operands(x: Tensor, modules: Sequence[Any]) -> list[Any] | None:
    """Return x and each module's weight and bias as its product would see them, if it is plain."""
    operands = [x]
    for module in modules:
        if type(module) is not nn.Linear or not is_unwatched(module):
            return None
        if foreign_method(module, nn.Linear, "forward") or (weight := module.weight).dim() != 2:
            return None
        operands += weight, module.bias
    if not is_plain_call(*operands) or x.dim() < 2 or not x.numel():
        return None
    dtypes = {each.dtype for each in operands if each is not None}
    if is_autocast_enabled(x.device.type) and torch.float64 not in dtypes:
        dtype = get_autocast_dtype(x.device.type)
        return [None if each is None else each.to(dtype) for each in operands]
    return operands if len(dtypes) == 1 else None


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


class _SharedInput(torch.autograd.Function):
    """Each product adds its part of x's gradient as it writes, which spares separate additions."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        weights, biases = parameters[::2], parameters[1::2]
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1::2]) else None, *weights)
        ctx.shape = x.shape
        return tuple(linear(x, weight, bias) for weight, bias in zip(weights, biases))

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor | None, ...]:
        (x, *weights), needs = ctx.saved_tensors, ctx.needs_input_grad
        first, *others = matrices = [_rows(dy) for dy in slopes]
        gradients: list[Tensor | None] = []
        with without_autocast(first):
            for dy, of_weight, of_bias in zip(matrices, needs[1::2], needs[2::2]):
                gradients += (
                    dy.t() @ _rows(x) if of_weight else None,
                    dy.sum(0) if of_bias else None,
                )
            dx = first @ weights[0]
            for dy, weight in zip(others, weights[1:]):
                dx.addmm_(dy, weight)
        return dx.view(ctx.shape), *gradients


def project(x: Tensor, modules: Sequence[Any]) -> tuple[Tensor, ...] | None:
    """Return each module's result, or None if they should be called as usual."""
    operands = _operands(x, modules) if is_differentiated(x) else None
    return None if operands is None else _SharedInput.apply(*operands)


class _GatedProduct(torch.autograd.Function):
    """The gate's backward kernel makes the product's input again, so that is not saved."""

    @staticmethod
    def forward(
        ctx: Any, gate: Tensor, weight: Tensor, bias: Any, up: Any, activation: int
    ) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        ctx.activation = activation
        return linear(gated.forward(gate, up, activation), weight, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (gate, up, weight), rows = ctx.saved_tensors, _rows(dy)
        with without_autocast(dy):
            slopes = (rows @ weight).view(*dy.shape[:-1], -1)
            dgate, dup, x = gated.gradients(slopes, gate, up, ctx.activation, True)
            dweight = rows.t() @ _rows(x)
        return dgate, dweight, rows.sum(0) if ctx.needs_input_grad[2] else None, dup, None


def project_gated(gate: Tensor, up: Tensor | None, activation: int, module: Any) -> Tensor:
    """Return the module's result for `gated(gate, up, activation)`."""
    if type(module) is nn.Linear and is_differentiated(module.weight):
        operands = _operands(gate, [module])
        # Autocast would round the gate's result, not the gate.
        if operands is not None and operands[0] is gate:
            y = _GatedProduct.apply(*operands, up, activation)
            # With a bias it is a view, which may not be written to once an autograd class made it.
            return y if module.bias is None else y.clone()
    return module(gated.gated(gate, up, activation))
