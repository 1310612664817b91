"""Loss scales. Checkpoints pickle these objects, so their paths and attributes are a format."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from apex._compat import torch_is_before
from apex._multi_tensor.shards import has_dtensor, shards_of
from apex._multi_tensor.spanning import agree
from apex.fp16_utils.fp16util import to_python_float

__all__ = ["DynamicLossScaler", "LossScaler", "to_python_float"]


def checked_scale(scale: float) -> float:
    if not isinstance(scale, (int, float)) or not 0 < scale < math.inf:
        raise ValueError(f"A loss scale must be a positive, finite number, not {scale!r}.")
    return scale


class _Scaler:
    cur_scale: float

    @property
    def loss_scale(self) -> float:
        return self.cur_scale

    def scale_gradient(
        self, module: Any, grad_in: Iterable[Tensor | None], grad_out: Any
    ) -> tuple[Tensor | None, ...]:
        """A module's backward hook that multiplies its input gradients by the scale."""
        return tuple(None if grad is None else grad * float(self.cur_scale) for grad in grad_in)

    def backward(self, loss: Tensor, retain_graph: bool = False) -> None:
        """Run backward on the scaled loss."""
        wide = loss.to(torch.promote_types(loss.dtype, torch.float32))
        (wide * float(self.cur_scale)).backward(retain_graph=retain_graph)


class LossScaler(_Scaler):
    """A fixed scale. It never reports an overflow."""

    def __init__(self, scale: float = 1) -> None:
        self.cur_scale = checked_scale(scale)

    def has_overflow(self, params: Iterable[Tensor]) -> bool:
        return False

    def update_scale(self, overflow: bool) -> None:
        """Leave the scale as it is."""


class DynamicLossScaler(_Scaler):
    """A scale that shrinks at an overflow, down to 1, and grows after a window without one."""

    def __init__(
        self, init_scale: float = 2**32, scale_factor: float = 2.0, scale_window: int = 1000
    ) -> None:
        if not (scale_factor >= 1 and scale_window >= 1):
            raise ValueError(
                "scale_factor and scale_window must be at least 1, "
                f"not {scale_factor} and {scale_window}."
            )
        self.cur_scale = checked_scale(init_scale)
        self.cur_iter = 0
        self.last_overflow_iter = -1
        self.scale_factor = scale_factor
        self.scale_window = scale_window

    def has_overflow(self, params: Iterable[Tensor]) -> bool:
        """Return whether a gradient holds inf or NaN. The host waits once for each device."""
        verdicts: dict[torch.device, list[Tensor]] = {}
        grads = [param.grad for param in params if param.grad is not None]
        grads, spreads = shards_of("has_overflow", grads) if has_dtensor(grads) else (grads, [])
        for grad in grads:
            values = grad.coalesce().values() if grad.is_sparse else grad
            verdicts.setdefault(grad.device, []).append(values.isfinite().all())
        found = not all(torch.stack(finite).all() for finite in verdicts.values())
        flag = torch.tensor(found, dtype=torch.int32, device="cpu")
        agree(flag, spreads)
        return bool(flag)

    @staticmethod
    def _has_inf_or_nan(x: Tensor) -> bool:
        return not x.isfinite().all()

    def update_scale(self, overflow: bool) -> None:
        if overflow:
            self.cur_scale = max(self.cur_scale / self.scale_factor, 1)
            self.last_overflow_iter = self.cur_iter
        elif (self.cur_iter - self.last_overflow_iter) % self.scale_window == 0:
            grown = self.cur_scale * self.scale_factor
            # An infinite scale could never shrink again.
            if grown <= torch.finfo(torch.float32).max:
                self.cur_scale = grown
        self.cur_iter += 1


# They hold only numbers, so torch.load may build them with weights_only=True.
if not torch_is_before(2, 4):
    torch.serialization.add_safe_globals([LossScaler, DynamicLossScaler])
