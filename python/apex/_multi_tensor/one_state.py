"""The steps of the optimizers that keep one tensor for each parameter."""

from __future__ import annotations

from torch import Tensor

from apex._multi_tensor._arguments import (
    Number,
    TensorLists,
    check_lists,
    on_host_or_device,
    with_copies,
)
from apex._multi_tensor.dispatch import list_operator

_sgd = list_operator("sgd")
_lars = list_operator("lars")
_adagrad = list_operator("adagrad")
_novograd = list_operator("novograd")


def multi_tensor_sgd(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: TensorLists,
    weight_decay: Number,
    momentum: Number,
    dampening: Number,
    lr: Number,
    nesterov: bool,
    first_run: bool,
    wd_after_momentum: bool,
    scale: Number,
) -> None:
    """Step on the gradients times `scale`. Do nothing if the flag is set."""
    _sgd(
        noop_flag,
        *with_copies("multi_tensor_sgd", tensor_lists, "g", "p", "buffer"),
        *(float(weight_decay), float(momentum), float(dampening), float(lr)),
        *(bool(nesterov), bool(first_run), bool(wd_after_momentum)),
        *on_host_or_device(scale, noop_flag.device),
    )


def multi_tensor_lars(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: TensorLists,
    grad_norms: Tensor,
    param_norms: Tensor,
    lr: Number,
    trust_coefficient: Number,
    eps: Number,
    weight_decay: Number,
    momentum: Number,
    dampening: Number,
    nesterov: bool,
    first_run: bool,
    wd_after_momentum: bool,
    scale: Number,
    is_skipped: bool,
) -> None:
    """Step at a rate that follows each tensor's norms. Do nothing if the flag is set.

    The gradients and their norms are multiplied by `scale`. A `first_run` is not dampened.
    """
    lists = with_copies("multi_tensor_lars", tensor_lists, "g", "p", "buffer")
    rate = grad_norms, param_norms, float(lr), float(trust_coefficient), float(eps)
    settings = float(weight_decay), float(momentum), float(dampening), bool(nesterov)
    options = bool(first_run), bool(wd_after_momentum), *on_host_or_device(scale, noop_flag.device)
    _lars(noop_flag, *lists, *rate, *settings, *options, bool(is_skipped))


def multi_tensor_adagrad(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: TensorLists,
    lr: Number,
    eps: Number,
    mode: int,
    weight_decay: Number,
) -> None:
    """Take Adagrad's step. Mode 1 adds the decay to the update. The flag is not read."""
    check_lists("multi_tensor_adagrad", tensor_lists, "g", "p", "sum")
    _adagrad(*tensor_lists, float(lr), float(eps), int(mode), float(weight_decay))


def multi_tensor_novograd(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: TensorLists,
    grad_norms: Tensor,
    lr: Number,
    beta1: Number,
    beta2: Number,
    eps: Number,
    step: int | Tensor,
    bias_correction: int,
    weight_decay: Number,
    grad_averaging: int,
    mode: int,
    norm_type: int,
) -> None:
    """Move the running norms, then step. Set the flag if one of them is not finite."""
    check_lists("multi_tensor_novograd", tensor_lists, "g", "p", "m")
    settings = float(lr), float(beta1), float(beta2), float(eps), int(step), bool(bias_correction)
    options = float(weight_decay), bool(grad_averaging), int(mode), int(norm_type)
    _novograd(noop_flag, *tensor_lists, grad_norms, *settings, *options)
