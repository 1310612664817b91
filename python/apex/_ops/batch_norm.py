"""The sums of a batch norm's backward, for contiguous tensors. channels.py has the general form."""

from __future__ import annotations

import torch
from torch import Tensor

from apex import _abi
from apex._ops._call import Call
from apex._ops._registry import define
from apex._ops._tensors import Operands, aligned, arithmetic_of, dense, has_work, in_kernel


@define("(Tensor dy, Tensor x, Tensor mean) -> Tensor")
def channel_sums(dy: Tensor, x: Tensor, mean: Tensor) -> Tensor:
    """Return [2, channels]: the sums of dy, and of dy * (x - mean). The channel is axis 1."""
    operands = Operands("batch norm", "the input", x)
    if x.dim() < 2:
        raise operands.error(f"the input has shape {list(x.shape)}, but must have 2 or more axes.")
    (batch, channels), wide = x.shape[:2], arithmetic_of(x.dtype)
    operands.floating("dy", dy, x.shape)
    operands.floating("mean", mean, (channels,))
    if not has_work(x):
        return x.new_zeros((2, channels), dtype=wide)

    centre = dense(mean, wide)
    if not in_kernel(x):
        slope = dy.to(wide).reshape(batch, channels, -1)
        products = (x.reshape(slope.shape) - centre.unsqueeze(1)).mul_(slope)
        return torch.stack((slope.sum(2), products.sum(2))).sum(1)
    call, sums = Call(x.device), x.new_empty((2, batch, channels), dtype=wide)
    arrays = call.array(aligned(dy)), call.array(aligned(x)), centre.data_ptr()
    settings = _abi.ChannelSums(batch, channels, x.numel() // (batch * channels), *arrays)
    call.run("apex_channel_sums", settings, sums.data_ptr())
    return sums.sum(1)
