"""A reducer that the caller tells when to take a gradient, and when one is final."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Callable

import torch
from torch import Tensor

from apex.contrib.optimizers._sharded.layout import Bucket
from apex.contrib.optimizers._sharded.marks import MovedGradient
from apex.contrib.optimizers._sharded.reducer import Pass, Reducer


class SteeredReducer(Reducer):
    """With `make_hook`, backward calls its hooks and sends nothing else, not even when it ends.

    NeMo relies on that: it changes some gradients between backward and `sync()`.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.make_hook: Callable[[Tensor], Callable[..., None]] | None = None
        self._hooks: dict[Tensor, Callable[..., None]] = {}
        self._final: set[Tensor] = set()

    def watch(self) -> None:
        super().watch()
        for param in self._layout.params:
            if self.make_hook and param in self._watched and param not in self._hooks:
                self._hooks[param] = self.make_hook(param)

    @torch.no_grad()
    def take(self, param: Tensor) -> None:
        """Add `.grad` to its bucket. Until the parameter has one, `.grad` stays."""
        slot = self._layout.slots.get(param)
        if slot is None or param.grad is None or type(param.grad) is MovedGradient:
            return
        self._lift_marks()
        self._note_gradient(param)
        self._collect(slot.bucket, [slot])

    @torch.no_grad()
    def send_complete(
        self, final: Iterable[Tensor], awaited: Callable[[Bucket], Iterable[Tensor]], spared: int
    ) -> None:
        """Send, in their order, the buckets that await no more. The last `spared` ones stay."""
        self._lift_marks()
        self._final.update(final)
        buckets = self._layout.buckets
        while self._sent < len(buckets) - spared and all(
            param in self._final or not param.requires_grad
            for param in awaited(buckets[self._sent])
        ):
            self._send_next()
        if buckets and self._sent == len(buckets):
            self._close_round()
        self._place_marks()

    def finish_transfers(self) -> None:
        self._wait(0)

    def _begin_pass(self) -> Pass:
        # A gradient that was final is about to grow.
        self._final.clear()
        return super()._begin_pass()

    def _advance(self, running: Pass, param: Tensor) -> None:
        if self.make_hook:
            self._hooks[param](param)
        else:
            super()._advance(running, param)

    def _conclude(self, ended: Pass) -> None:
        if self.make_hook:
            # The next pass may write to the buffers.
            self._wait(0)
        else:
            super()._conclude(ended)

    def _close_round(self) -> None:
        self._final.clear()
        super()._close_round()
