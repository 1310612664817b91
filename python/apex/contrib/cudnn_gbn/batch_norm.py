"""Batch norm of [N, C, H, W] over a group of ranks. Despite the name, it needs no cuDNN."""

from __future__ import annotations

import torch.distributed as dist
from torch import Tensor

from apex._autocast_utils import _cast
from apex._compat import get_autocast_dtype, is_autocast_enabled
from apex.contrib.groupbn._layer import GroupedBatchNorm
from apex.parallel._groups import is_distributed

__all__ = ["GroupBatchNorm2d"]


class GroupBatchNorm2d(GroupedBatchNorm):
    """`torch.nn.BatchNorm2d` with the statistics of `group_size` consecutive ranks."""

    def __init__(
        self,
        num_features: int,
        group_size: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)
        self._join("group_size", group_size)
        self.group_size = group_size
        rank = dist.get_rank() if is_distributed() else 0
        self.group_id, self.group_rank = rank // group_size, rank % group_size

    def forward(self, input: Tensor) -> Tensor:
        self._check(input, None, "NCHW")
        device = "cuda" if input.is_cuda else "cpu"
        if is_autocast_enabled(device):
            input = _cast(input, get_autocast_dtype(device), device)
        return self._normalize(input, None, False, self.group_size)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, group_size={self.group_size}"
