"""Ways for the slabs of an activation to swap their edge rows. Left is the previous rank."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from apex._compat import is_compiling
from apex.contrib.bottleneck import _messages
from apex.contrib.peer_memory import PeerMemoryPool
from apex.contrib.peer_memory._halos import PeerLink, neighbours, split_axis
from apex.contrib.peer_memory._raw import check_alike
from apex.parallel._groups import ProcessGroup, require_distributed

__all__ = [
    "HaloExchanger",
    "HaloExchangerAllGather",
    "HaloExchangerNoComm",
    "HaloExchangerPeer",
    "HaloExchangerSendRecv",
    "HaloPadder",
]


class HaloExchanger:
    """`ranks` are global, in the order of their slabs. The two outermost halos are zeros."""

    def __init__(self, ranks: Sequence[int], rank_in_group: int) -> None:
        self.ranks, self.rank_in_group, self.group_size = ranks, rank_in_group, len(ranks)
        self.left_rank, self.right_rank = neighbours(ranks, rank_in_group)
        self.left_zero, self.right_zero = self.left_rank < 0, self.right_rank < 0

    # For subclasses. The exchanges here run on the current stream.
    @cached_property
    def stream1(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()

    @cached_property
    def stream2(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()

    @cached_property
    def stream3(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()

    def left_right_halo_exchange(
        self,
        left_output_halo: Tensor,
        right_output_halo: Tensor,
        left_input_halo: Tensor | None = None,
        right_input_halo: Tensor | None = None,
    ) -> tuple[Tensor, Tensor] | None:
        """Fill the two inputs from the neighbours' outputs. If none is given, return new ones."""
        outputs = left_output_halo, right_output_halo
        if left_input_halo is None and right_input_halo is None:
            check_alike(*outputs)
            inputs = torch.empty_like(right_output_halo), torch.empty_like(left_output_halo)
            self._exchange([*outputs, *inputs])
            return inputs
        halos: list[Any] = [*outputs, left_input_halo, right_input_halo]
        check_alike(*halos)
        self._exchange(halos)
        return None

    def __deepcopy__(self, memo: dict[int, Any]) -> HaloExchanger:
        """Copies of a model talk to the same neighbours."""
        return self

    def _exchange(self, halos: list[Tensor]) -> None:
        raise NotImplementedError("Use a subclass of HaloExchanger, such as HaloExchangerSendRecv.")

    def _require_own_rank(self) -> None:
        require_distributed(type(self).__name__)
        if self.ranks[self.rank_in_group] != dist.get_rank():
            raise AssertionError(
                f"ranks[rank_in_group] must be this rank, {dist.get_rank()}, but it is "
                f"{self.ranks[self.rank_in_group]}."
            )


class HaloExchangerNoComm(HaloExchanger):
    """Swaps this rank's own two halos. It times a model without communication, and is wrong."""

    def _exchange(self, halos: list[Tensor]) -> None:
        left_out, right_out, left_in, right_in = (halo.detach() for halo in halos)
        left_out = left_out.clone()
        left_in.copy_(right_out)
        right_in.copy_(left_out)


class HaloExchangerAllGather(HaloExchanger):
    """Gathers the halos of all ranks in the process group `comm`."""

    def __init__(self, ranks: Sequence[int], rank_in_group: int, comm: ProcessGroup) -> None:
        super().__init__(ranks, rank_in_group)
        self._require_own_rank()
        members = dist.get_process_group_ranks(dist.group.WORLD if comm is None else comm)
        if not set(ranks) <= set(members):
            raise ValueError(f"comm has the ranks {members}, but must have all of {list(ranks)}.")
        self.comm = comm

    def _exchange(self, halos: list[Tensor]) -> None:
        _messages.gather(self.comm, self.left_rank, self.right_rank, halos)


class HaloExchangerSendRecv(HaloExchanger):
    """Sends to the two neighbours. All ranks of the default group construct it together."""

    def __init__(self, ranks: Sequence[int], rank_in_group: int) -> None:
        super().__init__(ranks, rank_in_group)
        self._require_own_rank()
        self._group = _messages.own_group(type(self).__name__)

    def _exchange(self, halos: list[Tensor]) -> None:
        _messages.send_and_receive(self._group, self.left_rank, self.right_rank, halos)


class HaloExchangerPeer(HaloExchanger):
    """Reads the neighbours' memory, in one kernel. `numSM` has no effect."""

    def __init__(
        self,
        ranks: Sequence[int],
        rank_in_group: int,
        peer_pool: PeerMemoryPool,
        explicit_nhwc: bool,
        numSM: int = 0,
    ) -> None:
        super().__init__(ranks, rank_in_group)
        self.peer_pool, self.explicit_nhwc, self.numSM = peer_pool, explicit_nhwc, numSM
        self._link = PeerLink(ranks, rank_in_group, peer_pool)

    def _exchange(self, halos: list[Tensor]) -> None:
        self._link.exchange(halos, self.explicit_nhwc)


def _ends(tensor: Tensor, axis: int, half: int) -> tuple[Tensor, Tensor]:
    return tensor.narrow(axis, 0, half), tensor.narrow(axis, tensor.shape[axis] - half, half)


class _Pad(torch.autograd.Function):
    """The gradients of the halos go back to the rows that they came from."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, exchanger: HaloExchanger, axis: int, half: int) -> Tensor:
        ctx.settings = exchanger, axis, half
        shape = [size + 2 * half * (at == axis) for at, size in enumerate(y.shape)]
        layout = torch.channels_last if y.stride(1) == 1 else torch.contiguous_format
        padded = torch.empty(shape, dtype=y.dtype, device=y.device, memory_format=layout)
        padded.narrow(axis, half, y.shape[axis]).copy_(y)
        exchanger.left_right_halo_exchange(*_ends(y, axis, half), *_ends(padded, axis, half))
        return padded

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        exchanger, axis, half = ctx.settings
        returned = exchanger.left_right_halo_exchange(*_ends(grad, axis, half))
        dy = grad.narrow(axis, half, grad.shape[axis] - 2 * half).clone()
        for end, theirs in zip(_ends(dy, axis, half), returned):
            end.add_(theirs)
        return dy, None, None, None


def _pad(*arguments: Any) -> Tensor:
    return _Pad.apply(*arguments)


_pad_outside_graphs = torch._disable_dynamo(_pad)


class HaloPadder:
    def __init__(self, halo_ex: HaloExchanger) -> None:
        self.halo_ex = halo_ex

    def __call__(self, y: Tensor, half_halo: int, explicit_nhwc: bool, H_split: bool) -> Tensor:
        """Return a copy of y between its neighbours' edge rows, with a gradient."""
        axis = split_axis(y, half_halo, 1, explicit_nhwc, H_split)
        return (_pad_outside_graphs if is_compiling() else _pad)(y, self.halo_ex, axis, half_halo)

    def wait(self) -> None:
        """There is nothing to wait for: the exchange is queued on the current stream."""
