"""What the sharded optimizers do with gradients: everything of a step but its arithmetic."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from apex.contrib.optimizers._sharded.holder import StateHolder
from apex.contrib.optimizers._sharded.options import refuse_options, require_positive
from apex.contrib.optimizers._sharded.pieces import Pieces, take_pieces
from apex.optimizers._base import Closure, evaluate
from apex.optimizers._scalars import refuse_capture, scalar
from apex.optimizers._settings import switch


class ShardedOptimizer(StateHolder):
    # For GradScaler, and for NeMo's subclass of it, which then calls `unscale_grads`.
    _step_supports_amp_scaling = True
    _custom_amp_unscale_grads = True

    adam_w_mode = switch("adam_w_mode")

    def _update(self, work: list[Pieces], skip: Tensor) -> None:
        """Change the weights and moments in place, unless `skip` is 1."""
        raise NotImplementedError

    def _prepare_gradients(self) -> None:
        """Act on the reduced gradients before a step reads them."""

    @torch.no_grad()
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard the gradients, reduced or not. `.grad` always becomes None."""
        if self._layout.params:
            self._reducer.clear()
        else:  # they were on `meta`, and have not been taken yet
            super().zero_grad()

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
        self._adopt()
        self._reducer.sync()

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
        self._adopt()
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
        self._sync_scaled(inv_scale)
        verdict = {self.device: self._unscale(inv_scale, found_inf).float()}
        if record is not None:
            record.update(found_inf_per_device=verdict, stage=type(record["stage"]).UNSCALED)
        return verdict

    def _unscale(self, inv_scale: Tensor | float, found_inf: Tensor | None = None) -> Tensor:
        """Scale the reduced gradients, and return 1 if the step must be skipped."""
        self._gradients.scale(scalar(inv_scale, self.device))
        overflow = self._norm_for_overflow().isfinite().logical_not()
        if found_inf is not None:
            overflow |= scalar(found_inf, self.device) != 0
        self._gradients.overflow = overflow.int()
        return self._gradients.overflow

    def _sync_scaled(self, inv_scale: Tensor | float) -> None:
        """As `grad_sync`, where the loss scale is known."""
        self.grad_sync()

    def _norm_for_overflow(self) -> Tensor:
        return self._gradients.total_before_factor()

    @torch.no_grad()
    def step(self, closure: Closure = None, *, grad_scaler: Any = None) -> Any:
        """Update the parameters, use up the gradients, and return the closure's loss."""
        loss = evaluate(closure)
        self.param_sync()
        self._check_capture()
        if grad_scaler is not None and grad_scaler.is_enabled():
            self._unscale_once(grad_scaler)
        self.grad_sync()
        self._prepare_gradients()
        self._make_state()
        self._place_numbers()
        skip = self._gradients.overflow
        skip = scalar(0, self.device, torch.int32) if skip is None else skip
        slots = self._layout.slots.values()
        self._store.follow_model(slots, self.state)
        values = {slot: self._store.read(slot, self.state[slot.param]) for slot in slots}
        sources = self._layout, self._reducer, self._packs, values
        if work := take_pieces(self.param_groups, self.state, *sources, skip):
            self._update(work, skip)
        del work
        self._reducer.clear()
        # Forward needs first what backward gave last.
        for bucket in reversed(self._layout.buckets):
            new = [
                self._store.settle(s, self.state[s.param], values.pop(s), skip)
                for s in bucket.slots
            ]
            self._gatherer.send(bucket, new)
        if not self._gatherer.overlaps:
            self.param_sync()
        return loss

    def _check_capture(self) -> None:
        if self._gatherer.overlaps:
            refuse_capture(self.device, "its gathers would outlast it", "Drop overlap_param_sync.")
        if not all(getattr(group["lr"], "is_cuda", False) for group in self.param_groups):
            remedy = "Pass capturable=True or a GPU tensor, and change that tensor in place."
            refuse_capture(self.device, "its lr is not on the GPU", remedy)

    def _unscale_once(self, grad_scaler: Any) -> None:
        if grad_scaler._per_optimizer_states[id(self)]["stage"].name == "READY":
            self.unscale_grads(grad_scaler=grad_scaler)
        elif self._gradients.overflow is None:
            raise RuntimeError(
                f"GradScaler.unscale_() cannot reach the gradients of {type(self).__name__}, "
                "which are not in .grad. Call optimizer.unscale_grads(grad_scaler=scaler) instead."
            )
