"""The first values of a split weight, and the attributes that say how it is split."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from apex.transformer._checks import require
from apex.transformer.parallel_state import (
    get_tensor_model_parallel_rank,
    get_tensor_model_parallel_world_size,
)
from apex.transformer.tensor_parallel.random import get_cuda_rng_tracker
from apex.transformer.utils import divide

Initializer = Callable[[Tensor], Any]

_DEFAULTS = {"tensor_model_parallel": False, "partition_dim": -1, "partition_stride": 1}


def set_tensor_model_parallel_attributes(
    tensor: Tensor, is_parallel: bool, dim: int, stride: int
) -> None:
    for name in _DEFAULTS:
        require(not hasattr(tensor, name), f"The tensor already has {name}. Assign to it instead.")
    for name, value in zip(_DEFAULTS, (is_parallel, dim, stride)):
        setattr(tensor, name, value)


def set_defaults_if_not_set_tensor_model_parallel_attributes(tensor: Tensor) -> None:
    for name, value in _DEFAULTS.items():
        if not hasattr(tensor, name):
            setattr(tensor, name, value)


def copy_tensor_model_parallel_attributes(
    destination_tensor: Tensor, source_tensor: Tensor
) -> None:
    for name in _DEFAULTS:
        if hasattr(source_tensor, name):
            setattr(destination_tensor, name, getattr(source_tensor, name))


def param_is_not_tensor_parallel_duplicate(param: Tensor) -> bool:
    """Whether this rank's copy counts in a norm over the whole model."""
    return getattr(param, "tensor_model_parallel", False) or get_tensor_model_parallel_rank() == 0


def _initialize_affine_weight_gpu(
    weight: Tensor, init_method: Initializer, partition_dim: int, stride: int = 1
) -> None:
    """Initialize the shard by itself, from this rank's own random numbers."""
    set_tensor_model_parallel_attributes(weight, True, partition_dim, stride)
    with get_cuda_rng_tracker().fork(), torch.no_grad():
        init_method(weight)


def _initialize_affine_weight_cpu(
    weight: Tensor,
    output_size: int,
    input_size: int,
    per_partition_size: int,
    partition_dim: int,
    init_method: Initializer,
    stride: int = 1,
    return_master_weight: bool = False,
    *,
    params_dtype: torch.dtype = torch.float32,
) -> Tensor | None:
    """Initialize the whole matrix, so that the model does not depend on the number of ranks."""
    set_tensor_model_parallel_attributes(weight, True, partition_dim, stride)
    whole = torch.empty(output_size, input_size, dtype=torch.float32, device="cpu")
    init_method(whole)
    whole = whole.to(params_dtype)
    pieces = whole.split(divide(per_partition_size, stride), partition_dim)
    own = pieces[get_tensor_model_parallel_rank() :: get_tensor_model_parallel_world_size()]
    with torch.no_grad():
        weight.copy_(torch.cat(own, partition_dim))
    return whole if return_master_weight else None
