from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch.optim.optimizer import required

from apex import optimizers
from apex._multi_tensor._arguments import Number
from apex.contrib.optimizers._explicit import ExplicitOptimizer, PerParameter, check_scale
from apex.optimizers._base import Closure, evaluate
from apex.optimizers._step import Step


class FusedSGD(optimizers.FusedSGD, ExplicitOptimizer):
    """`apex.optimizers.FusedSGD` with the step that `FP16_Optimizer` calls."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = required,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
    ) -> None:
        super().__init__(
            *(params, lr, momentum, dampening, weight_decay, nesterov),
            *(wd_after_momentum, materialize_master_grads),
            set_grad_none=True,
        )

    @torch.no_grad()
    def step(
        self,
        closure: Closure = None,
        grads: PerParameter = None,
        output_params: PerParameter = None,
        scale: Number = 1.0,
        grad_norms: Any = None,
    ) -> Any:
        """Step on the gradients divided by `scale`, and return the closure's loss.

        `grads` take the place of `.grad`, and `output_params` receive the new parameters.
        Nothing is clipped, so `grad_norms` has no effect.
        """
        check_scale(scale)
        loss = evaluate(closure)
        factor = 1 / (scale.float() if isinstance(scale, torch.Tensor) else scale)
        update = partial(self._update, scale=factor)
        self._run(lambda: self._step(self._gather_given(grads, output_params), Step(self), update))
        return loss
