"""Norms and flags that span the shards of DTensors, in one collective for each mesh."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from apex._multi_tensor.shards import Spread
from apex._ops import operator

_l2norm = operator("l2norm")


@lru_cache(256)
def constant(values: tuple[int, ...], device: torch.device) -> Tensor:
    """Kept, since the host waits for a copy to the GPU."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=torch.int64, device=device)


def _by_mesh(spreads: Sequence[Spread]) -> dict[Any, list[tuple[int, int]]]:
    """Return for each mesh of this rank its slots, and how many ranks hold each one's shard."""
    meshes: dict[Any, list[tuple[int, int]]] = defaultdict(list)
    known: dict[int, tuple[list[tuple[int, int]], tuple[int, ...]]] = {}
    for slot, spread in enumerate(spreads):
        if spread is not None:
            mesh, placements = spread
            if id(mesh) not in known:
                known[id(mesh)] = meshes[mesh], tuple(mesh.shape)
            members, sizes = known[id(mesh)]
            replicas = math.prod(n for n, p in zip(sizes, placements) if p.is_replicate())
            members.append((slot, replicas))
    return {mesh: each for mesh, each in meshes.items() if mesh.get_coordinate() is not None}


def _all_reduce(values: Tensor, mesh: Any, op: Any) -> Tensor:
    groups = [mesh.get_group(dim) for dim in range(mesh.ndim) if mesh.size(dim) > 1]
    # A mesh has no group of all its ranks, and only the whole job together could make one.
    is_everyone = len(groups) > 1 and mesh.size() == dist.get_world_size()
    if is_everyone and dist.get_backend(groups[0]) == dist.get_backend():
        groups = [dist.group.WORLD]
    # Under CPU offload the shards are not where the mesh communicates.
    is_there = not groups or values.device.type == mesh.device_type
    sent = values if is_there else values.to(mesh.device_type)
    for group in groups:
        dist.all_reduce(sent, op, group)
    return sent.to(values.device)


def agree(flag: Tensor, spreads: Sequence[Spread]) -> None:
    """Set the flag on every rank, if any has it set."""
    for mesh in _by_mesh(spreads):
        flag.copy_(_all_reduce(flag.clone(), mesh, dist.ReduceOp.MAX))


def spanned(
    norms: Tensor, spreads: Sequence[Spread], flag: Tensor | None = None, order: float = 2
) -> Tensor:
    """Return each tensor's norm in fp64, from its shard's. The flag is as by `agree`."""
    device, is_max = norms.device, order == math.inf
    # The backends differ in whether a maximum keeps a NaN.
    terms = norms.double().nan_to_num(math.inf, math.inf) if is_max else norms.double() ** order
    for mesh, members in _by_mesh(spreads).items():
        slots, replicas = (constant(each, device) for each in zip(*members))
        sent = terms[slots] if is_max else terms[slots] / replicas
        if flag is not None:
            sent = torch.cat([sent, flag.reshape(1).to(sent)])
        found = _all_reduce(sent, mesh, dist.ReduceOp.MAX if is_max else dist.ReduceOp.SUM)
        terms.index_copy_(0, slots, found[: len(members)])
        if flag is not None:
            flag.copy_(found[-1].ne(0))
    return terms if is_max else terms ** (1 / order)


def local_norms(tensors: Sequence[Tensor], order: float = 2) -> Tensor:
    """Return the norm of each plain tensor, on the device of the first."""
    by_device = defaultdict(list)
    for index, tensor in enumerate(tensors):
        by_device[tensor.device].append(index)
    found = [_norms_on_one_device([tensors[i] for i in each], order) for each in by_device.values()]
    if len(found) == 1:
        return found[0]
    device = tensors[0].device
    places = constant(tuple(index for each in by_device.values() for index in each), device)
    joined = torch.cat([norms.to(device) for norms in found])
    return torch.empty_like(joined).index_copy_(0, places, joined)


def _norms_on_one_device(tensors: list[Tensor], order: float) -> Tensor:
    if order == 2:
        return _l2norm(tensors[0].new_zeros(1, dtype=torch.int32), tensors, True)[1]
    # An empty shard has no largest element.
    present = [tensor if tensor.numel() else tensor.new_zeros(1) for tensor in tensors]
    return torch.stack(torch._foreach_norm(present, order))


def joint(norms: Tensor) -> Tensor:
    """Return the L2 norm of all, of one element. As in the kernels, its square must fit fp32."""
    return norms.square().sum(0, keepdim=True).float().sqrt()
