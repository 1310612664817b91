"""softmax(q k' / sqrt(d) + bias + (mask - 1) inf) v, for tensors of [..., heads, length, d].

The mask is 1 for the keys that are seen. It and the bias broadcast to [..., heads, queries, keys].
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from apex.contrib.multihead_attn._attention import fused_attention

_is_enabled = False


def is_enabled() -> bool:
    """Return the flag by which callers choose AttnTri. Nothing here reads it."""
    return _is_enabled


def enable() -> None:
    global _is_enabled
    _is_enabled = True


def disable() -> None:
    global _is_enabled
    _is_enabled = False


def CanSchTriMHA(
    in_shape: Sequence[int], has_bias: bool = True, inf: float = 1e9, training: bool = True
) -> bool:
    """Return whether AttnTri takes queries of this shape. It takes any with an axis of heads."""
    return len(in_shape) >= 3


def AttnTri(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    inf: float = 1e9,
    is_training: bool = True,
) -> Tensor:
    """Return the attention. Autograd's mode says whether it has a gradient, not `is_training`."""
    _check(q, k, v, mask, bias)
    added = None if bias is None else bias.to(q.dtype).contiguous()
    if mask is not None and mask.numel():
        offsets = _offsets(mask, inf, q.dtype)
        added = offsets if added is None else added + offsets
    # The fused kernels take four axes.
    batch = q.shape[:-3]
    if added is not None:
        added = added[(None,) * (q.dim() - added.dim())]
        added = _four_axes(added.expand(*batch, -1, -1, k.size(-2)), batch)
    q, k, v = (_four_axes(each, batch) for each in (q, k, v))
    context = fused_attention(q, k, v, added)
    return context.reshape(*batch, *context.shape[1:])


def AttnBiasJIT(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, bias: Tensor, inf: float
) -> Tensor:
    return AttnTri(query, key, value, mask, bias, inf)


def AttnNoBiasJIT(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, inf: float) -> Tensor:
    return AttnTri(query, key, value, mask, None, inf)


def _four_axes(x: Tensor, batch: torch.Size) -> Tensor:
    return x.reshape(batch.numel(), *x.shape[-3:])


def _offsets(mask: Tensor, inf: float, dtype: torch.dtype) -> Tensor:
    """Return (mask - 1) inf, less its greatest value in each row, to which softmax is blind.

    Otherwise the scores of a row that is all padding would be lost in rounding, or overflow.
    """
    wide = mask.to(torch.promote_types(dtype, torch.float32))
    # This leaves room for the bias, and for the kernels' change of base.
    limit = torch.finfo(dtype).max / 4
    return ((wide - wide.amax(-1, keepdim=True)) * min(inf, limit)).to(dtype).contiguous()


def _check(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Tensor | None) -> None:
    pairs = k.shape[:-1] == v.shape[:-1] and k.shape[-1:] == q.shape[-1:]
    if q.dim() < 3 or q.shape[:-2] != k.shape[:-2] or not pairs:
        raise ValueError(
            f"q, k and v are {list(q.shape)}, {list(k.shape)} and {list(v.shape)}. Pass them as "
            "[..., heads, length, d], with as many keys as values, and one d for q and k."
        )
    scores = [*q.shape[:-1], k.size(-2)]
    for name, given in (("mask", mask), ("bias", bias)):
        if given is not None and (
            given.dim() > len(scores)
            or any(n not in (1, size) for n, size in zip(given.shape[::-1], scores[::-1]))
        ):
            raise ValueError(
                f"The {name} is {list(given.shape)}, which does not broadcast to the scores, "
                f"{scores}. Give it axes of size 1 where it does not vary."
            )
