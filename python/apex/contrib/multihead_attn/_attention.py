"""The steps that the layers and functions share. Sequences are [time, batch, features]."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from apex.normalization.fused_layer_norm import fused_layer_norm_affine

NORM_EPS = 1e-5


def project(x: Tensor, weight: Tensor, bias: Tensor | None, heads: int, parts: int) -> list[Tensor]:
    """Return `parts` tensors [batch, heads, time, d] from weight rows ordered [heads, parts, d]."""
    if x.dim() != 3 or x.size(2) != weight.size(1):
        raise RuntimeError(
            f"Attention takes [time, batch, {weight.size(1)}], but was given {list(x.shape)}."
        )
    if heads < 1 or weight.size(0) % (heads * parts):
        raise RuntimeError(
            f"A weight of {weight.size(0)} rows does not hold {parts} projections for each of "
            f"{heads} heads. Pass the number of heads that it was made for."
        )
    y = F.linear(x, weight, bias).unflatten(2, (heads, parts, weight.size(0) // (heads * parts)))
    # Split before permuting, so that the backward pass stacks straight into the product's layout.
    return [part.permute(1, 2, 0, 3) for part in (y.unbind(3) if parts > 1 else [y.squeeze(3)])]


def torch_mask(
    mask: Tensor, is_over_time: bool, is_additive: bool, sizes: Sequence[int], dtype: torch.dtype
) -> Tensor:
    """Return what to add, or True for what is seen. `sizes` are batch, queries and keys."""
    batch, queries, keys = sizes
    if mask.shape != (queries if is_over_time else batch, keys):
        wanted = (
            f"A mask over time must be [queries, keys] = {[queries, keys]}"
            if is_over_time
            else f"A padding mask must be [batch, keys] = {[batch, keys]}"
        )
        raise RuntimeError(f"{wanted}, but this one is {list(mask.shape)}.")
    if is_additive and not mask.is_floating_point():
        raise RuntimeError(
            f"mask_additive needs a floating-point mask, but this one is {mask.dtype}. "
            "Pass 0 for what is seen and -inf for what is hidden, or turn mask_additive off."
        )
    mask = (mask.to(dtype) if is_additive else mask == 0).contiguous()
    return mask if is_over_time else mask[:, None, None]


def dropout_rate(p: float, is_training: bool) -> float:
    if not 0 <= p <= 1:
        raise ValueError(f"The dropout probability must be between 0 and 1, but is {p}.")
    return float(p) if is_training else 0.0


def fused_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, p: float = 0.0, scale: float | None = None
) -> Tensor:
    if mask is not None and mask.requires_grad and not q.requires_grad:
        # PyTorch's GPU kernel saves what its backward needs only if q, k or v has a gradient.
        q = q.detach().requires_grad_()
    return F.scaled_dot_product_attention(q, k, v, mask, p, scale=scale)


def attend(
    qkv: Sequence[Tensor],
    mask: Tensor | None,
    is_over_time: bool,
    is_additive: bool,
    p: float,
    scale: float | None = None,
) -> Tensor:
    """Return the heads' results side by side, as [time, batch, features]."""
    q, k, v = qkv
    if q.size(0) != k.size(0):
        raise RuntimeError(
            f"The queries have a batch of {q.size(0)} and the keys one of {k.size(0)}. "
            "Pass both as [time, batch, features]."
        )
    if mask is not None:
        sizes = q.size(0), q.size(2), k.size(2)
        mask = torch_mask(mask, is_over_time, is_additive, sizes, q.dtype)
    scale = None if scale is None else float(scale)
    context = fused_attention(q, k, v, mask, p, scale)
    return context.permute(2, 0, 1, 3).flatten(2)


def normalize(x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    return fused_layer_norm_affine(x, gamma, beta, gamma.shape, NORM_EPS)
