"""Checks an operator's tensors, and brings them into the forms that kernels take."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex._compat import is_compiling
from apex._fast import DTYPES

INTEGRAL = {torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8}


class Operands:
    """The checks of one call. Its first tensor is floating, and the others are on its device."""

    def __init__(self, op: str, name: str, first: Tensor) -> None:
        self.op, self._first_name = op, name
        self._supported(name, first)
        self.device = first.device
        self._floating(name, first)

    def error(self, text: str) -> RuntimeError:
        return RuntimeError(f"{self.op}: {text}")

    def present(self, name: str, tensor: Any) -> None:
        self._supported(name, tensor)
        if tensor.device != self.device:
            raise self.error(
                f"{name} is on {tensor.device}, but {self._first_name} is on {self.device}. "
                "Move both to one device."
            )

    def floating(self, name: str, tensor: Any, shape: Sequence[int] | None = None) -> None:
        self.present(name, tensor)
        self._floating(name, tensor)
        if shape is not None:
            self.shaped(name, tensor, shape)

    def integral(self, name: str, tensor: Any, shape: Sequence[int] | None = None) -> None:
        self.present(name, tensor)
        if tensor.dtype not in INTEGRAL:
            raise self.error(f"{name} is {tensor.dtype}. Use int64 or int32.")
        if shape is not None:
            self.shaped(name, tensor, shape)

    def shaped(self, name: str, tensor: Tensor, shape: Sequence[int]) -> None:
        if tensor.shape != tuple(shape):
            raise self._misshapen(name, tensor, list(shape))

    def ranked(self, name: str, tensor: Tensor, *axes: str) -> None:
        if tensor.dim() != len(axes):
            raise self._misshapen(name, tensor, f"[{', '.join(axes)}]")

    def _misshapen(self, name: str, tensor: Tensor, wanted: object) -> RuntimeError:
        return self.error(f"{name} has shape {list(tensor.shape)}, but must have shape {wanted}.")

    def _floating(self, name: str, tensor: Tensor) -> None:
        if tensor.dtype not in DTYPES:
            raise self.error(
                f"{name} is {tensor.dtype}. Use float32, float16, bfloat16 or float64."
            )

    def _supported(self, name: str, tensor: Any) -> None:
        if not isinstance(tensor, Tensor):
            raise self.error(f"{name} is {described(tensor)}, but a tensor is needed.")
        check_supported(self.op, tensor)


def check_supported(op: str, tensor: Tensor) -> None:
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise RuntimeError(
            f"{op}: sparse and nested tensors are not supported. Convert to a dense tensor first."
        )
    if not (tensor.is_cuda or tensor.is_cpu or tensor.is_meta):
        raise RuntimeError(
            f"{op}: tensors on {tensor.device} are not supported. Move them to the CPU or a GPU."
        )


def described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} {list(value.shape)} on {value.device}"
    return "None" if value is None else f"of type {type(value).__name__}"


def has_work(tensor: Tensor) -> bool:
    return not tensor.is_meta and tensor.numel() > 0


def is_batched(gradient: Tensor) -> bool:
    """Whether `vmap` runs a backward pass whose forward it did not see, as for a Jacobian."""
    return not is_compiling() and not torch._C._has_storage(gradient)


def in_kernel(tensor: Tensor) -> bool:
    """For an operator that leaves the CPU and fp64 to PyTorch's own."""
    return tensor.is_cuda and tensor.dtype is not torch.float64


def arithmetic_of(*dtypes: torch.dtype) -> torch.dtype:
    return torch.float64 if torch.float64 in dtypes else torch.float32


def kernel_dtype(on: Tensor, dtype: torch.dtype) -> torch.dtype:
    """For an operator whose CPU kernel takes only fp32 and fp64."""
    return arithmetic_of(dtype) if on.is_cpu else dtype


def dense(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return the tensor, or a copy of it, with its values in row-major order."""
    if dtype is not None and tensor.dtype is not dtype:
        tensor = tensor.to(dtype)
    if tensor.is_contiguous() and not tensor.is_neg():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def aligned(tensor: Tensor) -> Tensor:
    """As `dense`, but aligned to 16 bytes, and no wider than fp32 if it is floating."""
    tensor = dense(tensor, torch.float32 if tensor.dtype is torch.float64 else None)
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def fills_its_memory(tensor: Tensor) -> bool:
    """Whether the elements lie without gaps or overlaps, in any order."""
    covered = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape)):
        if size != 1 and stride != covered:
            return False
        covered *= size
    return True


def check_writable(op: str, tensor: Tensor) -> None:
    if tensor.numel() and any(n > 1 and not s for n, s in zip(tensor.shape, tensor.stride())):
        raise RuntimeError(
            f"{op}: a tensor of shape {list(tensor.shape)} and strides {list(tensor.stride())} is "
            "written, but several of its elements share one address. Clone it first."
        )
