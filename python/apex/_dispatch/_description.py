"""What the ways of calling a layer need to know of it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Callable

from apex._dispatch._axes import Axes

Function = Callable[..., Any]


class Description(ABC):
    """The functions all take the same positional arguments, the first of them a tensor.

    run             makes the call on plain tensors
    axes            returns the call's `Axes`
    formula         does as `run` in PyTorch's operators, for forward mode and second derivatives
    differentiable  whether autograd sees through `run`
    nests           whether a nested batch is the same as its rows one after another
    folds           whether the results of `run` have the labelled axes, so that `vmap` may use one
    """

    def __init__(
        self,
        name: str,
        run: Function,
        axes: Callable[..., Axes],
        formula: Function | None = None,
        differentiable: bool = True,
        nests: bool = True,
        folds: bool = True,
    ) -> None:
        self.name, self.run, self.axes, self.formula = name, run, axes, formula
        self.differentiable, self.nests, self.folds = differentiable, nests, folds

    @abstractmethod
    def call(self, *arguments: Any) -> Any:
        """Make the call on any kind of tensor."""
