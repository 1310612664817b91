from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from apex._multi_tensor import one_state
from apex.optimizers._base import Closure, FusedOptimizer, Group, State, evaluate, refuse_amsgrad
from apex.optimizers._batches import Batch
from apex.optimizers._layerwise import moment_settings

# Which of the two vectors of norms each parameter is in, in the group's order.
_Places = dict[Tensor, int]


class FusedNovoGrad(FusedOptimizer):
    """Adam with one running gradient norm for each tensor in place of the second moment.

    `norm_type` is 2, or 0 for the largest magnitude. A group's `exp_avg_sq` holds the norms of the
    parameters that have state, in two vectors: those of 16 bits, then the others.
    """

    _is_layerwise = True
    _state_keys = ("exp_avg",)
    _attributes = (*FusedOptimizer._attributes, "moment_mode")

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
        self.moment_mode = 0 if reg_inside_moment else 1
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "grad_averaging": grad_averaging,
            "norm_type": norm_type,
            "init_zero": init_zero,
        }
        super().__init__(params, defaults, set_grad_none)

    @torch.no_grad()
    def step(self, closure: Closure = None) -> Any:
        """Update the parameters that have a gradient, and return the closure's loss."""
        loss = evaluate(closure)
        for group in self.param_groups:
            if group["norm_type"] not in (0, 2):
                raise RuntimeError(
                    f"norm_type is {group['norm_type']}. Use 2 for the L2 norm, or 0 for the "
                    "largest magnitude."
                )
        for group, batches in self._gather():
            if fresh := {p for batch in batches if batch.is_fresh for p in batch.lists[1]}:
                self._start_norms(group, fresh)
            step = group.get("step", 0) + 1
            for batch in batches:
                self._step_batch(group, batch, step)
            group["step"] = step
        return loss

    def _step_batch(self, group: Group, batch: Batch, step: int) -> None:
        settings = group["lr"], *moment_settings(group, step), self.moment_mode, group["norm_type"]
        vector, params = group["exp_avg_sq"][batch.kind], batch.lists[1]
        if len(vector) == len(params) and vector.device == batch.device:
            self._apply(self.multi_tensor_novograd, batch.lists, vector, *settings)
            return
        by_param = _unpacked(group["exp_avg_sq"], self._places(group))
        entries = [by_param[param] for param in params]
        norms = torch.stack(entries).to(batch.device)
        self._apply(self.multi_tensor_novograd, batch.lists, norms, *settings)
        torch._foreach_copy_(entries, norms.to(vector.device).unbind())

    def _kinds(self, params: list[Tensor], states: list[State]) -> list[int]:
        return [_place_of(state["exp_avg"]) for state in states]

    def _places(self, group: Group) -> _Places:
        return _places(group["params"], [self.state.get(p, {}) for p in group["params"]])

    def _start_norms(self, group: Group, fresh: set[Tensor]) -> None:
        places = self._places(group)
        older = {param: place for param, place in places.items() if param not in fresh}
        norms = _unpacked(group.get("exp_avg_sq"), older)
        norms.update((param, _first_norm(param.grad, group)) for param in fresh)
        group["exp_avg_sq"] = _packed(norms, places, group["params"][0].device)

    def _adapt_group(self, group: Group, states: list[State], params: list[Tensor]) -> None:
        super()._adapt_group(group, states, params)
        # The parameters may now have other dtypes, and be on another device.
        if norms := _unpacked(group.get("exp_avg_sq"), _places(params, states)):
            places = {param: _place_of(param) for param in params if param in norms}
            group["exp_avg_sq"] = _packed(norms, places, params[0].device)


def _place_of(tensor: Tensor) -> int:
    return 0 if tensor.dtype.itemsize == 2 else 1


def _places(params: list[Tensor], states: list[State]) -> _Places:
    return {
        p: _place_of(state["exp_avg"]) for p, state in zip(params, states) if "exp_avg" in state
    }


def _first_norm(grad: Tensor, group: Group) -> Tensor:
    if group["init_zero"] or grad.numel() == 0:
        return grad.new_zeros(())
    dtype = torch.promote_types(grad.dtype, torch.float32)
    return torch.linalg.vector_norm(grad.detach(), group["norm_type"] or math.inf, dtype=dtype)


def _unpacked(vectors: list[Tensor] | None, places: _Places) -> dict[Tensor, Tensor]:
    """Return each parameter's entry, as a view."""
    if not places:
        return {}
    members = [[param for param, own in places.items() if own == place] for place in (0, 1)]
    found, needed = [len(vector) for vector in vectors or ()], [len(each) for each in members]
    if not vectors or found != needed:
        raise ValueError(
            f"A group's exp_avg_sq must hold {needed} norms for its 16-bit and other parameters "
            f"with state, but holds {found}. Use state and groups from one FusedNovoGrad."
        )
    return {p: norm for each, vector in zip(members, vectors) for p, norm in zip(each, vector)}


def _packed(norms: dict[Tensor, Tensor], places: _Places, device: torch.device) -> list[Tensor]:
    vectors = []
    for place in (0, 1):
        entries = [norms[p].to(device, torch.float32) for p, own in places.items() if own == place]
        vectors.append(
            torch.stack(entries) if entries else torch.empty(0, dtype=torch.float32, device=device)
        )
    return vectors
