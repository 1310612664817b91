from __future__ import annotations

from torch import Tensor
from torch.nn import functional as F

from apex.contrib.multihead_attn._attention import attend, dropout_rate, project


def fast_encdec_attn_func(
    use_time_mask: bool,
    is_training: bool,
    heads: int,
    x_q: Tensor,
    x_kv: Tensor,
    w_q: Tensor,
    w_kv: Tensor,
    w_out: Tensor,
    mask: Tensor | None,
    p: float,
    /,
) -> Tensor:
    """EncdecMultiheadAttn without biases as a function."""
    qkv = project(x_q, w_q, None, heads, 1) + project(x_kv, w_kv, None, heads, 2)
    return F.linear(attend(qkv, mask, use_time_mask, False, dropout_rate(p, is_training)), w_out)
