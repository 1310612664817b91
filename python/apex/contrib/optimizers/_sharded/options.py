"""Checks of the sharded optimizers' arguments."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex.contrib.optimizers._sharded.layout import Dtypes
from apex.contrib.optimizers._sharded.tensors import FLOATS


def refuse_options(name: str, **options: tuple[Any, Any]) -> None:
    """Raise for the first option whose value, given with its default, is not that."""
    for option, (value, default) in options.items():
        if value != default:
            raise NotImplementedError(
                f"{name} does not implement {option}={value!r}. Leave it at {default!r}."
            )


def require_positive(**options: float) -> None:
    for option, value in options.items():
        if not value > 0:
            raise ValueError(f"{option} is {value}. Pass a positive number.")


def sync_dtypes(
    dtype: torch.dtype, grad_sync: torch.dtype | None, param_sync: torch.dtype | None
) -> Dtypes:
    return Dtypes(dtype, grad_sync or dtype, param_sync).check()


def check_parameters(name: str, params: list[Tensor], device: torch.device) -> None:
    for param in params:
        if hasattr(param, "device_mesh"):
            raise ValueError(
                f"{name} divides whole parameters among the ranks, but one is a DTensor, as under "
                "fully_shard or parallelize_module. Use FusedAdam or FusedLAMB for such a model."
            )
        if type(param).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise NotImplementedError(
                f"{name} needs the memory of each parameter, but one is a {type(param).__name__}, "
                "which wraps other tensors, as FP8 weights do. Give that one to another optimizer."
            )
        if param.is_meta:
            raise RuntimeError(
                f"A parameter of {name} is still on the meta device. Module.to_empty() and "
                "load_state_dict(assign=True) make new parameters: put those into param_groups, or "
                "make the optimizer afterwards."
            )
        if param.device != device or param.dtype not in FLOATS or param.is_sparse:
            raise ValueError(
                f"{name} takes dense floating-point parameters on one device, here {device}, "
                f"but one is {param.dtype} with layout {param.layout} on {param.device}. "
                "Give that one to another optimizer."
            )
    if len(set(params)) < len(params):
        raise ValueError("A parameter appears twice in one group. List it once.")
