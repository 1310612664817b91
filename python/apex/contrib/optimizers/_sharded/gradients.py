"""This rank's shards of the reduced gradients."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from apex.contrib.optimizers._sharded.layout import Bucket, Layout, Slot
from apex.contrib.optimizers._sharded.tensors import squared_norms, widened


class Gradients:
    """The gradients are `shards` times `factor`, which the step's kernel applies as it reads."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.clear()

    def clear(self) -> None:
        self.shards: dict[Bucket, Tensor] = {}
        self._factor: Tensor | None = None
        # 1 if the step must be skipped, and None until the gradients are unscaled.
        self.overflow: Tensor | None = None
        self.forget_norms()

    def forget_norms(self) -> None:
        # Both without the factor: the norm of all, and the one last asked for.
        self._total: Tensor | None = None
        self.chosen: Tensor | None = None

    @property
    def factor(self) -> Tensor:
        if self._factor is None:
            return torch.ones((), dtype=torch.float32, device=self._layout.params[0].device)
        return self._factor

    def scale(self, factor: Tensor) -> None:
        self._factor = factor.clone() if self._factor is None else self._factor * factor

    def add(self, bucket: Bucket, shard: Tensor) -> None:
        if self._factor is not None:
            self.shards = {key: widened(old).mul_(self._factor) for key, old in self.shards.items()}
            self._factor = None
        old = self.shards.get(bucket)
        self.shards[bucket] = shard if old is None else widened(old).add_(shard)
        self.forget_norms()

    def discard(self, slot: Slot) -> None:
        if slot.bucket in self.shards:
            self.piece(slot).zero_()
            self.forget_norms()

    def piece(self, slot: Slot) -> Tensor:
        return self.shards[slot.bucket][slot.in_shard]

    def total_before_factor(self) -> Tensor:
        if self._total is None:
            self._total = self._norm_of(None)
        return self._total

    def norm(self, params: Iterable[Tensor] | None) -> Tensor:
        """Return the norm of these parameters' gradients. None: of the last given, or of all."""
        if params is not None:
            self.chosen = self._norm_of(params)
        return (self.total_before_factor() if self.chosen is None else self.chosen) * self.factor

    def local_squares(self, params: Iterable[Tensor] | None) -> Tensor:
        """Return the sum of squares in this rank's pieces, without the factor, as one element."""
        slots, pieces = self._layout.slots, list(self.shards.values())
        if params is not None:
            pieces = [self.piece(slots[param]) for param in dict.fromkeys(params) if param in slots]
        return squared_norms(pieces, self._layout.params[0].device).sum(0, keepdim=True)

    def _norm_of(self, params: Iterable[Tensor] | None) -> Tensor:
        return self._layout.ranks.sum_over_shards(self.local_squares(params))[0].sqrt().float()
