"""The base of the sharded optimizers: everything but their arithmetic."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor

from apex.contrib.optimizers._sharded import checkpoint, weights
from apex.contrib.optimizers._sharded.gatherer import Gatherer
from apex.contrib.optimizers._sharded.layout import Dtypes, Layout
from apex.contrib.optimizers._sharded.pieces import Pieces, take_pieces
from apex.contrib.optimizers._sharded.reducer import Reducer
from apex.contrib.optimizers._sharded.tensors import FLOATS
from apex.optimizers._base import Closure, evaluate
from apex.optimizers._batches import Group
from apex.optimizers._checkpoints import keep_rates
from apex.optimizers._scalars import Packs, scalar
from apex.optimizers._settings import check_settings, switch
from apex.parallel._groups import ranks_agree


def refuse_options(name: str, **options: tuple[Any, Any]) -> None:
    """Raise for the first option whose value, given with its default, is not that."""
    for option, (value, default) in options.items():
        if value != default:
            raise NotImplementedError(
                f"{name} does not implement {option}={value!r}. Leave it at {default!r}."
            )


def require_positive(**options: float) -> None:
    for option, value in options.items():
        if not value > 0:
            raise ValueError(f"{option} is {value}. Pass a positive number.")


def sync_dtypes(
    dtype: torch.dtype, grad_sync: torch.dtype | None, param_sync: torch.dtype | None
) -> Dtypes:
    return Dtypes(dtype, grad_sync or dtype, param_sync).check()


class ShardedOptimizer(torch.optim.Optimizer):
    # For GradScaler, and for NeMo's subclass of it, which then calls `unscale_grads`.
    _step_supports_amp_scaling = True
    _custom_amp_unscale_grads = True

    adam_w_mode = switch("adam_w_mode")

    def __init__(
        self,
        params: Iterable[Any],
        defaults: Group,
        layout: Layout,
        reducer: Reducer,
        gatherer: Gatherer,
        device: torch.device | str | None = None,
        masters: bool = True,
        remainders: bool = False,
    ) -> None:
        self._layout, self._reducer, self._gatherer = layout, reducer, gatherer
        self._gradients = reducer.gradients
        self._wanted_device = None if device is None else torch.device(device)
        self._weight_options = masters, remainders
        self._packs = Packs()
        super().__init__(params, {**defaults, "maximize": False})
        if not layout.params:
            raise ValueError(f"{type(self).__name__} got only empty groups. Give it parameters.")
        self._move_steps()

    def _update(self, work: list[Pieces], skip: Tensor) -> None:
        """Change the weights and moments in place, unless `skip` is 1."""
        raise NotImplementedError

    def _prepare_gradients(self) -> None:
        """Act on the reduced gradients before a step reads them."""

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            f"{type(self).__name__} holds one rank's part of the state, and cannot be pickled or "
            "copied. Call state_dict() on all ranks, and keep that."
        )

    @property
    def device(self) -> torch.device:
        return self._layout.params[0].device

    def parameters(self) -> Iterator[Tensor]:
        return iter(self._layout.params)

    @torch.no_grad()
    def add_param_group(self, param_group: Group) -> None:
        """Add a group, and give its parameters the first rank's values. A collective."""
        check_settings(self.defaults, param_group)
        self.param_sync()
        super().add_param_group(param_group)
        # It stays out of the optimizer unless it passes.
        group = self.param_groups.pop()
        params, ranks = group["params"], self._layout.ranks
        if params:
            self._check_parameters(params)
        self.param_groups.append(group)
        self._layout.params += params
        for param in params:
            if param.numel():
                ranks.copy_from_first(param.detach())
        group["step"] = 0
        self._reducer.watch()

    def _check_parameters(self, params: list[Tensor]) -> None:
        name, device = type(self).__name__, (self._layout.params or params)[0].device
        wanted = self._wanted_device or device
        if wanted.type != device.type or wanted.index not in (None, device.index):
            raise NotImplementedError(
                f"{name} does not implement state on {wanted} for parameters on {device}. "
                "Move the model first, or leave out `device`."
            )
        for param in params:
            if param.device != device or param.dtype not in FLOATS or param.is_sparse:
                raise ValueError(
                    f"{name} takes dense floating-point parameters on one device, here {device}, "
                    f"but one is {param.dtype} with layout {param.layout} on {param.device}. "
                    "Give that one to another optimizer."
                )
        if len(set(params)) < len(params):
            raise ValueError("A parameter appears twice in one group. List it once.")
        description = [(tuple(p.shape), p.dtype, p.requires_grad) for p in params]
        if not ranks_agree(description, self._layout.ranks.everyone, device):
            raise ValueError(
                f"The ranks gave {name} parameters that differ in number, shape, dtype or "
                "requires_grad. Build the same model on each, or pass a process_group that does."
            )

    def _move_steps(self) -> None:
        for group in self.param_groups:
            group["step"] = scalar(group["step"], self.device, torch.int32)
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
        dtypes = Dtypes(*(new or old for new, old in zip(given, self._layout.dtypes))).check()
        if params is None:
            params = [param for param in reversed(self._layout.params) if param.requires_grad]
        self._layout.place(self._own(params), dtypes, together)
        self._make_state()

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
        for param, slot in self._layout.slots.items():
            if not self.state.get(param):
                self.state[param] = weights.new_state(slot, *self._weight_options)

    @torch.no_grad()
    def init_param_buffer(self) -> None:
        """Make all state now, and move the parameters into their buckets' buffers."""
        self.param_sync()
        self.init_params()
        self._gatherer.keeps_buffers = True
        for bucket in self._layout.buckets:
            self._gatherer.buffer(bucket)

    def grad_buffer_view(self, param: Tensor) -> Tensor:
        """Return the memory where this rank sums a parameter's gradients until they are sent."""
        if not self._reducer.keeps_buffers:
            raise RuntimeError("grad_buffer_view() needs contiguous_grad_buffer=True. Pass that.")
        if param not in self._layout.slots:
            self._own(param)
            self.init_params()
            self.init_params(param)
        slot = self._layout.slots[param]
        self._reducer.viewed.add(param)
        return self._reducer.buffer(slot.bucket)[slot.in_bucket].view(slot.shape)

    @torch.no_grad()
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard the gradients, reduced or not. `.grad` always becomes None."""
        self._reducer.clear()

    @contextmanager
    def no_sync(self, greedy_grad_copy: bool = False) -> Iterator[None]:
        """Let backward send nothing. Gradients add up in `.grad`, or if greedy in the buckets."""
        reducer = self._reducer
        before = reducer.sends, reducer.collects
        reducer.sends, reducer.collects = False, greedy_grad_copy
        try:
            yield
        finally:
            reducer.sends, reducer.collects = before

    @torch.no_grad()
    def grad_sync(self) -> None:
        """Reduce the gradients that backward has not. A collective."""
        self._reducer.sync()

    def param_sync(self) -> None:
        """Wait until all parameters have their new values. One rank may do so alone."""
        self._gatherer.wait()

    @torch.no_grad()
    def grad_norm(
        self,
        parameters: Iterable[Tensor] | Tensor | None = None,
        norm_type: float = 2.0,
        force: bool = False,
    ) -> Tensor:
        """Return the L2 norm of the reduced gradients. A collective.

        The norm of some `parameters` stands for that of all, here and in `clip_grad_norm`, until
        the gradients change or `force` is given.
        """
        refuse_options(type(self).__name__, norm_type=(norm_type, 2.0))
        chosen = None if parameters is None else self._own(parameters)
        self.grad_sync()
        if force:
            self._gradients.forget_norms()
        return self._gradients.norm(chosen)

    def clip_grad_norm(
        self,
        max_norm: float,
        parameters: Iterable[Tensor] | Tensor | None = None,
        norm_type: float = 2.0,
    ) -> Tensor:
        """Scale all gradients so that `grad_norm` is at most `max_norm`. Return what it was."""
        require_positive(max_norm=max_norm)
        norm = self.grad_norm(parameters, norm_type)
        self._gradients.scale((max_norm / (norm + 1e-6)).clamp(max=1.0))
        return norm

    @torch.no_grad()
    def unscale_grads(
        self,
        inv_scale: Tensor | float | None = None,
        found_inf: Tensor | None = None,
        allow_fp16: bool = True,
        *,
        grad_scaler: Any = None,
    ) -> dict[torch.device, Tensor]:
        """Undo the loss scale, and have the step skipped if any rank overflowed. A collective.

        It replaces `GradScaler.unscale_`, and takes and returns what `_unscale_grads_` does.
        """
        record = None
        if grad_scaler is not None and not grad_scaler.is_enabled():
            return {}
        if grad_scaler is not None:
            record = grad_scaler._per_optimizer_states[id(self)]
            if record["stage"].name != "READY":
                raise RuntimeError(
                    "The gradients have already been unscaled. Call unscale_grads() once before "
                    "each GradScaler.update(), and GradScaler.unscale_() not at all."
                )
            scale, _ = grad_scaler._check_scale_growth_tracker("unscale_grads")
            inv_scale = scale.double().reciprocal()
        if inv_scale is None:
            raise TypeError("unscale_grads() needs the scale. Pass grad_scaler or inv_scale.")
        self.grad_sync()
        gradients = self._gradients
        gradients.scale(scalar(inv_scale, self.device))
        overflow = gradients.total_before_factor().isfinite().logical_not()
        if found_inf is not None:
            overflow |= scalar(found_inf, self.device) != 0
        gradients.overflow = overflow.int()
        verdict = {self.device: overflow.float()}
        if record is not None:
            record.update(found_inf_per_device=verdict, stage=type(record["stage"]).UNSCALED)
        return verdict

    @torch.no_grad()
    def step(self, closure: Closure = None, *, grad_scaler: Any = None) -> Any:
        """Update the parameters, use up the gradients, and return the closure's loss."""
        loss = evaluate(closure)
        self.param_sync()
        self.grad_sync()
        if grad_scaler is not None and grad_scaler.is_enabled():
            self._unscale_once(grad_scaler)
        self._prepare_gradients()
        self._make_state()
        self._move_steps()
        skip = self._gradients.overflow
        skip = scalar(0, self.device, torch.int32) if skip is None else skip
        slots = self._layout.slots.values()
        weights.follow_model(slots, self.state)
        values = {slot: weights.read(slot, self.state[slot.param]) for slot in slots}
        sources = self._layout, self._reducer, self._packs, values
        if work := take_pieces(self.param_groups, self.state, *sources, skip):
            self._update(work, skip)
        del work
        self._reducer.clear()
        # Forward needs first what backward gave last.
        for bucket in reversed(self._layout.buckets):
            new = [weights.settle(values.pop(s), self.state[s.param]) for s in bucket.slots]
            self._gatherer.send(bucket, new)
        if not self._gatherer.overlaps:
            self.param_sync()
        return loss

    def _unscale_once(self, grad_scaler: Any) -> None:
        if grad_scaler._per_optimizer_states[id(self)]["stage"].name == "READY":
            self.unscale_grads(grad_scaler=grad_scaler)
        elif self._gradients.overflow is None:
            raise RuntimeError(
                f"GradScaler.unscale_() cannot reach the gradients of {type(self).__name__}, "
                "which are not in .grad. Call optimizer.unscale_grads(grad_scaler=scaler) instead."
            )

    @torch.no_grad()
    def state_dict(self) -> checkpoint.Checkpoint:
        """Return the whole state, on the CPU, on every rank. A collective."""

        # As a hook, so that the user's hooks see the checkpoint and not this rank's pieces.
        def gather(_: Any, packed: checkpoint.Checkpoint) -> checkpoint.Checkpoint:
            self.param_sync()
            self._make_state()
            return checkpoint.save(self._layout, self.state, packed["param_groups"])

        with self.register_state_dict_post_hook(gather, prepend=True):
            return super().state_dict()

    @torch.no_grad()
    def load_state_dict(self, state_dict: checkpoint.Checkpoint) -> None:
        """Take this rank's part of a whole checkpoint, and set the parameters that it holds."""
        loaded: list[checkpoint.Loaded] = []
        rates = [group["lr"] for group in self.param_groups]

        # The tensors go round torch, after the user's pre-hooks and before the user's post-hooks.
        def take_out(_: Any, saved: checkpoint.Checkpoint) -> checkpoint.Checkpoint:
            loaded.append(checkpoint.Loaded(saved, self.param_groups, self.defaults))
            return {"state": {}, "param_groups": loaded[0].groups}

        def put_back(_: Any) -> None:
            self.param_sync()
            keep_rates(self.param_groups, rates)
            loaded[0].place(self._layout)
            self._make_state()
            self._move_steps()
            loaded[0].write(self._layout, self.state)

        with (
            self.register_load_state_dict_pre_hook(take_out),
            self.register_load_state_dict_post_hook(put_back, prepend=True),
        ):
            super().load_state_dict(state_dict)
