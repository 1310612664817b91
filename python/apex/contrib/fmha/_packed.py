"""Pads packed sequences to one length, attends, and packs the result. The host never waits."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F


def check(qkv: Tensor, cu_seqlens: Tensor, p: float, max_s: int) -> None:
    if qkv.dim() != 4 or qkv.size(1) != 3 or not qkv.is_floating_point():
        raise RuntimeError(
            "qkv must be floating-point [tokens, 3, heads, head_dim], "
            f"but is {qkv.dtype} {list(qkv.shape)}."
        )
    is_integral = cu_seqlens.dtype in (torch.int32, torch.int64)
    if cu_seqlens.dim() != 1 or len(cu_seqlens) < 2 or not is_integral:
        raise RuntimeError(
            "cu_seqlens must be int32 [batch + 1]: where each sequence starts, and where the last "
            f"ends. It is {cu_seqlens.dtype} {list(cu_seqlens.shape)}."
        )
    if not 0 <= p <= 1:
        raise ValueError(f"The dropout probability must be between 0 and 1, but is {p}.")
    lengths = cu_seqlens.diff()
    fits = ((lengths >= 0) & (lengths <= max_s)).all()
    torch._assert_async(
        fits & (cu_seqlens[0] == 0) & (cu_seqlens[-1] <= len(qkv)),
        "cu_seqlens must rise from 0 to at most the number of tokens, by at most max_s at a time. "
        "Pass the running sum of the lengths, and the greatest length as max_s.",
    )


def attend(
    qkv: Tensor, cu_seqlens: Tensor, max_s: int, p: float = 0.0, factors: Tensor | None = None
) -> Tensor:
    """Return [tokens, heads, head_dim], with zeros past the last sequence.

    `factors`, [batch, heads, max_s, max_s], multiplies the weights in place of a random dropout.
    """
    tokens = len(qkv)
    if tokens == 0 or max_s == 0:
        return qkv[:, 0].masked_fill(qkv.new_ones((), dtype=torch.bool), 0)
    offsets = cu_seqlens.to(qkv.device, torch.int64).contiguous()
    places = torch.arange(max_s, device=qkv.device)
    rows = offsets[:-1, None] + places
    is_real = rows < offsets[1:, None]
    padded = qkv.index_select(0, rows.flatten() % tokens).unflatten(0, rows.shape)
    # Hiding a key does not keep its NaN from the result, so the padding is cleared too.
    padded = torch.where(is_real[:, :, None, None, None], padded, 0)
    q, k, v = (part.transpose(1, 2) for part in padded.unbind(2))
    # An empty sequence sees one key of padding, since a softmax over nothing is NaN.
    is_seen = (is_real | (places == 0))[:, None, None]
    if factors is None:
        context = F.scaled_dot_product_attention(q, k, v, is_seen, p)
    else:
        scores = q.to(factors.dtype) @ k.to(factors.dtype).mT * q.size(-1) ** -0.5
        weights = scores.masked_fill(~is_seen, -torch.inf).softmax(-1) * factors
        context = (weights @ v.to(factors.dtype)).to(qkv.dtype)

    token = torch.arange(tokens, device=qkv.device)
    sequence = torch.searchsorted(offsets, token, right=True) - 1
    sources = (sequence * max_s + token - offsets[sequence]) % rows.numel()
    packed = context.transpose(1, 2).flatten(0, 1).index_select(0, sources)
    return torch.where((token < offsets[-1])[:, None, None], packed, 0)
