"""The parameters that one kernel call updates."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Group = dict[str, Any]
State = dict[str, Any]


class Batch(NamedTuple):
    # Gradients, parameters, then each tensor of the state, and last any masters or outputs.
    lists: list[list[Tensor]]
    states: list[State]
    # Whether the state was made for this step.
    is_fresh: bool = False

    @property
    def params(self) -> list[Tensor]:
        return self.lists[1]

    @property
    def device(self) -> torch.device:
        return self.lists[1][0].device


Work = list[tuple[Group, list[Batch]]]


def divide(batch: Batch, keys: Sequence[Hashable]) -> dict[Any, Batch]:
    """Return the part of a batch that has each key."""
    if keys and keys.count(keys[0]) == len(keys):
        return {keys[0]: batch}
    members = defaultdict(list)
    for index, key in enumerate(keys):
        members[key].append(index)
    return {
        key: Batch(
            [[tensors[index] for index in indices] for tensors in batch.lists],
            [batch.states[index] for index in indices],
            batch.is_fresh,
        )
        for key, indices in members.items()
    }
