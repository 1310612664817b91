"""Sends a batch from the first rank of the tensor group to the others."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from apex.transformer import parallel_state
from apex.transformer._checks import require
from apex.transformer._devices import default_device

__all__ = ["broadcast_data"]

_MOST_AXES = 4
_REFUSED = -1


def _broadcast(tensor: Tensor) -> Tensor:
    if parallel_state.get_tensor_model_parallel_world_size() > 1:
        source = parallel_state.get_tensor_model_parallel_src_rank()
        dist.broadcast(tensor, source, parallel_state.get_tensor_model_parallel_group())
    return tensor


def _check_data_types(keys: Sequence[str], data: Any, target_dtype: torch.dtype) -> None:
    for key in keys:
        dtype = data[key].dtype
        require(dtype == target_dtype, f"{key!r} is {dtype}. Cast it to {target_dtype}.")


def _describe(key: str, tensor: Tensor) -> list[int]:
    axes = tensor.dim()
    require(axes <= _MOST_AXES, f"{key!r} has {axes} axes. Reshape it to at most {_MOST_AXES}.")
    return [axes, *tensor.shape, *[0] * (_MOST_AXES - axes)]


def _build_key_size_numel_dictionaries(
    keys: Sequence[str], data: Any, datatype: torch.dtype | None = None
) -> tuple[dict[str, list[int]], dict[str, int], int]:
    """Return the first rank's shapes, their numbers of elements, and the sum of those."""
    table = torch.full((len(keys), 1 + _MOST_AXES), _REFUSED, device=default_device())
    try:
        if parallel_state.get_tensor_model_parallel_rank() == 0:
            if datatype is not None:
                _check_data_types(keys, data, datatype)
            table = table.new_tensor([_describe(key, data[key]) for key in keys])
    finally:
        # The others must hear of a refusal too, or they would wait forever.
        _broadcast(table)
    rows = table.tolist()
    require(
        all(row[0] != _REFUSED for row in rows),
        "The first rank of the tensor group could not send its data. See its error.",
    )
    shapes = {key: row[1 : 1 + row[0]] for key, row in zip(keys, rows)}
    counts = {key: math.prod(shape) for key, shape in shapes.items()}
    return shapes, counts, sum(counts.values())


def broadcast_data(keys: Sequence[str], data: Any, datatype: torch.dtype) -> dict[str, Tensor]:
    """Return the first rank's `data[key]` for each key. The other ranks may pass None."""
    if not keys:
        return {}
    shapes, counts, total = _build_key_size_numel_dictionaries(keys, data, datatype)
    device = default_device()
    if parallel_state.get_tensor_model_parallel_rank() == 0:
        flat = torch.cat([data[key].detach().to(device).reshape(-1) for key in shapes])
    else:
        flat = torch.empty(total, dtype=datatype, device=device)
    parts = _broadcast(flat).split(list(counts.values()))
    return {key: part.view(shape) for (key, shape), part in zip(shapes.items(), parts)}
