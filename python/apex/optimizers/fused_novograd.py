from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from apex._multi_tensor import one_state
from apex._multi_tensor.dispatch import advance
from apex._ops import operator
from apex.optimizers._base import FusedOptimizer, new_flag
from apex.optimizers._batches import Batch, Group, State
from apex.optimizers._settings import moment_settings, refuse_amsgrad, switch
from apex.optimizers._step import Step, WholeNorms

_NORM = "running_norm"
_novograd = operator("novograd")


class FusedNovoGrad(FusedOptimizer):
    """Adam with one running gradient norm for each tensor in place of the second moment.

    `norm_type` is 2, or 0 for the largest magnitude.
    """

    _counts_steps = _is_layerwise = True
    _state_keys = ("exp_avg",)

    moment_mode = switch("reg_inside_moment", inverted=True)
    multi_tensor_novograd = staticmethod(one_state.multi_tensor_novograd)

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        reg_inside_moment: bool = False,
        grad_averaging: bool = True,
        norm_type: int = 2,
        init_zero: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        refuse_amsgrad(amsgrad, "FusedNovoGrad")
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "grad_averaging": grad_averaging,
            "norm_type": norm_type,
            "init_zero": init_zero,
            "reg_inside_moment": reg_inside_moment,
        }
        super().__init__(params, defaults, set_grad_none)

    def _survey(self, step: Step, batches: list[Batch]) -> None:
        for group in self.param_groups:
            if group["norm_type"] not in (0, 2):
                raise RuntimeError(
                    f"norm_type is {group['norm_type']}. Use 2 for the L2 norm, or 0 for the "
                    "largest magnitude."
                )
        if batches and batches[0].spreads is not None:
            for order in sorted({_order(group) for group in self.param_groups}):
                step.whole_norms[order] = WholeNorms(batches, order=order)

    def _update(self, step: Step, group: Group, batch: Batch, count: int) -> None:
        if batch.spreads is not None:
            self._update_shards(group, batch, count, step.whole_norms[_order(group)].of(batch)[0])
            return
        for index, state in enumerate(batch.states):
            if _NORM not in state:
                state[_NORM] = _first_norm(batch.lists[0][index], group)
        options = not group["reg_inside_moment"], group["norm_type"]
        settings = group["lr"], *moment_settings(group, count), *options

        def update(norms: Tensor) -> None:
            self._apply(self.multi_tensor_novograd, batch.lists, norms, *settings)

        self._packs.apply(batch.params, batch.states, _NORM, torch.float32, update)

    def _update_shards(self, group: Group, batch: Batch, count: int, norms: Tensor) -> None:
        for index, state in enumerate(batch.states):
            if _NORM not in state:
                state[_NORM] = 0.0 if group["init_zero"] else norms[index]
        beta1, beta2 = map(float, group["betas"])

        def update(running: Tensor) -> None:
            advance(running, norms, beta2, _order(group))
            _novograd(
                *(new_flag(batch.device), *batch.lists, running, float(group["lr"]), beta1, beta2),
                *(float(group["eps"]), count, bool(group["bias_correction"])),
                *(float(group["weight_decay"]), bool(group["grad_averaging"])),
                *(int(not group["reg_inside_moment"]), int(group["norm_type"]), False),
            )

        self._packs.apply(batch.params, batch.states, _NORM, torch.float32, update)

    def _fit_group(self, group: Group, states: list[State], params: list[Tensor]) -> None:
        super()._fit_group(group, states, params)
        # Apex and release 0.1 keep two vectors in the group, the first for 16-bit parameters.
        if (vectors := group.pop("exp_avg_sq", None)) is None:
            return
        present = [state for state in states if "exp_avg" in state]
        members = [
            [state for state in present if (state["exp_avg"].dtype.itemsize == 2) == is_narrow]
            for is_narrow in (True, False)
        ]
        found, needed = list(map(len, vectors)), list(map(len, members))
        if found != needed:
            raise ValueError(
                f"A group's exp_avg_sq must hold {needed} norms for its 16-bit and other "
                f"parameters with state, but holds {found}. Use state and groups from one "
                "FusedNovoGrad."
            )
        for each, vector in zip(members, vectors):
            for state, norm in zip(each, vector):
                state[_NORM] = norm

    def _take_state(self, group: Group, param: Tensor, saved: State) -> State:
        taken = super()._take_state(group, param, saved)
        if _NORM in saved:
            taken[_NORM] = saved.pop(_NORM).to(param.device, torch.float32, copy=True)
        return taken


def _order(group: Group) -> float:
    return group["norm_type"] or math.inf


def _first_norm(grad: Tensor, group: Group) -> Tensor:
    if group["init_zero"] or grad.numel() == 0:
        return grad.new_zeros(())
    dtype = torch.promote_types(grad.dtype, torch.float32)
    return torch.linalg.vector_norm(grad.detach(), _order(group), dtype=dtype)
