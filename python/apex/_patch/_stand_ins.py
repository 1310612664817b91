"""Objects that go through a module's own forward in place of a tensor, to join two of its steps.

So the forward of every release stays in charge of its arguments, caches and results. A rule gives
one only to code that it knows, and none leaves that call. Any other use gets the tensor.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map

from apex._patch._rule import is_plain_call


class _StandIn(ABC):
    @abstractmethod
    def tensor(self) -> Tensor: ...

    def __getattr__(self, name: str) -> Any:
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*tree_map(as_tensor, args), **tree_map(as_tensor, kwargs or {}))


def as_tensor(value: Any) -> Any:
    return value.tensor() if isinstance(value, _StandIn) else value


class Stream(_StandIn):
    """A decoder layer's residual stream. Its last addition waits for the norm that follows."""

    def __init__(self, x: Tensor, residual: Tensor | None = None) -> None:
        self.terms = x, residual

    def tensor(self) -> Tensor:
        x, residual = self.terms
        if residual is not None:
            self.terms = residual + x, None
        return self.terms[0]

    def __add__(self, x: Any) -> Any:
        residual = self.tensor()
        can_wait = is_plain_call(x, residual) and x.shape == residual.shape
        return Stream(x, residual) if can_wait else residual + x


class Projected(_StandIn):
    """The input of some Linear modules, whose results have been made together."""

    def __init__(self, x: Tensor, linears: list[Any], results: tuple[Tensor, ...]) -> None:
        self._x = x
        self._made = [(each.weight, each.bias, y) for each, y in zip(linears, results)]

    def tensor(self) -> Tensor:
        return self._x

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and len(args) == 3 and isinstance(args[0], cls):
            for at, (weight, bias, _) in enumerate(args[0]._made):
                if weight is args[1] and bias is args[2]:
                    return args[0]._made.pop(at)[2]
        return super().__torch_function__(func, types, args, kwargs)
