"""Halos between neighbouring ranks, on torch.distributed with any of its backends."""

from __future__ import annotations

import os

import torch
import torch.distributed as dist
from torch import Tensor

from apex.contrib.bottleneck import _messages
from apex.contrib.peer_memory._raw import check_alike
from apex.parallel._groups import ProcessGroup, require_distributed

_groups: list[ProcessGroup] = []


def get_unique_nccl_id(n: int) -> Tensor:
    """Return [n, 128] random bytes. `init_nccl_comm` takes an id, but needs none."""
    return torch.tensor(list(os.urandom(128 * n)), dtype=torch.uint8, device="cpu").view(n, 128)


def init_nccl_comm(unique_nccl_id: Tensor, my_rank: int, num_ranks: int) -> int:
    """Return the handle of a new communicator. All ranks of the default group must call it."""
    require_distributed("init_nccl_comm")
    if (my_rank, num_ranks) != (dist.get_rank(), dist.get_world_size()):
        raise ValueError(
            f"init_nccl_comm spans the default group, so pass the rank {dist.get_rank()} and the "
            f"size {dist.get_world_size()}, not {my_rank} and {num_ranks}."
        )
    _groups.append(_messages.own_group("init_nccl_comm"))
    return len(_groups) - 1


def left_right_halo_exchange_inplace(
    handle: int,
    left_rank: int,
    right_rank: int,
    left_output_halo: Tensor,
    right_output_halo: Tensor,
    left_input_halo: Tensor,
    right_input_halo: Tensor,
) -> None:
    """Fill the inputs from the neighbours' outputs, or with zeros for a negative rank."""
    if not 0 <= handle < len(_groups):
        raise ValueError(f"{handle} is no handle. Pass what init_nccl_comm has returned.")
    for rank in (left_rank, right_rank):
        if rank == dist.get_rank() or rank >= dist.get_world_size():
            raise ValueError(f"A neighbour must be another rank or negative, and {rank} is not.")
    halos = left_output_halo, right_output_halo, left_input_halo, right_input_halo
    check_alike(*halos)
    _messages.send_and_receive(_groups[handle], left_rank, right_rank, halos)


def left_right_halo_exchange(
    handle: int,
    left_rank: int,
    right_rank: int,
    left_output_halo: Tensor,
    right_output_halo: Tensor,
) -> list[Tensor]:
    """Return [left input, right input]."""
    outputs = left_output_halo, right_output_halo
    inputs = [torch.empty_like(halo) for halo in reversed(outputs)]
    left_right_halo_exchange_inplace(handle, left_rank, right_rank, *outputs, *inputs)
    return inputs


def add_delay(delay: int) -> None:
    """Stall the current stream for this many cycles. Without a GPU there is no stream to stall."""
    if torch.cuda.is_available():
        torch.cuda._sleep(delay)
