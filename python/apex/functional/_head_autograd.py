"""The derivative of a head and its loss.

A sum has one upstream gradient for all rows. So its gradients are made in the forward pass, while
each chunk of logits is at hand, and the backward only scales them: three products in all. A loss
for each row must wait for its own upstream gradient, and makes the logits again.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex._compat import is_compiling
from apex._dispatch.linear_cross_entropy import Settings, checked, formula
from apex._ops._registry import compose, is_differentiated, operator
from apex._ops._tensors import arithmetic_of, is_batched
from apex.functional._chunks import OPERANDS, SETTINGS, linear_cross_entropy_pass

_pass, _scale = operator(linear_cross_entropy_pass.__name__), operator("scale")
_NONE_WANTED = [False] * 3


def _headroom(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a power of two that stands in for the loss scale, which is not known yet.

    Without it fp16 would lose the small probabilities. A row's slopes add up to at most 2 in
    magnitude, so the gradient of x stays below 2^14.
    """
    if dtype is not torch.float16 or weight.numel() == 0:
        return weight.new_ones((), dtype=arithmetic_of(dtype))
    least, most = torch.aminmax(weight)
    return torch.exp2(13 - torch.maximum(-least, most).float().clamp_min(1).log2().ceil())


def _scaled(gradient: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    is_special = is_compiling() or type(factor) is not Tensor or is_batched(factor)
    if is_special or factor.dtype is torch.float64:
        return (gradient.to(factor.dtype) * factor).to(dtype)
    # This rounds as it writes, and needs no second fp32 tensor of the weight's size.
    result = torch.empty_like(gradient, dtype=dtype)
    _scale(factor.new_zeros(1, dtype=torch.int32), [gradient], [result], 1.0, factor)
    return result


def _by_formula(
    operands: Sequence[Any], settings: Settings, wanted: Sequence[bool], dloss: Tensor
) -> Sequence[Tensor]:
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views keep the paths apart where x itself depends on a tied weight.
        given = [t.view_as(t) if is_wanted else t for t, is_wanted in zip(operands, wanted)]
        loss = formula(given[0], given[1], given[2], operands[3], *settings)
    inputs = [t for t, is_wanted in zip(given, wanted) if is_wanted]
    return torch.autograd.grad(loss, inputs, dloss.expand(loss.shape), create_graph=differentiable)


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        summed: bool,
        settings: Settings,
    ) -> Tensor:
        operands = x, weight, bias, target
        dtype = checked(*operands, settings.dtype)
        ctx.settings, ctx.wanted = settings, list(ctx.needs_input_grad[:3])
        # The slopes of a z-loss have no bound from which to choose fp16's headroom.
        if summed and not (settings.z_loss and dtype is torch.float16):
            headroom = _headroom(weight, dtype)
            loss, *made = _pass(*operands, headroom.expand(target.shape), ctx.wanted, *settings)
            ctx.save_for_backward(*operands, headroom, *made)
        else:
            (loss,) = _pass(*operands, None, _NONE_WANTED, *settings)
            ctx.save_for_backward(*operands)
        return loss.sum() if summed else loss

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        operands, made = saved[:4], saved[4:]
        dtypes = [t.dtype for t, is_wanted in zip(operands, ctx.wanted) if is_wanted]
        if torch.is_grad_enabled() or (not made and is_batched(dloss)):
            gradients = _by_formula(operands, ctx.settings, ctx.wanted, dloss)
        elif made:
            factor = dloss / made[0]
            gradients = [_scaled(each, factor, dtype) for each, dtype in zip(made[1:], dtypes)]
        else:
            _, *wide = _pass(*operands, dloss.expand(operands[3].shape), ctx.wanted, *ctx.settings)
            gradients = [each.to(dtype) for each, dtype in zip(wide, dtypes)]
        found = iter(gradients)
        return *[next(found) if is_wanted else None for is_wanted in ctx.wanted], None, None, None


@compose(f"({OPERANDS}, bool summed, {SETTINGS}) -> Tensor")
def linear_cross_entropy(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, summed: bool, *settings: Any
) -> Tensor:
    """Return each row's loss, or their sum."""
    if is_differentiated(x, weight, bias):
        return _HeadLoss.apply(x, weight, bias, target, summed, Settings(*settings))
    (loss,) = _pass(x, weight, bias, target, None, _NONE_WANTED, *settings)
    return loss.sum() if summed else loss


head_loss = operator(linear_cross_entropy.__name__)
