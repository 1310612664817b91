"""softmax(scale * x) under a mask, without autograd. The scale may be a tensor."""

from __future__ import annotations

from torch import Tensor

from apex._dispatch import softmax as _layers
from scaled_softmax_cuda import backward

__all__ = ["backward", "forward", "get_batch_per_block"]


def forward(x: Tensor, mask: Tensor | None, scale: float | Tensor) -> Tensor:
    """Where the mask is set the result is 0, even if that is a whole row."""
    return _layers.forward.call(x, mask, float(scale), False)


def get_batch_per_block(queries: int, keys: int, batch: int, heads: int) -> int:
    """Return Apex's divisor, by which callers choose the fused path. Our kernels need none."""
    padded = 1 << max(keys - 1, 0).bit_length()
    return 128 // min(padded, 32) * (2 if padded <= 128 else 1)
