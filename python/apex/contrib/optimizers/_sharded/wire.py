"""How parameters travel. An integer dtype carries the most significant bytes of each value."""

from __future__ import annotations

import torch
from torch import Tensor

from apex.contrib.optimizers._sharded.layout import Bucket


def encode(values: Tensor, bucket: Bucket) -> Tensor:
    sent = bucket.param_sync_dtype
    if sent.is_floating_point or values.dtype == sent:
        return values.to(sent)
    return _top_bytes(values.to(bucket.param_dtype), sent)


def decode(sent: Tensor, bucket: Bucket) -> Tensor:
    """Return floating-point values: the same tensor, if it has such."""
    return sent if sent.is_floating_point() else _top_bytes(sent, bucket.param_dtype)


def as_received(values: Tensor, bucket: Bucket) -> Tensor:
    """Return what a parameter becomes when these values are sent."""
    return decode(encode(values, bucket), bucket).to(bucket.param_dtype)


def _top_bytes(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Drop low bytes, or add zeros for them. The low ones come first in memory."""
    count, kept = tensor.numel(), min(tensor.element_size(), dtype.itemsize)
    source = tensor.reshape(count).clone(memory_format=torch.contiguous_format)
    result = tensor.new_zeros(count, dtype=dtype)
    if count:
        rows = [flat.view(torch.uint8).view(count, -1) for flat in (result, source)]
        rows[0][:, -kept:] = rows[1][:, -kept:]
    return result.view(tensor.shape)
