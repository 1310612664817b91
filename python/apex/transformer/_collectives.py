"""Collectives over the tensor group, without autograd. A group of one rank needs no group.

Each `start_*` returns its result, which may be read once the function beside it has been called.
"""

from __future__ import annotations

from typing import Any, Callable

import torch.distributed as dist
from torch import Tensor

from apex.transformer._checks import require
from apex.transformer._devices import is_gloo
from apex.transformer.parallel_state import (
    get_tensor_model_parallel_group,
    get_tensor_model_parallel_rank,
    get_tensor_model_parallel_world_size,
)

Started = tuple[Tensor, Callable[[], Any]]


def done(x: Tensor) -> Started:
    return x, lambda: None


def finish(started: Started) -> Tensor:
    result, wait = started
    wait()
    return result


def _share(x: Tensor, axis: int) -> int:
    ranks = get_tensor_model_parallel_world_size()
    require(
        x.shape[axis] % ranks == 0,
        f"Axis {axis} of shape {list(x.shape)} cannot be split over {ranks} tensor-parallel "
        f"ranks. Pad it to a multiple of {ranks}.",
    )
    return x.shape[axis] // ranks


def own_part(x: Tensor, axis: int) -> Tensor:
    """Return a view of this rank's part of an axis."""
    share = _share(x, axis)
    return x.narrow(axis, get_tensor_model_parallel_rank() * share, share)


def start_reduce(x: Tensor, op: Any = dist.ReduceOp.SUM) -> Started:
    """Overwrites a contiguous argument."""
    if get_tensor_model_parallel_world_size() == 1:
        return done(x)
    x = x.contiguous()
    return x, dist.all_reduce(x, op, get_tensor_model_parallel_group(), async_op=True).wait


def start_gather(x: Tensor) -> Started:
    """Join the ranks' tensors along axis 0."""
    ranks = get_tensor_model_parallel_world_size()
    if ranks == 1:
        return done(x)
    group, x = get_tensor_model_parallel_group(), x.contiguous()
    whole = x.new_empty(ranks * len(x), *x.shape[1:])
    # Whether gloo can gather into one tensor, or reduce-scatter, depends on release and device.
    if is_gloo(group, x.device):
        parts = list(whole.view(ranks, *x.shape).unbind())
        return whole, dist.all_gather(parts, x, group, async_op=True).wait
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return whole, gather(whole, x, group=group, async_op=True).wait


def start_reduce_scatter(x: Tensor) -> Started:
    """Sum over the ranks, and keep this rank's part of axis 0."""
    if get_tensor_model_parallel_world_size() == 1:
        return done(x)
    group, x = get_tensor_model_parallel_group(), x.contiguous()
    part = x.new_empty(_share(x, 0), *x.shape[1:])
    if is_gloo(group, x.device):
        started = start_reduce(x.clone())
        return part, lambda: part.copy_(own_part(finish(started), 0))
    scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    return part, scatter(part, x, group=group, async_op=True).wait
