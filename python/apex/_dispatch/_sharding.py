"""Calls a layer on the local shards of DTensors. It is imported when the first one is seen."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex._compat import HAS_DTENSOR
from apex._dispatch._axes import Axes, Labels, as_tuple, in_form_of, padded
from apex._dispatch._description import Description

if HAS_DTENSOR and torch.distributed.is_available():
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, placement_types

# For each dimension of the mesh, the label that it cuts and the lead's placement, or None twice.
Cuts = list[tuple[Any, Any]]


def _is_strided(placement: Any) -> bool:
    """Such a shard, which a flattened one may become, is not one run of its axis."""
    return isinstance(placement, getattr(placement_types, "_StridedShard", ()))


def _cuts(axes: Axes, arguments: Sequence[Any]) -> Cuts:
    """Keep those of the lead's shards that lie along a label. All else is gathered or summed."""
    lead = arguments[axes.lead]
    labels = axes.of(axes.lead, lead)
    cuts = [
        (labels[p.dim], p) if p.is_shard() or _is_strided(p) else (None, None)
        for p in lead.placements
    ]
    # Not every release can cut another tensor in strides.
    lost = [None] + [
        label for label, p in cuts if _is_strided(p) and not _is_cut(label, cuts, axes, arguments)
    ]
    return [(None, None) if label in lost else (label, p) for label, p in cuts]


def _is_cut(label: int | None, cuts: Cuts, axes: Axes, arguments: Sequence[Any]) -> bool:
    """Whether all that has the label is already placed as it must be."""
    return label != axes.ordered and all(
        isinstance(arguments[at], DTensor)
        and tuple(arguments[at].placements) == _placements(cuts, labels, False)
        for at, labels in axes.inputs.items()
        if label in labels and arguments[at] is not None
    )


def _placements(cuts: Cuts, labels: Labels, is_summed: bool) -> tuple[Any, ...]:
    placements: list[Any] = []
    for label, model in cuts:
        if label is None:
            placements.append(Replicate())
        elif label not in labels:
            placements.append(Partial() if is_summed else Replicate())
        elif _is_strided(model):
            placements.append(type(model)(labels.index(label), split_factor=model.split_factor))
        else:
            placements.append(Shard(labels.index(label)))
    return tuple(placements)


def _local(name: str, tensor: Tensor, labels: Labels, mesh: Any, cuts: Cuts) -> Tensor:
    wanted = _placements(cuts, labels, False)
    if not isinstance(tensor, DTensor):
        if not tensor.requires_grad and all(p.is_replicate() for p in wanted):
            return tensor
        if tensor.device.type not in (mesh.device_type, "meta"):
            raise RuntimeError(
                f"{name}: a tensor is on {tensor.device}, but the mesh is on {mesh.device_type}. "
                "Move it there."
            )
        tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim, run_check=False)
    elif tensor.device_mesh != mesh:
        raise RuntimeError(
            f"{name}: its DTensors are on {mesh} and on {tensor.device_mesh}. Put all on one mesh."
        )
    if tuple(tensor.placements) != wanted:
        tensor = tensor.redistribute(mesh, wanted)
    # What all pieces share gets a part of its gradient from each.
    return tensor.to_local(grad_placements=_placements(cuts, labels, True))


def _start(label: int, size: int, mesh: Any, cuts: Cuts) -> int:
    """Return where this rank's shard begins. Each cut is `torch.chunk` of what the last left."""
    start = 0
    for dimension, (cut, _) in enumerate(cuts):
        if cut == label:
            count = mesh.size(dimension)
            chunk = (size + count - 1) // count
            skipped = min(size, chunk * mesh.get_coordinate()[dimension])
            start, size = start + skipped, min(chunk, size - skipped)
    return start


def _whole(local: Tensor, labels: Labels, sizes: dict[int, int], mesh: Any, cuts: Cuts) -> Tensor:
    shape = [n if at is None else sizes[at] for at, n in zip(labels, local.shape)]
    order = list(range(local.dim()))
    if not local.is_contiguous():
        order = sorted(order, key=lambda axis: -local.stride(axis))
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * max(shape[axis], 1)
    placements = _placements(cuts, labels, True)
    return DTensor.from_local(
        local, mesh, placements, run_check=False, shape=torch.Size(shape), stride=tuple(strides)
    )


def on_shards(layer: Description, arguments: Sequence[Any]) -> Any:
    """A plain tensor among the arguments counts as replicated."""
    axes, mesh = layer.axes(*arguments), arguments[0].device_mesh
    if not isinstance(arguments[axes.lead], DTensor):
        raise RuntimeError(
            f"{layer.name}: the gradient is a DTensor, but what the forward pass saved is not. "
            "Pass both as DTensors."
        )
    sizes, cuts = axes.sizes(layer.name, arguments), _cuts(axes, arguments)
    local = [
        _local(layer.name, each, axes.of(at, each), mesh, cuts)
        if isinstance(each, Tensor)
        else each
        for at, each in enumerate(arguments)
    ]
    if axes.on_shard is None:
        results = layer.call(*local)
    elif axes.ordered is None:
        results = axes.on_shard(0, *local)
    else:
        results = axes.on_shard(_start(axes.ordered, sizes[axes.ordered], mesh, cuts), *local)
    pairs = zip(as_tuple(results), axes.outputs)
    return in_form_of(results, [_whole(y, padded(at, y), sizes, mesh, cuts) for y, at in pairs])
