"""The norms as autograd classes, for callers that use `.apply` or subclass them.

Each `forward` names `memory_efficient`, because callers look for it in the signature.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from apex._dispatch import RoutedFunction
from apex._dispatch import norm as _layers
from apex._exporting import exportable


def _forward(
    ctx: Any,
    input: Tensor,
    parameters: tuple[Tensor | None, Tensor | None],
    shape: Sequence[int],
    eps: float,
    memory_efficient: bool,
    rms: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    output, *statistics = _layers.forward.call(input, shape, *parameters, eps, rms, dtype)
    mean = None if rms or memory_efficient else statistics[0]
    ctx.save_for_backward(mean, statistics[-1], output if memory_efficient else input, *parameters)
    ctx.normalized_shape, ctx.eps, ctx.memory_efficient = shape, eps, memory_efficient
    return exportable(output, _layers.norm.call, input, shape, *parameters, eps, rms, dtype, False)


def _backward(ctx: Any, grad: Tensor, rms: bool) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return the gradients of the input, the weight and the bias."""
    mean, invvar, saved, weight, bias = ctx.saved_tensors
    settings = ctx.eps, rms, ctx.memory_efficient, True
    grads = _layers.backward.call(
        grad, mean, invvar, saved, ctx.normalized_shape, weight, bias, *settings
    )
    return grads[0], None if weight is None else grads[1], None if bias is None else grads[-1]


def _function_of(parameters: int, rms: bool = False, mixed: bool = False) -> Any:
    """Return the function of a class that takes the input, so many parameters, and the rest."""

    def function(input: Tensor, *rest: Any, **options: Any) -> Tensor:
        weight, bias = (*rest[:parameters], None, None)[:2]

        def finish(
            normalized_shape: Sequence[int], eps: float, memory_efficient: bool = False
        ) -> Tensor:
            settings = eps, rms, weight.dtype if mixed else None, memory_efficient
            return _layers.norm.call(input, normalized_shape, weight, bias, *settings)

        return finish(*rest[parameters:], **options)

    return staticmethod(function)


class FusedLayerNormFunction(RoutedFunction):
    _function = _function_of(0)

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        normalized_shape: Sequence[int],
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        return _forward(ctx, input, (None, None), normalized_shape, eps, memory_efficient)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return *_backward(ctx, grad_output, rms=False)[:1], None, None, None


class FusedLayerNormAffineFunction(RoutedFunction):
    _function = _function_of(2)

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        normalized_shape: Sequence[int],
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        return _forward(ctx, input, (weight, bias), normalized_shape, eps, memory_efficient)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return *_backward(ctx, grad_output, rms=False), None, None, None


class FusedLayerNormAffineMixedDtypesFunction(FusedLayerNormAffineFunction):
    _function = _function_of(2, mixed=True)

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        normalized_shape: Sequence[int],
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        return _forward(
            ctx, input, (weight, bias), normalized_shape, eps, memory_efficient, dtype=weight.dtype
        )


class FusedRMSNormFunction(RoutedFunction):
    _function = _function_of(0, rms=True)

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        normalized_shape: Sequence[int],
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        return _forward(ctx, input, (None, None), normalized_shape, eps, memory_efficient, rms=True)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return *_backward(ctx, grad_output, rms=True)[:1], None, None, None


class FusedRMSNormAffineFunction(RoutedFunction):
    _function = _function_of(1, rms=True)

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        normalized_shape: Sequence[int],
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        return _forward(
            ctx, input, (weight, None), normalized_shape, eps, memory_efficient, rms=True
        )

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return *_backward(ctx, grad_output, rms=True)[:2], None, None, None


class FusedRMSNormAffineMixedDtypesFunction(FusedRMSNormAffineFunction):
    _function = _function_of(1, rms=True, mixed=True)

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        normalized_shape: Sequence[int],
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        return _forward(
            ctx,
            input,
            (weight, None),
            normalized_shape,
            eps,
            memory_efficient,
            rms=True,
            dtype=weight.dtype,
        )
