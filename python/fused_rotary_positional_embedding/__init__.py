"""Rotary position embedding, without autograd.

Tables are [positions, 1, 1, r], and the first r channels turn. With `transpose_output` a result of
shape [s, b, h, d] lies in memory as [b, s, h, d]. Each backward takes dy and returns dx.
"""

from __future__ import annotations

from torch import Tensor

from apex._dispatch import rope as _layers
from apex.transformer.functional._rope_forms import as_sequence, image_tables, packed_as_batch

_rope = _layers.either_pass.call


def forward(x: Tensor, freqs: Tensor, transpose_output: bool) -> Tensor:
    return _rope(x, freqs, None, None, 1, False, transpose_output)


def backward(dy: Tensor, freqs: Tensor, transpose_output: bool) -> Tensor:
    return _rope(dy, freqs, None, None, 1, True, transpose_output)


def forward_cached(x: Tensor, cos: Tensor, sin: Tensor, transpose_output: bool) -> Tensor:
    return _rope(x, cos, sin, None, 1, False, transpose_output)


def backward_cached(dy: Tensor, cos: Tensor, sin: Tensor, transpose_output: bool) -> Tensor:
    return _rope(dy, cos, sin, None, 1, True, transpose_output)


def forward_thd(x: Tensor, cu_seqlens: Tensor, freqs: Tensor) -> Tensor:
    """Turn packed sequences, [tokens, h, d]. The position restarts at each offset."""
    return _rope(packed_as_batch(x), freqs, None, cu_seqlens, 1, False, False).squeeze(1)


def backward_thd(dy: Tensor, cu_seqlens: Tensor, freqs: Tensor) -> Tensor:
    return _rope(packed_as_batch(dy), freqs, None, cu_seqlens, 1, True, False).squeeze(1)


def forward_2d(x: Tensor, cos_h: Tensor, sin_h: Tensor, cos_w: Tensor, sin_w: Tensor) -> Tensor:
    """Turn half the channels of [b, H, W, h, d] by row and half by column, into [b, H W, h, d]."""
    return _turn_image(x, False, cos_h, sin_h, cos_w, sin_w)


def backward_2d(dy: Tensor, cos_h: Tensor, sin_h: Tensor, cos_w: Tensor, sin_w: Tensor) -> Tensor:
    return _turn_image(dy, True, cos_h, sin_h, cos_w, sin_w)


def _turn_image(x: Tensor, transposed: bool, *tables: Tensor) -> Tensor:
    if x.dim() != 5:
        raise RuntimeError(
            f"fused RoPE: the input has shape {list(x.shape)}. Reshape it to [b, H, W, h, d]."
        )
    sequence = as_sequence(x.flatten(1, 2), x.shape[1], x.shape[2])
    cos, sin = image_tables(x.shape[1], x.shape[2], x.shape[4], *tables)
    return _rope(sequence, cos, sin, None, 2, transposed, True).transpose(0, 1)
