"""What all groups of a step share: GradScaler's verdict, and the norm of the gradients."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def total_norm(norms: list[Tensor], device: torch.device) -> Tensor:
    """Return, on one device, the norm of all batches from the norm of each."""
    moved = [norm.to(device) for norm in norms]
    return moved[0] if len(moved) == 1 else torch.linalg.vector_norm(torch.cat(moved))


class Step:
    """Nothing here waits for the GPU."""

    def __init__(self, optimizer: torch.optim.Optimizer, grad_scaler: Any = None) -> None:
        # GradScaler either passes itself to step(), or sets these two attributes.
        found_inf: Tensor | None = getattr(optimizer, "found_inf", None)
        self.overflows = [found_inf] if isinstance(found_inf, Tensor) else []
        self._scale: Tensor | None = getattr(optimizer, "grad_scale", None)
        if grad_scaler is not None and grad_scaler.is_enabled():
            record = grad_scaler._per_optimizer_states[id(optimizer)]
            if record["stage"].name == "READY":  # otherwise unscale_() has done both
                grad_scaler._check_inf_per_device(optimizer)
                self._scale = grad_scaler._get_scale_async()
            self.overflows = list(record["found_inf_per_device"].values())
        self._skips: dict[torch.device, Tensor] = {}
        # Of the unscaled gradients of all groups, if the optimizer needs it.
        self.norm: Tensor | None = None

    def skip(self, device: torch.device) -> Tensor:
        """Return 1 if any of `overflows` is not 0, and otherwise 0."""
        if device not in self._skips:
            flag = torch.zeros(1, dtype=torch.int32, device=device)
            for found in self.overflows:
                flag |= found.to(device).ne(0)
            self._skips[device] = flag
        return self._skips[device]

    def inv_scale(self, device: torch.device) -> Tensor:
        if self._scale is None:
            return torch.ones(1, dtype=torch.float32, device=device)
        return self._scale.to(device, torch.float32).reciprocal()
