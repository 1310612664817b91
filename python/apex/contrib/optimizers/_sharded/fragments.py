"""The buckets as Apex describes them to a subclass, and a gatherer that such a subclass extends."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from apex.contrib.optimizers._sharded import wire
from apex.contrib.optimizers._sharded.gatherer import Gatherer
from apex.contrib.optimizers._sharded.layout import Bucket, Dtypes, Slot
from apex.contrib.optimizers._sharded.tensors import copy_all

Range = tuple[int, int]


@dataclass
class ParameterFragment:
    """A parameter's place in a bucket. No parameter spans buckets, so each has one."""

    param_group_id: int
    param_id: int
    bucket_id: int
    param_range: Range
    bucket_range: Range
    in_local_shard: bool
    # This rank's piece: in the shard, in the bucket, and in the parameter.
    shard_range: Range | None
    shard_bucket_range: Range | None
    shard_param_range: Range | None


def fragment_of(slot: Slot, group_id: int, param_id: int) -> ParameterFragment:
    start, first, last = slot.in_bucket.start, slot.in_param.start, slot.in_param.stop
    is_owned = first < last
    return ParameterFragment(
        param_group_id=group_id,
        param_id=param_id,
        bucket_id=slot.bucket.index,
        param_range=(0, slot.shape.numel()),
        bucket_range=(start, slot.in_bucket.stop),
        in_local_shard=is_owned,
        shard_range=(slot.in_shard.start, slot.in_shard.stop) if is_owned else None,
        shard_bucket_range=(start + first, start + last) if is_owned else None,
        shard_param_range=(first, last) if is_owned else None,
    )


class StateBucket:
    """A subclass may append empty fragments, so that the bucket waits for their gradients too."""

    def __init__(self, bucket: Bucket, fragments: list[ParameterFragment]) -> None:
        self.bucket_size, self.shard_size = bucket.size, bucket.shard_size
        self.contiguous_buffer_offset, self.fragments = bucket.offset, fragments
        self.dtype, self.grad_sync_dtype, self.param_sync_dtype = bucket.dtypes

    def dtypes(self) -> Dtypes:
        return Dtypes(self.dtype, self.grad_sync_dtype, self.param_sync_dtype)


@dataclass
class ParameterBucket:
    """New values on their way: this rank's before the all-gather, and everyone's after it."""

    params_shard: Tensor | None = None
    params_bucket: Tensor | None = None


class SteeredGatherer(Gatherer):
    """Lets the optimizer's methods cast what is sent, and copy what arrives."""

    optimizer: Any

    def _pack(self, bucket: Bucket, pieces: Sequence[Tensor], shard: Tensor) -> None:
        values = torch.zeros_like(shard, dtype=pieces[0].dtype)
        copy_all(pieces, [values[slot.in_shard] for slot in bucket.slots])
        transit = self.optimizer._params_buckets[bucket.index] = ParameterBucket(values)
        self.optimizer._check_params_shard_dtypes({bucket.index: transit})
        shard.copy_(wire.encode(transit.params_shard, bucket))
        transit.params_shard = shard

    def _unpack(self, bucket: Bucket, buffer: Tensor) -> None:
        optimizer = self.optimizer
        optimizer._params_buckets[bucket.index].params_bucket = buffer
        optimizer._param_copy_fragments(optimizer._state_buckets()[bucket.index].fragments)
        del optimizer._params_buckets[bucket.index]
