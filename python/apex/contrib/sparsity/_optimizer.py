"""Keeps an optimizer from moving pruned weights, or their master weights, away from zero."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from types import MethodType
from typing import Any, Callable

import torch
from torch import Tensor

from apex._autocast_utils import _16_BIT
from apex.amp._optimizer import find_stash


class MaskedOptimizer:
    """Constructing it replaces the optimizer's `step`. `masks` gives parameters and their masks."""

    def __init__(
        self, optimizer: Any, masks: Callable[[], Iterable[tuple[Tensor, Tensor]]]
    ) -> None:
        self._optimizer, self._masks = optimizer, masks
        self._first_groups = [list(group["params"]) for group in optimizer.param_groups]
        original = optimizer.step

        # A scheduler made earlier has marked `original`, and `wraps` keeps the mark. One made
        # later needs a bound method.
        @functools.wraps(getattr(original, "__func__", original))
        def step(_: Any, *args: Any, **kwargs: Any) -> Any:
            if args and callable(args[0]):
                args = self._masking(args[0]), *args[1:]
            elif kwargs.get("closure") is not None:
                kwargs["closure"] = self._masking(kwargs["closure"])
            self._zero(gradients=True)
            result = original(*args, **kwargs)
            self._zero(gradients=False)
            return result

        optimizer.step = MethodType(step, optimizer)

    def masters(self) -> dict[Tensor, Tensor]:
        """Return, by parameter, the master weights that stand in for it in the groups."""
        owner = find_stash(self._optimizer) or self._optimizer
        if hasattr(owner, "_weights"):
            return dict(owner._weights())
        # An FP16_Optimizer around this one leaves no trace but its masters in the same places.
        return {
            old: new
            for first, group in zip(self._first_groups, self._optimizer.param_groups)
            for old, new in zip(first, group["params"])
            if old.dtype in _16_BIT and new.dtype == torch.float32 and old.shape == new.shape
        }

    def trains(self, params: Iterable[Tensor]) -> bool:
        """Whether it has any of these, or a master of one."""
        held = {*self.masters(), *(param for group in self._first_groups for param in group)}
        return not held.isdisjoint(params)

    def companions(self, param: Tensor) -> Iterator[Tensor]:
        """Yield the master, its gradient, and the state with an entry for each of a parameter's."""
        master = self.masters().get(param, param)
        for value in (master, master.grad, *self._optimizer.state.get(master, {}).values()):
            if isinstance(value, Tensor) and value.shape == param.shape:
                yield value

    def _masking(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        def masked() -> Any:
            loss = closure()
            self._zero(gradients=True)
            return loss

        return masked

    @torch._disable_dynamo
    @torch.no_grad()
    def _zero(self, gradients: bool) -> None:
        masters = self.masters()
        for param, mask in self._masks():
            is_pruned = ~mask
            for tensor in (param, masters[param]) if param in masters else (param,):
                target = tensor.grad if gradients else tensor
                if target is not None and not target.is_sparse:
                    target.masked_fill_(is_pruned.to(target.device), 0)
