from __future__ import annotations

from typing import Any

import torch

from apex._compat import get_autocast_dtype, is_autocast_enabled

_16_BIT = (torch.float16, torch.bfloat16)

# The dtype of apex.amp's casts, under the type of the device that has them. apex.amp fills it.
amp_dtypes: dict[str, torch.dtype] = {}


def _cast(value: Any, dtype: torch.dtype, device: str = "cuda") -> Any:
    """Cast the fp32 and 16-bit tensors on one type of device, in lists, tuples and dicts too."""
    if isinstance(value, torch.Tensor):
        eligible = value.dtype == torch.float32 or value.dtype in _16_BIT
        here = value.is_cuda if device == "cuda" else value.is_cpu
        return value.to(dtype) if eligible and here else value
    if type(value) in (list, tuple):
        return type(value)([_cast(item, dtype, device) for item in value])
    if type(value) is dict:
        return {key: _cast(item, dtype, device) for key, item in value.items()}
    return value


def _cast_if_autocast_enabled(*args: Any) -> tuple[Any, ...]:
    """Under CUDA autocast, cast the GPU tensors among a norm's arguments to its dtype.

    Under the casts of apex.amp, on either device, they go to fp32 as for torch's norms.
    """
    for device, dtype in amp_dtypes.items():
        if is_autocast_enabled(device) and get_autocast_dtype(device) == dtype:
            return _cast(args, torch.float32, device)
    if not torch.is_autocast_enabled():
        return args
    return _cast(args, get_autocast_dtype("cuda"))


def _casts_the_result(input: torch.Tensor) -> bool:
    """Whether autocast's fp16 must wait until a norm or softmax has narrowed the range."""
    return (
        input.is_cuda
        and input.dtype in (torch.float32, torch.bfloat16)
        and torch.is_autocast_enabled()
        and get_autocast_dtype("cuda") == torch.float16 != amp_dtypes.get("cuda")
    )
