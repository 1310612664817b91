from __future__ import annotations

from torch import Tensor
from torch.nn import functional as F

from apex.contrib.multihead_attn._attention import attend, dropout_rate, normalize, project


def fast_encdec_attn_norm_add_func(
    use_time_mask: bool,
    is_training: bool,
    heads: int,
    x_q: Tensor,
    x_kv: Tensor,
    gamma: Tensor,
    beta: Tensor,
    w_q: Tensor,
    w_kv: Tensor,
    w_out: Tensor,
    mask: Tensor | None,
    p: float,
    /,
) -> Tensor:
    """EncdecMultiheadAttn with include_norm_add as a function."""
    normed, p = normalize(x_q, gamma, beta), dropout_rate(p, is_training)
    qkv = project(normed, w_q, None, heads, 1) + project(x_kv, w_kv, None, heads, 2)
    return x_q + F.dropout(F.linear(attend(qkv, mask, use_time_mask, False, p), w_out), p)
