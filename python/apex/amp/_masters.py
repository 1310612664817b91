"""A 16-bit parameter and its fp32 master, and the gradients between the two."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

import amp_C
from apex.amp._precision import precise
from apex.amp.scaler import is_plain
from apex.multi_tensor_apply import multi_tensor_applier
from apex.optimizers._masters import follow_device, new_master


def _copy_all(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Copy each (source, target) in a few launches, unseen by autograd's version counters."""
    by_device: dict[torch.device, list[Tensor]] = defaultdict(list)
    for source, target in pairs:
        by_device[source.device] += source, target
    with torch.no_grad():
        for device, flat in by_device.items():
            flag = torch.zeros(1, dtype=torch.int32, device=device)
            multi_tensor_applier(amp_C.multi_tensor_scale, flag, [flat[0::2], flat[1::2]], 1.0)


def _merged(wide: Tensor, rounded: Tensor) -> Tensor:
    """Return `rounded` in fp32, with the further digits of `wide` wherever the two agree."""
    return torch.where(wide.to(rounded.dtype) == rounded, wide, rounded)


class Pair:
    """Keeps a master in line with what a script does to the model's gradient."""

    def __init__(self, param: Tensor) -> None:
        self.param = param
        values = precise.get(param, param)
        values = values if values.shape == param.shape else param
        self.master = nn.Parameter(new_master(param).copy_(values.detach()), param.requires_grad)
        vars(self.master).update(vars(param))
        precise[param] = self.master.detach()
        self.optimizers = 0
        # The model's gradient and its version when last seen. Weak, so that zero_grad frees it.
        self._seen: tuple[weakref.ref[Tensor], int] | None = None

    def follow_parameter(self) -> None:
        """The parameter may have been moved, frozen or thawed."""
        param, master = self.param, self.master
        if master.device != param.device:
            follow_device(param, master)
            precise[param], self._seen = master.detach(), None
        master.requires_grad = param.requires_grad

    def follow_grad(self) -> None:
        """Take over a change of the gradient: model.zero_grad(), clipping, a plain backward."""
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


def show_grads(pairs: Iterable[Pair]) -> None:
    """Give the model its masters' gradients, rounded, for the scripts that read them there."""
    copies = []
    for pair in pairs:
        own, grad = pair.master.grad, pair.param.grad
        if own is not None and is_plain(own) and is_plain(grad):
            if grad is None:
                grad = pair.param.grad = torch.empty_like(pair.param)
            copies.append((own, grad))
        elif own is not None:
            pair.param.grad = own.to(pair.param.dtype)
        pair.note_grad()
    _copy_all(copies)
