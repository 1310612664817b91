"""Memory of the current GPU that other processes can map, and the exchange of halos through it."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apex import _abi
from apex._ops._call import Call
from apex._ops._tensors import dense, described

# Seconds. As long as NCCL waits, since a neighbour may be compiling or saving a checkpoint.
TIMEOUT = 600.0


def current_gpu() -> torch.device:
    if not torch.cuda.is_available():
        raise RuntimeError(
            "Peer memory needs a GPU, and PyTorch sees none. "
            "On the CPU, exchange halos with HaloExchangerSendRecv."
        )
    return torch.device("cuda", torch.cuda.current_device())


def _address_from(name: str, argument: Any) -> int:
    address = ctypes.c_int64()
    Call(current_gpu()).run(name, argument, ctypes.addressof(address))
    return address.value


def allocate(size: int) -> int:
    if size < 0:
        raise ValueError(f"Peer memory cannot have {size} bytes. Ask for 0 or more.")
    return _address_from("apex_peer_allocate", size)


def free(address: int) -> None:
    Call(current_gpu()).run("apex_peer_free", address)


def handle_of(address: int) -> list[int]:
    handle = (ctypes.c_uint8 * _abi.PEER_HANDLE_BYTES)()
    Call(current_gpu()).run("apex_peer_export", address, handle)
    return list(handle)


def mapped(handle: Sequence[int]) -> int:
    """Return the address of another process's memory. It stays mapped until this process ends."""
    return _address_from("apex_peer_open", bytes(handle))


def view(
    address: int,
    shape: Sequence[int],
    dtype: torch.dtype,
    channels_last: bool,
    device: torch.device,
) -> Tensor:
    """Return a tensor that does not own its memory. It is on `device` wherever that memory is."""
    if channels_last and len(shape) != 4:
        raise ValueError(f"channels_last needs a shape [N, C, H, W], not {list(shape)}.")
    layout = torch.channels_last if channels_last else torch.contiguous_format
    form = torch.empty(tuple(shape), dtype=dtype, device="meta", memory_format=layout)
    size = form.numel() * form.element_size()
    storage = torch._C._construct_storage_from_data_pointer(address, device, size)
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, form.shape, form.stride())


def transfer_bytes(halo: Tensor) -> int:
    return _abi.PEER_HEADER_BYTES + halo.numel() * halo.element_size()


class Side(NamedTuple):
    """`own` and `theirs` are the addresses of transfer buffers, or None without a neighbour."""

    out: Tensor
    into: Tensor
    own: int | None
    theirs: int | None


class Courier:
    """Queues exchanges, and reports a timeout of theirs without waiting for the GPU."""

    def __init__(self) -> None:
        current_gpu()
        self._failed = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=True)
        # A queued kernel may write to it at any time, so PyTorch must never hand it out again.
        _flags.append(self._failed)
        self._flag = ctypes.c_int32.from_address(self._failed.data_ptr())

    def check(self) -> None:
        if self._flag.value:
            raise RuntimeError(
                "An exchange of halos through peer memory timed out, and halos that did not come "
                "are NaN. A neighbour has stopped, or the ranks differ in their halos' sizes or in "
                "the order of their exchanges, allocations and resets. Correct that, or give a "
                "longer `timeout`, and start again."
            )

    def exchange(self, left: Side, right: Side, tag: int, timeout: float) -> None:
        """Elements travel in row-major order, so halos that are contiguous need no copy."""
        self.check()
        first = left.out
        if not first.is_cuda:
            raise RuntimeError(
                f"Peer memory carries GPU tensors, but a halo is {described(first)}. "
                "Move it, or use HaloExchangerSendRecv."
            )
        if not 0 < timeout <= math.inf:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout}.")
        if first.numel() == 0:
            return
        call, sides, copies = Call(first.device), [], []
        for out, into, own, theirs in (left, right):
            out, into = dense(out.detach()), into.detach()
            out = out.clone() if out.data_ptr() % 16 else out
            if not into.is_contiguous() or into.data_ptr() % 16 or into.is_neg():
                copies.append((into, torch.empty_like(out)))
                into = copies[-1][1]
            sides.append(_abi.HaloSide(call.address(out), call.address(into), own, theirs))
        size = first.numel() * first.element_size()
        settings = _abi.Halos(*sides, size, tag, timeout, self._failed.data_ptr())
        call.run("apex_peer_exchange", settings)
        for into, arrived in copies:
            into.copy_(arrived)


_flags: list[Tensor] = []


def check_alike(*halos: Tensor) -> None:
    kinds = [(t.shape, t.dtype, t.device) if isinstance(t, Tensor) else None for t in halos]
    if None in kinds or any(kind != kinds[0] for kind in kinds):
        raise ValueError(
            "The halos of an exchange must be tensors of one shape, dtype and device, but they are "
            f"{'; '.join(map(described, halos))}."
        )


def channels_to_the_end(halos: Sequence[Tensor], explicit_nhwc: bool) -> list[Tensor]:
    """Return views in the order in which channels-last halos lie in memory."""
    return [t if explicit_nhwc or t.dim() != 4 else t.permute(0, 2, 3, 1) for t in halos]
