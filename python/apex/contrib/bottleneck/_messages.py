"""Halos as messages of torch.distributed. They travel as bytes, in row-major order."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from apex._ops._tensors import dense
from apex.parallel._groups import ProcessGroup, require_distributed


def _is_gloo(group: ProcessGroup, device: torch.device) -> bool:
    return f"{device.type}:gloo" in dist.get_backend_config(group)


def _as_bytes(halo: Tensor) -> Tensor:
    halo = dense(halo.detach())
    return halo.as_strided([halo.numel()], [1]).view(torch.uint8)


def _fill(halo: Tensor, message: Tensor | None) -> None:
    if message is None:
        halo.detach().zero_()
    else:
        halo.detach().copy_(message.view(halo.dtype).view(halo.shape))


def own_group(user: str) -> ProcessGroup:
    """Return a new group of all ranks, on which halos meet no other message. All must call it."""
    require_distributed(user)
    on_gpu = torch.cuda.is_available() and "cuda:nccl" in dist.get_backend_config()
    device = torch.device("cuda" if on_gpu else "cpu")
    options = getattr(dist.group.WORLD._get_backend(device), "options", None)
    timeout = getattr(options, "_timeout", None)
    group = dist.new_group() if timeout is None else dist.new_group(timeout=timeout)
    if on_gpu:  # NCCL's first call on a group must come from all its ranks.
        dist.all_reduce(torch.zeros(1, device=device), group=group)
    return group


def send_and_receive(group: ProcessGroup, left: int, right: int, halos: Sequence[Tensor]) -> None:
    """The halos go to the left, go to the right, come from the left and from the right."""
    left_out, right_out, left_in, right_in = halos
    if left_out.numel() == 0:
        return
    # gloo sends only from the host's memory.
    is_gloo = _is_gloo(group, left_out.device)
    device = torch.device("cpu") if is_gloo else left_out.device
    size = left_out.numel() * left_out.element_size()
    operations = [
        dist.P2POp(dist.isend, _as_bytes(halo).to(device), peer, group)
        for halo, peer in ((left_out, left), (right_out, right))
        if peer >= 0
    ]
    # In a ring of two, what the other rank sends first is what comes from the right.
    arrivals = []
    for halo, peer in ((right_in, right), (left_in, left)):
        message = torch.empty(size, dtype=torch.uint8, device=device) if peer >= 0 else None
        operations += [] if message is None else [dist.P2POp(dist.irecv, message, peer, group)]
        arrivals.append((halo, message))
    if is_gloo or not operations:
        works = [each.op(each.tensor, each.peer, group) for each in operations]
    else:
        works = dist.batch_isend_irecv(operations)
    for work in works:
        work.wait()
    for halo, message in arrivals:
        _fill(halo, message)


def gather(group: ProcessGroup, left: int, right: int, halos: Sequence[Tensor]) -> None:
    """As `send_and_receive`, but every rank of the group takes part, and gets every halo."""
    left_out, right_out, left_in, right_in = halos
    if left_out.numel() == 0:
        return
    own = torch.stack([_as_bytes(left_out), _as_bytes(right_out)])
    ranks = dist.get_process_group_ranks(dist.group.WORLD if group is None else group)
    everyones = [torch.empty_like(own) for _ in ranks]
    dist.all_gather(everyones, own, group)
    _fill(left_in, everyones[ranks.index(left)][1] if left >= 0 else None)
    _fill(right_in, everyones[ranks.index(right)][0] if right >= 0 else None)
