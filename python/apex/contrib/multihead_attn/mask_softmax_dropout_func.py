from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from apex.contrib.multihead_attn._attention import dropout_rate, torch_mask


def fast_mask_softmax_dropout_func(
    is_training: bool,
    heads: int,
    inputs: Tensor,
    pad_mask: Tensor | None,
    mask_additive: bool,
    dropout_prob: float,
    /,
) -> Tensor:
    """Return dropout(softmax(inputs + mask)) for scores [batch * heads, queries, keys].

    `pad_mask` is [batch, keys]. It is added, or else hides the keys where it is not zero.
    """
    if inputs.dim() != 3 or heads < 1 or inputs.size(0) % heads:
        raise RuntimeError(
            f"The scores must be [batch * {heads} heads, queries, keys], "
            f"but are {list(inputs.shape)}."
        )
    scores = inputs.unflatten(0, (inputs.size(0) // heads, heads))
    if pad_mask is not None:
        sizes = scores.size(0), *inputs.shape[1:]
        wide = torch.promote_types(inputs.dtype, torch.float32)
        mask = torch_mask(pad_mask, False, mask_additive, sizes, wide)
        scores = scores + mask if mask_additive else scores.masked_fill(~mask, -torch.inf)
    weights = scores.softmax(-1).to(inputs.dtype).flatten(0, 1)
    return F.dropout(weights, dropout_rate(dropout_prob, is_training))
