"""Rotary position embedding. Tables are [positions, 1, 1, r]."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from apex._exporting import is_exporting
from apex._ops import ops
from apex._ops._registry import is_differentiated
from apex.transformer.functional._rope_forms import as_sequence, image_tables, packed_as_batch


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        table: Tensor,
        sines: Tensor | None,
        offsets: Tensor | None,
        blocks: int,
        batch_first: bool,
    ) -> Tensor:
        ctx.save_for_backward(table, sines, offsets)
        ctx.blocks, ctx.batch_first = blocks, batch_first
        return ops.rope.default(x, table, sines, offsets, blocks, False, batch_first)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        table, sines, offsets = ctx.saved_tensors
        dx = ops.rope.default(dy, table, sines, offsets, ctx.blocks, True, ctx.batch_first)
        return dx, None, None, None, None, None


def _rotate(
    x: Tensor,
    table: Tensor,
    sines: Tensor | None = None,
    offsets: Tensor | None = None,
    blocks: int = 1,
    batch_first: bool = False,
) -> Tensor:
    # The kernel gives the tables no gradient.
    if not (is_exporting() or is_differentiated(table, sines)):
        return _Rotate.apply(x, table, sines, offsets, blocks, batch_first)
    positions = torch.arange(x.shape[0], device=x.device)
    if offsets is not None:
        is_padding = positions >= offsets[-1]
        positions = positions - (offsets * (offsets <= positions[:, None])).amax(1)
        positions = torch.where(is_padding, positions.clamp(max=table.shape[0] - 1), positions)
    wide = torch.promote_types(x.dtype, torch.float32)
    rows = table[positions].to(wide)
    cos, sin = (rows.cos(), rows.sin()) if sines is None else (rows, sines[positions])
    turning, kept = x[..., : table.shape[3]].to(wide), x[..., table.shape[3] :]
    halves = turning.chunk(2 * blocks, -1)
    partners = [-halves[i + 1] if i % 2 == 0 else halves[i - 1] for i in range(2 * blocks)]
    return torch.cat([(turning * cos + torch.cat(partners, -1) * sin).to(x.dtype), kept], -1)


def fused_apply_rotary_pos_emb(
    t: Tensor, freqs: Tensor, transpose_output_memory: bool = False
) -> Tensor:
    """Turn the first r channels of [s, b, h, d] by the angles `freqs`.

    With `transpose_output_memory` the result lies in memory as [b, s, h, d].
    """
    return _rotate(t, freqs, batch_first=transpose_output_memory)


def fused_apply_rotary_pos_emb_cached(
    t: Tensor, cos_: Tensor, sin_: Tensor, transpose_output_memory: bool = False
) -> Tensor:
    """As `fused_apply_rotary_pos_emb`, from the angles' cosines and sines."""
    return _rotate(t, cos_, sin_, batch_first=transpose_output_memory)


def fused_apply_rotary_pos_emb_thd(t: Tensor, cu_seqlens: Tensor, freqs: Tensor) -> Tensor:
    """Turn packed sequences, [tokens, h, d]. The position restarts at each offset."""
    return _rotate(packed_as_batch(t), freqs, offsets=cu_seqlens).squeeze(1)


def fused_apply_rotary_pos_emb_2d(
    t: Tensor, img_h: int, img_w: int, cos_h: Tensor, sin_h: Tensor, cos_w: Tensor, sin_w: Tensor
) -> Tensor:
    """Turn half the channels of [b, H W, h, d] by row and half by column.

    These tables are [1, positions, 1, d / 2].
    """
    sequence = as_sequence(t, img_h, img_w)
    cos, sin = image_tables(img_h, img_w, t.shape[3], cos_h, sin_h, cos_w, sin_w)
    return _rotate(sequence, cos, sin, blocks=2, batch_first=True).transpose(0, 1)
