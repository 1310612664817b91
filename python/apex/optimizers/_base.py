"""The core of the fused optimizers. A subclass gives its defaults, its state's keys and `_update`.

All that belongs to a parameter is in `state[param]`, and every setting is in its group. That is
what torch.distributed.checkpoint, ZeRO and DeepSpeed carry.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any, Callable, Optional

import torch
from torch import Tensor

from apex import _fast
from apex._compat import is_compiling, outside_old_graphs
from apex._multi_tensor.shards import Shards, has_dtensor
from apex.multi_tensor_apply import multi_tensor_applier
from apex.optimizers import _checkpoints, _counts
from apex.optimizers._batches import Batch, Group, State, Work, divide, is_sharded, on_shards
from apex.optimizers._scalars import WARM_UP, Packs, refuse_capture
from apex.optimizers._settings import check_settings, check_whole_tensors, complete
from apex.optimizers._step import Step

Closure = Optional[Callable[[], Any]]

_DTYPES = {torch.float32, torch.float16, torch.bfloat16, torch.float64}


class FusedOptimizer(torch.optim.Optimizer):
    # The tensors that each parameter has in `state`. They start as zeros.
    _state_keys: tuple[str, ...] = ()
    # Whether the rule needs the number of the step.
    _counts_steps = False
    # Whether `_update` also takes a vector of counts on the device.
    _takes_device_counts = False
    # The default of the groups' `maximize`.
    _maximize = False
    # Whether a parameter's step depends on its norm, or its gradient's.
    _is_layerwise = False
    # The ids of the dicts in `state` that `_place_scalars` has seen.
    _known_states: frozenset[int] = frozenset()
    # Attributes that a copy or a pickle keeps, besides those that torch keeps.
    _attributes: tuple[str, ...] = ("set_grad_none", "_dummy_overflow_buf")

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "step" in vars(cls):
            cls.step = outside_old_graphs(cls.step)  # type: ignore[method-assign]

    def __init__(self, params: Iterable[Any], defaults: Group, set_grad_none: bool) -> None:
        self._packs = Packs()
        super().__init__(params, {**defaults, "maximize": self._maximize})
        self.set_grad_none = set_grad_none
        # Subclasses pass this as the flag of `amp_C` functions.
        devices = (p.device for group in self.param_groups for p in group["params"])
        self._dummy_overflow_buf = new_flag(next((d for d in devices if d.type != "meta"), "cpu"))

    def add_param_group(self, param_group: Group) -> None:
        check_settings(self.defaults, param_group)
        super().add_param_group(param_group)
        if self._is_layerwise:
            # It stays out of the optimizer unless it passes.
            group = self.param_groups.pop()
            check_whole_tensors(type(self).__name__, group["params"])
            self.param_groups.append(group)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Reset the gradients: to None or to zeros, by default as `set_grad_none` says."""
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    # A step

    @outside_old_graphs
    @torch.no_grad()
    def step(self, closure: Closure = None) -> Any:
        """Update the parameters that have a gradient, and return the closure's loss."""
        loss = evaluate(closure)
        self._run(lambda: self._step(self._gather(), Step(self), self._update))
        return loss

    def _run(self, step: Callable[[], None]) -> None:
        """Keep from torch.compile a step with DTensors, or one that would need a graph a count."""
        # Whether or not it is tracing: it runs a frame that has no graph, and compiles its callees.
        if (self._counts_steps and not self._takes_device_counts) or any(
            has_dtensor(group["params"][:1]) for group in self.param_groups
        ):
            outside_graphs(step)
        else:
            step()

    def _update(self, step: Step, group: Group, batch: Batch, count: Any) -> None:
        """Apply the rule. `count` is the number of this step, if the class counts them."""
        raise NotImplementedError

    def _survey(self, step: Step, batches: list[Batch]) -> None:
        """Look at the batches of all groups, before any is updated."""

    def _is_on_device(self) -> bool:
        """Whether `lr` and the counts are always there."""
        return False

    def _state_dtype(self, param: Tensor) -> torch.dtype:
        """16 bits would lose the squares of small gradients, and any slow decay."""
        return torch.promote_types(param.dtype, torch.float32)

    def _dtype_in(self, group: Group, key: str, param: Tensor) -> torch.dtype:
        """The dtype of one of `_state_keys`, for a class whose groups may choose it."""
        return self._state_dtype(param)

    def _step(self, work: Work, step: Step, update: Callable[..., None]) -> None:
        (self._step_shards if is_sharded(work) else self._step_groups)(work, step, update)

    @torch._disable_dynamo
    def _step_shards(self, work: Work, step: Step, update: Callable[..., None]) -> None:
        shards = Shards(type(self).__name__)
        self._step_groups(on_shards(work, shards), step, update)
        step.finish()
        shards.write_back()

    def _step_groups(self, work: Work, step: Step, update: Callable[..., None]) -> None:
        self._survey(step, [batch for _, batches in work for batch in batches])
        # DeepSpeed puts parts of the model into the groups by turns.
        is_partial = len(self.state) > sum(len(group["params"]) for group in self.param_groups)
        for group, batches in work:
            complete(group, self.defaults, self.defaults)
            if group["maximize"]:
                batches = [_negated(batch) for batch in batches]
            self._step_group(step, group, batches, is_partial, partial(update, step, group))

    def _step_group(
        self, step: Step, group: Group, batches: list[Batch], is_partial: bool, update: Any
    ) -> None:
        if not self._counts_steps:
            for batch in batches:
                update(batch, None)
            return
        if is_compiling() and self._takes_device_counts:
            # A graph would hold a count on the host as a constant.
            skip = step.skip(group["params"][0].device)
            _counts.step_on_device(
                self.state, self._packs, group, batches, is_partial, skip, update
            )
            return
        for batch in batches if group["bias_correction"] else ():
            remedy = "Use FusedAdam(capturable=True) or FusedMixedPrecisionLamb."
            refuse_capture(batch.device, "its count is on the host, and would not advance", remedy)
        _counts.step_on_host(self.state, group, batches, is_partial, update)

    def _apply(
        self, function: Callable[..., Any], lists: list[list[Tensor]], *settings: Any
    ) -> Any:
        """Call an `amp_C` function with `_dummy_overflow_buf`, or its like on the lists' device."""
        flag, device = self._dummy_overflow_buf, lists[0][0].device
        flag = flag if flag.device == device else new_flag(device)
        return multi_tensor_applier(function, flag, lists, *settings)

    # The batches of a step

    def _gather(self) -> Work:
        """Return the batches of each group that has parameters, and create missing state."""
        if (work := self._gather_as_usual()) is not None:
            return work
        if not is_compiling():
            self._place_scalars()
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
            (group, self._batches(group, [each, group["params"]]))
            for group, each in zip(self.param_groups, grads)
            if group["params"]
        ]

    def _gather_as_usual(self) -> Work | None:
        """Take the fast path, for groups of plain tensors on one device whose state exists."""
        if is_compiling() or type(self.state) not in (dict, defaultdict):
            return None
        work, position = [], 0
        for group in self.param_groups:
            if not group["params"]:
                continue
            if not (found := _fast.gradients(group["params"])):
                return None
            params = found[0]
            if not (found := _fast.states(params, self.state, self._state_keys, position)):
                return None
            states, columns, position = found
            if states and id(states[0]) not in self._known_states:
                return None
            grads: Any = _fast.GradientsOf(params)
            batch = Batch([grads, params, *columns], states)
            work.append((group, [batch] if params else []))
        return work

    def _place_scalars(self) -> None:
        """ZeroRedundancyOptimizer loads new dicts, with a scalar parameter's state on the CPU."""
        if self._known_states.issuperset(map(id, self.state.values())):
            return
        self._known_states = frozenset(map(id, self.state.values()))
        for param, state in self.state.items():
            for key in (*self._state_keys, _checkpoints.MASTER, _checkpoints.REMAINDER):
                if isinstance(param, Tensor) and param.dim() == 0 and key in state:
                    state[key] = state[key].to(param.device)

    def _batches(self, group: Group, lists: list[list[Any]]) -> list[Batch]:
        """Take gradients, some of them None, then parameters, then any lists to go last."""
        if any(grad is None for grad in lists[0]):
            lists = [[t for t, grad in zip(each, lists[0]) if grad is not None] for each in lists]
        params, first = lists[1], self._state_keys[0]
        states = [self.state[param] for param in params]
        fresh = [first not in state for state in states]
        for param, state in zip(params, states) if any(fresh) else ():
            if first not in state:
                self._start_state(group, param, state)
        columns = [[state[key] for state in states] for key in self._state_keys]
        whole = Batch([*lists[:2], *columns, *lists[2:]], states)
        parts = divide(whole, list(zip([param.get_device() for param in params], fresh)))
        return [Batch(part.lists, part.states, key[1]) for key, part in parts.items()]

    def _start_state(self, group: Group, param: Tensor, state: State) -> None:
        refuse_capture(param.device, "each replay would make the state anew", WARM_UP)
        if self._counts_steps:
            state.setdefault("step", 0)
        for key in self._state_keys:
            if key not in state:
                state[key] = torch.zeros_like(param, dtype=self._dtype_in(group, key, param))

    # Checkpoints and copies

    def state_dict(self) -> dict[str, Any]:
        def add(_: Any, checkpoint: dict[str, Any]) -> None:
            for saved, group in zip(checkpoint["param_groups"], self.param_groups):
                self._add_to_checkpoint(checkpoint["state"], saved, group)

        # As a hook, so that the user's hooks see all of it.
        with self.register_state_dict_post_hook(add, prepend=True):
            return super().state_dict()

    def _add_to_checkpoint(self, states: dict[Any, State], saved: Group, group: Group) -> None:
        if self._takes_device_counts and not self._is_on_device():
            _counts.to_host(saved, states)  # after a compiled step
        if isinstance(saved.get(_counts.COUNTED), int):
            saved[_counts.HIGHEST] = _counts.highest_of(
                [states.get(i, {}) for i in saved["params"]]
            )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint of this class, of Apex's, or of the matching class of torch.optim."""
        _checkpoints.load(self, state_dict, super().load_state_dict)

    def _fit_group(self, group: Group, states: list[State], params: list[Tensor]) -> None:
        """Fit a checkpoint's group and states, which are copies, to this class, or raise."""
        if self._counts_steps:
            key = self._state_keys[0]
            pairs = zip(states, (self.state.get(param, {}) for param in params))
            are_live = all(saved.get(key) is own.get(key) for saved, own in pairs)
            _counts.fit(group, states, are_live)
        else:
            for state in states:
                state.pop("step", None)  # torch's Adagrad counts steps for its lr_decay

    def _take_state(self, group: Group, param: Tensor, saved: State) -> State:
        """Take out of a checkpoint's state what torch must not cast, and return copies of it."""
        saved.pop(_checkpoints.MASTER, None)
        return {
            key: _checkpoints.copy_for(param, value, self._dtype_in(group, key, param), key)
            for key in self._state_keys
            if (value := saved.pop(key, None)) is not None
        }

    def _receive(self, taken: dict[Tensor, State]) -> None:
        for param, state in taken.items():
            self.state[param].update(state)

    def __getstate__(self) -> dict[str, Any]:
        return {
            **super().__getstate__(),
            **{name: getattr(self, name) for name in self._attributes},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._packs = Packs()
        # Release 0.1 pickled attributes for what is now in the groups and the state.
        moved = [name for name in state if isinstance(getattr(type(self), name, None), property)]
        super().__setstate__({name: value for name, value in state.items() if name not in moved})
        if "maximize" not in self.defaults:
            self.defaults["maximize"] = False
            for name in moved:
                setattr(self, name, state[name])
            FusedOptimizer.load_state_dict(self, FusedOptimizer.state_dict(self))


def _negated(batch: Batch) -> Batch:
    grads = list(torch._foreach_neg(list(batch.lists[0])))
    return Batch(
        [grads, *batch.lists[1:]], batch.states, batch.is_fresh, batch.owners, batch.spreads
    )


@torch._disable_dynamo
def outside_graphs(function: Callable[..., None], *arguments: Any) -> None:
    function(*arguments)


def evaluate(closure: Closure) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


def new_flag(device: torch.device | str) -> Tensor:
    return torch.zeros(1, dtype=torch.int32, device=device)
