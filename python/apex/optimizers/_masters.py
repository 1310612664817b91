"""Master weights, for every optimizer and wrapper that has them.

A master rounds to its parameter. csrc/include/apex/rules/masters.h says how that is restored after
someone has written either, in whatever way.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, Callable

import torch
from torch import Tensor

from apex._autocast_utils import _16_BIT
from apex._multi_tensor.dispatch import list_operator
from apex._multi_tensor.shards import copy_into, is_dtensor

# Each parameter, and its master.
Pairs = Iterable[tuple[Tensor, Tensor]]

_reconcile, _publish = list_operator("reconcile_masters"), list_operator("publish_masters")


def new_master(param: Tensor) -> Tensor:
    return param.detach().to(torch.promote_types(param.dtype, torch.float32), copy=True)


class Masters:
    """Keeps parameters and their masters in agreement. Version counters are left alone."""

    def __init__(self) -> None:
        self._digests: dict[torch.device, Tensor] = {}

    def reconcile(self, pairs: Pairs) -> None:
        """Pass on what was written since the last call. If both were, the parameter wins."""
        self._apply(_reconcile, pairs)

    def publish(self, pairs: Pairs) -> None:
        """Round the masters into the parameters, right after a step."""
        self._apply(_publish, pairs)

    def doubt(self) -> None:
        """Let the parameters win next time. After a load, the model may not be the saved one."""
        for digests in self._digests.values():
            digests.zero_()

    def _apply(self, function: Callable[..., None], pairs: Pairs) -> None:
        by_device: dict[torch.device, list[Tensor]] = defaultdict(list)
        for param, master in pairs:
            if param is not master:
                follow_device(param, master)
                by_device[param.device] += master, param
        for device, flat in by_device.items():
            digests, count = self._digests.get(device), len(flat) // 2
            if digests is None or len(digests) != count:
                digests = torch.zeros(count, dtype=torch.int32, device=device)
                self._digests[device] = digests
            function(flat[0::2], flat[1::2], digests)


def follow_device(param: Tensor, master: Tensor) -> None:
    """The model may have moved since the master was made."""
    if master.device == param.device:
        return
    master.grad = None
    if not (master.is_meta or is_dtensor(master)):
        master.data = master.data.to(param.device)
        return
    # `.data` can neither leave the meta device nor replace a DTensor's shard.
    moved = torch.empty_like(param, dtype=master.dtype)
    copy_into(moved, param if master.is_meta else master)
    if isinstance(master, torch.nn.Parameter):
        moved = torch.nn.Parameter(moved)
    vars(moved).update(vars(master))
    torch.utils.swap_tensors(master, moved.requires_grad_(master.requires_grad))


def swap_in(optimizer: Any, replacements: Mapping[Tensor, Tensor], with_state: bool = True) -> None:
    """Put masters in place of an optimizer's parameters, or the reverse."""
    for group in optimizer.param_groups:
        # In place, since LBFGS holds on to the list.
        group["params"][:] = [replacements.get(param, param) for param in group["params"]]
    for old, new in replacements.items() if with_state else ():
        if old in optimizer.state:
            optimizer.state[new] = state = optimizer.state.pop(old)
            for key, value in state.items():
                if getattr(value, "dtype", None) in _16_BIT:
                    state[key] = value.float()


def check_saved(masters: list[Tensor], saved: list[Tensor]) -> None:
    """Raise unless a checkpoint's master weights fit these."""
    shapes = [[list(tensor.shape) for tensor in each] for each in (saved, masters)]
    if shapes[0] != shapes[1]:
        theirs, ours = next(((a, b) for a, b in zip(*shapes) if a != b), (None, None))
        found = f", one of shape {theirs} where the optimizer has {ours}" if theirs else ""
        raise ValueError(
            f"The checkpoint's {len(saved)} master weights do not have the shapes of these "
            f"{len(masters)}{found}. Give the optimizer the same parameters, in the same order."
        )


def load_saved(sync: Masters, masters: list[Tensor], saved: list[Tensor]) -> None:
    for master, tensor in zip(masters, saved):
        copy_into(master, tensor)
    sync.doubt()
