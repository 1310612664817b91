"""Checks the arguments, and puts them into the form that the passes take."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from apex.parallel._batch_norm import wide_dtype

_FLOATING = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def check(name: str, tensor: Tensor, shape: Sequence[int], beside: Tensor) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in _FLOATING:
        kind = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(
            f"syncbn: {name} is {kind}. Pass a float32, float16, bfloat16 or float64 tensor."
        )
    if tensor.shape != tuple(shape):
        raise RuntimeError(
            f"syncbn: {name} has shape {list(tensor.shape)}, but must have shape {list(shape)}."
        )
    _check_device(name, tensor, beside)


def _check_device(name: str, tensor: Tensor, beside: Tensor) -> None:
    if tensor.device != beside.device:
        raise RuntimeError(
            f"syncbn: {name} is on {tensor.device}, but the first argument on {beside.device}. "
            "Move both to one device."
        )


def check_input(input: Tensor) -> None:
    check("the input", input, getattr(input, "shape", ()), input)
    if input.dim() < 2:
        raise RuntimeError(
            f"syncbn: the input has shape {list(input.shape)}, but needs 2 or more axes."
        )


def like_input(name: str, tensor: Tensor, input: Tensor) -> Tensor:
    check_input(input)
    check(name, tensor, input.shape, input)
    return tensor.to(input.dtype)


def per_channel(input: Tensor, **tensors: Tensor) -> list[Tensor]:
    for name, tensor in tensors.items():
        check(name, tensor, input.shape[1:2], input)
    return [tensor.to(wide_dtype(input)).contiguous() for tensor in tensors.values()]


def or_filled(parameter: Tensor | None, value: float, input: Tensor) -> Tensor:
    if parameter is None:
        return input.new_full(input.shape[1:2], value, dtype=wide_dtype(input))
    return parameter


def counts(count: Tensor, beside: Tensor) -> Tensor:
    """Return the ranks' counts as a column."""
    if not isinstance(count, Tensor):
        raise TypeError(
            f"syncbn: count is {type(count).__name__}. Pass a tensor with each rank's number of "
            "values per channel."
        )
    _check_device("count", count, beside)
    return count.reshape(-1, 1).to(wide_dtype(beside))


def as_rows(input: Tensor) -> Tensor:
    """Return a matrix with the last axis as axis 1."""
    check_input(input)
    return input.flatten(0, -2)
