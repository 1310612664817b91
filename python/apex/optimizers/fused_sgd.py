from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import required

from apex._multi_tensor import one_state
from apex.optimizers._base import FusedOptimizer
from apex.optimizers._batches import Batch, Group
from apex.optimizers._settings import switch
from apex.optimizers._step import Step


class _MomentumOptimizer(FusedOptimizer):
    """What FusedSGD and FusedLARS share."""

    _state_keys = ("momentum_buffer",)
    _attributes = (*FusedOptimizer._attributes, "materialize_master_grads")

    wd_after_momentum = switch("wd_after_momentum")

    def __init__(
        self,
        params: Iterable[Any],
        defaults: Group,
        wd_after_momentum: bool,
        materialize_master_grads: bool,
        set_grad_none: bool,
    ) -> None:
        self.materialize_master_grads = materialize_master_grads
        super().__init__(
            params, {**defaults, "wd_after_momentum": wd_after_momentum}, set_grad_none
        )

    def _state_dtype(self, param: Tensor) -> torch.dtype:
        return param.dtype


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

    def _update(
        self, step: Step, group: Group, batch: Batch, count: None, scale: Any = 1.0
    ) -> None:
        settings = [group[k] for k in ("weight_decay", "momentum", "dampening", "lr", "nesterov")]
        options = batch.is_fresh, group["wd_after_momentum"], scale
        self._apply(self.multi_tensor_sgd, batch.lists, *settings, *options)
