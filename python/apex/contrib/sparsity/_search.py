"""Finds an order of a matrix's columns in which 2:4 pruning keeps more of the magnitude.

The columns are dealt into groups of four by their size, and then swapped between groups while that
gains. If b is the middle one of an entry's three neighbours, a value x in its place makes the group
keep a constant plus max(b, x) = (b + x + |b - x|) / 2. In a swap all but |b - x| cancels, so one
table of L1 distances gives the gain of every swap.

Magnitudes are rounded to whole numbers. Every sum is then exact, and every rank and device finds
the same order for the same weights.
"""

from __future__ import annotations

import torch
from torch import Tensor

# Columns are swapped only among this many groups, so that time is linear in the matrix's size.
_WINDOW = 32
_MAX_ROUNDS = 32
_LEVELS = 1 << 20
_NEIGHBOURS = [[1, 2, 3], [0, 2, 3], [0, 1, 3], [0, 1, 2]]


def find_order(matrix: Tensor) -> tuple[Tensor, float] | None:
    """Return an order and the factor by which it raises what is kept, or None if it does not."""
    columns = matrix.detach().T.double().abs().contiguous()
    if len(columns) % 4 or len(columns) < 8 or not columns.numel():
        return None
    if not 0 < (largest := columns.max().item()) < torch.inf:
        return None
    columns = (columns * (_LEVELS / largest)).round()
    groups = columns.sum(1).sort(stable=True).indices.view(4, -1).T
    windows = -(-len(groups) // _WINDOW)
    order = torch.cat([_improve(columns, groups[i::windows].flatten()) for i in range(windows)])
    before, after = _kept(columns), _kept(columns[order])
    return (order, after / before) if after > before else None


def _kept(columns: Tensor) -> float:
    return columns.unflatten(0, (-1, 4)).topk(2, dim=1).values.sum().item()


def _improve(columns: Tensor, order: Tensor) -> Tensor:
    for _ in range(_MAX_ROUNDS):
        if (swaps := _best_swaps(columns[order])) is None:
            break
        order = order[swaps]
    return order


def _best_swaps(columns: Tensor) -> list[int] | None:
    """Return the order after the best swaps of which no two touch the same group."""
    count = len(columns) // 4
    a, b, c = columns.unflatten(0, (count, 4))[:, _NEIGHBOURS].flatten(0, 1).unbind(1)
    middle = torch.maximum(torch.minimum(a, b), torch.minimum(torch.maximum(a, b), c))
    distances = torch.cdist(middle, columns, p=1)
    change = distances - distances.diagonal()[:, None]
    by_groups = (change + change.T).view(count, 4, count, 4).transpose(1, 2).flatten(2)
    gains, places = (each.tolist() for each in by_groups.cpu().max(2))
    pairs = [(g, h) for g in range(count) for h in range(g) if gains[g][h] > 0]
    order, touched = list(range(len(columns))), set[int]()
    for g, h in sorted(pairs, key=lambda pair: -gains[pair[0]][pair[1]]):
        if touched.isdisjoint((g, h)):
            touched.update((g, h))
            i, j = 4 * g + places[g][h] // 4, 4 * h + places[g][h] % 4
            order[i], order[j] = j, i
    return order if touched else None
