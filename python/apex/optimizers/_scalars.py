"""Numbers that stay on the device, so that no step waits for them and a CUDA graph sees them."""

from __future__ import annotations

from operator import is_
from typing import Any, Callable

import torch
from torch import Tensor

from apex._compat import is_compiling
from apex.optimizers._batches import State

WARM_UP = "Take one step before the capture, with gradients for the same parameters."


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and not is_compiling() and torch.cuda.is_current_stream_capturing()


def refuse_capture(device: torch.device, cause: str, remedy: str) -> None:
    if is_capturing(device):
        raise RuntimeError(f"A CUDA graph cannot hold this step: {cause}. {remedy}")


def scalar(
    value: float | Tensor, device: torch.device, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Return a number, or a tensor of one element, as a 0-d tensor on the device."""
    if isinstance(value, Tensor) and (not value.is_cpu or device.type == "cpu"):
        return value.detach().to(device, dtype).reshape(())
    # Filled and not copied, since the host would wait for a copy.
    number = value.item() if isinstance(value, Tensor) else value
    return torch.full((), number, dtype=dtype, device=device)


def _fits(value: Any, device: torch.device, dtype: torch.dtype) -> bool:
    is_scalar = isinstance(value, Tensor) and value.dim() == 0
    return is_scalar and value.device == device and value.dtype == dtype


class Packs:
    """A parameter's state holds its number as a 0-d tensor, and a kernel takes a vector of them.

    So the numbers of the parameters that step together are made views of one vector.
    """

    def __init__(self) -> None:
        # By key, and by the first of the parameters: the vector and its views.
        self._packs: dict[str, dict[Tensor, tuple[Tensor, tuple[Tensor, ...]]]] = {}
        # A graph holds the numbers' addresses, so they may not move again.
        self._is_captured = False

    def apply(
        self,
        params: list[Tensor],
        states: list[State],
        key: str,
        dtype: torch.dtype,
        change: Callable[[Tensor], Any],
    ) -> None:
        """Call `change` on a vector of each state's `key`, and keep what it writes there."""
        device, entries = params[0].device, [state[key] for state in states]
        if not is_compiling():
            self._is_captured |= is_capturing(device)
            if (vector := self._find(params[0], key, entries)) is not None:
                change(vector)
                return
        for index, entry in enumerate(entries):
            if not _fits(entry, device, dtype):
                refuse_capture(device, f"a parameter's {key} is not on the GPU yet", WARM_UP)
                entries[index] = states[index][key] = scalar(entry, device, dtype).clone()
        vector = torch.stack(entries)
        change(vector)
        views = vector.unbind()
        if self._is_captured or is_compiling():
            torch._foreach_copy_(entries, views)
            return
        packs = self._packs.setdefault(key, {})
        for param, state, view in zip(params, states, views):
            state[key] = view
            packs.pop(param, None)
        packs[params[0]] = vector, views

    def _find(self, first: Tensor, key: str, entries: list[Any]) -> Tensor | None:
        if (pack := self._packs.get(key, {}).get(first)) is None:
            return None
        vector, views = pack
        is_whole = len(views) == len(entries) and all(map(is_, views, entries))
        # Offloading may have replaced their `.data`.
        return vector if is_whole and views[0].data_ptr() == vector.data_ptr() else None
