"""The ranks that train one model, and their collectives."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from apex._compat import torch_is_before
from apex.parallel._groups import ProcessGroup

Work = Any


class Ranks:
    """The ranks of `shards` divide the state, and those of `replicas` hold the same part."""

    # Whether the result of a reduce-scatter replaces this rank's part of its input.
    scatters_in_place = False

    def __init__(
        self,
        everyone: ProcessGroup = None,
        shards: ProcessGroup = None,
        replicas: ProcessGroup = None,
        scatters: bool = True,
    ) -> None:
        self.everyone = dist.group.WORLD if everyone is None else everyone
        self.shards = self.everyone if shards is None else shards
        self.replicas = replicas
        given = [group for group in (self.everyone, self.shards, replicas) if group is not None]
        if any(dist.get_rank(group) < 0 for group in given):
            raise ValueError(
                f"Rank {dist.get_rank()} is not in a process group that it was given. "
                "Give each rank the groups that it belongs to."
            )
        # The gloo of an old PyTorch cannot overlap a reduce-scatter, or a gather into one tensor.
        self._old_gloo = torch_is_before(2, 3) and "nccl" not in dist.get_backend(self.shards)
        self._scatters = scatters and not self._old_gloo
        self.size = dist.get_world_size(self.everyone)
        self.shard_count = dist.get_world_size(self.shards)
        self.shard_index = dist.get_rank(self.shards)
        self.replica_count = 1 if replicas is None else dist.get_world_size(replicas)
        if self.shard_count * self.replica_count != self.size:
            raise ValueError(
                f"process_group has {self.size} ranks, but distributed_process_group has "
                f"{self.shard_count} and redundant_process_group {self.replica_count}. "
                "Pass groups whose sizes multiply to that of process_group."
            )

    def own(self, flat: Tensor) -> Tensor:
        size = flat.numel() // self.shard_count
        return flat[self.shard_index * size : (self.shard_index + 1) * size]

    def start_scatter(self, flat: Tensor) -> tuple[Work, Tensor]:
        """Start to sum `flat`, and return where this rank's part will be: perhaps inside it."""
        if not self._scatters:
            return dist.all_reduce(flat, group=self.shards, async_op=True), self.own(flat)
        shard = self.own(flat) if self.scatters_in_place else torch.empty_like(self.own(flat))
        # Newer releases of PyTorch have renamed this function and the next.
        scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        return scatter(shard, flat, group=self.shards, async_op=True), shard

    def start_gather(self, flat: Tensor) -> Work:
        """Start to fill `flat` with each rank's own part of it."""
        if not flat.is_floating_point():  # no backend has int16
            flat = flat.view(torch.uint8)
        if self._old_gloo:
            parts = list(flat.view(self.shard_count, -1))
            return dist.all_gather(parts, self.own(flat), group=self.shards, async_op=True)
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        return gather(flat, self.own(flat), group=self.shards, async_op=True)

    def start_replica_sum(self, shard: Tensor) -> Work | None:
        if self.replica_count == 1:
            return None
        return dist.all_reduce(shard, group=self.replicas, async_op=True)

    def sum_over_shards(self, tensor: Tensor) -> Tensor:
        dist.all_reduce(tensor, group=self.shards)
        return tensor

    def any_of_all(self, flags: Tensor) -> Tensor:
        dist.all_reduce(flags, dist.ReduceOp.MAX, self.everyone)
        return flags

    def copy_from_first(self, tensor: Tensor) -> Tensor:
        dense = tensor.contiguous()
        dist.broadcast(dense, dist.get_global_rank(self.everyone, 0), self.everyone)
        return tensor if dense is tensor else tensor.copy_(dense)


def grid(everyone: ProcessGroup, shard_count: int) -> tuple[ProcessGroup, ProcessGroup]:
    """Return this rank's groups of shards and of replicas. Neighbours divide the state."""
    size = dist.get_world_size(everyone)
    if shard_count in (0, size):
        return None, None
    if shard_count < 0 or size % shard_count or size != dist.get_world_size():
        raise ValueError(
            f"dwu_group_size is {shard_count}. Pass 0, or a divisor of the world size "
            f"{dist.get_world_size()} and no process_group."
        )
    rows = [list(range(first, first + shard_count)) for first in range(0, size, shard_count)]
    columns = [list(column) for column in zip(*rows)]
    shards, _ = dist.new_subgroups_by_enumeration(rows)
    replicas, _ = dist.new_subgroups_by_enumeration(columns)
    return shards, replicas
