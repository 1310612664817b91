"""Teaches an optimizer, in place, to skip a step after an overflow and to keep master weights."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import MethodType
from typing import Any, Callable

import torch
from torch import Tensor
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from apex._autocast_utils import _16_BIT
from apex.amp import _casts
from apex.amp._amp_state import maybe_print
from apex.amp._gradients import ScaledGradients
from apex.amp._masters import Pair, follow_grads
from apex.amp._precision import precise, replicas_differ
from apex.amp.scaler import LossScaler
from apex.optimizers._masters import Masters, check_saved, load_saved, swap_in
from apex.optimizers._model_view import teach_distributed_checkpoint

Method = Callable[..., Any]
MASTERS_KEY = "amp_master_params"
# Enough halvings to bring the default upper limit of the scale down to 1.
_CLOSURE_RETRIES = 24


class _ClosureOverflow(Exception):
    """Leaves an optimizer's step before it uses the gradients; carries the closure's loss."""


def innermost(optimizer: Any) -> Any:
    """Return the optimizer inside LARC."""
    while hasattr(optimizer, "optim") and hasattr(optimizer.optim, "param_groups"):
        optimizer = optimizer.optim
    return optimizer


def find_stash(optimizer: Any) -> Stash | None:
    """Return amp's record of an optimizer, which a script may have wrapped since."""
    while optimizer is not None and not hasattr(optimizer, "_amp_stash"):
        optimizer = getattr(optimizer, "optim", None) or getattr(optimizer, "optimizer", None)
    return None if optimizer is None else optimizer._amp_stash


def master_params(optimizer: Any) -> Iterator[Tensor]:
    """Yield the tensors that the optimizer updates. Clip the gradients of these."""
    if stash := find_stash(optimizer):
        stash.follow_model()
    for group in optimizer.param_groups:
        yield from group["params"]


