"""Gives every rank the updated parameters."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from apex.contrib.optimizers._sharded import wire
from apex.contrib.optimizers._sharded.guard import guard, release
from apex.contrib.optimizers._sharded.layout import Bucket, Dtypes
from apex.contrib.optimizers._sharded.ranks import Ranks, Work
from apex.contrib.optimizers._sharded.tensors import copy_all


class Gatherer:
    def __init__(self, ranks: Ranks, overlaps: bool, depth: int, keeps_buffers: bool) -> None:
        self._ranks, self._depth = ranks, depth
        self.overlaps, self.keeps_buffers = overlaps, keeps_buffers
        # One buffer for all buckets of the same dtypes. A later bucket has its own.
        self.flat: dict[Dtypes, Tensor] = {}
        self._buffers: dict[Bucket, Tensor] = {}
        self._arriving: dict[Bucket, tuple[Work, Tensor]] = {}

    def buffer(self, bucket: Bucket) -> Tensor:
        """Return where the bucket arrives. If that is kept, the parameters move into it."""
        flat, end = self.flat.get(bucket.dtypes), bucket.offset + bucket.size
        if flat is not None and end <= flat.numel():
            return flat[bucket.offset : end]
        if bucket in self._buffers:
            return self._buffers[bucket]
        buffer = bucket.zeros(bucket.param_sync_dtype)
        if self.keeps_buffers:
            self._buffers[bucket] = buffer
            _move_in(bucket, buffer)
        return buffer

    def join_buffers(self, buckets: list[Bucket]) -> None:
        """Move the parameters into one buffer for all buckets of the same dtypes."""
        self.keeps_buffers = True
        for last in {bucket.dtypes: bucket for bucket in buckets}.values():
            size = last.offset + last.size
            if len(self.flat.get(last.dtypes, ())) != size:
                dtype = last.param_sync_dtype
                self.flat[last.dtypes] = torch.zeros(size, dtype=dtype, device=last.device)
        self._buffers.clear()
        for bucket in buckets:
            _move_in(bucket, self.buffer(bucket))

    def send(self, bucket: Bucket, pieces: Sequence[Tensor]) -> None:
        """Start to gather a bucket, given this rank's piece of each of its parameters."""
        buffer = self.buffer(bucket)
        self._pack(bucket, pieces, self._ranks.own(buffer))
        self._arriving[bucket] = self._ranks.start_gather(buffer), buffer
        if self.overlaps:
            for slot in bucket.slots:
                guard(slot.param, partial(self._receive, bucket))
        elif len(self._arriving) > self._depth:
            self._receive(next(iter(self._arriving)))

    def wait(self) -> None:
        for bucket in list(self._arriving):
            self._receive(bucket)

    @torch.no_grad()
    def _receive(self, bucket: Bucket) -> None:
        if bucket not in self._arriving:  # a tracer has copied a parameter along with its guard
            raise RuntimeError(
                "A parameter was traced, as by torch.compile, before its new value had arrived. "
                "Call the optimizer's param_sync() before forward, or turn overlap_param_sync off."
            )
        work, buffer = self._arriving.pop(bucket)
        for slot in bucket.slots:
            release(slot.param)
        work.wait()
        if buffer.is_cuda and self.overlaps:
            buffer.record_stream(torch.cuda.current_stream(buffer.device))
        self._unpack(bucket, buffer)

    def _pack(self, bucket: Bucket, pieces: Sequence[Tensor], shard: Tensor) -> None:
        is_float = shard.is_floating_point()
        values = shard if is_float else torch.zeros_like(shard, dtype=bucket.param_dtype)
        copy_all(pieces, [values[slot.in_shard] for slot in bucket.slots])
        if not is_float:
            shard.copy_(wire.encode(values, bucket))

    def _unpack(self, bucket: Bucket, buffer: Tensor) -> None:
        values = wire.decode(buffer, bucket)
        views = {slot.param: values[slot.in_bucket] for slot in bucket.slots}
        apart = [param for param, view in views.items() if param.data_ptr() != view.data_ptr()]
        copy_all([views[param] for param in apart], apart)


def _move_in(bucket: Bucket, buffer: Tensor) -> None:
    for slot in bucket.slots:
        if slot.param.dtype == buffer.dtype and slot.param.is_contiguous():
            slot.param.data = buffer[slot.in_bucket].view(slot.shape).copy_(slot.param)
