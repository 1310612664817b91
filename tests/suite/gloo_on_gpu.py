"""Lets DTensors on a GPU use gloo, so that several ranks can share that GPU.

PyTorch's functional all-gather hands gloo a GPU address, which it reads on the host. These kernels
take the collectives that gloo lacks for a GPU through the host's memory.
"""

import functools

import torch
import torch.distributed as dist

from apex._compat import HAS_DTENSOR


def through_the_host(operator, tensor, *settings):
    result = operator(tensor.cpu(), *settings)
    return torch.ops._c10d_functional.wait_tensor(result).to(tensor.device)


def change_sharded_axis(tensor, gathered_axis, sharded_axis, group):
    if isinstance(group, str):
        group = dist.distributed_c10d._resolve_process_group(group)
    own = tensor.cpu().contiguous()
    parts = [torch.empty_like(own) for _ in range(group.size())]
    dist.all_gather(parts, own, group)
    shards = torch.cat(parts, gathered_axis).chunk(group.size(), sharded_axis)
    return shards[group.rank()].contiguous().to(tensor.device)


@functools.cache
def carry_dtensors():
    """Return the libraries, whose kernels last as long as they do."""
    if not HAS_DTENSOR:
        return ()
    functional, dtensor = (
        torch.library.Library(n, "IMPL") for n in ("_c10d_functional", "_dtensor")
    )
    for name in ("all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single"):
        operator = getattr(torch.ops._c10d_functional, name).default
        functional.impl(name, functools.partial(through_the_host, operator), "CUDA")
    dtensor.impl("shard_dim_alltoall", change_sharded_axis, "CUDA")
    return functional, dtensor
