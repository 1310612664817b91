"""Small operations on tensors that never make the host wait."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from apex._multi_tensor.scaling import multi_tensor_axpby, multi_tensor_l2norm, multi_tensor_scale
from apex.optimizers._base import new_flag

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def copy_all(sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    if targets:
        multi_tensor_scale(0, new_flag(targets[0].device), [sources, targets], 1.0)


def add_all(sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    if targets:
        multi_tensor_axpby(0, new_flag(targets[0].device), [sources, targets, targets], 1.0, 1.0, 0)


def squared_norms(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    if not tensors:
        return torch.zeros(0, dtype=torch.float64, device=device)
    return multi_tensor_l2norm(0, new_flag(device), [tensors], True)[1].double().square()


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
