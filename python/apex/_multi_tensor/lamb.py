"""LAMB's steps. In all of them a `max_grad_norm` of 0 turns clipping off."""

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

_lamb = list_operator("lamb")
_lamb_mp = list_operator("lamb_mp")
_lamb_stage1 = list_operator("lamb_stage1")
_lamb_stage2 = list_operator("lamb_stage2")


def multi_tensor_lamb(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: TensorLists,
    lr: Number,
    beta1: Number,
    beta2: Number,
    eps: Number,
    step: int | Tensor,
    bias_correction: int,
    weight_decay: Number,
    grad_averaging: int,
    mode: int,
    global_grad_norm: Number,
    max_grad_norm: Number,
    use_nvlamb: bool | None = None,
) -> None:
    """Step, and leave the update in g. Set the flag if a norm of p or the update is not finite."""
    check_lists("multi_tensor_lamb", tensor_lists, "g", "p", "m", "v")
    settings = float(lr), float(beta1), float(beta2), float(eps), int(step), bool(bias_correction)
    options = float(weight_decay), bool(grad_averaging), int(mode)
    clipping = *on_host_or_device(global_grad_norm, noop_flag.device), float(max_grad_norm)
    _lamb(noop_flag, *tensor_lists, *settings, *options, *clipping, bool(use_nvlamb))


def multi_tensor_lamb_mp(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: TensorLists,
    lr: Tensor,
    beta1: Number,
    beta2: Number,
    eps: Number,
    step: Tensor,
    bias_correction: int,
    weight_decay: Number,
    grad_averaging: int,
    mode: int,
    global_grad_norm: Tensor,
    max_grad_norm: Tensor,
    use_nvlamb: bool | None,
    found_inf: Tensor,
    inv_scale: Tensor,
) -> None:
    """Step on the gradients times `inv_scale`. Do nothing if the flag is set.

    The norm and its limit are those of the scaled gradients. `found_inf` is not read.
    """
    _lamb_mp(
        noop_flag,
        *with_copies("multi_tensor_lamb_mp", tensor_lists, "g", "p", "m", "v"),
        *(lr, float(beta1), float(beta2), float(eps), step, bool(bias_correction)),
        *(float(weight_decay), bool(grad_averaging), int(mode)),
        *(global_grad_norm, max_grad_norm, bool(use_nvlamb), inv_scale),
    )


def multi_tensor_lamb_stage1_cuda(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: TensorLists,
    per_tensor_decay: Tensor,
    step: int | Tensor,
    beta1: Number,
    beta2: Number,
    eps: Number,
    global_grad_norm: Number,
    max_grad_norm: Number,
) -> None:
    """Update the moments and write the update to u. Here `step` is counted from 0."""
    check_lists("multi_tensor_lamb_stage1_cuda", tensor_lists, "g", "p", "m", "v", "u")
    settings = per_tensor_decay, int(step), float(beta1), float(beta2), float(eps)
    norm = on_host_or_device(global_grad_norm, per_tensor_decay.device)
    _lamb_stage1(*tensor_lists, *settings, *norm, float(max_grad_norm))


def multi_tensor_lamb_stage2_cuda(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: TensorLists,
    param_norms: Tensor,
    update_norms: Tensor,
    lr: Number,
    weight_decay: Number,
    use_nvlamb: bool | None = None,
) -> None:
    """Apply the updates, each scaled by the ratio of its parameter's norm to its own."""
    check_lists("multi_tensor_lamb_stage2_cuda", tensor_lists, "p", "u")
    settings = float(lr), float(weight_decay), bool(use_nvlamb)
    _lamb_stage2(*tensor_lists, param_norms, update_norms, *settings)
