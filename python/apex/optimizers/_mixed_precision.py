"""The optimizers that can keep `lr` and the counts on the device, and masters in their state."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from apex._multi_tensor.shards import copy_into, is_dtensor
from apex.optimizers import _counts
from apex.optimizers._base import FusedOptimizer
from apex.optimizers._batches import Batch, Group, State, Work, divide
from apex.optimizers._checkpoints import MASTER, copy_for
from apex.optimizers._masters import Masters, follow_device, new_master
from apex.optimizers._scalars import scalar
from apex.optimizers._settings import place_rate
from apex.optimizers._step import Step


class MixedPrecisionOptimizer(FusedOptimizer):
    """Its kernels hold a parameter and its master, and where they disagree the parameter wins."""

    _counts_steps = _takes_device_counts = True
    _attributes = (*FusedOptimizer._attributes, "_waiting", "_step_supports_amp_scaling")

    # Whether GradScaler may leave the skipping and the unscaling to the step.
    _step_supports_amp_scaling: bool

    def __init__(self, params: Iterable[Any], defaults: Group, set_grad_none: bool) -> None:
        # The masters of parameters that have not stepped. torch.distributed.checkpoint takes an
        # optimizer with any state for one that has all of it.
        self._waiting: dict[Tensor, Tensor] = {}
        self._lend_nothing()
        super().__init__(params, defaults, set_grad_none)

    def _has_masters(self) -> bool:
        raise NotImplementedError

    def _needs_master(self, param: Tensor) -> bool:
        return self._has_masters()

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        if self._is_on_device():
            place_rate(group, _device_of(group))
            if "step" in group:
                group["step"] = int(group["step"])  # a tensor may be another group's too
                _counts.place(group, _device_of(group))
        # Now, since the model may be cast to 16 bits afterwards.
        for param in group["params"]:
            if not param.is_meta:
                self._master_of(param)

    # Master weights

    def _master_of(self, param: Tensor) -> Tensor | None:
        if not self._needs_master(param):
            return None
        master = self.state.get(param, {}).get(MASTER)
        if master is None:
            if param not in self._waiting:
                self._waiting[param] = new_master(param)
            master = self._waiting[param]
        return master

    def _lend_nothing(self) -> None:
        # What `param_groups_master` last gave out, and each list with its parameters and masters.
        self._lent: list[Group] = []
        self._loans: list[tuple[Group, list[Tensor], list[Tensor | None]]] = []
        self._sync = Masters()

    @property
    def param_groups_master(self) -> list[Group]:
        """Groups like `param_groups`, with None for a parameter that has no master.

        From now on a step looks whether a master was written, at two more reads of each.
        """
        self._take_back()
        self._lent += [{"params": []} for _ in self.param_groups[len(self._lent) :]]
        self._loans = []
        for lent, group in zip(self._lent, self.param_groups):
            lent["params"][:] = masters = [self._master_of(param) for param in group["params"]]
            self._loans.append((lent, list(group["params"]), masters))
        self._reconcile()
        return self._lent

    @param_groups_master.setter
    def param_groups_master(self, groups: list[Group]) -> None:
        for own, given in zip(self.param_groups_master, groups):
            own["params"] = list(given["params"])
        self._take_back()

    def _take_back(self) -> None:
        """Adopt the tensors that were put into the lent lists."""
        for lent, params, masters in self._loans:
            for index, (param, old, new) in enumerate(zip(params, masters, lent["params"])):
                if new is not old and new is not None:
                    masters[index] = new
                    if MASTER in self.state.get(param, {}):
                        self.state[param][MASTER] = new
                    else:
                        self._waiting[param] = new

    def _reconcile(self) -> None:
        if self._loans and self._has_masters():
            self._take_back()
            params = [param for _, each, _ in self._loans for param in each]
            pairs = zip(params, map(self._master_of, params))
            self._sync.reconcile([pair for pair in pairs if pair[1] is not None])  # type: ignore[misc]

    def _with_masters(self, batch: Batch) -> list[Batch]:
        masters = []
        for param, state in zip(batch.params, batch.states):
            master = state.get(MASTER)
            waiting = self._waiting.pop(param, None) if self._waiting else None
            if not self._needs_master(param):
                master = None
                state.pop(MASTER, None)
            elif master is None:
                master = state[MASTER] = new_master(param) if waiting is None else waiting
                follow_device(param, master)
            masters.append(master)
        whole = Batch([*batch.lists, masters], batch.states, batch.is_fresh)
        return [
            Batch(part.lists[:-1], part.states, part.is_fresh) if has_none else part
            for has_none, part in divide(whole, [master is None for master in masters]).items()
        ]

    # A step

    def _step(self, work: Work, step: Step, update: Any) -> None:
        self._reconcile()
        if self._has_masters():
            work = [
                (group, [part for batch in batches for part in self._with_masters(batch)])
                for group, batches in work
            ]
        super()._step(work, step, update)
        self._reconcile()  # for the new digests

    def _step_group(
        self, step: Step, group: Group, batches: list[Batch], is_partial: bool, update: Any
    ) -> None:
        if not self._is_on_device():
            super()._step_group(step, group, batches, is_partial, update)
            return
        # A scheduler may have put a float there, and the model may have moved.
        device = _device_of(group)
        place_rate(group, device)
        _counts.step_on_device(
            self.state, self._packs, group, batches, is_partial, step.skip(device), update
        )

    # Checkpoints and copies

    def _add_to_checkpoint(self, states: dict[Any, State], saved: Group, group: Group) -> None:
        super()._add_to_checkpoint(states, saved, group)
        self._take_back()
        for index, param in zip(saved["params"], group["params"]) if self._waiting else ():
            master, state = self._waiting.get(param), states.get(index, {})
            if master is None or master.is_meta or MASTER in state:
                continue
            # All ranks must save the same keys, whatever their shards hold.
            is_sharded = is_dtensor(param)
            if state or (param.requires_grad if is_sharded else not master.equal(param.to(master))):
                states[index] = {**state, MASTER: master}

    def _take_state(self, group: Group, param: Tensor, saved: State) -> State:
        master = saved.get(MASTER)
        taken = super()._take_state(group, param, saved)
        if master is not None and self._needs_master(param):
            taken[MASTER] = copy_for(param, master, self._state_dtype(param), "master")
        return taken

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._take_back()
        # Whoever holds a master keeps seeing it.
        self._waiting.update(
            (p, state[MASTER]) for p, state in self.state.items() if MASTER in state
        )
        super().load_state_dict(state_dict)

    def _receive(self, taken: dict[Tensor, State]) -> None:
        for group in self.param_groups:
            for param in group["params"]:
                self._receive_master(param, taken.get(param, {}))
        super()._receive({param: state for param, state in taken.items() if state})
        self._sync.doubt()
        # A graph may be captured before any step.
        for group in self.param_groups if self._is_on_device() else ():
            place_rate(group, _device_of(group))
            if "step" in group:
                for param in filter(self.state.get, group["params"]):
                    count = self.state[param].get("step", group["step"])
                    self.state[param]["step"] = scalar(count, param.device, torch.int32)
                _counts.place(group, _device_of(group))

    def _receive_master(self, param: Tensor, taken: State) -> None:
        if param.is_meta or not self._needs_master(param):
            return
        loaded, master = taken.pop(MASTER, None), self._waiting.pop(param, None)
        loaded = new_master(param) if loaded is None else loaded
        if master is None:
            master = loaded
        else:
            follow_device(param, master)
            copy_into(master, loaded)
        if taken:
            taken[MASTER] = master
        else:
            self._waiting[param] = master

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "defaults" in state:  # a copy, and not a load
            self._waiting = {}
            self._lend_nothing()
        super().__setstate__(state)


def _device_of(group: Group) -> torch.device:
    params = group["params"]
    return params[0].device if params and not params[0].is_meta else torch.device("cpu")
