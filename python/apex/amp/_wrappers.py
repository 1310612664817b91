"""The DistributedDataParallel wrappers, torch's and apex's, that may hold one of amp's models."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

_known: weakref.WeakSet[Any] = weakref.WeakSet()


def is_distributed(module: Any) -> bool:
    apexs = getattr(sys.modules.get("apex.parallel"), "DistributedDataParallel", ())
    return isinstance(module, (DistributedDataParallel, apexs))


def note(module: Any, *_: Any) -> None:
    if is_distributed(module):
        _known.add(module)


@functools.cache
def watch() -> None:
    """Note each wrapper as it takes its module: a compiled forward would not tell."""
    nn.modules.module.register_module_module_registration_hook(note)


def unsynchronized_parameters() -> Iterator[Tensor]:
    """Yield those of the wrappers that are inside `no_sync`, or after `disable_allreduce`."""
    for wrapper in _known:
        is_syncing = getattr(wrapper, "require_backward_grad_sync", True)
        if not is_syncing or getattr(wrapper, "_disable_allreduce", False):
            yield from wrapper.parameters()
