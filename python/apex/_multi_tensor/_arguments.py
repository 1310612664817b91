"""What the functions of `amp_C` do with their arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Union

import torch
from torch import Tensor

TensorLists = Sequence[Sequence[Tensor]]
# Callers pass one-element tensors where a number is expected.
Number = Union[float, Tensor]


def check_lists(name: str, tensor_lists: TensorLists, *roles: str) -> None:
    if len(tensor_lists) != len(roles):
        raise RuntimeError(
            f"{name} takes {len(roles)} lists of tensors ({', '.join(roles)}), "
            f"but was given {len(tensor_lists)}."
        )


def with_copies(name: str, tensor_lists: TensorLists, *roles: str) -> TensorLists:
    """Return the lists of these roles, then the optional list of copies, empty if not given."""
    if len(tensor_lists) == len(roles):
        return [*tensor_lists, []]
    if len(tensor_lists) != len(roles) + 1:
        check_lists(name, tensor_lists, *roles[:-1], f"{roles[-1]}, and perhaps copies of p")
    check_last_length(name, tensor_lists)
    return tensor_lists


def check_last_length(name: str, tensor_lists: TensorLists) -> None:
    """An operator would take an empty last list for an absent one."""
    if len(tensor_lists[-1]) != len(tensor_lists[0]):
        raise RuntimeError(
            f"{name}: list {len(tensor_lists) - 1} has {len(tensor_lists[-1])} tensors, but list 0 "
            f"has {len(tensor_lists[0])}. Pass lists of one length."
        )


def on_host_or_device(value: Number, device: torch.device) -> tuple[float, Tensor | None]:
    """Return a number, or a tensor to replace it: reading that would wait, or end a trace."""
    if isinstance(value, Tensor) and (
        value.is_cuda or (value.dtype == torch.float32 and value.device == device)
    ):
        return 0.0, value.to(device, torch.float32)
    return float(value), None
