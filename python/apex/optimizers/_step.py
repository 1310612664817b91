"""What all groups of a step share: GradScaler's verdict, and the norm of the gradients."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from apex._multi_tensor.shards import Spread
from apex._multi_tensor.spanning import constant, local_norms, spanned
from apex.optimizers._batches import Batch


def total_norm(norms: list[Tensor], device: torch.device) -> Tensor:
    """Return, on one device, the norm of all batches from the norm of each."""
    moved = [norm.to(device) for norm in norms]
    return moved[0] if len(moved) == 1 else torch.linalg.vector_norm(torch.cat(moved))


class WholeNorms:
    """The norms of the DTensors whose shards are in some batches' first lists, in fp64."""

    def __init__(
        self, batches: list[Batch], lists: int = 1, order: float = 2, flag: Tensor | None = None
    ) -> None:
        """The flag is set on every rank, if a norm is not finite on any."""
        shards = [t for index in range(lists) for batch in batches for t in batch.lists[index]]
        spreads = [spread for batch in batches for spread in batch.spreads or ()]
        norms = local_norms(shards, order)
        if flag is not None:
            flag.masked_fill_(~norms.isfinite().all(), 1)
        self.all = spanned(norms, spreads * lists, flag, order).view(lists, -1)
        params = (param for batch in batches for param in batch.params)
        self._places = {id(param): place for place, param in enumerate(params)}

    def of(self, batch: Batch) -> Tensor:
        """Return a row for each list, given one of the batches or a part of it."""
        places = tuple(self._places[id(param)] for param in batch.params)
        return self.all.index_select(1, constant(places, self.all.device)).to(batch.device)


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
        # In a step with DTensors: their norms by order, and the passes that wait for such norms,
        # each after the norms of its shards, which it will find replaced, and their spreads.
        self.whole_norms: dict[float, WholeNorms] = {}
        self.waiting: list[tuple[Tensor, list[Spread], Callable[[], None]]] = []

    def skip(self, device: torch.device) -> Tensor:
        """Return 1 if any of `overflows` is not 0, and otherwise 0."""
        if device not in self._skips:
            flag = torch.zeros(1, dtype=torch.int32, device=device)
            for found in self.overflows:
                flag |= found.to(device).ne(0)
            self._skips[device] = flag
        return self._skips[device]

    def finish(self) -> None:
        """Run the waiting passes of all groups, after one collective for each mesh."""
        if not self.waiting:
            return
        device = self.waiting[0][0].device
        norms = torch.cat([each.to(device) for each, _, _ in self.waiting])
        norms = spanned(norms, [spread for _, spreads, _ in self.waiting for spread in spreads])
        parts = norms.split([len(each) for each, _, _ in self.waiting])
        for (own, _, run), whole in zip(self.waiting, parts):
            own.copy_(whole)
            run()

    def inv_scale(self, device: torch.device) -> Tensor:
        if self._scale is None:
            return torch.ones(1, dtype=torch.float32, device=device)
        return self._scale.to(device, torch.float32).reciprocal()
