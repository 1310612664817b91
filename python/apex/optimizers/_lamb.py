"""What the LAMB optimizers share."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from apex._ops import operator
from apex._ops.lamb import BOTH_PASSES, FIRST_PASS, SECOND_PASS
from apex.optimizers._base import FusedOptimizer
from apex.optimizers._batches import Batch, Group
from apex.optimizers._clipping import gradient_norm
from apex.optimizers._scalars import scalar
from apex.optimizers._settings import switch
from apex.optimizers._step import Step

_lamb_step = operator("lamb_step")


def lamb_step(
    group: Group,
    lists: Sequence[Sequence[Tensor]],
    count: int | Tensor,
    norm: Tensor,
    norms: Tensor,
    skip: Tensor | None = None,
    inv_scale: Tensor | None = None,
    passes: int = BOTH_PASSES,
) -> None:
    """`norm` is of all unscaled gradients. `norms` takes the parameters', then the updates'."""
    lr, (beta1, beta2), on_device = group["lr"], group["betas"], isinstance(count, Tensor)
    _lamb_step(
        *(skip, *lists[:4], lists[4] if len(lists) > 4 else [], norms),
        *((0.0, scalar(lr, norms.device)) if on_device else (float(lr), None)),
        *((1, count) if on_device else (count, None)),
        *(float(beta1), float(beta2), float(group["eps"]), bool(group["bias_correction"])),
        *(float(group["weight_decay"]), bool(group["grad_averaging"]), bool(group["adam_w_mode"])),
        *(norm, float(group["max_grad_norm"] or 0), inv_scale, bool(group["use_nvlamb"]), passes),
    )


def follow_default_limit(optimizer: Any) -> None:
    """Apex reads `max_grad_norm` from `defaults`, so scripts change it there."""
    if (limit := optimizer.defaults["max_grad_norm"]) != optimizer._default_limit:
        optimizer._default_limit = limit
        for group in optimizer.param_groups:
            group["max_grad_norm"] = limit


class Lamb(FusedOptimizer):
    _counts_steps = _takes_device_counts = _is_layerwise = True
    _state_keys = ("exp_avg", "exp_avg_sq")
    _default_limit: float | None = None

    adam_w_mode = switch("adam_w_mode")
    use_nvlamb = switch("use_nvlamb")

    def _survey(self, step: Step, batches: list[Batch]) -> None:
        follow_default_limit(self)
        step.norm = gradient_norm(batches)

    def _update(self, step: Step, group: Group, batch: Batch, count: Any) -> None:
        assert step.norm is not None
        device = batch.device
        norms = torch.empty(2 * len(batch.states), dtype=torch.float32, device=device)
        scaling = (step.skip(device), step.inv_scale(device)) if isinstance(count, Tensor) else ()
        arguments = group, batch.lists, count, step.norm.to(device), norms, *scaling
        if batch.spreads is None:
            lamb_step(*arguments)
            return
        run: Any = partial(lamb_step, *arguments)
        run(passes=FIRST_PASS)
        step.waiting.append((norms, batch.spreads * 2, partial(run, passes=SECOND_PASS)))
