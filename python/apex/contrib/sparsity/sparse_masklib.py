"""The patterns. Each returns 1 for what is kept and 0 for the rest, in its input's shape and dtype.

They work on the last two axes, and a short last group counts as filled up with zeros. `density` has
no effect.
"""

from __future__ import annotations

import itertools
from typing import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

# How many 4x4 blocks are scored at a time.
_CHUNK = 1 << 16


def mn_1d_best(matrix: Tensor, m: int, n: int) -> Tensor:
    """Keep the `n` largest magnitudes of every `m` consecutive entries of a row."""
    if not 0 <= n <= m or m < 1:
        raise ValueError(f"Cannot keep {n} of every {m} entries. Pass the group's size first.")
    columns = matrix.size(-1)
    padded = F.pad(_magnitudes(matrix), (0, -columns % m))
    groups = padded.unflatten(-1, (padded.size(-1) // m, m))
    # Stable, so that ties go the same way on every device and rank, and never to the padding.
    best = groups.sort(dim=-1, descending=True, stable=True).indices[..., :n]
    mask = torch.zeros_like(groups, dtype=matrix.dtype).scatter_(-1, best, 1)
    return mask.flatten(-2)[..., :columns]


def m4n2_1d(matrix: Tensor, density: float = 0.5) -> Tensor:
    """Keep the 2 largest magnitudes of every 4 in a row."""
    return mn_1d_best(matrix, 4, 2)


def m4n2_2d_best(matrix: Tensor, density: float = 0.5) -> Tensor:
    """In each 4x4 block, keep 2 in every row and column, with the greatest sum of magnitudes."""
    return _by_blocks(matrix, _best)


def m4n2_2d_greedy(matrix: Tensor, density: float = 0.5) -> Tensor:
    """In each 4x4 block, keep entries by falling magnitude while row and column have fewer than 2.

    That can leave a block with 7 entries.
    """
    return _by_blocks(matrix, _greedy)


_PATTERNS = {pattern.__name__: pattern for pattern in (m4n2_1d, m4n2_2d_best, m4n2_2d_greedy)}


def _pattern_named(name: str) -> Callable[[Tensor, float], Tensor]:
    if name not in _PATTERNS:
        raise ValueError(f"There is no pattern {name!r}. Choose one of {', '.join(_PATTERNS)}.")
    return _PATTERNS[name]


def create_mask(tensor: Tensor, pattern: str = "m4n2_1d", density: float = 0.5) -> Tensor:
    """Apply a pattern to axes 0 and 1, at each index of the others. A vector counts as one row."""
    function = _pattern_named(pattern)
    if tensor.dim() == 0:
        raise ValueError("A scalar has no groups of four. Pass a tensor with at least one axis.")
    if tensor.dim() == 1:
        return function(tensor[None], density)[0]
    mask = function(tensor.movedim((0, 1), (-2, -1)), density)
    return mask.movedim((-2, -1), (0, 1)).contiguous()


def _magnitudes(matrix: Tensor) -> Tensor:
    return matrix.detach().abs().to(torch.promote_types(matrix.dtype, torch.float32))


def _by_blocks(matrix: Tensor, choose: Callable[[Tensor], Tensor]) -> Tensor:
    rows, columns = matrix.shape[-2:]
    padded = F.pad(_magnitudes(matrix), (0, -columns % 4, 0, -rows % 4))
    grid = *matrix.shape[:-2], padded.size(-2) // 4, 4, padded.size(-1) // 4, 4
    blocks = padded.reshape(grid).transpose(-2, -3)
    masks = torch.cat([choose(chunk) for chunk in blocks.reshape(-1, 16).split(_CHUNK)])
    mask = masks.view(blocks.shape).transpose(-2, -3).reshape(padded.shape)
    return mask[..., :rows, :columns].to(matrix.dtype)


def _best(blocks: Tensor) -> Tensor:
    rows = [row for row in itertools.product((0, 1), repeat=4) if sum(row) == 2]
    valid = [b for b in itertools.product(rows, repeat=4) if all(sum(c) == 2 for c in zip(*b))]
    # In float64, which neither autocast nor TF32 rounds.
    patterns = torch.tensor(valid, dtype=torch.float64, device=blocks.device).flatten(1)
    return patterns.bool()[(blocks.double() @ patterns.T).argmax(1)]


def _greedy(blocks: Tensor) -> Tensor:
    mask = torch.zeros_like(blocks, dtype=torch.bool)
    in_row, in_column = (blocks.new_zeros(len(blocks), 4, dtype=torch.int64) for _ in range(2))
    for place in blocks.sort(dim=1, descending=True, stable=True).indices.split(1, dim=1):
        row, column = place // 4, place % 4
        has_room = (in_row.gather(1, row) < 2) & (in_column.gather(1, column) < 2)
        mask.scatter_(1, place, has_room)
        in_row.scatter_add_(1, row, has_room.long())
        in_column.scatter_add_(1, column, has_room.long())
    return mask
