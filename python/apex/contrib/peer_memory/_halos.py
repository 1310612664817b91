"""One exchange of halos with the neighbours in a row of ranks, through a pool."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

from torch import Tensor

from apex.contrib.peer_memory import _raw
from apex.contrib.peer_memory.peer_memory import PeerMemoryPool


def neighbours(ranks: Sequence[int], rank_in_group: int) -> tuple[int, int]:
    """Return the ranks to the left and right, or -1 at an end."""
    if not 0 <= rank_in_group < len(ranks):
        raise ValueError(f"rank_in_group must be an index into {list(ranks)}, not {rank_in_group}.")
    padded = [-1, *ranks, -1]
    return padded[rank_in_group], padded[rank_in_group + 2]


def split_axis(y: Tensor, half_halo: int, least: int, explicit_nhwc: bool, H_split: bool) -> int:
    """Return the axis along which y is a slab. It must be `least` halos long."""
    axis = (1 if explicit_nhwc else 2) + (not H_split)
    if y.dim() != 4 or half_halo < 0 or y.shape[axis] < least * half_halo:
        raise ValueError(
            f"For halos of {half_halo}, the tensor must have 4 axes, with {least * half_halo} or "
            f"more along axis {axis}, but its shape is {list(y.shape)}."
        )
    return axis


class PeerLink:
    def __init__(self, ranks: Sequence[int], rank_in_group: int, pool: PeerMemoryPool) -> None:
        left, right = neighbours(ranks, rank_in_group)
        own = ranks[rank_in_group]
        if missing := {left, own, right} - {-1, *pool.peer_ranks}:
            raise ValueError(
                f"The pool's peer_ranks are {pool.peer_ranks}, without {sorted(missing)}. "
                "Make a pool that has all ranks of the exchange."
            )
        if pool._addresses[own] != pool.raw:
            raise ValueError(f"ranks[rank_in_group] must be this rank, but it is {own}.")
        self._pool, self._tag = pool, zlib.crc32(repr([int(rank) for rank in ranks]).encode())
        self._left, self._right = pool._addresses.get(left), pool._addresses.get(right)

    def exchange(self, halos: Sequence[Tensor], explicit_nhwc: bool) -> None:
        """The halos go to the left, go to the right, come from the left and from the right."""
        left_out, right_out, left_in, right_in = _raw.channels_to_the_end(halos, explicit_nhwc)
        pool, left, right = self._pool, self._left, self._right
        if left_out.is_cuda and left_out.device != pool.device:
            raise RuntimeError(
                f"The halos are on {left_out.device}, but the pool on {pool.device}. "
                "Call torch.cuda.set_device before making the pool."
            )
        leftward, rightward = (pool._take(_raw.transfer_bytes(left_out), True) for _ in "lr")
        pool._courier.exchange(
            _raw.Side(left_out, left_in, pool.raw + leftward, left and left + rightward),
            _raw.Side(right_out, right_in, pool.raw + rightward, right and right + leftward),
            self._tag,
            pool.timeout,
        )
