"""Checks the arguments of a multi-tensor operator, and turns its lists into ApexTensorLists."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex import _abi, _fast
from apex._fast import DTYPES, GradientsOf
from apex._ops._call import Call
from apex._ops._tensors import (
    INTEGRAL,
    check_supported,
    check_writable,
    described,
    fills_its_memory,
)

Tensors = Sequence[Tensor]
_CPU = torch.device("cpu")


def _table(words: int) -> array[int]:
    return array("Q", [0]) * words


def if_given(tensors: Tensors) -> tuple[Tensors, ...]:
    """For an optional last list, which is absent when it is empty."""
    return (tensors,) if tensors else ()


class Lists(Call):
    """Parallel lists, whose tensors pair up by index.

    Where memory order would pair them otherwise, or a tensor has gaps, the kernel works on a copy,
    and `write_back` returns what it wrote.
    """

    def __init__(
        self, op: str, access: str, *lists: Tensors, beside: Any = None, integers: bool = False
    ) -> None:
        """`access` has "w" for each list that is written. Empty lists are on `beside`'s device.

        With `integers`, such tensors go through fp64 copies, and are rounded on the way back.
        """
        self.op, self._access, self._integers = op, access, integers
        # Another thread may change a list while a kernel runs, so its tensors are held. Gradients
        # that a GPU only reads need not be: their memory stays with PyTorch's allocator.
        head = lists[0]
        unheld = type(head) is GradientsOf and access[0] == "r" and bool(head) and head[0].is_cuda
        self._lists: tuple[Tensors, ...] = (head if unheld else tuple(head), *map(tuple, lists[1:]))
        self.slots, self.count = len(self._lists[0]), len(lists)
        for index, each in enumerate(self._lists):
            if len(each) != self.slots:
                raise RuntimeError(
                    f"{op}: list {index} has {len(each)} tensors, but list 0 has {self.slots}. "
                    "Pass lists of one length."
                )
        first = self._lists[0][0] if self.slots else beside
        if isinstance(first, Tensor):
            check_supported(op, first)
        super().__init__(first.device if isinstance(first, Tensor) else _CPU)
        self.is_meta = self.device.type == "meta"
        self._written: list[tuple[Tensor, Tensor]] = []
        # An ApexArray is two words.
        self._sizes, self._arrays = _table(self.slots), _table(2 * self.slots * self.count)
        addresses = self._sizes.buffer_info()[0], self._arrays.buffer_info()[0]
        index = -1 if self.device.index is None else self.device.index
        given = (getattr(self._lists[0], "params", self._lists[0]), *self._lists[1:])
        unread = _fast.read_lists(given, unheld, index, *addresses)
        for slot in range(self.slots) if unread is None or self.is_meta else unread:
            self._add(slot)

    def scalar(self, name: str, tensor: Tensor, dtype: torch.dtype = torch.float32) -> int | None:
        """Return the address of an argument of one element."""
        if not self._fits(tensor, dtype, 1):
            raise RuntimeError(
                f"{self.op}: {name} must be a one-element {dtype} tensor on {self.device}, but is "
                f"{described(tensor)}."
            )
        return None if self.is_meta else self.address(tensor.resolve_neg())

    def flag(self, tensor: Tensor) -> int | None:
        return self.scalar("noop_flag", tensor, torch.int32)

    def number(self, name: str, value: float, on_device: Tensor | None) -> Any:
        """Return the ApexScalar of a number, which `on_device` replaces if it is given."""
        return _abi.Scalar(value, None if on_device is None else self.scalar(name, on_device))

    def for_each_slot(
        self, name: str, tensor: Tensor, written: bool = False, dtype: torch.dtype = torch.float32
    ) -> int | None:
        """Return the address of an argument that holds one number for each slot."""
        if not self._fits(tensor, dtype, self.slots):
            raise RuntimeError(
                f"{self.op}: {name} must be a {dtype} tensor on {self.device} with one "
                f"element for each of the {self.slots} tensors, but is {described(tensor)}."
            )
        return None if self.is_meta else self.address(self._in_order(tensor, None, written, dtype))

    def apply(self, name: str, *arguments: Any, lists: Sequence[int] | None = None) -> None:
        """Run an entry point on all lists and write back, or as one pass of several on `lists`."""
        if self.is_meta:
            return
        arrays, count = self._arrays, self.count
        if lists is not None:
            arrays, count = _table(2 * self.slots * len(lists)), len(lists)
            for place, index in enumerate(lists):
                for word in (0, 1):
                    column = self._arrays[2 * index + word :: 2 * self.count]
                    arrays[2 * place + word :: 2 * count] = column
        addresses = self._sizes.buffer_info()[0], arrays.buffer_info()[0]
        self.run(name, _abi.TensorLists(self.slots, count, *addresses), *arguments)
        if lists is None:
            self.write_back()

    def write_back(self) -> None:
        for original, copy in self._written:
            # Past the version counter, as the kernels' own writes are.
            original.data.copy_(copy if original.dtype is copy.dtype else copy.round_())

    def _fits(self, tensor: Any, dtype: torch.dtype, count: int) -> bool:
        return (
            isinstance(tensor, Tensor)
            and tensor.layout is torch.strided
            and tensor.dtype is dtype
            and tensor.numel() == count
            and tensor.device == self.device
        )

    def _add(self, slot: int) -> None:
        tensors = [each[slot] for each in self._lists]
        for index, tensor in enumerate(tensors):
            self._check(tensor, tensors[0], slot, index)
        if self.is_meta:
            return
        # The slot takes the memory order of its last tensor, which is written, if all can.
        last = tensors[-1]
        by_rows = last.is_contiguous() or not fills_its_memory(last)
        model = None if by_rows or any(t.shape != last.shape for t in tensors) else last
        self._sizes[slot] = last.numel()
        for index, tensor in enumerate(tensors):
            dtype = tensor.dtype if tensor.is_floating_point() else torch.float64
            tensor = self._in_order(tensor, model, self._access[index] == "w", dtype)
            at = 2 * (slot * self.count + index)
            self._arrays[at], self._arrays[at + 1] = tensor.data_ptr(), DTYPES[tensor.dtype]

    def _check(self, tensor: Any, first: Tensor, slot: int, index: int) -> None:
        if not isinstance(tensor, Tensor):
            problem = f"{described(tensor)}. Leave out the parameters that have no gradient."
        else:
            check_supported(self.op, tensor)
            if tensor.device != self.device:
                problem = (
                    f"on {tensor.device}, but the first is on {self.device}. "
                    "Make one call for each device."
                )
            elif tensor.dtype not in DTYPES and not (self._integers and tensor.dtype in INTEGRAL):
                problem = f"{tensor.dtype}. Use float32, float16, bfloat16 or float64."
            elif tensor.numel() == first.numel():
                return
            else:
                raise RuntimeError(
                    f"{self.op}: tensor {slot} has shape {list(tensor.shape)} in list {index} but "
                    f"{list(first.shape)} in list 0. Pass the same sizes in every list."
                )
        raise RuntimeError(f"{self.op}: tensor {slot} of list {index} is {problem}")

    def _in_order(
        self, tensor: Tensor, model: Tensor | None, written: bool, dtype: torch.dtype
    ) -> Tensor:
        """Return the tensor or a copy, in the model's memory order or else by rows."""
        if model is None:
            ready = tensor.is_contiguous()
        else:
            axes = zip(model.shape, model.stride(), tensor.stride())
            ready = all(size == 1 or wanted == stride for size, wanted, stride in axes)
        if ready and not tensor.is_neg() and tensor.dtype is dtype:
            return tensor
        if model is None:
            copy = tensor.new_empty(tensor.shape, dtype=dtype).copy_(tensor)
        else:
            copy = torch.empty_like(model, dtype=dtype).copy_(tensor)
        self._kept.append(copy)
        if written:
            check_writable(self.op, tensor)
            self._written.append((tensor, copy))
        return copy
