"""The two passes of apex.contrib.fmha, without autograd.

`bwd` computes the attention again, so it must know what dropout did. That is what `S` records.
PyTorch's fused attention takes no such record, so with dropout both passes use matrix products.
Rows past the last sequence give zeros, whatever `zero_tensors` says.
"""

from __future__ import annotations

import torch
from torch import Tensor

from apex.contrib.fmha import _packed

# In S, a weight that dropout kept is 1 and one that it dropped is 0.
_NO_DROPOUT = -1


def _record_shape(qkv: Tensor, cu_seqlens: Tensor, max_s: int) -> tuple[int, ...]:
    side = -(-max_s // 128) * 128
    return len(cu_seqlens) - 1, qkv.size(2), side, side


def _attend(qkv: Tensor, record: Tensor, cu_seqlens: Tensor, p: float, max_s: int) -> Tensor:
    if p == 0:
        return _packed.attend(qkv, cu_seqlens, max_s)
    kept = record[:, :, :max_s, :max_s].to(torch.promote_types(qkv.dtype, torch.float32))
    factors = torch.where(kept == _NO_DROPOUT, 1, kept / (1 - p) if p < 1 else kept)
    return _packed.attend(qkv, cu_seqlens, max_s, factors=factors)


@torch.no_grad()
def fwd(
    qkv: Tensor,
    cu_seqlens: Tensor,
    p: float,
    max_s: int,
    is_training: bool,
    is_nl: bool,
    zero_tensors: bool,
    generator: torch.Generator | None,
) -> list[Tensor]:
    """Return [context, S] for qkv of [tokens, 3, heads, head_dim]. `is_nl` has no effect."""
    _packed.check(qkv, cu_seqlens, p, max_s)
    p, max_s = p if is_training else 0.0, int(max_s)
    shape = _record_shape(qkv, cu_seqlens, max_s)
    if p == 0:
        record = qkv.new_full((), _NO_DROPOUT).expand(shape)
    else:
        record = qkv.new_zeros(shape)
        record[:, :, :max_s, :max_s].bernoulli_(1 - p, generator=generator)
    return [_attend(qkv, record, cu_seqlens, p, max_s), record]


def bwd(
    dy: Tensor, qkv: Tensor, S: Tensor, cu_seqlens: Tensor, p: float, max_s: int, zero_tensors: bool
) -> list[Tensor]:
    """Return the gradient of qkv, and an empty tensor in place of Apex's scratch."""
    _packed.check(qkv, cu_seqlens, p, max_s)
    max_s = int(max_s)
    if S.shape != (shape := _record_shape(qkv, cu_seqlens, max_s)):
        raise RuntimeError(
            f"S is {list(S.shape)}, but these arguments need {list(shape)}. "
            "Pass the S that fwd returned, and the same cu_seqlens and max_s."
        )
    with torch.enable_grad():
        qkv = qkv.detach().requires_grad_()
        context = _attend(qkv, S, cu_seqlens, p, max_s)
    return [*torch.autograd.grad(context, qkv, dy.reshape(context.shape)), qkv.new_empty(0)]


def bwd_nl(
    dy: Tensor, qkv: Tensor, S: Tensor, cu_seqlens: Tensor, p: float, max_s: int, zero_tensors: bool
) -> list[Tensor]:
    """Return what `bwd` does, and one more empty tensor."""
    return [*bwd(dy, qkv, S, cu_seqlens, p, max_s, zero_tensors), qkv.new_empty(0)]
