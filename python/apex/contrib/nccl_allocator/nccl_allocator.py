from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from apex.contrib.nccl_allocator import _pools
from apex.contrib.nccl_allocator._pools import Pool
from apex.parallel._groups import ProcessGroup


def init() -> None:
    """Turn on NVLink SHARP, and have only pools registered. Call it before the first group."""
    os.environ.update(NCCL_NVLS_ENABLE="1", TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK="0")


def create_nccl_mem_pool(symmetric: bool | None = None, *, group: ProcessGroup = None) -> Pool:
    """Return a `torch.cuda.MemPool` of the current GPU, on NCCL's allocator.

    All ranks must allocate alike from a symmetric pool. `group` is needed only if the world is not
    on NCCL.
    """
    return _pools.new_pool(_pools.backend_of(group), bool(symmetric))


@contextmanager
def nccl_mem(
    pool: Pool = None,
    enabled: bool = True,
    device: torch.device | str | int | None = None,
    group: ProcessGroup = None,
) -> Iterator[None]:
    """Allocate from `pool`, and then register it with the group, by default the world.

    Without a pool it takes one that the GPU keeps for as long as the process runs.
    """
    if isinstance(pool, bool):  # Apex's earlier form, whose one argument was the switch
        pool, enabled = None, enabled and pool
    if not enabled:
        yield
        return
    gpu, backend = _pools.gpu_of(device), _pools.backend_of(group)
    pool = _pools.shared_pool(backend, gpu) if pool is None else pool
    with torch.cuda.use_mem_pool(pool, gpu):
        yield
    _pools.register(backend, pool)
