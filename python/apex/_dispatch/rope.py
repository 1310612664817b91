"""Rotary position embedding of [s, b, h, d], with autograd and without.

Both take the arguments of the operator `rope`.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from apex._dispatch import Axes, Layer, leading
from apex._exporting import is_exporting
from apex._ops import ops
from apex._ops._registry import is_differentiated
from apex._ops.rope import check, rows_of


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        table: Tensor,
        sines: Tensor | None,
        offsets: Tensor | None,
        blocks: int,
        transposed: bool,
        batch_first: bool,
    ) -> Tensor:
        ctx.save_for_backward(table, sines, offsets)
        ctx.settings = blocks, not transposed, batch_first
        return ops.rope.default(x, table, sines, offsets, blocks, transposed, batch_first)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        table, sines, offsets = ctx.saved_tensors
        dx = ops.rope.default(dy, table, sines, offsets, *ctx.settings)
        return dx, None, None, None, None, None, None


def _in_torch(
    x: Tensor,
    table: Tensor,
    sines: Tensor | None,
    offsets: Tensor | None,
    blocks: int,
    transposed: bool,
) -> Tensor:
    positions = torch.arange(x.shape[0], device=x.device)
    if offsets is not None:
        is_padding = positions >= offsets[-1]
        positions = positions - (offsets * (offsets <= positions[:, None])).amax(1)
        positions = torch.where(is_padding, positions.clamp(max=table.shape[0] - 1), positions)
    wide = torch.promote_types(x.dtype, torch.float32)
    rows = table[positions].to(wide)
    cos, sin = (rows.cos(), rows.sin()) if sines is None else (rows, sines[positions])
    turning, kept = x[..., : table.shape[3]].to(wide), x[..., table.shape[3] :]
    halves = (turning * sin if transposed else turning).chunk(2 * blocks, -1)
    partners = [-halves[i + 1] if i % 2 == 0 else halves[i - 1] for i in range(2 * blocks)]
    cross = -torch.cat(partners, -1) if transposed else torch.cat(partners, -1) * sin
    return torch.cat([(turning * cos + cross).to(x.dtype), kept], -1)


def _formula(*arguments: Any) -> Tensor:
    check(*arguments[:5])
    return _in_torch(*arguments[:6])


def _run(x: Tensor, table: Tensor, sines: Tensor | None, *rest: Any) -> Tensor:
    # The kernel gives the tables no gradient.
    if is_exporting() or is_differentiated(table, sines):
        return _in_torch(x, table, sines, *rest[:3])
    return _Rotate.apply(x, table, sines, *rest)


def _on_shard(
    layer: Layer,
    length: int,
    start: int,
    x: Tensor,
    table: Tensor,
    sines: Tensor | None,
    offsets: Tensor | None,
    *rest: Any,
) -> Tensor:
    """Give a shard of a sequence of that length its own rows of the tables."""
    if x.shape[0] == length:
        return layer.call(x, table, sines, offsets, *rest)
    starts = None if offsets is None else offsets.int().contiguous()
    own_sines = None if sines is None else rows_of(sines, starts, x, start)
    return layer.call(x, rows_of(table, starts, x, start), own_sines, None, *rest)


def _axes_for(
    layer: Layer, x: Tensor, table: Tensor, sines: Any, offsets: Any, blocks: int
) -> Axes:
    check(x, table, sines, offsets, blocks)
    rows = leading(3)
    if offsets is None and table.shape[0] == x.shape[0]:
        # The tables may then be sharded as the input is.
        return Axes({0: rows, 1: (0,), 2: (0,)}, [rows])
    return Axes({0: rows}, [rows], 0, partial(_on_shard, layer, x.shape[0]))


def _axes(*arguments: Any) -> Axes:
    return _axes_for(rotate, *arguments[:5])


def _pass_axes(*arguments: Any) -> Axes:
    return _axes_for(either_pass, *arguments[:5])


rotate = Layer("fused RoPE", _run, _axes, _formula, nests=False)
either_pass = Layer(
    "fused RoPE", ops.rope.default, _pass_axes, _formula, differentiable=False, nests=False
)
