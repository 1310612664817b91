from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from apex._multi_tensor import lamb, scaling
from apex.optimizers._base import Closure, FusedOptimizer, evaluate, refuse_amsgrad
from apex.optimizers._layerwise import moment_settings, total_norm


class FusedLAMB(FusedOptimizer):
    """Adam's direction, scaled for each tensor by its norm over the direction's.

    The gradients of all groups are first clipped together to `max_grad_norm`, unless that is 0. A
    group without weight decay takes the plain learning rate, unless `use_nvlamb`. As in Apex, a
    step overwrites each gradient with its direction.
    """

    _is_layerwise = True
    _state_keys = ("exp_avg", "exp_avg_sq")
    _attributes = (*FusedOptimizer._attributes, "adam_w_mode", "use_nvlamb")

    multi_tensor_l2norm = staticmethod(scaling.multi_tensor_l2norm)
    multi_tensor_lamb = staticmethod(lamb.multi_tensor_lamb)

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float = 1.0,
        use_nvlamb: bool = False,
    ) -> None:
        refuse_amsgrad(amsgrad, "FusedLAMB")
        self.adam_w_mode = int(bool(adam_w_mode))
        self.use_nvlamb = use_nvlamb
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "grad_averaging": grad_averaging,
            "max_grad_norm": max_grad_norm,
        }
        super().__init__(params, defaults, set_grad_none)

    @torch.no_grad()
    def step(self, closure: Closure = None) -> Any:
        """Update the parameters that have a gradient, and return the closure's loss."""
        loss = evaluate(closure)
        work = self._gather()
        every = [batch for _, batches in work for batch in batches]
        norms = [
            self._apply(self.multi_tensor_l2norm, batch.lists[:1], False)[0] for batch in every
        ]
        totals = {device: total_norm(norms, device) for device in {batch.device for batch in every}}
        for group, batches in work:
            step = group.get("step", 0) + 1
            settings = group["lr"], *moment_settings(group, step), self.adam_w_mode
            for batch in batches:
                clipping = totals[batch.device], self.defaults["max_grad_norm"]
                self._apply(
                    self.multi_tensor_lamb, batch.lists, *settings, *clipping, self.use_nvlamb
                )
            group["step"] = step
        return loss
