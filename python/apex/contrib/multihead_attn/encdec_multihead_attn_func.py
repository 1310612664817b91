from __future__ import annotations

from torch import Tensor
from torch.nn import functional as F

from apex.contrib.multihead_attn._attention import attend, dropout_rate, project


def encdec_attn_func(
    use_time_mask: bool,
    is_training: bool,
    heads: int,
    scale: float,
    x_q: Tensor,
    x_kv: Tensor,
    w_q: Tensor,
    w_kv: Tensor,
    w_out: Tensor,
    b_q: Tensor | None,
    b_kv: Tensor | None,
    b_out: Tensor | None,
    mask: Tensor | None,
    p: float,
    /,
) -> Tensor:
    """EncdecMultiheadAttn as a function, with the given scale of the scores."""
    qkv = project(x_q, w_q, b_q, heads, 1) + project(x_kv, w_kv, b_kv, heads, 2)
    p = dropout_rate(p, is_training)
    return F.linear(attend(qkv, mask, use_time_mask, False, p, scale), w_out, b_out)
