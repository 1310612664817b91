"""Master weights and loss scaling around any optimizer."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from typing import Any, Callable

import torch
from torch import Tensor

from apex._autocast_utils import _16_BIT
from apex._multi_tensor.dispatch import list_operator
from apex._optimizer_wrapper import MasterWrapper
from apex.fp16_utils.fp16util import clip_grad_norm
from apex.fp16_utils.loss_scaler import DynamicLossScaler, LossScaler, checked_scale
from apex.optimizers._masters import check_saved, follow_device, load_saved, new_master, swap_in

_PLAIN_KEYS = "dynamic_loss_scale", "overflow", "first_closure_call_this_step"
_KEYS = "loss_scaler", *_PLAIN_KEYS, "optimizer_state_dict", "fp32_from_fp16"

_scale_lists = list_operator("scale")


def _scale(pairs: Iterable[tuple[Tensor, Tensor]], factor: float) -> list[Tensor]:
    """Write `source * factor` to each target. Return, per device, a flag for inf or NaN."""
    by_device = defaultdict(list)
    for pair in pairs:
        by_device[pair[0].device].append([t._values() if t.is_sparse else t for t in pair])
    flags = [torch.zeros(1, dtype=torch.int32, device=device) for device in by_device]
    for flag, members in zip(flags, by_device.values()):
        _scale_lists(flag, *zip(*members), factor, None)
    return flags


def _grads_in_place(params: Iterable[Tensor]) -> list[tuple[Tensor, Tensor]]:
    return [(param.grad, param.grad) for param in params if param.grad is not None]


class FP16_Optimizer(MasterWrapper):
    """Puts fp32 masters in place of an optimizer's fp16 and bf16 parameters.

    Call `backward(loss)` on this object instead of `loss.backward()`.
    """

    def __init__(
        self,
        init_optimizer: torch.optim.Optimizer,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: dict[str, Any] | None = None,
        verbose: bool = True,
    ) -> None:
        super().__init__(init_optimizer)
        self.loss_scaler: LossScaler | DynamicLossScaler
        if dynamic_loss_scale:
            self.loss_scaler = DynamicLossScaler(**(dynamic_loss_args or {}))
        else:
            self.loss_scaler = LossScaler(static_loss_scale)
        self.dynamic_loss_scale = bool(dynamic_loss_scale)
        self.verbose = verbose
        self.overflow = False
        self.first_closure_call_this_step = True
        # The scale that the 16-bit gradients still carry, once the others have lost theirs.
        self._unscaled_by: float | None = None
        self.fp16_groups: list[list[Tensor]] = []
        self.fp32_from_fp16_groups: list[list[Tensor]] = []
        self.fp32_from_fp32_groups: list[list[Tensor]] = []
        self._make_masters()

    @property
    def all_fp16_params(self) -> list[Tensor]:
        return list(chain.from_iterable(self.fp16_groups))

    @property
    def all_fp32_from_fp16_params(self) -> list[Tensor]:
        return list(chain.from_iterable(self.fp32_from_fp16_groups))

    @property
    def all_fp32_from_fp32_params(self) -> list[Tensor]:
        return list(chain.from_iterable(self.fp32_from_fp32_groups))

    @property
    def loss_scale(self) -> float:
        return self.loss_scaler.cur_scale

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        self.loss_scaler.cur_scale = checked_scale(value)

    def maybe_print(self, msg: str) -> None:
        if self.verbose:
            print(msg)

    def zero_grad(self, set_grads_to_None: bool = False, set_to_none: bool = False) -> None:
        """Reset the gradients of the model and the masters. `set_to_none` is torch's spelling."""
        for param in (*self.all_fp16_params, *self._optimized()):
            if set_grads_to_None or set_to_none:
                param.grad = None
            elif param.grad is not None:
                if param.grad.grad_fn is not None:
                    param.grad = param.grad.detach()
                param.grad.zero_()
        self._unscaled_by = None

    def backward(
        self, loss: Tensor, update_master_grads: bool = True, retain_graph: bool = False
    ) -> None:
        """Add the scaled loss's gradients to the model's."""
        if self._unscaled_by is not None:
            # What has accumulated must carry the same scale as what is about to be added.
            _scale(_grads_in_place(self.all_fp32_from_fp32_params), self.loss_scale)
            if self.loss_scale != self._unscaled_by:
                _scale(_grads_in_place(self.all_fp16_params), self.loss_scale / self._unscaled_by)
            self._unscaled_by = None
        self._make_masters()
        self.loss_scaler.backward(loss, retain_graph=retain_graph)
        if update_master_grads:
            self.update_master_grads()

    @torch.no_grad()
    def update_master_grads(self) -> None:
        """Unscale the model's gradients into the masters', set `overflow`, and adapt the scale."""
        self._make_masters()
        pairs = _grads_in_place(self.all_fp32_from_fp32_params)
        for param, master in self._weights():
            follow_device(param, master)
            if param.grad is None:
                master.grad = None
            elif param.grad.is_sparse:
                master.grad = param.grad.float()
                pairs.append((master.grad, master.grad))
            else:
                if master.grad is None or master.grad.is_sparse:
                    master.grad = torch.empty_like(master)
                pairs.append((param.grad, master.grad))
        flags = _scale(pairs, 1 / self.loss_scale)
        self._unscaled_by = self.loss_scale
        self.overflow = self.dynamic_loss_scale and any(flag.item() for flag in flags)
        self.loss_scaler.update_scale(self.overflow)

    def clip_master_grads(self, max_norm: float, norm_type: float = 2) -> Tensor | int:
        """Clip the unscaled gradients and return their norm, or -1 after an overflow."""
        return -1 if self.overflow else clip_grad_norm(self._optimized(), max_norm, norm_type)

    def inspect_master_grad_data(self) -> list[list[Tensor | None]] | None:
        """Return the unscaled gradients, a list for each group, or None after an overflow."""
        if self.overflow:
            return None
        return [
            [None if param.grad is None else param.grad.data for param in group["params"]]
            for group in self.param_groups
        ]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Step the masters and round them into the model. After an overflow, do nothing."""
        self._reconcile()
        if closure is not None:
            result = self._step_with_closure(closure)
        elif self.overflow:
            self.maybe_print(f"Gradient overflow: step skipped, loss scale now {self.loss_scale}.")
            return None
        else:
            result = self.optimizer.step()
        self._master_params_to_model_params()
        return result

    def state_dict(self) -> dict[str, Any]:
        self._reconcile()
        return {
            "loss_scaler": copy.copy(self.loss_scaler),
            **{key: getattr(self, key) for key in _PLAIN_KEYS},
            "optimizer_state_dict": self.optimizer.state_dict(),
            "fp32_from_fp16": [list(group) for group in self.fp32_from_fp16_groups],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore all but the model's own parameters, which `model.load_state_dict` restores."""
        if missing := [key for key in _KEYS if key not in state_dict]:
            raise KeyError(
                f"This is no checkpoint of FP16_Optimizer: it lacks {', '.join(missing)}. "
                "Load a plain optimizer's into that optimizer, before wrapping it."
            )
        saved = list(chain.from_iterable(state_dict["fp32_from_fp16"]))
        self._make_masters()
        masters = self.all_fp32_from_fp16_params
        check_saved(masters, saved)
        scaler = _own_scaler(state_dict["loss_scaler"], state_dict["dynamic_loss_scale"])
        self.optimizer.load_state_dict(state_dict["optimizer_state_dict"])
        self.loss_scaler = scaler
        for key in _PLAIN_KEYS:
            setattr(self, key, state_dict[key])
        load_saved(self._sync, masters, saved)

    def _optimized(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _weights(self) -> list[tuple[Tensor, Tensor]]:
        return list(zip(self.all_fp16_params, self.all_fp32_from_fp16_params))

    def _make_masters(self) -> None:
        """A frozen parameter gets none until it is thawed."""
        owners = {master: param for param, master in self._weights()}
        known = {*owners, *self.all_fp32_from_fp32_params}
        new = [param for param in self._optimized() if param.requires_grad and param not in known]
        if not new and len(self.fp16_groups) == len(self.param_groups):
            return
        self._reconcile()
        masters = {p: new_master(p).requires_grad_() for p in new if p.dtype in _16_BIT}
        swap_in(self.optimizer, masters)
        owners.update((master, param) for param, master in masters.items())
        others = known.union(new).difference(owners)
        groups = [group["params"] for group in self.param_groups]
        self.fp32_from_fp16_groups[:] = [[p for p in each if p in owners] for each in groups]
        self.fp16_groups[:] = [[owners[p] for p in each] for each in self.fp32_from_fp16_groups]
        self.fp32_from_fp32_groups[:] = [[p for p in each if p in others] for each in groups]
        self._reconcile()

    def _master_params_to_model_params(self) -> None:
        self._sync.publish(self._weights())

    def _step_with_closure(self, closure: Callable[[], Any]) -> Any:
        def evaluate() -> Any:
            if not self.first_closure_call_this_step:
                self._master_params_to_model_params()
            self.first_closure_call_this_step = False
            while True:
                tried = self.loss_scale
                loss = closure()
                if not self.overflow:
                    self._reconcile()
                    return loss
                if self.loss_scale >= tried:
                    raise FloatingPointError(
                        f"The closure's gradients are not finite even at loss scale {tried}. "
                        "Check that the loss is finite, and that the closure calls zero_grad()."
                    )
                self.maybe_print(f"Gradient overflow: trying loss scale {self.loss_scale}.")

        try:
            return self.optimizer.step(evaluate)
        finally:
            self.first_closure_call_this_step = True


def _own_scaler(saved: Any, dynamic: bool) -> LossScaler | DynamicLossScaler:
    """Return a copy of a checkpoint's scaler, which may also be one of `apex.amp`."""
    if hasattr(saved, "cur_scale"):
        return copy.copy(saved)
    if not hasattr(saved, "_loss_scale"):
        raise TypeError(f"The checkpoint's loss_scaler must be a loss scaler, not {saved!r}.")
    if not dynamic:
        return LossScaler(saved._loss_scale)
    scaler = DynamicLossScaler(saved._loss_scale, 2.0, getattr(saved, "_scale_seq_len", 2000))
    scaler.cur_iter = saved._unskipped
    return scaler
