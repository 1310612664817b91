"""A 16-bit parameter and its fp32 master, and the gradients between the two."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from apex.amp._precision import on_meta, precise
from apex.amp.scaler import is_plain
from apex.optimizers._masters import Masters, follow_device, new_master


def _merged(wide: Tensor, rounded: Tensor) -> Tensor:
    """Return `rounded` in fp32, with the further digits of `wide` wherever the two agree."""
    return torch.where(wide.to(rounded.dtype) == rounded, wide, rounded)


class Pair:
    """Keeps a master in line with what a script does to the model's gradient."""

    def __init__(self, param: Tensor, master: Tensor | None = None) -> None:
        if master is None:
            values = precise.get(param, param)
            values = values if values.shape == param.shape else param
            master = nn.Parameter(new_master(param).copy_(values.detach()), param.requires_grad)
            vars(master).update(vars(param))
        self.param, self.master = param, master
        if param.is_meta:
            on_meta.add(self)
        else:
            precise[param] = self.master.detach()
        self.optimizers = 0
        self.shown: ShownGradients | None = None
        # The model's gradient and its version when last seen. Weak, so that zero_grad frees it.
        self._seen: tuple[weakref.ref[Tensor], int] | None = None

    def follow_parameter(self) -> None:
        """The parameter may have been moved, frozen or thawed."""
        param, master = self.param, self.master
        if master.device != param.device:
            follow_device(param, master)
            precise[param], self._seen = master.detach(), None
            on_meta.discard(self)
        master.requires_grad = param.requires_grad

    def follow_grad(self) -> None:
        """Take over a gradient that was replaced or zeroed, as by model.zero_grad()."""
        grad, own = self.param.grad, self.master.grad
        if self._has_seen(grad):
            return
        if grad is None:
            self.master.grad = None
        elif own is None or not (is_plain(grad) and is_plain(own)):
            self.master.grad = grad.float()
        else:
            # The mask clears the values that are too small for 16 bits from a zeroed gradient.
            own.copy_(_merged(own, grad).masked_fill_(~grad.any(), 0))
        self.note_grad()

    def note_grad(self) -> None:
        """Record that the master needs nothing from the model's present gradient."""
        grad = self.param.grad
        self._seen = None if grad is None else (weakref.ref(grad), grad._version)

    def _has_seen(self, grad: Tensor | None) -> bool:
        if grad is None or self._seen is None:
            return grad is None and self._seen is None
        return self._seen[1] == grad._version and self._seen[0]() is grad


class ShownGradients:
    """Gives the model its masters' gradients, rounded, for the scripts that use them there."""

    def __init__(self, pairs: Iterable[Pair]) -> None:
        shown = {}
        for pair in pairs:
            own, grad = pair.master.grad, pair.param.grad
            if own is not None and is_plain(own) and is_plain(grad):
                if grad is None:
                    grad = pair.param.grad = torch.empty_like(pair.param)
                shown[id(pair)] = grad, own
            elif own is not None:
                pair.param.grad = own.to(pair.param.dtype)
            pair.note_grad()
            pair.shown = self
        # Weak, so that zero_grad frees them.
        self._references = {key: list(map(weakref.ref, both)) for key, both in shown.items()}
        self._devices = {key: grad.device for key, (grad, _) in shown.items()}
        self._sync = Masters()
        self._sync.publish(shown.values())

    def withdraw(self, pair: Pair) -> None:
        self._references.pop(id(pair), None)

    def reconcile(self) -> None:
        """Pass on a change of either, even through `.data`, such as clipping or an all-reduce."""
        pairs, any_is_left = [], False
        for key, device in self._devices.items():
            grad, own = [reference() for reference in self._references.get(key, ())] or (None, None)
            if grad is not None and own is not None and grad.device == own.device == device:
                any_is_left = True
            else:  # the others keep their places
                grad, own = _nothing(device)
            pairs.append((grad, own))
        if any_is_left:
            self._sync.reconcile(pairs)


@functools.cache
def _nothing(device: torch.device) -> tuple[Tensor, Tensor]:
    return torch.empty(0, device=device), torch.empty(0, device=device)


def follow_grads(pairs: Iterable[Pair]) -> None:
    pairs = list(pairs)
    for shown in dict.fromkeys(pair.shown for pair in pairs):
        if shown is not None:
            shown.reconcile()
    for pair in pairs:
        pair.follow_grad()
