"""Says along which axes a call may be cut into independent pieces."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable, Optional

from torch import Tensor

Labels = tuple[Optional[int], ...]


class Axes:
    """Labels each such axis with a number, as einsum does with a letter.

    An axis with None, or past the end of its labels, is needed whole. An output that lacks a label
    is a sum over that axis.

    inputs      the labels of the arguments, by position; the first one decides how to cut
    outputs     the labels of each result
    ordered     a label along which a piece must know where it starts
    on_shard    what to call on a DTensor's shards instead, with that start before the arguments
    """

    def __init__(
        self,
        inputs: dict[int, Labels],
        outputs: list[Labels],
        ordered: int | None = None,
        on_shard: Callable[..., Any] | None = None,
    ) -> None:
        self.inputs, self.outputs, self.ordered, self.on_shard = inputs, outputs, ordered, on_shard
        self.lead = next(iter(inputs.keys()))

    def of(self, position: int, tensor: Tensor) -> Labels:
        return padded(self.inputs.get(position, ()), tensor)

    def sizes(self, name: str, arguments: Sequence[Any]) -> dict[int, int]:
        """Return each label's size. A piece alone could not tell that the wholes differ."""
        sizes: dict[int, int] = {}
        for position, labels in self.inputs.items():
            tensor = arguments[position]
            for label, size in zip(labels, () if tensor is None else tensor.shape):
                if label is not None and label not in sizes:
                    sizes[label] = size
                elif label is not None and sizes[label] != size:
                    raise RuntimeError(
                        f"{name}: the shapes {list(arguments[self.lead].shape)} and "
                        f"{list(tensor.shape)} do not agree. Pass tensors that describe the same "
                        "rows; beside a DTensor, a plain tensor is the whole and not a shard."
                    )
        return sizes


def leading(count: int) -> Labels:
    return tuple(range(count))


def padded(labels: Labels, tensor: Tensor) -> Labels:
    return (*labels, *[None] * tensor.dim())[: tensor.dim()]


def as_tuple(results: Any) -> tuple[Tensor, ...]:
    return (results,) if isinstance(results, Tensor) else tuple(results)


def in_form_of(results: Any, tensors: list[Tensor]) -> Any:
    if isinstance(results, Tensor):
        return tensors[0]
    return tensors if isinstance(results, list) else tuple(tensors)
