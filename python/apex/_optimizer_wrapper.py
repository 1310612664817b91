"""The bases of optimizers that do their step through another."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from apex.optimizers._batches import Group
from apex.optimizers._masters import Masters
from apex.optimizers._model_view import teach_distributed_checkpoint


class OptimizerWrapper(torch.optim.Optimizer):
    """Shares the wrapped optimizer's groups, state and hooks, and has none of its own.

    It is an `Optimizer` because torch's schedulers take nothing else.
    """

    # The attribute that holds the wrapped optimizer.
    _wrapped_name: str

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        if not hasattr(optimizer, "param_groups"):
            raise TypeError(
                f"{type(self).__name__} wraps an optimizer, but was given a "
                f"{type(optimizer).__name__}. Make the optimizer first, then wrap it."
            )
        setattr(self, self._wrapped_name, optimizer)

    @property
    def _wrapped(self) -> torch.optim.Optimizer:
        return getattr(self, self._wrapped_name)

    @property
    def state(self) -> dict[Tensor, Any]:
        return self._wrapped.state

    @state.setter
    def state(self, value: dict[Tensor, Any]) -> None:
        self._wrapped.state = value

    @property
    def param_groups(self) -> list[Group]:
        return self._wrapped.param_groups

    @param_groups.setter
    def param_groups(self, value: list[Group]) -> None:
        self._wrapped.param_groups = value

    def __getattr__(self, name: str) -> Any:
        # Not every name: GradScaler must not find the wrapped one's offer to unscale for itself.
        if name == "defaults" or name.startswith("_optimizer_"):
            return getattr(self._wrapped, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __getstate__(self) -> dict[str, Any]:
        # A scheduler stores a `step` here that is bound to this very object.
        return {name: value for name, value in vars(self).items() if name != "step"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._wrapped!r})"


class MasterWrapper(OptimizerWrapper):
    """Has put master weights in place of the wrapped optimizer's 16-bit parameters."""

    _wrapped_name = "optimizer"
    _has_masters_in_groups = True
    optimizer: Any

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(optimizer)
        teach_distributed_checkpoint()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        teach_distributed_checkpoint()

    def _weights(self) -> list[tuple[Tensor, Tensor]]:
        """Return each parameter with its master."""
        raise NotImplementedError

    def _make_masters(self) -> None:
        """Give a master to each parameter that needs one and has none."""
        raise NotImplementedError

    @cached_property
    def _sync(self) -> Masters:
        return Masters()

    def _reconcile(self) -> None:
        self._sync.reconcile(self._weights())

    def add_param_group(self, param_group: Group) -> None:
        params = param_group["params"]
        params = [params] if isinstance(params, Tensor) else list(params)
        # The wrapped optimizer knows these only by their masters.
        if not {param for param, _ in self._weights()}.isdisjoint(params):
            raise ValueError("Some parameters appear in more than one parameter group.")
        self.optimizer.add_param_group({**param_group, "params": params})
        self._make_masters()
