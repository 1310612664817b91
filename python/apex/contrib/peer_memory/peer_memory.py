"""GPU memory that each rank of a machine maps from all the others."""

from __future__ import annotations

import hashlib
import math
import socket
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from apex import _abi
from apex.contrib.peer_memory import _raw
from apex.parallel._groups import is_distributed

__all__ = ["PeerMemoryPool"]


def _from_every_rank(row: list[int], gpu: torch.device) -> list[list[int]]:
    if not is_distributed():
        return [row]
    device = "cpu" if "cpu:gloo" in dist.get_backend_config() else gpu
    own = torch.tensor(row, dtype=torch.int64, device=device)
    rows = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(rows, own)
    return torch.stack(rows).tolist()


class PeerMemoryPool:
    """Zeroed memory on the current GPU, which lasts as long as the process. Sizes are in bytes.

    All ranks of the default group construct it together. `peer_ranks` are by default those of this
    machine. An exchange that waits `timeout` seconds for a neighbour gives up.
    """

    def __init__(
        self,
        static_size: int,
        dynamic_size: int,
        peer_ranks: Sequence[int] | None = None,
        *,
        timeout: float = _raw.TIMEOUT,
    ) -> None:
        if min(static_size, dynamic_size) < 0:
            raise ValueError(f"The sizes must be 0 or more, not {static_size} and {dynamic_size}.")
        self.alignment, self.timeout = 256, timeout
        self.static_size, self.dynamic_size = map(self._aligned, (static_size, dynamic_size))
        self.static_offset = self.dynamic_offset = 0
        self.device, self._courier = _raw.current_gpu(), _raw.Courier()
        self.raw = _raw.allocate(self.static_size + self.dynamic_size)

        host = int.from_bytes(hashlib.sha256(socket.gethostname().encode()).digest()[:7], "big")
        sizes = [self.static_size, self.dynamic_size]
        rows = _from_every_rank([host, *sizes, *_raw.handle_of(self.raw)], self.device)
        here = [rank for rank, row in enumerate(rows) if row[0] == host]
        self.peer_ranks = here if peer_ranks is None else list(peer_ranks)
        for rank in self.peer_ranks:
            if rank not in here:
                raise AssertionError(
                    f"Rank {rank} is not on this machine, so it cannot be a peer. Choose "
                    f"peer_ranks from {here}."
                )
            if rows[rank][1:3] != sizes:
                raise ValueError(
                    f"Rank {rank}'s pool has the sizes {rows[rank][1:3]}, and this rank's {sizes}. "
                    "Give all peers the same."
                )
        own = dist.get_rank() if is_distributed() else 0
        handles = {rank: rows[rank][-_abi.PEER_HANDLE_BYTES :] for rank in self.peer_ranks}
        self._addresses = {
            rank: self.raw if rank == own else _raw.mapped(handle)
            for rank, handle in handles.items()
        }

    def reset(self) -> None:
        """Make the dynamic part free again. It keeps its contents."""
        self._courier.check()
        self.dynamic_offset = 0

    def synchronize(self) -> None:
        """Wait for the GPU, and raise if an exchange has timed out."""
        torch.cuda.synchronize(self.device)
        self._courier.check()

    def allocate_peer_tensors(
        self, shape: Sequence[int], dtype: torch.dtype, channels_last: bool, dynamic: bool
    ) -> list[Tensor]:
        """Return a tensor in each peer's memory. Nothing is sent, so all must allocate alike."""
        # A view that cannot be made raises before any memory is taken.
        form = _raw.view(self.raw, shape, dtype, channels_last, self.device)
        offset = self._take(form.numel() * form.element_size(), dynamic)
        addresses = [self._addresses[rank] + offset for rank in self.peer_ranks]
        return [_raw.view(at, shape, dtype, channels_last, self.device) for at in addresses]

    def _aligned(self, size: int) -> int:
        return math.ceil(size / self.alignment) * self.alignment

    def _take(self, size: int, dynamic: bool) -> int:
        part = "dynamic" if dynamic else "static"
        start = self._aligned(getattr(self, f"{part}_offset"))
        if start + size > (limit := getattr(self, f"{part}_size")):
            remedy = ", or call reset() once in each iteration" if dynamic else ""
            raise AssertionError(
                f"The pool's {part} part is exhausted: {size} bytes are needed, and "
                f"{limit - start} of its {limit} are left. Raise {part}_size{remedy}."
            )
        setattr(self, f"{part}_offset", start + size)
        return start + (self.static_size if dynamic else 0)
