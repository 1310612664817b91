"""The ways into and out of a parallel region. Each is one collective forward and another backward.

Tensor parallelism splits the last axis, and sequence parallelism the first.
"""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from apex.transformer._collectives import (
    finish,
    own_part,
    start_gather,
    start_reduce,
    start_reduce_scatter,
)
from apex.transformer.parallel_state import get_tensor_model_parallel_world_size

__all__ = [
    "copy_to_tensor_model_parallel_region",
    "gather_from_sequence_parallel_region",
    "gather_from_tensor_model_parallel_region",
    "reduce_from_tensor_model_parallel_region",
    "reduce_scatter_to_sequence_parallel_region",
    "scatter_to_sequence_parallel_region",
    "scatter_to_tensor_model_parallel_region",
]

_Pass = Callable[[Tensor], Tensor]


def _copy(input_: Tensor) -> Tensor:
    return input_.clone(memory_format=torch.contiguous_format)


def _identity(input_: Tensor) -> Tensor:
    return input_


def _reduce(input_: Tensor) -> Tensor:
    total = finish(start_reduce(input_.detach()))
    if not total.is_inference():
        # Autograd does not see a collective write, and would use a saved input that is gone.
        torch.autograd.graph.increment_version(total)
    return total


def _reduce_a_copy(input_: Tensor) -> Tensor:
    """A gradient may be shared with another branch of the graph."""
    return finish(start_reduce(_copy(input_)))


def _split_along_last_dim(input_: Tensor) -> Tensor:
    return _copy(own_part(input_, -1))


def _split_along_first_dim(input_: Tensor) -> Tensor:
    return _copy(own_part(input_, 0))


def _gather_along_first_dim(input_: Tensor) -> Tensor:
    return finish(start_gather(input_.detach()))


def _gather_along_last_dim(input_: Tensor) -> Tensor:
    return torch.cat(_gather_along_first_dim(input_.unsqueeze(0)).unbind(), dim=-1)


def _reduce_scatter_along_first_dim(input_: Tensor) -> Tensor:
    return finish(start_reduce_scatter(input_.detach()))


class _Mapping(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input_: Tensor, forward: _Pass, backward: _Pass) -> Tensor:
        ctx.backward_pass = backward
        return forward(input_)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.backward_pass(gradient), None, None


def _map(input_: Tensor, forward: _Pass, backward: _Pass) -> Tensor:
    if get_tensor_model_parallel_world_size() == 1:
        return input_
    return _Mapping.apply(input_, forward, backward)


def copy_to_tensor_model_parallel_region(input_: Tensor) -> Tensor:
    return _map(input_, _identity, _reduce_a_copy)


def reduce_from_tensor_model_parallel_region(input_: Tensor) -> Tensor:
    """Overwrites a contiguous input with the sum."""
    return _map(input_, _reduce, _identity)


def scatter_to_tensor_model_parallel_region(input_: Tensor) -> Tensor:
    return _map(input_, _split_along_last_dim, _gather_along_last_dim)


def gather_from_tensor_model_parallel_region(input_: Tensor) -> Tensor:
    return _map(input_, _gather_along_last_dim, _split_along_last_dim)


def scatter_to_sequence_parallel_region(input_: Tensor) -> Tensor:
    return _map(input_, _split_along_first_dim, _gather_along_first_dim)


def reduce_scatter_to_sequence_parallel_region(input_: Tensor) -> Tensor:
    return _map(input_, _reduce_scatter_along_first_dim, _gather_along_first_dim)


def gather_from_sequence_parallel_region(input_: Tensor, to_model_parallel: bool = True) -> Tensor:
    """Pass `to_model_parallel=False` if every rank does the same with the result."""
    backward = _reduce_scatter_along_first_dim if to_model_parallel else _split_along_first_dim
    return _map(input_, _gather_along_first_dim, backward)
