"""The norm of all the gradients of a step, for the optimizers that clip them as they read them."""

from __future__ import annotations

import torch
from torch import Tensor

from apex._multi_tensor.spanning import joint
from apex._ops import operator
from apex.optimizers._base import new_flag
from apex.optimizers._batches import Batch
from apex.optimizers._step import Step, WholeNorms, total_norm

_l2norm = operator("l2norm")


def gradient_norm(batches: list[Batch]) -> Tensor | None:
    if not batches:
        return None
    if batches[0].spreads is None:
        norms = [_l2norm(new_flag(b.device), b.lists[0], False)[0] for b in batches]
        return total_norm(norms, batches[0].device)
    flag = new_flag(batches[0].device)
    norm = joint(WholeNorms(batches, flag=flag).all[0])
    # A plain gradient may have overflowed on another rank alone.
    return norm.masked_fill(flag.bool() & norm.isfinite(), torch.inf)


def clipping_factor(step: Step, limit: float, device: torch.device) -> Tensor:
    """Return what brings the unscaled gradients to that norm at most, as torch's clipping does."""
    assert step.norm is not None
    return (limit / (step.norm.to(device) + 1e-6)).clamp_(max=1)
