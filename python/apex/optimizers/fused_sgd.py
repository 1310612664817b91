from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.optim.optimizer import required

from apex._multi_tensor import one_state
from apex.optimizers._base import Closure, FusedOptimizer, Group, evaluate


class _MomentumOptimizer(FusedOptimizer):
    """What FusedSGD and FusedLARS share."""

    _state_keys = ("momentum_buffer",)
    _attributes = (*FusedOptimizer._attributes, "wd_after_momentum", "materialize_master_grads")

    def __init__(
        self,
        params: Iterable[Any],
        defaults: Group,
        wd_after_momentum: bool,
        materialize_master_grads: bool,
        set_grad_none: bool,
    ) -> None:
        if defaults["nesterov"] and (defaults["momentum"] == 0 or defaults["dampening"] != 0):
            raise ValueError("nesterov=True needs a momentum above 0, and a dampening of 0.")
        self.wd_after_momentum = wd_after_momentum
        self.materialize_master_grads = materialize_master_grads
        super().__init__(params, defaults, set_grad_none)


class FusedSGD(_MomentumOptimizer):
    """SGD with momentum, as in torch.optim, in a few kernel launches for all parameters.

    `wd_after_momentum` keeps the weight decay out of the momentum. `materialize_master_grads` has
    no effect: apex.amp always gives its master weights gradients.
    """

    multi_tensor_sgd = staticmethod(one_state.multi_tensor_sgd)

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
        set_grad_none: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
        }
        super().__init__(
            params, defaults, wd_after_momentum, materialize_master_grads, set_grad_none
        )

    @torch.no_grad()
    def step(self, closure: Closure = None) -> Any:
        """Update the parameters that have a gradient, and return the closure's loss."""
        loss = evaluate(closure)
        for group, batches in self._gather():
            settings = [
                group[key] for key in ("weight_decay", "momentum", "dampening", "lr", "nesterov")
            ]
            for lists, is_fresh, _ in batches:
                self._apply(
                    self.multi_tensor_sgd, lists, *settings, is_fresh, self.wd_after_momentum, 1.0
                )
        return loss
