"""Batch norm of [N, H, W, C], with an optional add and ReLU."""

from __future__ import annotations

import torch
from torch import Tensor

from apex.contrib.groupbn._layer import GroupedBatchNorm

__all__ = ["BatchNorm2d_NHWC"]


class BatchNorm2d_NHWC(GroupedBatchNorm):
    """Computes `relu(batch_norm(x) + z)` with the statistics of `bn_group` consecutive ranks.

    The arguments that tune Apex's launches have no effect. By position, AMD's Apex has
    `torch_channels_last` before them and NVIDIA's does not, so a bool in that place is taken as it.
    """

    def __init__(
        self,
        num_features: int,
        fuse_relu: bool = False,
        bn_group: int = 1,
        *tuning: int,
        torch_channels_last: bool = False,
        max_cta_per_sm: int = 2,
        cta_launch_margin: int = 12,
        multi_stream: bool = False,
    ) -> None:
        super().__init__(num_features)
        if tuning and isinstance(tuning[0], bool):
            torch_channels_last, tuning = tuning[0], tuning[1:]
        if len(tuning) > 3:
            raise TypeError(
                "BatchNorm2d_NHWC got too many positional arguments. Pass them by name."
            )
        self.fuse_relu, self.bn_group = fuse_relu, bn_group
        self.torch_channels_last = torch_channels_last
        self._join("bn_group", bn_group)

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        self._check(x, z, "NCHW" if self.torch_channels_last else "NHWC")
        relu = bool(self.fuse_relu)
        if self.torch_channels_last:
            x = x.contiguous(memory_format=torch.channels_last)
            return self._normalize(x, z, relu, self.bn_group)
        x, z = x.contiguous().permute(0, 3, 1, 2), None if z is None else z.permute(0, 3, 1, 2)
        return self._normalize(x, z, relu, self.bn_group).permute(0, 2, 3, 1)

    def extra_repr(self) -> str:
        return (
            f"{self.num_features}, fuse_relu={self.fuse_relu}, bn_group={self.bn_group}, "
            f"torch_channels_last={self.torch_channels_last}"
        )
