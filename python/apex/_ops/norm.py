"""LayerNorm and RMSNorm over the last dimensions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from apex import _abi, _fast
from apex._ops._call import Call
from apex._ops._registry import compose, define, is_differentiated, ops
from apex._ops._tensors import Operands, arithmetic_of, dense, has_work, is_batched

Shape = Sequence[int]
Gradients = tuple[Tensor, "Tensor | None", "Tensor | None"]


def _checked(
    x: Tensor, shape: Shape, weight: Tensor | None, bias: Tensor | None, rms: bool
) -> Operands:
    operands = Operands("fused_rms_norm" if rms else "fused_layer_norm", "the input", x)
    if not shape or x.shape[-len(shape) :] != tuple(shape):
        raise operands.error(
            f"normalized_shape is {list(shape)}, but the input has shape {list(x.shape)}. "
            "It must equal one or more of the input's last dimensions."
        )
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None:
            operands.floating(name, parameter, shape)
    return operands


def _arithmetic(*tensors: Tensor | None) -> torch.dtype:
    return arithmetic_of(*[tensor.dtype for tensor in tensors if tensor is not None])


def _rows(x: Tensor, shape: Shape) -> int:
    return math.prod(x.shape[: -len(shape)])


class _Pass(Call):
    """Its arrays are dense, and all fp64 if the arithmetic is. Other tensors get a copy."""

    def __init__(self, device: torch.device, arithmetic: torch.dtype) -> None:
        super().__init__(device)
        self._wide = arithmetic if arithmetic is torch.float64 else None
        self._widened: list[tuple[Tensor, Tensor]] = []

    def input(self, tensor: Tensor | None) -> Any:
        return self.array(None if tensor is None else dense(tensor, self._wide))

    def output(self, tensor: Tensor | None) -> Any:
        if tensor is None or self._wide in (None, tensor.dtype):
            return self.array(tensor)
        self._widened.append((tensor, torch.empty_like(tensor, dtype=self._wide)))
        return self.array(self._widened[-1][1])

    def run(self, name: str, *arguments: Any) -> None:
        super().run(name, *arguments)
        for tensor, wide in self._widened:
            tensor.copy_(wide)


@define(
    "(Tensor x, SymInt[] shape, Tensor? weight, Tensor? bias, float eps, bool rms,"
    " ScalarType? dtype, bool with_statistics=True) -> Tensor[]"
)
def norm_forward(
    x: Tensor,
    shape: Shape,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    rms: bool,
    dtype: torch.dtype | None,
    with_statistics: bool = True,
) -> list[Tensor]:
    """Return y, and then any statistics: the mean, except for RMSNorm, and invvar."""
    count = (1 if rms else 2) if with_statistics else 0
    if results := _fast.norm_forward(x, shape, weight, bias, eps, rms, dtype, count):
        return results
    operands = _checked(x, shape, weight, bias, rms)
    if dtype not in (None, x.dtype, None if weight is None else weight.dtype):
        raise operands.error("the output must have the dtype of the input or of the weight.")
    arithmetic, rows = _arithmetic(x, weight, bias), _rows(x, shape)
    y = x.new_empty(x.shape, dtype=dtype or x.dtype)
    statistics = [x.new_empty(rows, dtype=arithmetic) for _ in range(count)]
    if has_work(x):
        call = _Pass(x.device, arithmetic)
        addresses = [None, None, *map(call.address, statistics)][-2:]
        parameters = call.input(weight), call.input(bias)
        settings = _abi.Norm(rows, math.prod(shape), *parameters, *addresses, eps, rms)
        call.run("apex_norm_forward", settings, call.input(x), call.output(y))
    elif not x.is_meta:
        for statistic in statistics:
            statistic.fill_(math.nan)
    return [y, *statistics]


@define(
    "(Tensor dy, Tensor? mean, Tensor invvar, Tensor saved, SymInt[] shape, Tensor? weight,"
    " Tensor? bias, float eps, bool rms, bool from_output, bool parameters) -> Tensor[]"
)
def norm_backward(
    dy: Tensor,
    mean: Any,
    invvar: Tensor,
    saved: Tensor,
    shape: Shape,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    rms: bool,
    from_output: bool,
    parameters: bool,
) -> list[Tensor]:
    """Return dx, then with `parameters` the gradients of whichever of weight and bias are given."""
    flags = rms, from_output, parameters
    if results := _fast.norm_backward(dy, mean, invvar, saved, shape, weight, bias, eps, *flags):
        return results
    operands = _checked(saved, shape, weight, bias, rms)
    rows, has_mean = _rows(saved, shape), not rms and not from_output
    operands.floating("the output's gradient", dy, saved.shape)
    operands.floating("invvar", invvar, (rows,))
    if has_mean:
        operands.floating("mean", mean, (rows,))
    models = (saved, weight, bias) if parameters else (saved, None, None)
    gradients = [None if model is None else model.new_empty(model.shape) for model in models]
    results = [gradient for gradient in gradients if gradient is not None]
    if has_work(saved):
        # An fp64 input may have left only its statistics behind, beside a narrower output.
        arithmetic = _arithmetic(saved, weight, bias, invvar, dy)
        call = _Pass(saved.device, arithmetic)
        # A tiny weight would magnify what an output of another dtype has lost of the bias.
        least_weight = 0 if bias is None or bias.dtype is saved.dtype else eps
        settings = _abi.Norm(
            *(rows, math.prod(shape), call.input(weight), call.input(bias)),
            call.address(dense(mean, arithmetic) if has_mean else None),
            *(call.address(dense(invvar, arithmetic)), least_weight, rms),
        )
        arrays = call.input(dy), call.input(saved), *map(call.output, gradients)
        call.run("apex_norm_backward", settings, _abi.NormGradients(*arrays, from_output))
    elif not saved.is_meta:
        for result in results[1:]:
            result.zero_()
    return results


def in_torch(
    x: Tensor, shape: Shape, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool
) -> list[Tensor]:
    """The formula of `norm_forward`, in the arithmetic's dtype."""
    _checked(x, shape, weight, bias, rms)
    wide, axes = x.to(_arithmetic(x, weight, bias)), tuple(range(-len(shape), 0))
    means = [] if rms else [wide.mean(axes, True)]
    centred = wide if rms else wide - means[0]
    invvar = (centred.square().mean(axes, True) + eps).rsqrt()
    y = centred * invvar if weight is None else centred * invvar * weight
    return [y if bias is None else y + bias, *[each.flatten() for each in (*means, invvar)]]


