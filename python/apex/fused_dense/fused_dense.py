"""A dense layer, and two with a GELU between them. The GELU is the tanh form."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from apex._dispatch import RoutedFunction
from apex._exporting import exportable
from apex._ops import ops
from apex.fused_dense import _passes
from apex.mlp._layers import NONE, autocast, listed, needs_plain_torch, run, wanted_of


def fused_dense_function(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return input @ weight.T + bias."""
    return run(input, [weight], listed(bias), NONE)


def dense_no_bias_function(input: Tensor, weight: Tensor) -> Tensor:
    """Return input @ weight.T."""
    return run(input, [weight], [], NONE)


def fused_dense_gelu_dense_function(
    input: Tensor, weight1: Tensor, bias1: Tensor | None, weight2: Tensor, bias2: Tensor | None
) -> Tensor:
    """Return a dense layer of the GELU of a dense layer."""
    if torch.is_grad_enabled() or needs_plain_torch(input):
        hidden = _passes.gelu(fused_dense_function(input, weight1, bias1))
    else:
        input, (weight1,), biases = autocast(input, [weight1], listed(bias1))
        hidden = ops.dense_gelu.default(input, weight1, biases)
    return fused_dense_function(hidden, weight2, bias2)


class FusedDenseFunc(RoutedFunction):
    _function: ClassVar[Any] = staticmethod(fused_dense_function)

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.wanted = wanted_of(ctx, input, weight, bias)
        return _dense_forward(ctx, input, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        return tuple(_passes.dense_gradients(grad_output, input, weight, ctx.wanted))


class DenseNoBiasFunc(FusedDenseFunc):
    _function = staticmethod(dense_no_bias_function)

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor) -> Tensor:  # type: ignore[override]
        ctx.wanted = wanted_of(ctx, input, weight)
        return _dense_forward(ctx, input, weight, None)


def _dense_forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    x, (cast,), biases = autocast(input, [weight], listed(bias))
    ctx.save_for_backward(x, cast)
    return exportable(_passes.dense(x, cast, biases), fused_dense_function, input, weight, bias)


class FusedDenseGeluDenseFunc(RoutedFunction):
    _function = staticmethod(fused_dense_gelu_dense_function)

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight1: Tensor,
        bias1: Tensor | None,
        weight2: Tensor,
        bias2: Tensor | None,
    ) -> Tensor:
        ctx.wanted = wanted_of(ctx, input, weight1, bias1, weight2, bias2)
        x, weights, b1, b2 = autocast(input, [weight1, weight2], listed(bias1), listed(bias2))
        gelu_in = _passes.dense(x, weights[0], b1)
        gelu_out = _passes.gelu(gelu_in)
        ctx.save_for_backward(x, gelu_in, gelu_out, *weights)
        y = _passes.dense(gelu_out, weights[1], b2)
        return exportable(y, fused_dense_gelu_dense_function, input, weight1, bias1, weight2, bias2)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, gelu_in, gelu_out, w1, w2 = ctx.saved_tensors
        return tuple(
            _passes.dense_gelu_dense_gradients(
                x, gelu_in, gelu_out, w1, w2, grad_output, ctx.wanted
            )
        )


def _new_layer(
    inputs: int, outputs: int, bias: bool, **factory: Any
) -> tuple[nn.Parameter, nn.Parameter | None]:
    weight = nn.Parameter(torch.empty(outputs, inputs, **factory))
    return weight, nn.Parameter(torch.empty(outputs, **factory)) if bias else None


def _reset_layer(weight: Tensor, bias: Tensor | None) -> None:
    """Draw from nn.Linear's distribution."""
    bound = 1 / math.sqrt(weight.shape[1]) if weight.shape[1] else 0
    for parameter in (weight, *listed(bias)):
        nn.init.uniform_(parameter, -bound, bound)


class FusedDense(nn.Module):
    """A dense layer, with nn.Linear's parameters."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.weight, self.bias = _new_layer(
            in_features, out_features, bias, device=device, dtype=dtype
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _reset_layer(self.weight, self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return fused_dense_function(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}"


class FusedDenseGeluDense(nn.Module):
    """A dense layer, GELU, and another dense layer."""

    def __init__(
        self,
        in_features: int,
        intermediate_features: int,
        out_features: int,
        bias: bool = True,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.intermediate_features = intermediate_features
        self.weight1, self.bias1 = _new_layer(
            in_features, intermediate_features, bias, device=device, dtype=dtype
        )
        self.weight2, self.bias2 = _new_layer(
            intermediate_features, out_features, bias, device=device, dtype=dtype
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _reset_layer(self.weight1, self.bias1)
        _reset_layer(self.weight2, self.bias2)

    def forward(self, input: Tensor) -> Tensor:
        return fused_dense_gelu_dense_function(
            input, self.weight1, self.bias1, self.weight2, self.bias2
        )

    def extra_repr(self) -> str:
        sizes = f"{self.in_features}, {self.intermediate_features}, {self.out_features}"
        return f"{sizes}, bias={self.bias1 is not None}"
