"""How deferred logits come from a head's operands: enough to make them, or to do without them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex._ops._autocast import without_autocast

aten = torch.ops.aten
_DETACH, _SLICE = aten.detach.default, aten.slice.Tensor
_RESHAPES = aten.view.default, aten._unsafe_view.default
_VIEWS = _DETACH, _SLICE, aten.alias.default, *_RESHAPES
_SOFTCAP = [aten.div.Tensor, aten.tanh.default, aten.mul.Tensor]


class Product:
    """One call of a head. Nothing else may write to the operands."""

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.x, self.weight, self.bias = x, weight, bias
        # Whether the logits' own gradient is asked for, and whether a loss has gone round them.
        self.is_watched = self.is_bypassed = False

    def compute(self) -> Tensor:
        operands = [t.detach() for t in (self.x, self.weight, self.bias) if t is not None]
        return torch.nn.functional.linear(*operands).contiguous()


class Recipe:
    """The product itself, or one operator applied to the tensor of another recipe."""

    def __init__(
        self,
        product: Product,
        meta: Tensor,
        source: Recipe | None = None,
        call: tuple[Any, Sequence[Any], dict[str, Any]] = (None, (), {}),
    ) -> None:
        self.product, self.meta, self._source = product, meta, source
        self._op, self._arguments, self._options = call
        self._viewed = source if self._op in _VIEWS else None
        self._value: Tensor | None = None
        self._is_differentiated: bool = source is None or (
            source._is_differentiated and torch.is_grad_enabled() and self._op is not _DETACH
        )

    def is_read(self) -> bool:
        """If so, its memory may have been written to as well."""
        return self._viewed.is_read() if self._viewed else self._value is not None

    def value(self) -> Tensor:
        if self._value is None:
            with torch.inference_mode(False), without_autocast(self.product.x):
                self._value = self._apply(self._viewed.value()) if self._viewed else self._fresh()
        return self._value

    def _apply(self, tensor: Tensor) -> Tensor:
        return self._op(tensor, *self._arguments, **self._options)

    def _fresh(self) -> Tensor:
        """A source's value will not do, since it may have changed after this was derived."""
        return self._apply(self._source._fresh()) if self._source else self.product.compute()

    def then(self, op: Any, arguments: Sequence[Any], options: dict[str, Any]) -> Recipe | None:
        """Return the recipe of the operator's result, if it is one that a loss is built of."""
        if self.is_read() or torch.is_inference_mode_enabled():
            return None
        if op is aten._to_copy.default:
            # Autocast and `to` spell out what stays the same.
            same = {"device": self.product.x.device, "layout": torch.strided, "non_blocking": False}
            options = {k: v for k, v in options.items() if v is not None and v != same.get(k)}
            can_wait = options == {"dtype": torch.float32}
        elif op is aten.clone.default:
            can_wait = not self.meta.is_contiguous()
        else:
            is_scalar = all(isinstance(each, (int, float)) for each in arguments)
            can_wait = op in _VIEWS or (op in _SOFTCAP and is_scalar)
        if not can_wait:
            return None
        meta = op(self.meta, *arguments, **options)
        if meta.dim() < 2 or meta.shape[-1] != self.meta.shape[-1]:
            return None
        return Recipe(self.product, meta, self, (op, arguments, options))

    def as_head(self) -> tuple[Tensor, float | None] | None:
        """Return the rows of x and the soft cap that give this tensor and its gradient, if any."""
        if self.is_read() or self.product.is_watched or not self._is_differentiated:
            return None
        steps, x = self._steps(), self.product.x
        arithmetic, cap = [step for step in steps if step._op in _SOFTCAP], None
        if arithmetic:
            if [step._op for step in arithmetic] != _SOFTCAP:
                return None
            cap = arithmetic[0]._arguments[0]
            if cap != arithmetic[2]._arguments[0] or not 0 < cap < float("inf"):
                return None
        for step in steps:
            if step._op in _RESHAPES:
                x = x.reshape(*step.meta.shape[:-1], x.shape[-1])
            elif step._op is _SLICE and step.meta.shape[:-1] != x.shape[:-1]:
                x = step._apply(x)
        return x, cap

    def _steps(self) -> list[Recipe]:
        return [*self._source._steps(), self] if self._source else []
