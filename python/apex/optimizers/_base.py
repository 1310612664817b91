"""What the fused optimizers share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Callable, Optional

import torch
from torch import Tensor

from apex import _fast
from apex._compat import is_compiling, outside_old_graphs
from apex.multi_tensor_apply import multi_tensor_applier
from apex.optimizers._batches import Batch, split, split_by_kind
from apex.optimizers._settings import check_settings, check_whole_tensors

Group = dict[str, Any]
State = dict[str, Any]
Closure = Optional[Callable[[], Any]]
Work = list[tuple[Group, list[Batch]]]

_DTYPES = {torch.float32, torch.float16, torch.bfloat16, torch.float64}
# Settings of torch.optim that change the arithmetic, and that no fused optimizer has.
_FOREIGN_SETTINGS = ("amsgrad", "maximize", "lr_decay")


class FusedOptimizer(torch.optim.Optimizer):
    # The tensors that each parameter has in `state`. They start as zeros.
    _state_keys: tuple[str, ...] = ()
    # Whether a parameter's step depends on its norm, or its gradient's.
    _is_layerwise = False
    # Attributes that a copy or a pickle keeps, besides those that torch keeps.
    _attributes: tuple[str, ...] = ("set_grad_none", "_dummy_overflow_buf")

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "step" in vars(cls):
            cls.step = outside_old_graphs(cls.step)  # type: ignore[method-assign]

    def __init__(self, params: Iterable[Any], defaults: Group, set_grad_none: bool) -> None:
        super().__init__(params, defaults)
        self.set_grad_none = set_grad_none
        # Subclasses pass this as the flag of `amp_C` functions.
        devices = (p.device for p in self._parameters_in_order() if not p.is_meta)
        self._dummy_overflow_buf = new_flag(next(devices, "cpu"))

    def add_param_group(self, param_group: Group) -> None:
        check_settings(self.defaults, param_group)
        super().add_param_group(param_group)
        if self._is_layerwise:
            # It stays out of the optimizer unless it passes.
            group = self.param_groups.pop()
            check_whole_tensors(type(self).__name__, group["params"])
            self.param_groups.append(group)

    def __getstate__(self) -> dict[str, Any]:
        return {
            **super().__getstate__(),
            **{name: getattr(self, name) for name in self._attributes},
        }

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Reset the gradients: to None or to zeros, by default as `set_grad_none` says."""
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def _parameters_in_order(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _state_dtype(self, param: Tensor) -> torch.dtype:
        return param.dtype

    def _kinds(self, params: list[Tensor], states: list[State]) -> Sequence[Hashable]:
        """Return for each parameter what it must have in common with the rest of its batch."""
        return [None] * len(params)

    def _masters_of(self, group_index: int) -> list[Tensor | None] | None:
        return None

    def _gather(self) -> Work:
        """Return the batches of each group that has parameters, and create missing state."""
        if (work := self._gather_as_usual()) is not None:
            return work
        grads = [[param.grad for param in group["params"]] for group in self.param_groups]
        # Before any state is made, so that a refused gradient leaves everything as it was.
        for each in grads:
            for grad in each:
                if grad is not None and (grad.is_sparse or grad.dtype not in _DTYPES):
                    raise RuntimeError(
                        f"{type(self).__name__} does not take "
                        f"{'sparse' if grad.is_sparse else grad.dtype} gradients. "
                        "Give their parameters to an optimizer of torch.optim."
                    )
        return [
            (group, self._batches(group["params"], grads[index], self._masters_of(index)))
            for index, group in enumerate(self.param_groups)
            if group["params"]
        ]

    def _gather_as_usual(self) -> Work | None:
        """Take the fast path, for groups of plain tensors on one device whose state exists."""
        if is_compiling() or type(self.state) not in (dict, defaultdict):
            return None
        work, position = [], 0
        for index, group in enumerate(self.param_groups):
            if not group["params"]:
                continue
            if not (found := _fast.gradients(group["params"])):
                return None
            params = found[0]
            if not (found := _fast.states(params, self.state, self._state_keys, position)):
                return None
            states, columns, position = found
            lists = [_fast.GradientsOf(params), params, *columns]
            if (masters := self._masters_of(index)) is not None:
                if len(masters) != len(params):
                    masters = [m for m, p in zip(masters, group["params"]) if p.grad is not None]
                lists.append(masters)
            work.append((group, split_by_kind(lists, self._kinds(params, states))))
        return work

    def _batches(
        self, params: list[Tensor], grads: list[Any], masters: list[Any] | None
    ) -> list[Batch]:
        lists = [grads, params] if masters is None else [grads, params, masters]
        if any(grad is None for grad in grads):
            lists = [[t for t, grad in zip(each, grads) if grad is not None] for each in lists]
        params = lists[1]
        states = [self.state[param] for param in params]
        fresh = [self._state_keys[0] not in state for state in states]
        if any(fresh):
            for param, state in zip(params, states):
                for key in self._state_keys:
                    if key not in state:
                        state[key] = torch.zeros_like(param, dtype=self._state_dtype(param))
        lists[2:2] = [[state[key] for state in states] for key in self._state_keys]
        return split(lists, fresh, self._kinds(params, states))

    def _apply(
        self, function: Callable[..., Any], lists: list[list[Tensor]], *settings: Any
    ) -> Any:
        """Call an `amp_C` function with `_dummy_overflow_buf`, or its like on the lists' device."""
        flag, device = self._dummy_overflow_buf, lists[0][0].device
        flag = flag if flag.device == device else new_flag(device)
        return multi_tensor_applier(function, flag, lists, *settings)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint in Apex's layout, or one of the matching class of torch.optim."""
        # torch would cast the state to its parameter's dtype, and check no shape, so the tensors
        # go round it. The hooks run after the user's pre-hooks and before the user's post-hooks.
        kept: list[tuple[Tensor, str, Tensor]] = []

        def take_out(_: Any, checkpoint: dict[str, Any]) -> dict[str, Any]:
            states = {index: dict(state) for index, state in checkpoint["state"].items()}
            groups = [dict(group) for group in checkpoint["param_groups"]]
            if [len(g["params"]) for g in groups] != [len(g["params"]) for g in self.param_groups]:
                return checkpoint  # torch reports this
            for saved, own in zip(groups, self.param_groups):
                saved_states = [states.get(index, {}) for index in saved["params"]]
                self._adapt_group(saved, saved_states, own["params"])
                for param, state in zip(own["params"], saved_states):
                    for key in self._state_keys:
                        if (value := state.pop(key, None)) is not None:
                            kept.append(
                                (param, key, copy_for(param, value, self._state_dtype(param), key))
                            )
            return {**checkpoint, "state": states, "param_groups": groups}

        def put_back(_: Any) -> None:
            for param, key, value in kept:
                self.state[param][key] = value

        with (
            self.register_load_state_dict_pre_hook(take_out),
            self.register_load_state_dict_post_hook(put_back, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _adapt_group(self, group: Group, states: list[State], params: list[Tensor]) -> None:
        """Fit a checkpoint's group and states, which are copies, to this class, or raise."""
        for name in _FOREIGN_SETTINGS:
            if group.get(name):
                raise ValueError(
                    f"The checkpoint was saved with {name}={group[name]}, which "
                    f"{type(self).__name__} lacks. Resume it with the class that saved it."
                )
        for key, value in self.defaults.items():
            group.setdefault(key, value)
        for key in ("lr", "step"):
            if isinstance(group.get(key), Tensor):
                group[key] = group[key].item()


def evaluate(closure: Closure) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


def refuse_amsgrad(amsgrad: bool, name: str) -> None:
    if amsgrad:
        raise RuntimeError(f"{name} has no AMSGrad variant. Use torch.optim.Adam for it.")


def new_flag(device: torch.device | str) -> Tensor:
    return torch.zeros(1, dtype=torch.int32, device=device)


def copy_for(param: Tensor, saved: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """Return a checkpoint's tensor with the device and memory order of its parameter."""
    if saved.shape != param.shape:
        raise ValueError(
            f"The checkpoint's {name} has shape {list(saved.shape)}, but its parameter has shape "
            f"{list(param.shape)}. Give the optimizer the same parameters, in the same order."
        )
    return torch.empty_like(param, dtype=dtype).copy_(saved.detach())
