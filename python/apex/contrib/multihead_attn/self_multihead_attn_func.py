from __future__ import annotations

from torch import Tensor
from torch.nn import functional as F

from apex.contrib.multihead_attn._attention import attend, dropout_rate, project


def self_attn_func(
    use_time_mask: bool,
    is_training: bool,
    heads: int,
    scale: float,
    x: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    b_in: Tensor | None,
    b_out: Tensor | None,
    mask: Tensor | None,
    mask_additive: bool,
    p: float,
    /,
) -> Tensor:
    """SelfMultiheadAttn as a function, with the given scale of the scores."""
    qkv, p = project(x, w_in, b_in, heads, 3), dropout_rate(p, is_training)
    return F.linear(attend(qkv, mask, use_time_mask, mask_additive, p, scale), w_out, b_out)
