from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from apex._multi_tensor import adam
from apex._ops import operator
from apex.optimizers._base import Closure, evaluate
from apex.optimizers._batches import Batch, Group
from apex.optimizers._lean import LeanAdam, is_lean, lean_defaults
from apex.optimizers._scalars import scalar
from apex.optimizers._settings import refuse_amsgrad, switch
from apex.optimizers._step import Step

_adam_step = operator("adam_step")


def adam_step(
    group: Group, lists: list[list[Tensor]], counts: Tensor, skip: Tensor, inv_scale: Tensor
) -> None:
    """The step whose counts, one for each parameter, are on the device."""
    beta1, beta2 = group["betas"]
    _adam_step(
        *(skip, *lists[:4], lists[4] if len(lists) > 4 else [], scalar(group["lr"], skip.device)),
        *(float(beta1), float(beta2), float(group["eps"]), counts, bool(group["adam_w_mode"])),
        *(bool(group["bias_correction"]), float(group["weight_decay"]), inv_scale),
    )


class FusedAdam(LeanAdam):
    """Adam, or with `adam_w_mode` AdamW, in a few kernel launches for all parameters.

    `capturable` keeps `lr` and the counts on the device, so that a CUDA graph can hold the step and
    GradScaler need not wait for it. `master_weights` then adds an fp32 copy of each parameter to
    accumulate in.

    The moments are at least fp32, unless `exp_avg_dtype` or `exp_avg_sq_dtype` is torch.bfloat16.
    Such a moment is rounded stochastically, and with `stochastic_rounding` so is a 16-bit
    parameter. `store_param_remainders` instead keeps the 16 bits that a bf16 parameter lacks of
    fp32. All replicas of a parameter need the same `rounding_seed`.

    `clip_grad_norm` steps as if the gradients of all groups had been clipped to that joint norm,
    without writing them. The attribute `grad_norm` then has the norm that they had.
    """

    _attributes = (*LeanAdam._attributes, "capturable", "master_weights")

    adam_w_mode = switch("adam_w_mode")
    multi_tensor_adam = staticmethod(adam.multi_tensor_adam)
    multi_tensor_adam_capturable = staticmethod(adam.multi_tensor_adam_capturable)
    multi_tensor_adam_capturable_master = staticmethod(adam.multi_tensor_adam_capturable_master)

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        *,
        exp_avg_dtype: torch.dtype = torch.float32,
        exp_avg_sq_dtype: torch.dtype = torch.float32,
        store_param_remainders: bool = False,
        stochastic_rounding: bool = False,
        rounding_seed: int = 0,
        clip_grad_norm: float | None = None,
    ) -> None:
        refuse_amsgrad(amsgrad, "FusedAdam")
        if master_weights and not capturable:
            raise RuntimeError("master_weights=True works only together with capturable=True.")
        self.capturable = capturable
        self.master_weights = master_weights
        self._step_supports_amp_scaling = capturable
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "adam_w_mode": adam_w_mode,
            **lean_defaults(
                *(exp_avg_dtype, exp_avg_sq_dtype),
                *(store_param_remainders, stochastic_rounding, rounding_seed, clip_grad_norm),
            ),
        }
        super().__init__(params, defaults, set_grad_none)

    @torch.no_grad()
    def step(
        self,
        closure: Closure = None,
        grads: None = None,
        output_params: None = None,
        scale: None = None,
        grad_norms: None = None,
        grad_scaler: Any = None,
    ) -> Any:
        """Update the parameters that have a gradient, and return the closure's loss."""
        if any(old is not None for old in (grads, output_params, scale, grad_norms)):
            raise RuntimeError(
                "FusedAdam.step() does not take grads, output_params, scale or grad_norms. "
                "Leave the gradients in .grad, and scale the loss with torch.amp.GradScaler."
            )
        loss = evaluate(closure)
        scaler = grad_scaler if self.capturable else None
        self._run(lambda: self._step(self._gather(), Step(self, scaler), self._update))
        return loss

    def _update(self, step: Step, group: Group, batch: Batch, count: Any) -> None:
        if is_lean(group):
            if batch.params[0].dtype is not torch.float64:
                self._update_lean(step, group, batch, count)
                return
            batch = self._clipped(step, group, batch)
        if isinstance(count, Tensor):
            device = batch.device
            adam_step(group, batch.lists, count, step.skip(device), step.inv_scale(device))
            return
        settings = group["lr"], *group["betas"], group["eps"], count, bool(group["adam_w_mode"])
        options = group["bias_correction"], group["weight_decay"]
        self._apply(self.multi_tensor_adam, batch.lists, *settings, *options)

    def _is_on_device(self) -> bool:
        return self.capturable or self.master_weights

    def _has_masters(self) -> bool:
        return self.master_weights
