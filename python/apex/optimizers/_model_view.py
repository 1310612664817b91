"""Lets torch.distributed.checkpoint save an optimizer that has masters in its groups.

`get_state_dict` names each tensor of the groups by looking it up in the model, and has no hook. So
its two functions for optimizers are wrapped, and get a view that shows the model's parameters.
"""

from __future__ import annotations

import functools
import importlib
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Callable

import torch
from torch import Tensor

from apex._compat import torch_is_before
from apex.optimizers._batches import State
from apex.optimizers._masters import check_saved, load_saved

# Not the key of an optimizer's own masters, which it may have as well.
_MASTER = "fp32_param"
_SCALER_KEYS = "cur_scale", "cur_iter", "last_overflow_iter"


class ModelView:
    """The masters are in the state, and an FP16_Optimizer's loss scale is in the groups."""

    def __init__(self, keeper: Any, start_state: Callable[[Any], None]) -> None:
        """`keeper` is amp's Stash or a MasterWrapper."""
        self._keeper, self._optimizer = keeper, keeper.optimizer
        keeper._reconcile()
        self._owners = {master: param for param, master in keeper._weights() if master is not param}
        self._start(start_state)
        self._scaler = getattr(keeper, "loss_scaler", keeper)
        self._scale = {
            k: getattr(self._scaler, k) for k in _SCALER_KEYS if hasattr(self._scaler, k)
        }
        self.param_groups = [
            {**group, **self._scale, "params": [self._owners.get(p, p) for p in group["params"]]}
            for group in self._optimizer.param_groups
        ]
        self.state: dict[Tensor, State] = defaultdict(dict)
        for param, state in self._optimizer.state.items():
            self.state[self._owners.get(param, param)].update(state)
        for master, param in self._owners.items():
            self.state[param][_MASTER] = master

    def _start(self, start_state: Callable[[Any], None]) -> None:
        """torch makes missing state by a step at lr 0, unless there are gradients to lose."""
        if self._optimizer.state or any(p.grad is not None for p in self._owners.values()):
            return
        before = {master: master.requires_grad for master in self._owners}
        for master, param in self._owners.items():
            master.requires_grad = param.requires_grad
        try:
            start_state(self._optimizer)
        finally:
            for master, requires_grad in before.items():
                master.requires_grad = requires_grad

    def _masters_in(self, checkpoint: dict[str, Any]) -> Iterable[tuple[Any, Tensor]]:
        """Yield each master after its key in the checkpoint's state."""
        for saved, group in zip(checkpoint["param_groups"], self._optimizer.param_groups):
            pairs = zip(saved["params"], group["params"])
            yield from ((key, param) for key, param in pairs if param in self._owners)

    def state_dict(self) -> dict[str, Any]:
        checkpoint = self._optimizer.state_dict()
        states = dict(checkpoint["state"])
        for key, master in self._masters_in(checkpoint):
            states[key] = {**states.get(key, {}), _MASTER: master.detach()}
        groups = [{**group, **self._scale} for group in checkpoint["param_groups"]]
        return {"state": states, "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        states = {key: dict(state) for key, state in state_dict["state"].items()}
        groups = [dict(group) for group in state_dict["param_groups"]]
        masters, values = [], []
        for key, master in self._masters_in(state_dict):
            if isinstance(value := states.get(key, {}).pop(_MASTER, None), Tensor):
                masters.append(master)
                values.append(value)
        check_saved(masters, values)
        scale = {key: group.pop(key) for group in groups for key in self._scale if key in group}
        states = {key: state for key, state in states.items() if state}
        self._optimizer.load_state_dict({**state_dict, "state": states, "param_groups": groups})
        load_saved(self._keeper._sync, masters, values)
        for key, value in scale.items():
            setattr(self._scaler, key, value)


def _keeper_of(optimizer: Any) -> Any:
    """Return what has put masters into the groups of an optimizer, or of the one in a LARC."""
    while optimizer is not None:
        keeper = getattr(optimizer, "_amp_stash", optimizer)
        if getattr(keeper, "_has_masters_in_groups", False):
            return keeper
        optimizer = getattr(optimizer, "optim", None)
    return None


@functools.cache
def teach_distributed_checkpoint() -> None:
    """Call this where masters go into an optimizer's groups. Other optimizers see no change."""
    if torch_is_before(2, 2) or not torch.distributed.is_available():
        return
    module = importlib.import_module("torch.distributed.checkpoint.state_dict")

    def shown(optimizer: Any) -> Any:
        keeper = _keeper_of(optimizer)
        return optimizer if keeper is None else ModelView(keeper, module._init_optim_state)

    def with_views(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(model: Any, optimizers: Iterable[Any], *args: Any, **kwargs: Any) -> Any:
            return function(model, tuple(map(shown, optimizers)), *args, **kwargs)

        return call

    for name in ("_get_optim_state_dict", "_load_optim_state_dict"):
        if hasattr(module, name):
            setattr(module, name, with_views(getattr(module, name)))
