"""Rotary position embedding. Tables are [positions, 1, 1, r]."""

from __future__ import annotations

import torch
from torch import Tensor

from apex._dispatch import NestedBatch
from apex._dispatch.rope import rotate
from apex._ops.rope import check
from apex.transformer.functional import _aiter
from apex.transformer.functional._rope_forms import as_sequence, image_tables, packed_as_batch

IS_ROCM_PYTORCH = torch.version.hip is not None
USE_ROCM_AITER_ROPE_BACKEND = _aiter.is_asked_for()
_AITER = _aiter.load() if USE_ROCM_AITER_ROPE_BACKEND else None
AITER_ROPE_BACKEND = _AITER is not None


def _rotate(
    x: Tensor,
    table: Tensor,
    sines: Tensor | None = None,
    offsets: Tensor | None = None,
    blocks: int = 1,
    batch_first: bool = False,
) -> Tensor:
    if not x.is_nested:
        return rotate.call(x, table, sines, offsets, blocks, False, batch_first)
    batch = NestedBatch("fused RoPE", x)
    if x.dim() != 4 or batch.axis != 0:
        raise RuntimeError("fused RoPE: a nested input must be [b, ragged s, h, d]. Transpose it.")
    packed = packed_as_batch(batch.values(x))
    offsets = batch.offsets() if offsets is None else offsets
    return batch.nested(_rotate(packed, table, sines, offsets).squeeze(1))


def fused_apply_rotary_pos_emb(
    t: Tensor, freqs: Tensor, transpose_output_memory: bool = False
) -> Tensor:
    """Turn the first r channels of [s, b, h, d] by the angles `freqs`.

    With `transpose_output_memory` the result lies in memory as [b, s, h, d]. A nested batch is
    [b, ragged s, h, d].
    """
    if AITER_ROPE_BACKEND and _aiter.takes(t, freqs):
        return _aiter.sequences(_AITER, t, transpose_output_memory, freqs)
    return _rotate(t, freqs, batch_first=transpose_output_memory)


def fused_apply_rotary_pos_emb_cached(
    t: Tensor, cos_: Tensor, sin_: Tensor, transpose_output_memory: bool = False
) -> Tensor:
    """As `fused_apply_rotary_pos_emb`, from the angles' cosines and sines."""
    if AITER_ROPE_BACKEND and _aiter.takes(t, cos_, sin_):
        return _aiter.sequences(_AITER, t, transpose_output_memory, cos_, sin_)
    return _rotate(t, cos_, sin_, batch_first=transpose_output_memory)


def fused_apply_rotary_pos_emb_thd(t: Tensor, cu_seqlens: Tensor, freqs: Tensor) -> Tensor:
    """Turn packed sequences, [tokens, h, d]. The position restarts at each offset."""
    if t.is_nested:
        return _rotate(t, freqs, offsets=cu_seqlens)
    if AITER_ROPE_BACKEND and _aiter.takes(t, freqs):
        return _aiter.packed(_AITER, packed_as_batch(t), cu_seqlens, freqs)
    return _rotate(packed_as_batch(t), freqs, offsets=cu_seqlens).squeeze(1)


def fused_apply_rotary_pos_emb_2d(
    t: Tensor, img_h: int, img_w: int, cos_h: Tensor, sin_h: Tensor, cos_w: Tensor, sin_w: Tensor
) -> Tensor:
    """Turn half the channels of [b, H W, h, d] by row and half by column.

    These tables are [1, positions, 1, d / 2].
    """
    sequence = as_sequence(t, img_h, img_w)
    cos, sin = image_tables(img_h, img_w, t.shape[3], cos_h, sin_h, cos_w, sin_w)
    if AITER_ROPE_BACKEND and _aiter.takes(t, cos_h, sin_h, cos_w, sin_w):
        check(sequence, cos, sin, None, 2)
        return _aiter.images(_AITER, t, img_h, img_w, cos_h, sin_h, cos_w, sin_w)
    return _rotate(sequence, cos, sin, blocks=2, batch_first=True).transpose(0, 1)
