"""One exchange of tensors with the two neighbouring stages, which wrap around.

NCCL has no tags, and a send may block until it is received. So neighbours must make the same
exchanges in the same order, and whatever crosses between them must be in one exchange.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from apex.transformer import parallel_state
from apex.transformer._devices import is_gloo

Shape = Sequence[int]

_opened: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()


def open_pipeline(device: torch.device) -> None:
    """NCCL's first call on a group must come from all its ranks, which an exchange does not."""
    group = parallel_state.get_pipeline_model_parallel_group()
    if group not in _opened:
        dist.all_reduce(torch.zeros(1, device=device), group=group)
        _opened.add(group)


def check_size(tensor: Tensor, shape: Shape) -> None:
    if tensor.numel() != math.prod(shape):
        raise RuntimeError(
            f"A tensor of shape {list(tensor.shape)} is to be sent, but the other stage expects "
            f"{list(shape)}. Correct tensor_shape and sequence_parallel_enabled."
        )


class Exchange:
    """Starts at once. `from_prev` and `from_next` may be read after `wait()`."""

    def __init__(
        self,
        dtype: torch.dtype,
        device: torch.device,
        *,
        to_next: Sequence[Tensor] = (),
        to_prev: Sequence[Tensor] = (),
        from_prev: Sequence[Shape] = (),
        from_next: Sequence[Shape] = (),
        batched: bool = True,
    ) -> None:
        self.from_prev, self.from_next = (
            [torch.empty(tuple(s), dtype=dtype, device=device, requires_grad=True) for s in shapes]
            for shapes in (from_prev, from_next)
        )
        self._works: list[Any] = []
        self._sent: list[Tensor] = []
        # Where each message belongs, and where it arrives instead.
        self._copies: list[tuple[Tensor, Tensor]] = []
        if parallel_state.get_pipeline_model_parallel_world_size() == 1:
            self._copies = [*zip(self.from_prev, to_next), *zip(self.from_next, to_prev)]
        elif to_next or to_prev or from_prev or from_next:
            self._start(to_next, to_prev, device, batched)

    def _start(
        self,
        to_next: Sequence[Tensor],
        to_prev: Sequence[Tensor],
        device: torch.device,
        batched: bool,
    ) -> None:
        group = parallel_state.get_pipeline_model_parallel_group()
        following = parallel_state.get_pipeline_model_parallel_next_rank()
        preceding = parallel_state.get_pipeline_model_parallel_prev_rank()
        # gloo sends only from the host's memory.
        through_host = is_gloo(group, device)

        def send(tensor: Tensor, peer: int) -> dist.P2POp:
            tensor = tensor.detach().contiguous()
            self._sent.append(tensor.cpu() if through_host else tensor)
            return dist.P2POp(dist.isend, self._sent[-1], peer, group)

        def receive(tensor: Tensor, peer: int) -> dist.P2POp:
            buffer = tensor.detach()
            if through_host and not buffer.is_cpu:
                buffer = torch.empty_like(buffer, device="cpu")
                self._copies.append((tensor, buffer))
            return dist.P2POp(dist.irecv, buffer, peer, group)

        # Odd stages receive first, so that calls that block one by one cannot form a ring.
        is_odd = parallel_state.get_pipeline_model_parallel_rank() % 2
        operations: list[dist.P2POp] = []
        for outgoing, target, incoming, source in (
            (to_next, following, self.from_prev, preceding),
            (to_prev, preceding, self.from_next, following),
        ):
            sends = [send(tensor, target) for tensor in outgoing]
            receives = [receive(tensor, source) for tensor in incoming]
            operations += receives + sends if is_odd else sends + receives
        if batched and not through_host:
            self._works = dist.batch_isend_irecv(operations)
        else:
            self._works = [each.op(each.tensor, each.peer, group) for each in operations]

    def wait(self) -> Exchange:
        """May be called again, unlike the wait of gloo's own handles."""
        while self._works:
            self._works.pop(0).wait()
        while self._copies:
            tensor, message = self._copies.pop()
            tensor.detach().copy_(message.detach().reshape(tensor.shape))
        self._sent.clear()
        return self
