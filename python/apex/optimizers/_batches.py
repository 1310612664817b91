"""The parameters that one kernel call updates."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from apex import _fast
from apex._compat import is_compiling
from apex._multi_tensor.shards import Shards, Spread, has_dtensor

Group = dict[str, Any]
State = dict[str, Any]


@dataclass
class Batch:
    # Gradients, parameters, then each tensor of the state, and last any masters or outputs.
    lists: list[list[Tensor]]
    states: list[State]
    # Whether the state was made for this step.
    is_fresh: bool = False
    # Where the lists hold the shards of DTensors: the parameters themselves, and their spreads.
    owners: list[Tensor] | None = None
    spreads: list[Spread] | None = None

    @property
    def params(self) -> list[Tensor]:
        return self.lists[1] if self.owners is None else self.owners

    @property
    def device(self) -> torch.device:
        return self.lists[1][0].device


Work = list[tuple[Group, list[Batch]]]


def divide(batch: Batch, keys: Sequence[Hashable]) -> dict[Any, Batch]:
    """Return the part of a batch that has each key."""
    # The torch.compile of PyTorch 2.5 cannot trace `count`.
    if keys and (
        all(key == keys[0] for key in keys) if is_compiling() else keys.count(keys[0]) == len(keys)
    ):
        return {keys[0]: batch}
    members = defaultdict(list)
    for index, key in enumerate(keys):
        members[key].append(index)
    return {
        key: Batch(
            [[tensors[index] for index in indices] for tensors in batch.lists],
            [batch.states[index] for index in indices],
            batch.is_fresh,
            batch.owners and [batch.owners[index] for index in indices],
            batch.spreads and [batch.spreads[index] for index in indices],
        )
        for key, indices in members.items()
    }


def is_sharded(work: Work) -> bool:
    for _, batches in work:
        for batch in batches:
            # The fast path gathers plain tensors only.
            is_plain = type(batch.lists[0]) is _fast.GradientsOf
            if not is_plain and (has_dtensor(batch.lists[0]) or has_dtensor(batch.lists[1])):
                return True
    return False


def on_shards(work: Work, shards: Shards) -> Work:
    """Return the same work on this rank's shards. Every batch then has its `spreads`."""

    def local(batch: Batch) -> Batch:
        lists, spreads = shards.add("r".ljust(len(batch.lists), "w"), batch.lists)
        return Batch(lists, batch.states, batch.is_fresh, batch.params, spreads)

    work = [(group, [local(batch) for batch in batches]) for group, batches in work]
    shards.fetch()
    return work
