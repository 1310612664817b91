"""What `.grad` holds once a gradient has moved into the buckets.

With None there, torch's `clip_grad_norm_` would clip nothing and `model.zero_grad()` would discard
nothing, both in silence. A mark has no values and takes no memory. Reading them raises, and a mark
that is dropped or zeroed shows that its gradient is no longer wanted.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_GIVE_ITSELF = ("data", "detach", "detach_", "requires_grad_", "zero_")
_NEED_NO_VALUES = (
    *("device", "dim", "dtype", "grad_fn", "is_cpu", "is_cuda", "is_floating_point", "is_leaf"),
    *("is_sparse", "layout", "ndim", "numel", "requires_grad", "shape", "size"),
)


class MovedGradient(Tensor):
    is_zeroed = False

    def __repr__(self) -> str:
        return "<a gradient in the buckets of a sharded optimizer>"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name == "zero_":
            args[0].is_zeroed = True
        if name in _GIVE_ITSELF:
            return args[0]
        if name in _NEED_NO_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        raise RuntimeError(
            f"{name} cannot reach this gradient: a sharded optimizer has divided it among the "
            "ranks. Call optimizer.clip_grad_norm(max_norm), optimizer.grad_norm() or "
            "optimizer.unscale_grads(grad_scaler=scaler) instead."
        )


def remove_mark(param: Tensor) -> None:
    if type(param.grad) is MovedGradient:
        param.grad = None


class Marks:
    def __init__(self) -> None:
        self._made: dict[Tensor, MovedGradient] = {}
        self._placed: list[Tensor] = []

    @property
    def are_placed(self) -> bool:
        return bool(self._placed)

    def place(self, params: Iterable[Tensor]) -> None:
        for param in params:
            if param.grad is None:
                if param not in self._made:
                    nothing = param.new_zeros(()).expand(param.shape)
                    self._made[param] = Tensor._make_subclass(MovedGradient, nothing)
                param.grad = mark = self._made[param]
                mark.is_zeroed = False
                self._placed.append(param)

    def lift(self) -> list[Tensor]:
        """Remove the marks. Return the parameters whose marks were dropped, replaced or zeroed."""
        placed, self._placed = self._placed, []
        unwanted = [p for p in placed if p.grad is not self._made[p] or self._made[p].is_zeroed]
        for param in placed:
            remove_mark(param)
        return unwanted
