"""Keeps the scaled gradients of a backward pass apart from those accumulated before it."""

from __future__ import annotations

import torch
from torch import Tensor

from apex.amp._masters import Pair, ShownGradients
from apex.amp.scaler import LossScaler


def _take_grad(param: Tensor, *, keep: bool) -> Tensor | None:
    """Clear a gradient, and with `keep` return what it was."""
    grad = param.grad
    if grad is not None and grad._is_view() and not grad.requires_grad:
        # Part of a flat buffer, as DistributedDataParallel can have it, so it must stay in place.
        earlier = grad.clone() if keep else None
        grad.zero_()
        return earlier
    param.grad = None
    return grad if keep else None


class ScaledGradients:
    """The time in which `.grad` is scaled: from entering `scale_loss` to an exit without delay."""

    def __init__(self, params: list[Tensor], pairs: list[Pair], scaler: LossScaler) -> None:
        self.scaler, self._scale = scaler, float(scaler.loss_scale())
        self._pairs = pairs
        self._earlier = {param: _take_grad(param, keep=True) for param in params}
        for pair in pairs:
            if pair.shown is not None:
                pair.shown.withdraw(pair)
            _take_grad(pair.param, keep=False)
            pair.note_grad()

    def continue_with(self, scaler: LossScaler) -> None:
        """Prepare for one more backward pass, which may be that of another loss."""
        scale = float(scaler.loss_scale())
        if scale != self._scale:
            with torch.no_grad():
                for param in [*self._earlier, *(pair.param for pair in self._pairs)]:
                    if param.grad is not None:
                        param.grad.mul_(scale / self._scale)
        self.scaler, self._scale = scaler, scale

    def forget_earlier(self) -> None:
        self._earlier = dict.fromkeys(self._earlier)

    def unscale(self) -> None:
        """Add the new gradients, unscaled, to the earlier ones."""
        work = [(param, param.grad, earlier) for param, earlier in self._earlier.items()]
        work += [(pair.master, pair.param.grad, pair.master.grad) for pair in self._pairs]
        self.scaler.unscale_into((slot for slot in work if slot[1] is not None), self._scale)
        self._put_back()

    def discard(self) -> None:
        """Drop the new gradients, which an exception has left incomplete."""
        for param, earlier in self._earlier.items():
            _take_grad(param, keep=False)
            if param.grad is not None and earlier is not None:
                param.grad.copy_(earlier)
        for pair in self._pairs:
            _take_grad(pair.param, keep=False)
        self._put_back()

    def _put_back(self) -> None:
        for param, earlier in self._earlier.items():
            if param.grad is None:
                param.grad = earlier
        ShownGradients(self._pairs)
