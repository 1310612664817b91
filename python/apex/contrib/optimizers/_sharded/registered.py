"""`nccl_ub`: a reducer whose buffers are in memory that NCCL uses in place."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex.contrib.optimizers._sharded.layout import Bucket
from apex.contrib.optimizers._sharded.steering import SteeredReducer


class RegisteredReducer(SteeredReducer):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        try:
            from apex.contrib.nccl_allocator import _pools
        except ImportError as error:
            raise RuntimeError(f"nccl_ub=True is not available: {error}") from error
        self._pools, self._backend = _pools, _pools.backend_of(self._ranks.shards)
        self._registered: set[Bucket] = set()
        # The result is then in registered memory too.
        self._ranks.scatters_in_place = True

    def _pool_for(self, bucket: Bucket) -> Any:
        return self._pools.shared_pool(self._backend, bucket.device)

    def buffer(self, bucket: Bucket) -> Tensor:
        if bucket in self._buffers:
            return self._buffers[bucket]
        with torch.cuda.use_mem_pool(self._pool_for(bucket), bucket.device):
            return super().buffer(bucket)

    def _send_next(self) -> None:
        # Here and not in `buffer`, since all ranks must have registered by the same collective.
        if (bucket := self._layout.buckets[self._sent]) not in self._registered:
            # A group has no communicator to register with before its first collective.
            self._ranks.sum_over_shards(self.buffer(bucket).new_zeros(1))
            self._pools.register(self._backend, self._pool_for(bucket))
            self._registered.add(bucket)
        super()._send_next()
