"""Calls a layer on the rows of a nested batch, laid one after another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex._dispatch._axes import as_tuple, in_form_of
from apex._dispatch._description import Description


class NestedBatch:
    """The lengths of a nested tensor of either layout."""

    def __init__(self, name: str, model: Any) -> None:
        self._name, self._model = name, model
        self._is_jagged = model.layout != torch.strided
        # The axis of the values along which the sequences follow each other.
        self.axis = model._ragged_idx - 1 if self._is_jagged else 0
        if not self._is_jagged and model.dim() < 2:
            raise RuntimeError(f"{name}: the nested tensor holds scalars. Stack them instead.")
        self._lengths = None if self._is_jagged else [len(part) for part in model.unbind()]

    def offsets(self) -> Tensor:
        if self._lengths is None:
            return self._model.offsets()
        return torch.tensor([0, *self._lengths], device=self._model.device).cumsum(0)

    def values(self, nested: Any) -> Tensor:
        if self._is_jagged and nested.layout != torch.strided:
            if nested.lengths() is not None:
                raise RuntimeError(
                    f"{self._name}: the jagged tensor has gaps between its sequences. Call "
                    "contiguous() on it first."
                )
            ragged = self.axis + 1
            if nested.dim() > ragged and nested.shape[ragged] == self._model.shape[ragged]:
                return nested.values()
        elif nested.layout == torch.strided:
            parts = nested.unbind()
            if len({part.shape[1:] for part in parts}) > 1:
                raise RuntimeError(
                    f"{self._name}: the parts of the nested tensor differ in more than their "
                    "first size. Pad them, or pass them one by one."
                )
            if [len(part) for part in parts] == self._lengths:
                return torch.cat(parts)
        raise RuntimeError(
            f"{self._name}: the nested tensors are divided differently. Build all from one "
            "tensor of offsets."
        )

    def nested(self, values: Tensor) -> Tensor:
        if self._lengths is not None:
            return torch.nested.as_nested_tensor(list(values.split(self._lengths)))
        # Attention would otherwise wait for the GPU to find them again.
        known = {
            f"{end}_seqlen": getattr(self._model, f"_maybe_{end}_seqlen")
            for end in ("min", "max")
            if hasattr(self._model, f"_maybe_{end}_seqlen")
        }
        return torch.nested.nested_tensor_from_jagged(
            values, self._model.offsets(), jagged_dim=self.axis + 1, **known
        )


def on_values(layer: Description, arguments: Sequence[Any]) -> Any:
    if not layer.nests:
        raise RuntimeError(
            f"{layer.name}: a nested tensor is not supported. Pad it, or pass its parts one by one."
        )
    batch = NestedBatch(layer.name, arguments[0])
    nested = [
        at for at, each in enumerate(arguments) if isinstance(each, Tensor) and each.is_nested
    ]
    values = [batch.values(each) if at in nested else each for at, each in enumerate(arguments)]
    axes = layer.axes(*values)
    label = axes.of(0, values[0])[batch.axis]
    having = [at for at, own in axes.inputs.items() if label in own and values[at] is not None]
    if label is None or label == axes.ordered or sorted(having) != nested:
        raise RuntimeError(
            f"{layer.name}: the nested tensor's ragged axis must be one of independent rows, and "
            "each argument that has those rows must be nested too. Pad the batch instead."
        )
    results = layer.call(*values)
    pairs = zip(as_tuple(results), axes.outputs)
    return in_form_of(results, [batch.nested(y) if label in own else y for y, own in pairs])
