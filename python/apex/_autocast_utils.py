from __future__ import annotations

from typing import Any

import torch


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, torch.Tensor):
        eligible = value.is_cuda and value.is_floating_point() and value.dtype != torch.float64
        return value.to(dtype) if eligible else value
    if type(value) in (list, tuple):
        return type(value)([_cast(item, dtype) for item in value])
    if type(value) is dict:
        return {key: _cast(item, dtype) for key, item in value.items()}
    return value


def _cast_if_autocast_enabled(*args: Any) -> tuple[Any, ...]:
    """Under CUDA autocast, cast the GPU tensors among the arguments to its dtype."""
    if not torch.is_autocast_enabled():
        return args
    return _cast(args, torch.get_autocast_dtype("cuda"))
