"""Peer memory by raw addresses, on the current GPU. Nothing here can check an address."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from apex import _abi
from apex._ops._tensors import described, fills_its_memory
from apex.contrib.peer_memory import _raw

_courier = cache(_raw.Courier)


def allocate_raw(size: int) -> int:
    """Return the address of this many zeroed bytes."""
    return _raw.allocate(size)


def free_raw(raw: int) -> None:
    """No peer may use the memory afterwards."""
    _raw.free(raw)


def zero(raw: int, size: int) -> None:
    _raw.view(raw, [size], torch.uint8, False, _raw.current_gpu()).zero_()


def get_raw_ipc_address(raw: int) -> Tensor:
    """Return the 64 bytes with which another process maps the memory."""
    return torch.tensor(_raw.handle_of(raw), dtype=torch.uint8, device="cpu")


def get_raw_peers(ipc_addresses: Tensor, peer_rank: int, raw: int) -> list[int]:
    """Return an address for each row of [n, 64]. Row `peer_rank` is this process's own `raw`."""
    rows = ipc_addresses
    if rows.dtype != torch.uint8 or rows.shape[1:] != (_abi.PEER_HANDLE_BYTES,):
        raise ValueError(f"ipc_addresses must be uint8 [n, 64], but it is {described(rows)}.")
    if not 0 <= peer_rank < len(rows):
        raise ValueError(f"peer_rank must be one of the {len(rows)} rows, not {peer_rank}.")
    return [raw if i == peer_rank else _raw.mapped(row) for i, row in enumerate(rows.tolist())]


def blob_view_half(raw: int, shape: Sequence[int], channels_last: bool) -> Tensor:
    return _raw.view(raw, shape, torch.float16, channels_last, _raw.current_gpu())


def blob_view_float(raw: int, shape: Sequence[int], channels_last: bool) -> Tensor:
    return _raw.view(raw, shape, torch.float32, channels_last, _raw.current_gpu())


def blob_view_int(raw: int, shape: Sequence[int], channels_last: bool) -> Tensor:
    return _raw.view(raw, shape, torch.int32, channels_last, _raw.current_gpu())


def _buffer(buffer: Tensor, halo: Tensor) -> int:
    size = _raw.transfer_bytes(halo)
    fits = buffer.numel() * buffer.element_size() >= size and fills_its_memory(buffer)
    if not (fits and buffer.is_cuda) or buffer.data_ptr() % 16:
        raise ValueError(
            f"A transfer buffer must be {size} or more bytes of peer memory, without gaps and "
            f"aligned to 16, but one is {described(buffer)}."
        )
    return buffer.data_ptr()


def push_pull_halos_1d(
    diagnostics: bool,
    explicit_nhwc: bool,
    numSM: int,
    rank: int,
    top_zero: bool,
    top_out_halo: Tensor,
    top_own_buffer: Tensor,
    top_neighbour_buffer: Tensor,
    top_in_halo: Tensor,
    btm_zero: bool,
    btm_out_halo: Tensor,
    btm_own_buffer: Tensor,
    btm_neighbour_buffer: Tensor,
    btm_in_halo: Tensor,
    *,
    timeout: float = _raw.TIMEOUT,
) -> None:
    """Swap halos with both neighbours. A neighbour's buffer is its own one that faces this rank.

    A side that is `zero` has no neighbour. `diagnostics`, `numSM` and `rank` have no effect.
    """
    halos = top_out_halo, top_in_halo, btm_out_halo, btm_in_halo
    _raw.check_alike(*halos)
    top_out, top_in, btm_out, btm_in = _raw.channels_to_the_end(halos, explicit_nhwc)
    top, bottom = (
        _raw.Side(out, into, None, None)
        if is_zero
        else _raw.Side(out, into, _buffer(own, out), _buffer(theirs, out))
        for is_zero, out, into, own, theirs in (
            (top_zero, top_out, top_in, top_own_buffer, top_neighbour_buffer),
            (btm_zero, btm_out, btm_in, btm_own_buffer, btm_neighbour_buffer),
        )
    )
    _courier().exchange(top, bottom, 0, timeout)
