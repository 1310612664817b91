from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.optim.optimizer import required

from apex._multi_tensor import one_state, scaling
from apex.multi_tensor_apply import multi_tensor_applier
from apex.optimizers._base import Closure, evaluate, new_flag
from apex.optimizers.fused_sgd import _MomentumOptimizer


class FusedLARS(_MomentumOptimizer):
    """SGD with momentum, whose rate for each tensor follows its norm over its gradient's.

    A group with `is_skipped` takes the plain learning rate. As in Apex, `dampening`,
    `wd_after_momentum` and `materialize_master_grads` have no effect.
    """

    _is_layerwise = True

    multi_tensor_l2norm = staticmethod(scaling.multi_tensor_l2norm)
    multi_tensor_lars = staticmethod(one_state.multi_tensor_lars)

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = required,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        trust_coefficient: float = 0.001,
        eps: float = 0.0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "trust_coefficient": trust_coefficient,
            "eps": eps,
            "is_skipped": False,
        }
        super().__init__(
            params, defaults, wd_after_momentum, materialize_master_grads, set_grad_none
        )

    @torch.no_grad()
    def step(self, closure: Closure = None) -> Any:
        """Update the parameters that have a gradient, and return the closure's loss."""
        loss = evaluate(closure)
        names = (
            "lr",
            "trust_coefficient",
            "eps",
            "weight_decay",
            "momentum",
            "dampening",
            "nesterov",
        )
        for group, batches in self._gather():
            for batch in batches:
                # A norm that is not finite must not set the flag that would skip all later steps.
                flag = new_flag(batch.device)
                self._apply(
                    self.multi_tensor_lars,
                    batch.lists,
                    *(
                        multi_tensor_applier(self.multi_tensor_l2norm, flag, [tensors], True)[1]
                        for tensors in batch.lists[:2]
                    ),
                    *(group[name] for name in names),
                    *(batch.is_fresh, self.wd_after_momentum, 1.0, group["is_skipped"]),
                )
        return loss
