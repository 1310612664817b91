"""Cross entropy of logits whose vocabulary is split over the tensor group."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from apex.transformer._checks import require
from apex.transformer._collectives import finish, start_reduce
from apex.transformer.parallel_state import (
    get_tensor_model_parallel_rank,
    get_tensor_model_parallel_world_size,
)

__all__ = ["vocab_parallel_cross_entropy"]


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, smoothing: float) -> Tensor:
        share = logits.shape[-1]
        words = share * get_tensor_model_parallel_world_size()
        # The target's probability is `sharp + even`, and every other word's is `even`.
        ctx.even = smoothing / max(words - 1, 1)
        ctx.sharp = 1 - ctx.even * words
        ctx.dtype = logits.dtype

        index = target.long().unsqueeze(-1) - share * get_tensor_model_parallel_rank()
        elsewhere = (index < 0) | (index >= share)
        index.masked_fill_(elsewhere, 0)
        wide = torch.promote_types(logits.dtype, torch.float32)
        peak = finish(start_reduce(logits.amax(-1, keepdim=True).to(wide), dist.ReduceOp.MAX))
        shifted = logits - peak
        expected = shifted.gather(-1, index).masked_fill_(elsewhere, 0) * ctx.sharp
        if smoothing:
            expected += shifted.sum(-1, keepdim=True) * ctx.even
        weights = shifted.exp_()
        sums = torch.stack([weights.sum(-1, keepdim=True), expected])
        total, expected = finish(start_reduce(sums))
        ctx.save_for_backward(weights.div_(total), index, elsewhere)
        return (total.squeeze(-1).log() - expected.squeeze(-1)).to(logits.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        softmax, index, elsewhere = ctx.saved_tensors
        slopes = softmax - ctx.even
        slopes.scatter_add_(-1, index, (~elsewhere).to(slopes.dtype) * -ctx.sharp)
        return slopes.mul_(gradient.unsqueeze(-1)).to(ctx.dtype), None, None


def vocab_parallel_cross_entropy(
    vocab_parallel_logits: Tensor, target: Tensor, label_smoothing: float = 0.0
) -> Tensor:
    """Return the loss of each target, the same on every rank. No target is ignored."""
    require(0 <= label_smoothing < 1, f"label_smoothing is {label_smoothing}. Keep it in [0, 1).")
    if vocab_parallel_logits.shape[:-1] != target.shape or target.is_floating_point():
        raise ValueError(
            f"The logits have shape {list(vocab_parallel_logits.shape)}, and the targets are "
            f"{target.dtype} of shape {list(target.shape)}. Pass one integer for each row."
        )
    return _CrossEntropy.apply(vocab_parallel_logits, target, label_smoothing)
