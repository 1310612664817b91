"""Adam's steps."""

from __future__ import annotations

from torch import Tensor

from apex._multi_tensor._arguments import Number, TensorLists, check_last_length, check_lists
from apex._multi_tensor.dispatch import list_operator

_adam = list_operator("adam")
_adam_capturable = list_operator("adam_capturable")


def multi_tensor_adam(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: TensorLists,
    lr: Number,
    beta1: Number,
    beta2: Number,
    eps: Number,
    step: int | Tensor,
    mode: int,
    bias_correction: int,
    weight_decay: Number,
) -> None:
    """Take Adam's step number `step`, counted from 1. Mode 1 is AdamW. The flag is not read."""
    check_lists("multi_tensor_adam", tensor_lists, "g", "p", "m", "v")
    settings = float(lr), float(beta1), float(beta2), float(eps), int(step), int(mode)
    _adam(*tensor_lists, *settings, bool(bias_correction), float(weight_decay))


def multi_tensor_adam_capturable(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: TensorLists,
    lr: Tensor,
    beta1: Number,
    beta2: Number,
    eps: Number,
    step: Tensor,
    mode: int,
    bias_correction: int,
    weight_decay: Number,
    inv_scale: Tensor,
) -> None:
    """Multiply the gradients by `inv_scale` in place, then step. Do nothing if the flag is 1."""
    check_lists("multi_tensor_adam_capturable", tensor_lists, "g", "p", "m", "v")
    settings = lr, float(beta1), float(beta2), float(eps), step, int(mode), bool(bias_correction)
    _adam_capturable(noop_flag, *tensor_lists, [], *settings, float(weight_decay), inv_scale)


def multi_tensor_adam_capturable_master(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: TensorLists,
    lr: Tensor,
    beta1: Number,
    beta2: Number,
    eps: Number,
    step: Tensor,
    mode: int,
    bias_correction: int,
    weight_decay: Number,
    inv_scale: Tensor,
) -> None:
    """As `multi_tensor_adam_capturable`, but update the masters and copy them to the parameters."""
    name = "multi_tensor_adam_capturable_master"
    check_lists(name, tensor_lists, "g", "p", "m", "v", "master")
    check_last_length(name, tensor_lists)
    settings = lr, float(beta1), float(beta2), float(eps), step, int(mode), bool(bias_correction)
    _adam_capturable(noop_flag, *tensor_lists, *settings, float(weight_decay), inv_scale)
