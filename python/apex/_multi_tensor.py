"""The functions of `amp_C`.

`chunk_size` is accepted and unused: the kernels choose their own, and no result depends on it.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from apex._binding import ops

TensorLists = Sequence[Sequence[Tensor]]


def _check_lists(name: str, tensor_lists: TensorLists, *roles: str) -> None:
    if len(tensor_lists) != len(roles):
        raise RuntimeError(
            f"{name} takes {len(roles)} lists of tensors ({', '.join(roles)}), "
            f"but was given {len(tensor_lists)}."
        )


def multi_tensor_scale(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, scale: float | Tensor
) -> None:
    """Write `out = in * scale`, and set the flag if an input is not finite."""
    _check_lists("multi_tensor_scale", tensor_lists, "in", "out")
    if isinstance(scale, Tensor) and scale.is_cuda:
        # Reading it on the host would wait for the GPU.
        on_device = scale.to(noop_flag.device, torch.float32)
        ops.scale.default(noop_flag, *tensor_lists, 1.0, on_device)
    else:
        ops.scale.default(noop_flag, *tensor_lists, float(scale), None)


def multi_tensor_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, per_tensor: bool | None = None
) -> tuple[Tensor, Tensor]:
    """Return the norm of all tensors and, if asked, of each. Set the flag if it is not finite."""
    _check_lists("multi_tensor_l2norm", tensor_lists, "x")
    return ops.l2norm.default(noop_flag, tensor_lists[0], bool(per_tensor))


def multi_tensor_adam(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: TensorLists,
    lr: float | Tensor,
    beta1: float | Tensor,
    beta2: float | Tensor,
    eps: float | Tensor,
    step: int | Tensor,
    mode: int,
    bias_correction: int,
    weight_decay: float | Tensor,
) -> None:
    """Take Adam's step number `step`, counted from 1. Mode 1 is AdamW. The flag is not read."""
    _check_lists("multi_tensor_adam", tensor_lists, "g", "p", "m", "v")
    settings = float(lr), float(beta1), float(beta2), float(eps), int(step), int(mode)
    ops.adam.default(*tensor_lists, *settings, bool(bias_correction), float(weight_decay))


def multi_tensor_adam_capturable(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: TensorLists,
    lr: Tensor,
    beta1: float | Tensor,
    beta2: float | Tensor,
    eps: float | Tensor,
    step: Tensor,
    mode: int,
    bias_correction: int,
    weight_decay: float | Tensor,
    inv_scale: Tensor,
) -> None:
    """Multiply the gradients by `inv_scale` in place, then step. Do nothing if the flag is 1."""
    _check_lists("multi_tensor_adam_capturable", tensor_lists, "g", "p", "m", "v")
    settings = lr, float(beta1), float(beta2), float(eps), step, int(mode), bool(bias_correction)
    ops.adam_capturable.default(noop_flag, *tensor_lists, *settings, float(weight_decay), inv_scale)


def multi_tensor_adam_capturable_master(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: TensorLists,
    lr: Tensor,
    beta1: float | Tensor,
    beta2: float | Tensor,
    eps: float | Tensor,
    step: Tensor,
    mode: int,
    bias_correction: int,
    weight_decay: float | Tensor,
    inv_scale: Tensor,
) -> None:
    """As `multi_tensor_adam_capturable`, but update the masters and copy them to the parameters."""
    _check_lists("multi_tensor_adam_capturable_master", tensor_lists, "g", "p", "m", "v", "master")
    settings = lr, float(beta1), float(beta2), float(eps), step, int(mode), bool(bias_correction)
    ops.adam_capturable_master.default(
        noop_flag, *tensor_lists, *settings, float(weight_decay), inv_scale
    )
