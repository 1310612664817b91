"""What a step's kernels are given."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apex.contrib.optimizers._sharded.layout import Layout, Slot
from apex.contrib.optimizers._sharded.reducer import Reducer
from apex.contrib.optimizers._sharded.weights import MOMENTS
from apex.optimizers._batches import Batch, Group, State
from apex.optimizers._counts import step_on_device
from apex.optimizers._scalars import Packs


class Pieces(NamedTuple):
    """This rank's pieces of the parameters of one group. Many are empty."""

    group: Group
    # Gradients, weights, and the two moments.
    lists: list[list[Tensor]]
    # The number of each parameter's step, or -1 for one that has no gradient on any rank.
    counts: Tensor
    # What multiplies the gradients.
    factor: Tensor
    slots: list[Slot]


def take_pieces(
    groups: list[Group],
    state: Mapping[Any, State],
    layout: Layout,
    reducer: Reducer,
    packs: Packs,
    values: dict[Slot, Tensor],
    skip: Tensor,
) -> list[Pieces]:
    """Count a step, and return the pieces of each group that has any. A collective."""
    placed = [[param for param in group["params"] if param in layout.slots] for group in groups]
    used = reducer.used([param for params in placed for param in params])
    gradients, work = reducer.gradients, []

    def take(group: Group, params: list[Tensor], used: Tensor) -> None:
        def update(batch: Batch, counts: Tensor) -> None:
            counts -= (1 - used) * (1 - skip)
            factor = -gradients.factor if group["maximize"] else gradients.factor
            work.append(Pieces(group, lists, torch.where(used != 0, counts, -1), factor, slots))

        slots, states = [layout.slots[p] for p in params], [state[p] for p in params]
        lists = [[gradients.piece(slot) for slot in slots], [values[slot] for slot in slots]]
        lists += [[each[key] for each in states] for key in MOMENTS]
        batches = [Batch([lists[0], params], states)] if params else []
        step_on_device(state, packs, group, batches, False, skip, update)

    for each in zip(groups, placed, used.split(list(map(len, placed)))):
        take(*each)
    return work
