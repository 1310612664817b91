from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from apex._multi_tensor import lamb, scaling
from apex.multi_tensor_apply import multi_tensor_applier
from apex.optimizers._base import Closure, Group, State, evaluate, new_flag, refuse_amsgrad
from apex.optimizers._batches import Batch
from apex.optimizers._layerwise import moment_settings, total_norm
from apex.optimizers._mixed_precision import MixedPrecisionOptimizer, move_settings
from apex.optimizers._scaling import LossScaling


class FusedMixedPrecisionLamb(MixedPrecisionOptimizer):
    """`FusedLAMB` with `lr` and `step` on the device, for CUDA graphs and GradScaler.

    Parameters of `reduced_precision_dtype` get fp32 master weights and moments. A step whose
    gradients have no finite norm is skipped, and not counted.
    """

    _is_layerwise = True
    _state_keys = ("exp_avg", "exp_avg_sq")
    _attributes = (
        *MixedPrecisionOptimizer._attributes,
        "adam_w_mode",
        "use_nvlamb",
        "reduced_precision_dtype",
    )

    multi_tensor_l2norm = staticmethod(scaling.multi_tensor_l2norm_mp)
    multi_tensor_lamb = staticmethod(lamb.multi_tensor_lamb_mp)

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-3,
        step: int = 0,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        max_grad_norm: float = 1.0,
        use_nvlamb: bool = False,
        reduced_precision_dtype: torch.dtype | None = None,
    ) -> None:
        refuse_amsgrad(amsgrad, "FusedMixedPrecisionLamb")
        self.adam_w_mode = int(bool(adam_w_mode))
        self.use_nvlamb = use_nvlamb
        self.reduced_precision_dtype = reduced_precision_dtype
        self.master_weights = reduced_precision_dtype is not None
        self.param_groups_master = []
        self._step_supports_amp_scaling = True
        defaults = {
            "lr": lr,
            "step": step,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "grad_averaging": grad_averaging,
            "max_grad_norm": max_grad_norm,
        }
        super().__init__(params, defaults, set_grad_none=True)

    @property
    def param_groups_full_precision(self) -> list[Group]:
        return self.param_groups_master

    @torch.no_grad()
    def step(self, closure: Closure = None, grad_scaler: Any = None) -> Any:
        """Update the parameters that have a gradient, and return the closure's loss."""
        loss = evaluate(closure)
        work = self._gather()
        every = [batch for _, batches in work for batch in batches]
        if not every:
            return loss
        norms = [
            multi_tensor_applier(
                self.multi_tensor_l2norm, new_flag(batch.device), batch.lists[:1], False
            )[0]
            for batch in every
        ]
        loss_scaling, device = LossScaling(self, grad_scaler), every[0].device
        norm, scale = total_norm(norms, device), loss_scaling.scale(device)
        skip = loss_scaling.skip(device) | norm.isfinite().logical_not()
        shared = skip, norm, scale * self.defaults["max_grad_norm"], scale.reciprocal()
        for group, batches in work:
            move_settings(group, group["params"])
            next_step = group["step"] + 1 - skip.to(group["step"].device)
            for batch in batches:
                self._step_batch(
                    group, batch, *(t.to(batch.device) for t in (group["lr"], next_step, *shared))
                )
            group["step"].copy_(next_step)
        return loss

    def _step_batch(
        self,
        group: Group,
        batch: Batch,
        lr: Tensor,
        step: Tensor,
        skip: Tensor,
        norm: Tensor,
        limit: Tensor,
        inv_scale: Tensor,
    ) -> None:
        g, p, m, v, *masters = batch.lists
        lists = [g, masters[0], m, v, p] if batch.kind else [g, p, m, v]
        settings = lr, *moment_settings(group, step), self.adam_w_mode, norm, limit, self.use_nvlamb
        multi_tensor_applier(self.multi_tensor_lamb, skip, lists, *settings, skip, inv_scale)

    def _needs_master(self, param: Tensor) -> bool:
        return param.dtype == self.reduced_precision_dtype

    def _state_dtype(self, param: Tensor) -> torch.dtype:
        return torch.float32 if self._needs_master(param) else param.dtype

    def _kinds(self, params: list[Tensor], states: list[State]) -> list[bool]:
        return [self._needs_master(param) for param in params]
