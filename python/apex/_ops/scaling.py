"""Scaling and norms of lists, and the loss scale."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex import _abi
from apex._ops._lists import Lists, Tensors
from apex._ops._registry import define


@define(
    "(Tensor(a!) flag, Tensor[] sources, Tensor(b!)[] targets, float scale, Tensor? device_scale)"
    " -> ()"
)
def scale(
    flag: Tensor, sources: Tensors, targets: Tensors, scale: float, device_scale: Tensor | None
) -> None:
    lists = Lists("multi_tensor_scale", "rw", sources, targets, beside=flag, integers=True)
    factor = lists.number("scale", scale, device_scale)
    lists.apply("apex_scale", _abi.Scale(scale, factor.on_device, lists.flag(flag)))


@define(
    "(Tensor(a!) flag, Tensor[] x, Tensor[] y, Tensor(b!)[] targets, float a, Tensor? device_a,"
    " float b, Tensor? device_b, int checked) -> ()"
)
def axpby(
    flag: Tensor,
    x: Tensors,
    y: Tensors,
    targets: Tensors,
    a: float,
    device_a: Tensor | None,
    b: float,
    device_b: Tensor | None,
    checked: int,
) -> None:
    if checked not in (-1, 0, 1):
        raise RuntimeError(
            f"multi_tensor_axpby: arg_to_check is {checked}. "
            "Use 0 to check x, 1 for y, or -1 for both."
        )
    lists = Lists("multi_tensor_axpby", "rrw", x, y, targets, beside=flag, integers=True)
    factors = lists.number("a", a, device_a), lists.number("b", b, device_b)
    lists.apply("apex_axpby", _abi.Axpby(*factors, checked != 1, checked != 0, lists.flag(flag)))


def _norms(
    lists: Lists, flag: Tensor, per_tensor: bool, name: str, *arguments: Any
) -> tuple[Tensor, Tensor]:
    """Return the norm of all tensors, and of each if that is wanted."""
    flag_address = lists.flag(flag)
    total = flag.new_empty(1, dtype=torch.float32)
    each = total.new_empty(lists.slots if per_tensor else 0)
    if not lists.is_meta:
        results = total.data_ptr(), each.data_ptr() if each.numel() else None
        lists.apply(name, _abi.L2Norm(*results, flag_address), *arguments)
    return total, each


@define("(Tensor(a!) flag, Tensor[] tensors, bool per_tensor) -> (Tensor, Tensor)")
def l2norm(flag: Tensor, tensors: Tensors, per_tensor: bool) -> tuple[Tensor, Tensor]:
    lists = Lists("multi_tensor_l2norm", "r", tensors, beside=flag)
    return _norms(lists, flag, per_tensor, "apex_l2norm")


@define(
    "(Tensor(a!) flag, Tensor[] tensors, Tensor inv_scale, bool per_tensor) -> (Tensor, Tensor)"
)
def unscale_l2norm(
    flag: Tensor, tensors: Tensors, inv_scale: Tensor, per_tensor: bool
) -> tuple[Tensor, Tensor]:
    lists = Lists("multi_tensor_unscale_l2norm", "r", tensors, beside=flag)
    factor = lists.scalar("inv_scale", inv_scale)
    return _norms(lists, flag, per_tensor, "apex_unscale_l2norm", factor)


@define(
    "(Tensor(a!) flag, Tensor[] sources, Tensor(b!)[] targets, float scale, Tensor? device_scale,"
    " bool per_tensor) -> (Tensor, Tensor)"
)
def l2norm_scale(
    flag: Tensor,
    sources: Tensors,
    targets: Tensors,
    scale: float,
    device_scale: Tensor | None,
    per_tensor: bool,
) -> tuple[Tensor, Tensor]:
    lists = Lists("multi_tensor_l2norm_scale", "rw", sources, targets, beside=flag)
    factor = lists.number("scale", scale, device_scale)
    return _norms(lists, flag, per_tensor, "apex_l2norm_scale", factor)


@define(
    "(Tensor(a!) scale, Tensor(b!) growth_tracker, Tensor(c!) hysteresis_tracker,"
    " Tensor found_inf, float growth_factor, float backoff_factor, int growth_interval,"
    " int hysteresis) -> ()"
)
def update_scale_hysteresis(
    scale: Tensor,
    growth_tracker: Tensor,
    hysteresis_tracker: Tensor,
    found_inf: Tensor,
    growth_factor: float,
    backoff_factor: float,
    growth_interval: int,
    hysteresis: int,
) -> None:
    call = Lists("update_scale_hysteresis", "r", [], beside=scale)
    state = _abi.LossScale(
        call.scalar("scale", scale),
        call.scalar("growth_tracker", growth_tracker, torch.int32),
        call.scalar("hysteresis_tracker", hysteresis_tracker, torch.int32),
        call.scalar("found_inf", found_inf),
        *(growth_factor, backoff_factor, growth_interval, hysteresis),
    )
    if not call.is_meta:
        call.run("apex_update_loss_scale", state)
