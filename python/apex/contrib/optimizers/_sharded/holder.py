"""The base of the sharded optimizers: their parameters, state and checkpoints."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor

from apex.contrib.optimizers._sharded import checkpoint
from apex.contrib.optimizers._sharded.checkpoint import TURN
from apex.contrib.optimizers._sharded.gatherer import Gatherer
from apex.contrib.optimizers._sharded.layout import Dtypes, Layout
from apex.contrib.optimizers._sharded.options import check_parameters
from apex.contrib.optimizers._sharded.reducer import Reducer
from apex.contrib.optimizers._sharded.weights import MOMENTS, Store
from apex.optimizers._batches import Group
from apex.optimizers._checkpoints import keep_rates
from apex.optimizers._counts import COUNTED
from apex.optimizers._scalars import Packs, scalar
from apex.optimizers._settings import check_settings, place_rate
from apex.parallel._groups import largest, ranks_agree


class StateHolder(torch.optim.Optimizer):
    state: dict[Any, Any]
    capturable = False

    def __init__(
        self,
        params: Iterable[Any],
        defaults: Group,
        layout: Layout,
        reducer: Reducer,
        gatherer: Gatherer,
        store: Store,
        device: torch.device | str | None = None,
    ) -> None:
        self._layout, self._reducer, self._gatherer = layout, reducer, gatherer
        self._gradients, self._store, self._packs = reducer.gradients, store, Packs()
        self._wanted_device = None if device is None else torch.device(device)
        self._newcomers: list[Tensor] | None = None
        super().__init__(params, {**defaults, "maximize": False})
        if not (listed := list(self.parameters())):
            raise ValueError(f"{type(self).__name__} got only empty groups. Give it parameters.")
        self.state["step"] = 0
        if not any(param.is_meta for param in listed):
            self._check_parameters(listed)
            self._take(listed)

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            f"{type(self).__name__} holds one rank's part of the state, and cannot be pickled or "
            "copied. Call state_dict() on all ranks, and keep that."
        )

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def parameters(self) -> Iterator[Tensor]:
        return (param for group in self.param_groups for param in group["params"])

    def param_sync(self) -> None:
        """Wait until all parameters have their new values. One rank may do so alone."""
        self._gatherer.wait()

    @torch.no_grad()
    def add_param_group(self, param_group: Group) -> None:
        """Add a group, and give its parameters the first rank's values. A collective."""
        check_settings(self.defaults, param_group)
        self.param_sync()
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        group["step"] = group[COUNTED] = 0
        if self._layout.params:
            # It stays out of the optimizer unless it passes.
            self.param_groups.pop()
            self._check_parameters(group["params"])
            self.param_groups.append(group)
            self._take(group["params"])

    @torch.no_grad()
    def _adopt(self) -> None:
        """Take the parameters that were on `meta` during the constructor. Then, a collective."""
        if self._layout.params:
            return
        params, ranks = list(self.parameters()), self._layout.ranks
        self._check_parameters(params)
        sums = torch.stack([param.sum(dtype=torch.float64) for param in params])
        differs = not torch.equal(ranks.copy_from_first(sums.clone()), sums)
        has_trained = any(param.grad is not None for param in params)
        if all(largest([differs, has_trained], ranks.everyone, self.device)):
            raise RuntimeError(
                f"{type(self).__name__} was made on the meta device, and the ranks have since run "
                "backward with different weights. Call its init_params() once the weights exist."
            )
        self._take(params)

    def _check_parameters(self, params: list[Tensor]) -> None:
        name, device = type(self).__name__, self.device
        check_parameters(name, params, device)
        wanted = self._wanted_device or device
        if wanted.type != device.type or wanted.index not in (None, device.index):
            raise NotImplementedError(
                f"{name} does not implement state on {wanted} for parameters on {device}. "
                "Move the model first, or leave out `device`."
            )
        description = [(tuple(p.shape), p.dtype, p.requires_grad) for p in params]
        sizes = [len(group["params"]) for group in self.param_groups]
        if not ranks_agree((description, sizes), self._layout.ranks.everyone, device):
            raise ValueError(
                f"The ranks gave {name} parameters that differ in number, shape, dtype or "
                "requires_grad. Build the same model on each, or pass a process_group that does."
            )

    def _take(self, params: list[Tensor]) -> None:
        self._layout.params += params
        self._newcomers = params
        self._broadcast_params()
        self._newcomers = None
        self._make_state()
        self._place_numbers()
        self._reducer.watch()

    @torch.no_grad()
    def _broadcast_params(self) -> None:
        """Give the first rank's values to the parameters that are joining, or else to all."""
        for param in self._layout.params if self._newcomers is None else self._newcomers:
            if param.numel():
                self._layout.ranks.copy_from_first(param.detach())

    def _place_numbers(self) -> None:
        for group in self.param_groups:
            group["step"] = scalar(group["step"], self.device, torch.int32)
            if self.capturable:
                group["step"] = group["step"].view(1)
                place_rate(group, self.device)
        self.state["step"] = self.param_groups[0]["step"]

    def init_params(
        self,
        params: Iterable[Tensor] | Tensor | None = None,
        dtype: torch.dtype | None = None,
        grad_sync_dtype: torch.dtype | None = None,
        param_sync_dtype: torch.dtype | None = None,
    ) -> None:
        """Make the state of these parameters now, in buckets that follow the order given.

        That should be the order of their gradients. The default is all trained ones, last first.
        """
        self._init(params, Dtypes(dtype, grad_sync_dtype, param_sync_dtype), together=False)

    def init_params_bucket(
        self,
        params: Iterable[Tensor] | Tensor,
        dtype: torch.dtype | None = None,
        grad_sync_dtype: torch.dtype | None = None,
        param_sync_dtype: torch.dtype | None = None,
    ) -> None:
        """As `init_params`, but in one bucket for each dtype, however large."""
        self._init(params, Dtypes(dtype, grad_sync_dtype, param_sync_dtype), together=True)

    def _init(
        self, params: Iterable[Tensor] | Tensor | None, given: Dtypes, together: bool
    ) -> None:
        self._adopt()
        if params is None:
            params = [param for param in reversed(self._layout.params) if param.requires_grad]
        new = [param for param in self._own(params) if param not in self._layout.slots]
        self._enrol(new, given.check())
        self._layout.place(new, together)
        self._make_state()

    def _enrol(self, params: list[Tensor], dtypes: Dtypes) -> None:
        self._layout.wishes.update(dict.fromkeys(params, dtypes.over(self._layout.dtypes)))

    def _own(self, params: Iterable[Tensor] | Tensor) -> list[Tensor]:
        listed = [params] if isinstance(params, Tensor) else list(params)
        if not set(listed) <= set(self._layout.params):
            raise ValueError(
                f"This {type(self).__name__} does not hold one of the tensors that it was given. "
                "Pass only parameters of its groups."
            )
        return listed

    @torch.no_grad()
    def _make_state(self) -> None:
        layout = self._layout
        for turn, (param, slot) in enumerate(layout.slots.items()):
            if self.state[param].get(TURN, -1) < 0:
                self.state[param] = {**self._store.new_state(slot), TURN: turn}
        # Of a parameter without a bucket this rank owns nothing. It has the keys all the same,
        # since set_state_dict takes only those from a flattened checkpoint.
        for param in (param for param in layout.params if param not in layout.slots):
            if not (param.requires_grad or param in layout.wishes):
                self.state.pop(param, None)
            elif TURN not in self.state[param]:
                pieces = {key: param.new_empty(0) for key in ("param", *MOMENTS)}
                self.state[param].update(pieces, step=0, **{TURN: -1})

    @torch.no_grad()
    def init_param_buffer(self) -> None:
        """Make all state now, and move the parameters into their buckets' buffers."""
        self.param_sync()
        self.init_params()
        self._gatherer.join_buffers(self._layout.buckets)

    def grad_buffer_view(self, param: Tensor) -> Tensor:
        """Return the memory where this rank sums a parameter's gradients until they are sent."""
        if not self._reducer.keeps_buffers:
            raise RuntimeError("grad_buffer_view() needs contiguous_grad_buffer=True. Pass that.")
        if param not in self._layout.slots:
            self._adopt()
            self._own(param)
            self.init_params()
            self._init(param, Dtypes(None, None, None), together=False)
        slot = self._layout.slots[param]
        self._reducer.viewed.add(param)
        return self._reducer.buffer(slot.bucket)[slot.in_bucket].view(slot.shape)

    def state_dict(self) -> checkpoint.Checkpoint:
        """Return the whole state, on the CPU, on every rank. A collective."""
        return self._save(as_apex=False)

    @torch.no_grad()
    def _save(self, as_apex: bool) -> checkpoint.Checkpoint:
        self._adopt()

        # As a hook, so that the user's hooks see the checkpoint and not this rank's pieces.
        def gather(_: Any, packed: checkpoint.Checkpoint) -> checkpoint.Checkpoint:
            self.param_sync()
            self._make_state()
            saved = checkpoint.save(self._layout, self._store, self.state, packed["param_groups"])
            return checkpoint.as_apex(saved) if as_apex else saved

        with self.register_state_dict_post_hook(gather, prepend=True):
            return super().state_dict()

    @torch.no_grad()
    def load_state_dict(self, state_dict: checkpoint.Checkpoint) -> None:
        """Take this rank's part of a whole checkpoint, and set the parameters that it holds."""
        self._adopt()
        loaded: list[checkpoint.Loaded] = []
        # Their tensors are filled, not replaced, since a CUDA graph may hold them.
        state, groups = self.state, list(self.param_groups)

        # The tensors go round torch, after the user's pre-hooks and before the user's post-hooks.
        def take_out(_: Any, saved: checkpoint.Checkpoint) -> checkpoint.Checkpoint:
            loaded.append(checkpoint.Loaded(saved, self.param_groups, self.defaults))
            return {"state": {}, "param_groups": loaded[0].groups}

        def put_back(_: Any) -> None:
            self.param_sync()
            keep_rates(self.param_groups, [group["lr"] for group in groups])
            for group, old in zip(self.param_groups, groups):
                for key in ("step", COUNTED):
                    group[key] = checkpoint.refilled(old.get(key), group[key])
            self.state = state
            for param in self._layout.slots.keys() - loaded[0].states.keys():
                state.pop(param, None)
            loaded[0].place(self._layout)
            self._make_state()
            self._place_numbers()
            loaded[0].write(self._layout, self._store, state)

        with (
            self.register_load_state_dict_pre_hook(take_out),
            self.register_load_state_dict_post_hook(put_back, prepend=True),
        ):
            super().load_state_dict(state_dict)
