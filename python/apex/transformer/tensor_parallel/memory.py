"""Buffers that are allocated once, and hand out their memory piece by piece."""

from __future__ import annotations

import torch
from torch import Tensor

from apex.transformer._checks import require
from apex.transformer._devices import default_device

__all__ = ["MemoryBuffer", "RingMemBuffer", "allocate_mem_buff", "get_mem_buff"]


class MemoryBuffer:
    def __init__(self, name: str, numel: int, dtype: torch.dtype, track_usage: bool) -> None:
        self.name, self.numel, self.dtype, self.track_usage = name, numel, dtype, track_usage
        self.data = torch.empty(numel, dtype=dtype, device=default_device())
        self.in_use_value = self.total_value = 0
        self._used = 0

    def reset(self) -> None:
        self._used = 0

    def is_in_use(self) -> bool:
        return self._used > 0

    def numel_in_use(self) -> int:
        return self._used

    def add(self, tensor: Tensor) -> Tensor:
        """Return a copy that lies in the buffer, and is valid until `reset`."""
        require(tensor.dtype == self.dtype, f"Got {tensor.dtype}. Cast it to {self.dtype}.")
        end = self._used + tensor.numel()
        require(
            end <= self.numel,
            f"The buffer {self.name!r} has {self.numel} elements but needs {end}. "
            "Reset or enlarge it.",
        )
        piece = self.data[self._used : end].view(tensor.shape)
        self._used = end
        return piece.copy_(tensor.detach())

    def get_data(self) -> Tensor:
        """Return the part in use. With `track_usage`, count it and the whole."""
        if self.track_usage:
            self.in_use_value += self._used
            self.total_value += self.numel
        return self.data[: self._used]


_buffers: dict[str, MemoryBuffer] = {}


def allocate_mem_buff(name: str, numel: int, dtype: torch.dtype, track_usage: bool) -> MemoryBuffer:
    require(name not in _buffers, f"The buffer {name!r} exists. Use get_mem_buff, or a new name.")
    _buffers[name] = MemoryBuffer(name, numel, dtype, track_usage)
    return _buffers[name]


def get_mem_buff(name: str) -> MemoryBuffer:
    if name not in _buffers:
        raise KeyError(f"There is no buffer {name!r}. Call allocate_mem_buff first.")
    return _buffers[name]


class RingMemBuffer:
    def __init__(
        self, name: str, num_buffers: int, numel: int, dtype: torch.dtype, track_usage: bool
    ) -> None:
        self.num_buffers = num_buffers
        self.buffers = [
            allocate_mem_buff(f"{name} {i}", numel, dtype, track_usage) for i in range(num_buffers)
        ]
        self._next = 0

    def get_next_buffer(self) -> MemoryBuffer:
        buffer = self.buffers[self._next]
        require(not buffer.is_in_use(), f"The buffer {buffer.name!r} is in use. Reset it first.")
        self._next = (self._next + 1) % self.num_buffers
        return buffer
