"""A linear function whose backward pass communicates while it computes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from apex._autocast_utils import _cast
from apex._compat import get_autocast_dtype, is_autocast_enabled
from apex._ops import operator
from apex._ops._autocast import without_autocast
from apex.transformer._collectives import (
    done,
    finish,
    start_gather,
    start_reduce,
    start_reduce_scatter,
)

_accumulate = operator("weight_gradient")


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        owners: list[Tensor],
        reduces: bool,
        gathers: bool,
    ) -> Tensor:
        """`owners` has the parameter whose `main_grad` takes the weight's gradient, if any."""
        ctx.owners, ctx.reduces, ctx.gathers = owners, reduces, gathers
        # Only this rank's tokens are kept. Backward gathers the others again.
        ctx.save_for_backward(x, weight)
        whole = finish(start_gather(x.detach())) if gathers else x
        # Autograd forbids writing to a view that was made in here.
        return torch.nn.functional.linear(whole, weight, bias).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        if wants_weight and ctx.owners and getattr(ctx.owners[0], "main_grad", None) is None:
            raise RuntimeError(
                "gradient_accumulation_fusion adds to weight.main_grad, which this weight lacks. "
                "Set it to a tensor of the weight's shape, or turn the fusion off."
            )
        whole = start_gather(x.detach()) if ctx.gathers and wants_weight else done(x)
        dy = dy.contiguous()
        dx = dw = None
        with without_autocast(dy):
            if wants_x and ctx.gathers:
                dx = start_reduce_scatter(dy @ weight)
            elif wants_x:
                dx = (start_reduce if ctx.reduces else done)(dy @ weight)
            if wants_weight and ctx.owners:
                _accumulate(finish(whole), dy, ctx.owners[0].main_grad)
            elif wants_weight:
                dw = _rows(dy).t() @ _rows(finish(whole))
            db = _rows(dy).sum(0) if wants_bias else None
        return finish(dx) if dx else None, dw, db, None, None, None


def linear_with_grad_accumulation_and_async_allreduce(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gradient_accumulation_fusion: bool,
    async_grad_allreduce: bool,
    sequence_parallel_enabled: bool,
) -> Tensor:
    """Return `input @ weight.T + bias`.

    The fusion adds the weight's gradient to `weight.main_grad`, and leaves `weight.grad` alone.
    `async_grad_allreduce` sums the input's gradient over the tensor group. Sequence parallelism
    gathers axis 0 of the input, and sums and scatters its gradient.
    """
    tensors = input, weight, bias
    device = input.device.type
    if device in ("cpu", "cuda") and is_autocast_enabled(device):
        tensors = _cast(tensors, get_autocast_dtype(device), device)
    owners = [weight] if gradient_accumulation_fusion else []
    return _Linear.apply(*tensors, owners, async_grad_allreduce, sequence_parallel_enabled)
