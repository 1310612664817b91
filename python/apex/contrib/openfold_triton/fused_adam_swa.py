"""Adam on master weights, which also keeps their 16-bit copies and their running averages."""

from __future__ import annotations

from collections.abc import Iterable
from enum import IntEnum
from functools import partial
from typing import Any

import torch
from torch import Tensor

from apex._multi_tensor.adam import multi_tensor_adam_capturable_master
from apex.optimizers._base import Closure, FusedOptimizer, evaluate
from apex.optimizers._batches import Batch, Group
from apex.optimizers._scalars import scalar
from apex.optimizers._step import Step

_AVERAGED = "n_averaged"


class AdamMathType(IntEnum):
    """ApexAdamW decays the weights. The other two add the decay to the gradient, and are equal."""

    ApexAdam = 0
    ApexAdamW = 1
    PyTorchAdam = 2


class FusedAdamSWA(FusedOptimizer):
    """Updates `params` by the gradients of `compute_params`, and copies them there.

    The first step also copies them to `swa_params`. Later ones move those towards them by
    1 - `swa_decay_rate`.
    """

    _state_keys = ("exp_avg", "exp_avg_sq")
    _counts_steps = True
    _attributes = (*FusedOptimizer._attributes, "compute_param_groups", "swa_param_groups")

    def __init__(
        self,
        params: Iterable[Tensor],
        compute_params: Iterable[Tensor],
        swa_params: Iterable[Tensor],
        swa_decay_rate: float,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_math_mode: AdamMathType = AdamMathType.PyTorchAdam,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
    ) -> None:
        refused = {"amsgrad": amsgrad, "capturable": capturable, "master_weights": master_weights}
        for option in filter(refused.get, refused):
            raise NotImplementedError(f"FusedAdamSWA does not implement {option}. Leave it out.")
        if not 0 <= swa_decay_rate <= 1:
            raise ValueError(f"swa_decay_rate is {swa_decay_rate}. Pass a number from 0 to 1.")
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "adam_w_mode": AdamMathType(adam_math_mode) is AdamMathType.ApexAdamW,
            "swa_decay_rate": swa_decay_rate,
        }
        super().__init__(params, defaults, set_grad_none)
        copies, averages = list(compute_params), list(swa_params)
        _check_lists(self.param_groups[0]["params"], copies, averages)
        self.compute_param_groups: list[Group] = [{"params": copies}]
        self.swa_param_groups: list[Group] = [{"params": averages, _AVERAGED: 0}]

    @classmethod
    def from_optim(
        cls,
        adam_optimizer: torch.optim.Optimizer,
        fp32_params: Iterable[Tensor],
        bf16_params: Iterable[Tensor],
        swa_params: Iterable[Tensor],
        swa_decay_rate: float,
    ) -> FusedAdamSWA:
        """Continue from the settings, moments and counts of a torch.optim.Adam or AdamW."""
        if len(adam_optimizer.param_groups) != 1:
            raise _too_many_groups()
        is_decoupled = isinstance(adam_optimizer, torch.optim.AdamW)
        mode = AdamMathType.ApexAdamW if is_decoupled else AdamMathType.PyTorchAdam
        params = list(fp32_params)
        optimizer = cls(params, bf16_params, swa_params, swa_decay_rate, adam_math_mode=mode)
        checkpoint = adam_optimizer.state_dict()
        (saved,) = checkpoint["param_groups"]
        numbers = dict(zip(adam_optimizer.param_groups[0]["params"], saved["params"]))
        if numbers.keys() == set(params):
            saved["params"] = [numbers[param] for param in params]
        optimizer.load_state_dict(checkpoint)
        return optimizer

    def add_param_group(self, param_group: Group) -> None:
        if self.param_groups:
            raise _too_many_groups()
        super().add_param_group(param_group)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Reset the gradients of `compute_params` too."""
        super().zero_grad(set_to_none)
        for copy in self.compute_param_groups[0]["params"]:
            if self.set_grad_none if set_to_none is None else set_to_none:
                copy.grad = None
            elif copy.grad is not None:
                copy.grad = copy.grad.detach().zero_()

    @torch.no_grad()
    def step(self, closure: Closure = None, grad_clip_scale: float | Tensor | None = None) -> Any:
        """Multiply the gradients by `grad_clip_scale`, take a step, and return the closure's loss.

        A parameter without a gradient stays as it is, and its average still moves.
        """
        loss = evaluate(closure)
        self._run(partial(self._step_all, 1.0 if grad_clip_scale is None else grad_clip_scale))
        return loss

    def _step_all(self, factor: float | Tensor) -> None:
        (group,), (averaged,) = self.param_groups, self.swa_param_groups
        params, copies = group["params"], self.compute_param_groups[0]["params"]
        batches = self._batches(group, [[copy.grad for copy in copies], params, copies])
        self._step([(group, batches)], Step(self), partial(self._scaled_update, factor))
        if averaged[_AVERAGED]:
            torch._foreach_lerp_(averaged["params"], params, 1 - group["swa_decay_rate"])
        else:
            torch._foreach_copy_(averaged["params"], params)
        averaged[_AVERAGED] += 1

    def _scaled_update(
        self, factor: float | Tensor, step: Step, group: Group, batch: Batch, count: int
    ) -> None:
        (grads, params, first, second, copies), device = batch.lists, batch.device
        self._apply(
            multi_tensor_adam_capturable_master,
            [grads, copies, first, second, params],
            *(scalar(group["lr"], device), *group["betas"], group["eps"]),
            *(scalar(count, device, torch.int32), group["adam_w_mode"], group["bias_correction"]),
            *(group["weight_decay"], scalar(factor, device)),
        )

    def _add_to_checkpoint(self, states: dict[Any, Any], saved: Group, group: Group) -> None:
        super()._add_to_checkpoint(states, saved, group)
        # Without it, the first step after a load would overwrite the averages.
        saved[_AVERAGED] = self.swa_param_groups[0][_AVERAGED]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if _AVERAGED in self.param_groups[0]:
            self.swa_param_groups[0][_AVERAGED] = self.param_groups[0].pop(_AVERAGED)


def _too_many_groups() -> RuntimeError:
    return RuntimeError("FusedAdamSWA takes one group of parameters. Make one optimizer for each.")


def _check_lists(params: list[Tensor], copies: list[Tensor], averages: list[Tensor]) -> None:
    if not len(params) == len(copies) == len(averages) > 0:
        raise ValueError(
            f"params, compute_params and swa_params hold {len(params)}, {len(copies)} and "
            f"{len(averages)} tensors. Pass the same model's parameters in each."
        )
    for index, tensors in enumerate(zip(params, copies, averages)):
        if len({(t.shape, t.device) for t in tensors}) > 1 or tensors[0].dtype != tensors[2].dtype:
            found = ", ".join(f"{t.dtype} {list(t.shape)} on {t.device}" for t in tensors)
            raise ValueError(
                f"Entry {index} of params, compute_params and swa_params is {found}. Give all "
                "three one shape and device, and the first and last one dtype."
            )
