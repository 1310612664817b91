"""Scaling and norms."""

from __future__ import annotations

from torch import Tensor

from apex._multi_tensor._arguments import (
    Number,
    TensorLists,
    check_lists,
    on_host_or_device,
)
from apex._multi_tensor.dispatch import list_operator

_scale = list_operator("scale")
_axpby = list_operator("axpby")
_l2norm = list_operator("l2norm")
_l2norm_scale = list_operator("l2norm_scale")
_unscale_l2norm = list_operator("unscale_l2norm")
_update_scale = list_operator("update_scale_hysteresis")


def multi_tensor_scale(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, scale: Number
) -> None:
    """Write `out = in * scale`, and set the flag if an input is not finite."""
    check_lists("multi_tensor_scale", tensor_lists, "in", "out")
    _scale(noop_flag, *tensor_lists, *on_host_or_device(scale, noop_flag.device))


def multi_tensor_axpby(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: TensorLists,
    a: Number,
    b: Number,
    arg_to_check: int,
) -> None:
    """Write `out = a * x + b * y`. Set the flag if x (0), y (1) or either (-1) is not finite."""
    check_lists("multi_tensor_axpby", tensor_lists, "x", "y", "out")
    factors = *on_host_or_device(a, noop_flag.device), *on_host_or_device(b, noop_flag.device)
    _axpby(noop_flag, *tensor_lists, *factors, int(arg_to_check))


def multi_tensor_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, per_tensor: bool | None = None
) -> tuple[Tensor, Tensor]:
    """Return the norm of all tensors and, if asked, of each. Set the flag if it is not finite."""
    check_lists("multi_tensor_l2norm", tensor_lists, "x")
    return _l2norm(noop_flag, tensor_lists[0], bool(per_tensor))


# Apex leaves this one's result undefined when the flag is already set. Here it is the norm.
multi_tensor_l2norm_mp = multi_tensor_l2norm


def multi_tensor_l2norm_scale(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: TensorLists,
    scale: Number,
    per_tensor: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """Write `out = in * scale`, and return what `multi_tensor_l2norm` would for `in`."""
    check_lists("multi_tensor_l2norm_scale", tensor_lists, "in", "out")
    factor = on_host_or_device(scale, noop_flag.device)
    return _l2norm_scale(noop_flag, *tensor_lists, *factor, bool(per_tensor))


def multi_tensor_unscale_l2norm(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: TensorLists,
    inv_scale: Tensor,
    per_tensor: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """Return what `multi_tensor_l2norm` would for `x * inv_scale`, and leave x alone."""
    check_lists("multi_tensor_unscale_l2norm", tensor_lists, "x")
    return _unscale_l2norm(noop_flag, tensor_lists[0], inv_scale, bool(per_tensor))


def update_scale_hysteresis(
    scale: Tensor,
    growth_tracker: Tensor,
    hysteresis_tracker: Tensor,
    found_inf: Tensor,
    growth_factor: Number,
    backoff_factor: Number,
    growth_interval: int,
    hysteresis: int,
) -> Tensor:
    """Update and return a loss scale that backs off only after `hysteresis` overflows in a row."""
    settings = float(growth_factor), float(backoff_factor), int(growth_interval), int(hysteresis)
    _update_scale(scale, growth_tracker, hysteresis_tracker, found_inf, *settings)
    return scale
