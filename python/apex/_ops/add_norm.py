"""The sum of x and a residual, and its LayerNorm or RMSNorm over the last axis.

The settings are eps, whether it is RMSNorm, the offset of the weight and the dtype of y. Where the
kernels do not serve, the passes are made of an addition and the norm's.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from apex import _abi
from apex._ops._call import Call
from apex._ops._registry import compose, define, is_differentiated, operator
from apex._ops._tensors import Operands, arithmetic_of, dense, has_work, is_batched
from apex._ops.norm import _differentiable_gradients, in_torch, norm_backward, norm_forward

_PARAMETERS = "Tensor? weight, Tensor? bias, float eps, bool rms, float offset"


def _checked(x: Tensor, residual: Any, weight: Any, bias: Any, rms: bool) -> Operands:
    operands = Operands("fused_add_rms_norm" if rms else "fused_add_layer_norm", "x", x)
    if x.dim() == 0:
        raise operands.error("x is a scalar. Give it an axis to normalise.")
    if residual is not None:
        operands.floating("residual", residual, x.shape)
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None:
            operands.floating(name, parameter, x.shape[-1:])
    return operands


def _arithmetic(*tensors: Tensor | None) -> torch.dtype:
    return arithmetic_of(*[tensor.dtype for tensor in tensors if tensor is not None])


def _shifted(weight: Tensor | None, offset: float, arithmetic: torch.dtype) -> Tensor | None:
    return weight if weight is None or not offset else weight.to(arithmetic) + offset


def _in_kernel(x: Tensor, arithmetic: torch.dtype) -> bool:
    return x.is_cuda and arithmetic is torch.float32 and x.shape[-1] <= _abi.ADD_NORM_MOST_COLS


def _arrays(call: Call, *tensors: Tensor | None) -> list[Any]:
    return [call.array(None if tensor is None else dense(tensor)) for tensor in tensors]


def _described(
    call: Call, total: Tensor, statistics: Tensor, weight: Any, bias: Any, *settings: Any
) -> Any:
    (eps, rms, offset), rows = settings, statistics.shape[1]
    mean = call.array(dense(statistics)).data
    addresses = (None, mean) if rms else (mean, mean + 4 * rows)
    norm = _abi.Norm(rows, total.shape[-1], *_arrays(call, weight, bias), *addresses, eps, rms)
    return _abi.AddNorm(norm, *_arrays(call, total), offset)


def formula(x: Tensor, residual: Tensor, weight: Any, bias: Any, *settings: Any) -> Any:
    eps, rms, offset, dtype = settings
    _checked(x, residual, weight, bias, rms)
    total = x + residual
    weight = _shifted(weight, offset, _arithmetic(total, weight, bias))
    return in_torch(total, total.shape[-1:], weight, bias, eps, rms)[0].to(dtype), total


@define(f"(Tensor x, Tensor? residual, {_PARAMETERS}, ScalarType dtype) -> Tensor[]")
def add_norm_forward(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, *settings: Any
) -> list[Tensor]:
    """Return y, the statistics, and the sum if there is a residual.

    The statistics are [1, rows] of invvar for RMSNorm, and otherwise [2, rows] with the mean first.
    """
    eps, rms, offset, dtype = settings
    operands, total = _checked(x, residual, weight, bias, rms), x
    if residual is not None:
        total = x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, residual.dtype))
    if dtype not in (x.dtype, total.dtype, None if weight is None else weight.dtype):
        raise operands.error("the output must have the dtype of x, of the sum or of the weight.")
    arithmetic, y = _arithmetic(total, weight, bias), x.new_empty(x.shape, dtype=dtype)
    statistics = x.new_empty((1 if rms else 2, math.prod(x.shape[:-1])), dtype=arithmetic)
    if has_work(x) and _in_kernel(x, arithmetic):
        call, x = Call(x.device), dense(x)
        summed = x if residual is None else total
        described = _described(call, summed, statistics, weight, bias, eps, rms, offset)
        call.run("apex_add_norm_forward", described, *_arrays(call, x, residual, y))
    elif has_work(x):
        if residual is not None:
            torch.add(x, residual, out=total)
        weight = _shifted(weight, offset, arithmetic)
        wide = None if weight is None or dtype in (x.dtype, total.dtype) else weight.dtype
        y, *found = norm_forward(total, x.shape[-1:], weight, bias, eps, rms, wide)
        y, statistics = y.to(dtype), torch.stack(found)
    elif not x.is_meta:
        statistics.fill_(math.nan)
    return [y, statistics] if residual is None else [y, statistics, total]


@define(
    f"(Tensor dy, Tensor? dsum, Tensor total, Tensor statistics, {_PARAMETERS},"
    " ScalarType? narrow, bool parameters) -> Tensor[]"
)
def add_norm_backward(
    dy: Tensor, dsum: Tensor | None, total: Tensor, statistics: Tensor, *rest: Any
) -> list[Tensor]:
    """Return the sum's gradient, a copy of it in `narrow` if that is given, and then with
    `parameters` the gradients of whichever of weight and bias are given.
    """
    weight, bias, eps, rms, offset, narrow, parameters = rest
    operands = _checked(total, dsum, weight, bias, rms)
    operands.floating("the output's gradient", dy, total.shape)
    operands.floating("the statistics", statistics, (1 if rms else 2, math.prod(total.shape[:-1])))
    arithmetic = _arithmetic(total, weight, bias, dy, dsum, statistics)
    dx = total.new_empty(total.shape)
    copy = None if narrow is None else total.new_empty(total.shape, dtype=narrow)
    dweight, dbias = (
        p.new_empty(p.shape) if parameters and p is not None else None for p in (weight, bias)
    )
    wanted = [each for each in (dweight, dbias) if each is not None]
    if has_work(total) and _in_kernel(total, arithmetic) and narrow is not torch.float64:
        call = Call(total.device)
        described = _described(call, total, statistics.float(), weight, bias, eps, rms, offset)
        arrays = _arrays(call, dy, dsum, dx, copy, dweight, dbias)
        call.run("apex_add_norm_backward", described, _abi.AddNormGradients(*arrays))
    elif has_work(total):
        mean, weight = None if rms else statistics[0], _shifted(weight, offset, arithmetic)
        saved = mean, statistics[-1], total, total.shape[-1:], weight, bias
        dx, *found = norm_backward(dy, *saved, eps, rms, False, parameters)
        if dsum is not None:
            dx.add_(dsum)
        for result, values in zip((*wanted, copy), (*found, dx)):
            if result is not None:
                result.copy_(values)
    elif not total.is_meta:
        for result in wanted:
            result.zero_()
    return [dx, *wanted] if copy is None else [dx, copy, *wanted]


_forward, _backward = operator("add_norm_forward"), operator("add_norm_backward")


class _AddNorm(torch.autograd.Function):
    """Returns y and the sum. Without a residual that is a view of x, and using it in place of x
    saves adding up two gradients.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Any, weight: Any, bias: Any, *settings: Any
    ) -> tuple[Tensor, Tensor]:
        y, statistics, *made = _forward(x, residual, weight, bias, *settings)
        total = made[0] if made else x.view_as(x)
        ctx.save_for_backward(total, statistics, weight, bias)
        ctx.set_materialize_grads(False)
        ctx.settings, ctx.dtypes = settings[:3], (x.dtype, (residual if made else x).dtype)
        return y, total

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dsum: Tensor | None) -> tuple[Tensor | None, ...]:
        total, statistics, weight, bias = ctx.saved_tensors
        (eps, rms, offset), needs = ctx.settings, ctx.needs_input_grad
        if dy is None:
            dx = dresidual = dsum
            dweight = dbias = None
        elif is_grad_enabled() or is_batched(dy) or (dsum is not None and is_batched(dsum)):
            shifted = _shifted(weight, offset, statistics.dtype)
            operands = dy, total, total.shape[-1:], shifted, bias
            dx, dweight, dbias = _differentiable_gradients(*operands, eps, rms)
            dx = dresidual = dx if dsum is None else dx + dsum
        else:
            narrow = next((each for each in ctx.dtypes if each is not total.dtype), None)
            saved = total, statistics, weight, bias, *ctx.settings
            found = _backward(dy, dsum, *saved, narrow, needs[2] or needs[3])
            dx, dresidual = (found[1 if each is narrow else 0] for each in ctx.dtypes)
            dweight, dbias = found[1 if narrow is None else 2] if needs[2] else None, found[-1]
        gradients = zip((dx, dresidual, dweight, dbias), needs)
        return *[each if is_needed else None for each, is_needed in gradients], *[None] * 4


@compose(f"(Tensor x, Tensor residual, {_PARAMETERS}, ScalarType dtype) -> (Tensor, Tensor)")
def add_norm(x: Tensor, residual: Any, weight: Any, bias: Any, *settings: Any) -> Any:
    """Return y and the sum. Eager code may call this function itself, even without a residual."""
    if is_differentiated(x, residual, weight, bias):
        return _AddNorm.apply(x, residual, weight, bias, *settings)
    y, _, *made = _forward(x, residual, weight, bias, *settings)
    return y, made[0] if made else x