def _differentiable_gradients(
    dy: Tensor,
    x: Tensor,
    shape: Shape,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    rms: bool,
) -> Gradients:
    arithmetic, matrix = _arithmetic(x, weight, bias), (_rows(x, shape), math.prod(shape))
    wide, d = x.to(arithmetic).reshape(matrix), dy.to(arithmetic).reshape(matrix)
    centred = wide if rms else wide - wide.mean(1, True)
    invvar = (centred.square().mean(1, True) + eps).rsqrt()
    normal = centred * invvar
    g = d if weight is None else d * weight.to(arithmetic).flatten()
    dx = g - normal * (g * normal).mean(1, True)
    return (
        ((dx if rms else dx - g.mean(1, True)) * invvar).reshape(x.shape),
        None if weight is None else (d * normal).sum(0).view(shape),
        None if bias is None else d.sum(0).view(shape),
    )


def _gradients(
    ctx: Any, dy: Tensor, saved: Tensor, weight: Any, bias: Any, *statistics: Tensor
) -> tuple[Tensor | None, ...]:
    shape, eps, rms, from_output = ctx.settings
    if from_output and is_grad_enabled():
        raise RuntimeError(
            "A fused norm with memory_efficient=True does not keep its input, which "
            "create_graph=True needs. Pass memory_efficient=False."
        )
    if is_grad_enabled() or (not from_output and is_batched(dy)):
        return *_differentiable_gradients(dy, saved, shape, weight, bias, eps, rms), None, None
    _, of_weight, of_bias, _, _ = ctx.needs_input_grad
    if len(statistics) == 1 and not rms:
        statistics = statistics[0].chunk(2)
    mean, flags = None if rms else statistics[0], (rms, from_output, of_weight or of_bias)
    grads = ops.norm_backward.default(
        dy, mean, statistics[-1], saved, shape, weight, bias, eps, *flags
    )
    return grads[0], grads[1] if of_weight else None, grads[-1] if of_bias else None, None, None


class FusedNorm(torch.autograd.Function):
    """Gives a derivative to the results of a forward pass that has been made."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        settings: tuple[Any, ...],
        results: list[Tensor],
    ) -> Tensor:
        ctx.settings = settings
        y = results[0]
        ctx.save_for_backward(y if settings[-1] else x, weight, bias, *results[1:])
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return _gradients(ctx, dy, *ctx.saved_tensors)


class FusedNormOnFastPath(FusedNorm):
    """The same for the fast path's results, whose statistics are one tensor."""


def _backward_directly(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    saved, weight, bias, both = tensors = ctx.saved_tensors
    shape, eps, rms, from_output = ctx.settings
    _, of_weight, of_bias, _, _ = ctx.needs_input_grad
    grads = not is_grad_enabled() and _fast.norm_backward(
        dy, both, both, saved, shape, weight, bias, eps, rms, from_output, of_weight or of_bias
    )
    if not grads:
        return _gradients(ctx, dy, *tensors)
    return grads[0], grads[1] if of_weight else None, grads[-1] if of_bias else None, None, None


# A small norm waits for the host, where each frame of Python shows. The fast path leaves out those
# that PyTorch puts before the two methods, which serve only torch.func and `vjp`.
_apply_directly = super(torch.autograd.Function, FusedNormOnFastPath).apply  # type: ignore[misc]
FusedNormOnFastPath._backward_cls.apply = _backward_directly


def directly(
    x: Tensor,
    shape: Shape,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    rms: bool,
    memory_efficient: bool,
) -> Tensor | None:
    """`norm` on the fast path, in x's dtype, or None if that path declines the call."""
    differentiated = is_differentiated(x, weight, bias)
    results = _fast.norm_forward(x, shape, weight, bias, eps, rms, None, 1 if differentiated else 0)
    if results and differentiated:
        return _apply_directly(x, weight, bias, (tuple(shape), eps, rms, memory_efficient), results)
    return results[0] if results else None


@compose(
    "(Tensor x, SymInt[] shape, Tensor? weight, Tensor? bias, float eps, bool rms,"
    " ScalarType? dtype, bool memory_efficient) -> Tensor"
)
def norm(
    x: Tensor,
    shape: Shape,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    rms: bool,
    dtype: torch.dtype | None,
    memory_efficient: bool,
) -> Tensor:
    """Return y, in x's dtype unless one is given. Eager code may call this function itself."""
    if dtype is None:
        y = directly(x, shape, weight, bias, eps, rms, memory_efficient)
        if y is not None:
            return y
    differentiated = is_differentiated(x, weight, bias)
    results = ops.norm_forward.default(x, shape, weight, bias, eps, rms, dtype, differentiated)
    if not differentiated:
        return results[0]
    return FusedNorm.apply(x, weight, bias, (tuple(shape), eps, rms, memory_efficient), results)
