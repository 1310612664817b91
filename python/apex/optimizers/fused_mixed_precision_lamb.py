from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from apex._multi_tensor import lamb, scaling
from apex.optimizers._base import Closure, evaluate
from apex.optimizers._batches import Batch, Group
from apex.optimizers._lamb import Lamb
from apex.optimizers._mixed_precision import MixedPrecisionOptimizer
from apex.optimizers._settings import refuse_amsgrad
from apex.optimizers._step import Step


class FusedMixedPrecisionLamb(Lamb, MixedPrecisionOptimizer):
    """`FusedLAMB` with `lr` and the counts on the device, for CUDA graphs and GradScaler.

    Parameters of `reduced_precision_dtype` get fp32 master weights. A step whose gradients have no
    finite norm is skipped, and not counted.
    """

    _attributes = (
        *MixedPrecisionOptimizer._attributes,
        "_default_limit",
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
        self._default_limit = max_grad_norm
        self.reduced_precision_dtype = reduced_precision_dtype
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
            "adam_w_mode": adam_w_mode,
            "use_nvlamb": use_nvlamb,
        }
        super().__init__(params, defaults, set_grad_none=True)

    @property
    def param_groups_full_precision(self) -> list[Group]:
        return self.param_groups_master

    @torch.no_grad()
    def step(self, closure: Closure = None, grad_scaler: Any = None) -> Any:
        """Update the parameters that have a gradient, and return the closure's loss."""
        loss = evaluate(closure)
        self._run(lambda: self._step(self._gather(), Step(self, grad_scaler), self._update))
        return loss

    def _survey(self, step: Step, batches: list[Batch]) -> None:
        super()._survey(step, batches)
        if step.norm is not None:
            step.overflows.append(step.norm * 0)  # NaN unless it is finite
            step.norm = step.norm * step.inv_scale(step.norm.device)

    def _is_on_device(self) -> bool:
        return True

    def _has_masters(self) -> bool:
        return self.reduced_precision_dtype is not None

    def _needs_master(self, param: Tensor) -> bool:
        return param.dtype == self.reduced_precision_dtype
