from __future__ import annotations

from torch import Tensor
from torch.nn import functional as F

from apex.contrib.multihead_attn._attention import attend, dropout_rate, normalize, project


def fast_self_attn_norm_add_func(
    use_time_mask: bool,
    is_training: bool,
    heads: int,
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    mask: Tensor | None,
    p: float,
    /,
) -> Tensor:
    """SelfMultiheadAttn with include_norm_add as a function."""
    qkv, p = project(normalize(x, gamma, beta), w_in, None, heads, 3), dropout_rate(p, is_training)
    return x + F.dropout(F.linear(attend(qkv, mask, use_time_mask, False, p), w_out), p)
