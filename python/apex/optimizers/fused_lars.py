from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.optim.optimizer import required

from apex._multi_tensor import one_state, scaling
from apex.multi_tensor_apply import multi_tensor_applier
from apex.optimizers._base import new_flag
from apex.optimizers._batches import Batch, Group
from apex.optimizers._step import Step, WholeNorms
from apex.optimizers.fused_sgd import _MomentumOptimizer


class FusedLARS(_MomentumOptimizer):
    """SGD with momentum, whose rate for each tensor follows its norm over its gradient's.

    A group with `is_skipped` takes the plain learning rate. The other settings are FusedSGD's.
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

    def _survey(self, step: Step, batches: list[Batch]) -> None:
        if batches and batches[0].spreads is not None:
            step.whole_norms[2] = WholeNorms(batches, lists=2)

    def _norms(self, step: Step, batch: Batch) -> list[Tensor]:
        if batch.spreads is not None:
            return list(step.whole_norms[2].of(batch).float())
        # A norm that is not finite must not set the flag that would skip all later steps.
        flag = new_flag(batch.device)
        return [
            multi_tensor_applier(self.multi_tensor_l2norm, flag, [tensors], True)[1]
            for tensors in batch.lists[:2]
        ]

    def _update(self, step: Step, group: Group, batch: Batch, count: None) -> None:
        norms = self._norms(step, batch)
        rate = [group[name] for name in ("lr", "trust_coefficient", "eps", "weight_decay")]
        momentum = group["momentum"], group["dampening"], group["nesterov"], batch.is_fresh
        options = group["wd_after_momentum"], 1.0, group["is_skipped"]
        self._apply(self.multi_tensor_lars, batch.lists, *norms, *rate, *momentum, *options)
