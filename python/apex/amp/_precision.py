"""The digits that the cast of a model cuts off, from which its master weights start.

A master that began at a rounded weight would have to move half a unit of its last place before the
model changed at all. In bf16, most weights of a fine-tuning never get that far.
"""

from __future__ import annotations

import itertools
import time
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from apex._multi_tensor.shards import local_of

# A 16-bit parameter's fp32 values: its master, or until it has one a copy on the CPU.
precise = WeakIdKeyDictionary()
# The pairs that are not in there yet: a weak reference would keep `to_empty` from swapping in the
# parameter's memory.
on_meta: weakref.WeakSet[Any] = weakref.WeakSet()

# How long a rank waits for the others, which need not all use amp.
_PATIENCE = 5.0
_meetings = itertools.count()


def remember(model: nn.Module) -> dict[Tensor, Tensor]:
    """Return the values of a model that is about to be cast."""
    return {p: p.detach() for p in model.parameters() if p.dtype == torch.float32 and not p.is_meta}


def set_aside(originals: dict[Tensor, Tensor]) -> None:
    """Keep the values of the parameters that were cast and got no master, for a later optimizer."""
    for param, values in originals.items():
        if param.dtype == values.dtype:
            precise.pop(param, None)
        elif precise.get(param) is values:
            precise[param] = values.to("cpu", copy=True)


def take_loaded_digits(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook for `load_state_dict`. A value without such digits leaves its master's as they are."""
    for pair in list(on_meta):
        pair.follow_parameter()
    for name, param in module._parameters.items():
        loaded, kept = state.get(prefix + name), None if param is None else precise.get(param)
        if kept is None or not isinstance(loaded, Tensor) or loaded.is_meta:
            continue
        if loaded.shape == kept.shape and loaded.dtype in (torch.float32, torch.float64):
            loaded = loaded.detach().to(kept)
            kept.copy_(torch.where(loaded.to(param.dtype) == loaded, kept, loaded))


def _digest(tensors: Iterable[Tensor], bits: torch.dtype) -> str:
    return str(hash(tuple(int(local_of(tensor).detach().view(bits).sum()) for tensor in tensors)))


def replicas_differ(params: list[Tensor], masters: list[Tensor]) -> bool:
    """Whether a rank has the same 16-bit weights and other masters.

    That follows a broadcast to ranks that began with other weights. amp knows neither the replicas'
    process group nor that every rank gets here, so they meet in the store and not in a collective.
    """
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return False
    store = dist.PrefixStore(
        f"apex.amp/{next(_meetings)}", dist.distributed_c10d._get_default_store()
    )
    model, own = _digest(params, torch.int16), _digest(masters, torch.int32)
    store.add(f"{model}/differ", int(store.compare_set(model, "", own) != own.encode()))
    store.add("arrived", 1)
    deadline = time.monotonic() + _PATIENCE
    while store.add("arrived", 0) < dist.get_world_size() and time.monotonic() < deadline:
        time.sleep(0.02)
    return store.add(f"{model}/differ", 0) > 0
