"""The older Adam's arithmetic. The separate package apex-fused-adam-cuda calls this too."""

from __future__ import annotations

import torch

from apex._multi_tensor._arguments import Number, TensorLists, on_host_or_device, with_copies
from apex._multi_tensor.dispatch import list_operator

_legacy_adam = list_operator("legacy_adam")


def legacy_adam(
    tensor_lists: TensorLists,
    lr: Number,
    beta1: Number,
    beta2: Number,
    eps: Number,
    grad_scale: Number,
    step: int | torch.Tensor,
    mode: int,
    bias_correction: int,
    weight_decay: Number,
) -> None:
    """Step on the lists p, m, v, g and perhaps copies of p. Mode 0 puts `eps` under the root."""
    p, m, v, g, copies = with_copies("legacy_adam", tensor_lists, "p", "m", "v", "g")
    if mode not in (0, 1):
        raise RuntimeError(
            f"legacy_adam: mode is {mode}. Use 0 to add eps under the square root, or 1 after it."
        )
    _legacy_adam(
        *(g, p, m, v, copies),
        *(float(lr), float(beta1), float(beta2), float(eps)),
        *on_host_or_device(grad_scale, p[0].device if p else torch.device("cpu")),
        *(int(step), mode == 0, bool(bias_correction), float(weight_decay)),
    )
