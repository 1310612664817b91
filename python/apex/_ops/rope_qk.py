"""Rotary position embedding of q and k, which are [batch, heads, positions, channels]."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from apex import _abi
from apex._ops._call import Call
from apex._ops._registry import compose, define, is_differentiated, operator
from apex._ops._tensors import Operands, arithmetic_of, dense, has_work, in_kernel, is_batched

NAME = "rope"
_OPERANDS = "Tensor q, Tensor k, Tensor cos, Tensor sin"
Pair = tuple[Tensor, Tensor]


def _check(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> None:
    operands = Operands(NAME, "q", q)
    operands.floating("k", k)
    for name, tensor in (("q", q), ("k", k)):
        operands.ranked(name, tensor, "batch", "heads", "positions", "channels")
    batch, _, positions, channels = q.shape
    operands.shaped("k", k, (batch, k.shape[1], positions, channels))
    if k.dtype is not q.dtype:
        raise operands.error(f"q is {q.dtype}, but k is {k.dtype}. Cast them to one dtype.")
    operands.floating("cos", cos)
    operands.floating("sin", sin, cos.shape)
    fits = cos.dim() == 3 and cos.shape[0] in (1, batch) and cos.shape[1] == positions
    if not fits or cos.shape[2] % 2 or not 0 < cos.shape[2] <= channels:
        raise operands.error(
            f"q has shape {list(q.shape)} and cos {list(cos.shape)}. cos must be [batch or 1, "
            "positions, rotated], where rotated is even, and from 2 up to q's channels."
        )


def _turned(x: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> Tensor:
    wide, half = x.to(arithmetic_of(x.dtype)), cos.shape[-1] // 2
    a, b, kept = wide.split([half, half, x.shape[-1] - 2 * half], -1)
    (cos_a, cos_b), (sin_a, sin_b) = (
        t.unsqueeze(1).to(wide.dtype).chunk(2, -1) for t in (cos, sin)
    )
    if transposed:
        sin_a, sin_b = -sin_b, -sin_a
    return torch.cat([a * cos_a - b * sin_a, b * cos_b + a * sin_b, kept], -1).to(x.dtype)


def formula(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, transposed: bool = False) -> Pair:
    _check(q, k, cos, sin)
    return _turned(q, cos, sin, transposed), _turned(k, cos, sin, transposed)


def _new_heads(x: Tensor) -> Tensor:
    """Each token's heads lie together, as projections and attention have them."""
    _, heads, positions, channels = x.shape
    token = heads * channels
    return x.new_empty_strided(x.shape, (positions * token, channels, token, 1))


def _described(call: Call, x: Tensor, y: Tensor) -> Any:
    if x.stride(3) != 1 or x.is_neg():
        x = dense(x)
    return _abi.Heads(call.array(x), call.array(y), x.shape[1], x.stride()[:3])


@define(f"({_OPERANDS}, bool transposed) -> (Tensor, Tensor)")
def rope_qk_pass(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> Pair:
    """The backward pass is the transposed one."""
    _check(q, k, cos, sin)
    results = _new_heads(q), _new_heads(k)
    if not has_work(q) and not has_work(k):
        return results
    if not in_kernel(q):
        for result, x in zip(results, (q, k)):
            result.copy_(_turned(x, cos, sin, transposed))
        return results
    call, (batch, _, positions, channels), rotated = Call(q.device), q.shape, cos.shape[2]
    dtype = q.dtype if cos.dtype is sin.dtype is q.dtype else torch.float32
    settings = _abi.RopeQk(
        *(batch, positions, channels, rotated),
        *(_described(call, x, y) for x, y in zip((q, k), results)),
        *(call.array(dense(table, dtype)) for table in (cos, sin)),
        *(positions * rotated if len(cos) > 1 else 0, transposed),
    )
    call.run("apex_rope_qk", settings)
    return results


_pass = operator("rope_qk_pass")


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Pair:
        ctx.save_for_backward(cos, sin)
        results = _pass(q, k, cos, sin, False)
        ctx.mark_non_differentiable(
            *[y for y, needs in zip(results, ctx.needs_input_grad) if not needs]
        )
        return results

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dk: Tensor) -> tuple[Tensor | None, ...]:
        in_torch = is_grad_enabled() or is_batched(dq) or is_batched(dk)
        cos, sin = ctx.saved_tensors
        return *(formula if in_torch else _pass)(dq, dk, cos, sin, True), None, None


@compose(f"({_OPERANDS}) -> (Tensor, Tensor)")
def rope_qk(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Pair:
    """Tables that are learned get their gradients from the formula."""
    if is_differentiated(cos, sin):
        return formula(q, k, cos, sin)
    return _Rope.apply(q, k, cos, sin) if is_differentiated(q, k) else _pass(q, k, cos, sin, False)