class Stash:
    """An optimizer's `_amp_stash`. Constructing it replaces some of the optimizer's methods."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = innermost(optimizer)
        self.loss_scalers: list[LossScaler] = []
        # Whether the next step is skipped. Scripts read it under this name.
        self.already_patched = False
        self.scaled: ScaledGradients | None = None
        self._pairs: dict[Tensor, Pair] = {}  # by master
        self._shared: dict[Tensor, Pair] | None = None  # by parameter; None without masters
        self._sync = Masters()
        # Whether there are masters that have not been compared with those of the other ranks.
        self._has_new_masters = False
        for name in ("step", "zero_grad", "add_param_group", "state_dict", "load_state_dict"):
            self._wrap(name, getattr(self, f"_{name}"))
        self._wrap("__getstate__", lambda get: {**get(), "_amp_stash": self})
        self.optimizer._amp_stash = self
        self.optimizer._lazy_init_maybe_master_weights = self.follow_model

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of an optimizer trains the copy of its model."""
        return _copy, (self.optimizer, self.loss_scalers, self._shared is not None, self._weights())

    def _wrap(self, name: str, replacement: Method) -> None:
        original = getattr(self.optimizer, name)

        # A scheduler made earlier has marked `original`, and `wraps` keeps the mark. One made
        # later needs a bound method.
        @functools.wraps(getattr(original, "__func__", original))
        def method(_: Any, *args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        setattr(self.optimizer, name, MethodType(method, self.optimizer))

    def _params(self) -> list[Tensor]:
        return [param for group in self.optimizer.param_groups for param in group["params"]]

    def model_params(self) -> list[Tensor]:
        return [self._pairs[p].param if p in self._pairs else p for p in self._params()]

    @property
    def has_masters(self) -> bool:
        return bool(self._pairs)

    _has_masters_in_groups = has_masters

    @property
    def all_fp16_params(self) -> list[Tensor]:
        return [param for param in self.model_params() if param.dtype in _16_BIT]

    @property
    def all_fp32_from_fp16_params(self) -> list[Tensor]:
        return list(self._pairs)

    @property
    def all_fp32_from_fp32_params(self) -> list[Tensor]:
        return [p for p in self._params() if p not in self._pairs and p.dtype not in _16_BIT]

    # Master weights

    def adopt(self, shared: dict[Tensor, Pair] | None) -> None:
        """Follow the cast of the model. With `shared`, use masters, and keep new ones in it."""
        self._shared = shared
        if shared is not None:
            self._add_masters()
        elif any(p.dtype in _16_BIT and self.optimizer.state.get(p) for p in self._params()):
            self._recast_state()

    def _add_masters(self) -> None:
        assert self._shared is not None
        teach_distributed_checkpoint()
        self._reconcile()
        masters = {}
        for param in self._params():
            if param.dtype in _16_BIT and param not in masters:
                if param not in self._shared:
                    self._shared[param] = Pair(param)
                pair = self._shared[param]
                pair.optimizers += 1
                masters[param] = pair.master
                self._pairs[pair.master] = pair
        swap_in(self.optimizer, masters)
        self._has_new_masters |= bool(masters)
        self._reconcile()

    def _recast_state(self) -> None:
        # Loading casts the state as each class of optimizer needs it. Newer PyTorch warns
        # unless it is asked to.
        policy = getattr(torch.optim, "preserve_state_dtype_on_load", nullcontext)
        with policy(False):
            self.optimizer.load_state_dict(self.optimizer.state_dict())

    def release(self) -> None:
        """Give the masters' values back to the model, and its parameters back to the groups."""
        self.follow_model()
        for master, pair in self._pairs.items():
            pair.param.grad = None
            pair.param.data = master.data
            precise.pop(pair.param, None)
        swap_in(self.optimizer, {master: pair.param for master, pair in self._pairs.items()})
        self._pairs, self._shared, self.scaled, self.already_patched = {}, None, None, False

    @contextmanager
    def _model_in_groups(self) -> Iterator[None]:
        swap_in(self.optimizer, {master: param for param, master in self._weights()}, False)
        try:
            yield
        finally:
            swap_in(self.optimizer, dict(self._weights()), False)

    def _weights(self) -> list[tuple[Tensor, Tensor]]:
        return [(pair.param, master) for master, pair in self._pairs.items()]

    @torch._disable_dynamo
    def follow_model(self) -> None:
        """Pass on what the script has done to the model or to the masters."""
        self._reconcile()
        if self.scaled is None:
            follow_grads(self._pairs.values())

    @torch._disable_dynamo
    def _reconcile(self, *_: Any) -> None:
        for pair in self._pairs.values():
            pair.follow_parameter()
        self._sync.reconcile(self._weights())

    @torch._disable_dynamo
    def _write_model(self, *_: Any) -> None:
        self._sync.publish(self._weights())

    @torch._disable_dynamo
    def _agree_with_replicas(self) -> None:
        """Where their further digits differ, all ranks do without them."""
        self._has_new_masters = False
        if replicas_differ([pair.param for pair in self._pairs.values()], list(self._pairs)):
            for param, master in self._weights():
                master.data.copy_(param.data)

    # The two ends of `scale_loss`

    @torch._disable_dynamo
    def begin(self, scaler: LossScaler, taken: set[Tensor]) -> None:
        """Set the gradients aside, except those in `taken`, which another optimizer shares."""
        own = [param for param in dict.fromkeys(self._params()) if param not in taken]
        taken.update(own)
        if self.scaled is not None:
            self.scaled.continue_with(scaler)
            return
        pairs = [self._pairs[param] for param in own if param in self._pairs]
        for pair in pairs:
            pair.follow_parameter()
        follow_grads(pairs)
        self.scaled = ScaledGradients([p for p in own if p not in self._pairs], pairs, scaler)

    @torch._disable_dynamo
    def unscale(self) -> None:
        scaled, self.scaled = self.scaled, None
        if scaled is not None:
            scaled.unscale()

    def discard(self) -> None:
        scaled, self.scaled = self.scaled, None
        if scaled is not None:
            scaled.discard()

    # The optimizer's methods

    def _step(self, step: Method, *args: Any, **kwargs: Any) -> Any:
        closure = args[0] if args and callable(args[0]) else kwargs.get("closure")
        if closure is None:
            self._finish_gradients()
            if self.already_patched:
                return self._skip(None)
        elif "closure" in kwargs:
            kwargs["closure"] = self._guarded(closure)
        else:
            args = self._guarded(closure), *args[1:]
        if closure is not None:
            self.follow_model()
        if self._has_new_masters:
            self._agree_with_replicas()

        with _casts.block(None), ExitStack() as stack:
            is_hooked = bool(self._pairs) and _has_step_hooks(self.optimizer)
            if is_hooked:
                # The script's hooks may write the model, and must see it after the step.
                stack.enter_context(self.optimizer.register_step_pre_hook(self._reconcile))
                first = stack.enter_context(
                    self.optimizer.register_step_post_hook(self._write_model)
                )
                self.optimizer._optimizer_step_post_hooks.move_to_end(first.id, last=False)
            try:
                result = step(*args, **kwargs)
            except _ClosureOverflow as overflow:
                return self._skip(*overflow.args)
            if is_hooked:
                self._reconcile()
            else:
                self._write_model()
        self._drop_master_grads()
        return result

    def _finish_gradients(self) -> None:
        if self.scaled is not None:  # the last exit was delayed
            scaler = self.scaled.scaler
            self.unscale()
            check_overflow(scaler, [self])
        self.follow_model()

    def _guarded(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        dtype, calls = _casts.active_dtype(), 0

        def guarded() -> Any:
            nonlocal calls
            calls += 1
            self._write_model()  # the optimizer may have moved the masters already
            # An optimizer that calls again is in the middle of its step, and cannot just skip it.
            for _ in range(1 if calls == 1 else 1 + _CLOSURE_RETRIES):
                if calls > 1:
                    self.already_patched = False
                with _casts.block(dtype):
                    loss = closure()
                self._finish_gradients()
                if not self.already_patched:
                    return loss
            raise _ClosureOverflow(loss)

        return guarded

    def _skip(self, loss: Any) -> Any:
        self.already_patched = False
        # Or a scheduler warns that it was stepped first. Before PyTorch 2.4 it reads a count.
        self.optimizer._opt_called = True
        if getattr(self.optimizer, "_step_count", None) == 0:
            self.optimizer._step_count = 1
        self._drop_master_grads()
        return loss

    def _drop_master_grads(self) -> None:
        # Scripts clear the model's gradients in ways that leave no trace, as `.grad.data.zero_()`.
        for master, pair in self._pairs.items():
            if pair.optimizers == 1:
                master.grad = None

    def _zero_grad(self, zero_grad: Method, *args: Any, **kwargs: Any) -> Any:
        if self.scaled is not None:
            self.scaled.forget_earlier()
        if self._pairs:
            with self._model_in_groups():
                zero_grad(*args, **kwargs)
            for pair in self._pairs.values():
                pair.note_grad()
        return zero_grad(*args, **kwargs)

    def _add_param_group(self, add_param_group: Method, *args: Any, **kwargs: Any) -> None:
        # torch looks there for a parameter that is in two groups.
        with self._model_in_groups():
            add_param_group(*args, **kwargs)
        if self._shared is not None:
            self._add_masters()

    def _state_dict(self, state_dict: Method, *args: Any, **kwargs: Any) -> dict[str, Any]:
        self.follow_model()
        result = state_dict(*args, **kwargs)
        if self._pairs:
            params = enumerate(self._params())
            result[MASTERS_KEY] = {i: p.detach() for i, p in params if p in self._pairs}
        return result

    def _load_state_dict(self, load_state_dict: Method, state_dict: dict[str, Any]) -> Any:
        params = dict(enumerate(self._params()))
        saved = state_dict.get(MASTERS_KEY, {})
        indices = [index for index in saved if params.get(index) in self._pairs]
        masters, values = [params[i] for i in indices], [saved[i] for i in indices]
        check_saved(masters, values)
        result = load_state_dict({k: v for k, v in state_dict.items() if k != MASTERS_KEY})
        load_saved(self._sync, masters, values)
        return result


def _copy(
    optimizer: Any, scalers: list[LossScaler], has_masters: bool, weights: list[Any]
) -> Stash:
    stash = Stash(optimizer)
    stash.loss_scalers = scalers
    if has_masters:
        teach_distributed_checkpoint()
    for param, master in weights:
        stash._pairs[master] = pair = Pair(param, master)
        pair.optimizers = 1
    stash._shared = {pair.param: pair for pair in stash._pairs.values()} if has_masters else None
    return stash


def _has_step_hooks(optimizer: Any) -> bool:
    return hasattr(optimizer, "_optimizer_step_post_hooks") and bool(
        optimizer._optimizer_step_post_hooks
        or optimizer._optimizer_step_pre_hooks
        or _global_optimizer_post_hooks
        or _global_optimizer_pre_hooks
    )


@torch._disable_dynamo
def check_overflow(scaler: LossScaler, stashes: list[Stash]) -> None:
    """Update the scale, and after an overflow make each optimizer skip its next step."""
    if scaler.update_scale():
        maybe_print(
            f"Gradient overflow. Skipping the step; the loss scale is now {scaler.loss_scale()}"
        )
        for stash in stashes:
            stash.already_patched = True
