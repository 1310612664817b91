"""Fills the padding of a slab from its neighbours."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from apex.contrib.peer_memory._halos import PeerLink, split_axis
from apex.contrib.peer_memory.peer_memory import PeerMemoryPool

__all__ = ["PeerHaloExchanger1d"]


class PeerHaloExchanger1d:
    def __init__(
        self, ranks: Sequence[int], rank_in_group: int, peer_pool: PeerMemoryPool, half_halo: int
    ) -> None:
        self.ranks, self.rank_in_group = ranks, rank_in_group
        self.peer_pool, self.half_halo = peer_pool, half_halo
        self._link = PeerLink(ranks, rank_in_group, peer_pool)

    def __call__(
        self,
        y: Tensor,
        H_split: bool = True,
        explicit_nhwc: bool = False,
        numSM: int = 0,
        diagnostics: bool = False,
    ) -> None:
        """Fill the `half_halo` rows at each end of y. The last two arguments have no effect."""
        half = self.half_halo
        axis = split_axis(y, half, 3, explicit_nhwc, H_split)
        starts = half, y.shape[axis] - 2 * half, 0, y.shape[axis] - half
        self._link.exchange([y.narrow(axis, start, half) for start in starts], explicit_nhwc)
