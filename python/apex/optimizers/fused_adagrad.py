from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from apex._multi_tensor import one_state
from apex.optimizers._base import FusedOptimizer
from apex.optimizers._batches import Batch, Group
from apex.optimizers._settings import switch
from apex.optimizers._step import Step


class FusedAdagrad(FusedOptimizer):
    """Adagrad. With `adagrad_w_mode` the weight decay joins the update, not the gradient."""

    _state_keys = ("sum",)

    adagrad_w_mode = switch("adagrad_w_mode")
    multi_tensor_adagrad = staticmethod(one_state.multi_tensor_adagrad)

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
        adagrad_w_mode: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "eps": eps,
            "weight_decay": weight_decay,
            "adagrad_w_mode": adagrad_w_mode,
        }
        super().__init__(params, defaults, set_grad_none)

    def _update(self, step: Step, group: Group, batch: Batch, count: None) -> None:
        settings = group["lr"], group["eps"], bool(group["adagrad_w_mode"]), group["weight_decay"]
        self._apply(self.multi_tensor_adagrad, batch.lists, *settings)
