"""Chooses the way for each call of a layer."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import Parameter

from apex._compat import HAS_DTENSOR, are_transforms_active, is_in_dynamo, torch_is_before
from apex._dispatch._description import Description
from apex._dispatch._nested import on_values
from apex._dispatch._transforms import transformed
from apex._exporting import is_exporting

# It cannot tell a tensor's type, so all that it traces counts as ordinary.
_HAS_OLD_DYNAMO = torch_is_before(2, 5)


def is_ordinary(x: Any) -> bool:
    """A quick test of a layer's first argument: if true, `Layer.run` serves."""
    if _HAS_OLD_DYNAMO and is_in_dynamo():
        return True
    return (
        (type(x) is Tensor or type(x) is Parameter)
        # Dynamo takes only the jagged kind, a subclass, and may not read this in a backward.
        and (is_in_dynamo() or not x.is_nested)
        and not are_transforms_active()
        and forward_ad._current_level < 0
    )


def is_dtensor(x: Any) -> bool:
    # Its class takes a second to import.
    return isinstance(x, Tensor) and type(x) is not Tensor and hasattr(x, "device_mesh")


def is_wrapped(x: Any) -> bool:
    if not isinstance(x, Tensor) or (is_in_dynamo() and (_HAS_OLD_DYNAMO or type(x) is Tensor)):
        return False
    return is_dtensor(x) or x.is_nested


def _is_transformed() -> bool:
    return are_transforms_active() or forward_ad._current_level >= 0


def is_special(x: Any) -> bool:
    """Whether a plain call, or an autograd class with only a backward, would not serve."""
    return not is_ordinary(x) and (is_wrapped(x) or _is_transformed())


class Layer(Description):
    def call(self, *arguments: Any) -> Any:
        if is_ordinary(arguments[0]):
            return self.run(*arguments)
        if is_dtensor(arguments[0]):
            if not HAS_DTENSOR:
                raise RuntimeError(
                    f"{self.name}: a DTensor needs PyTorch 2.5 or later. Update it, or pass the "
                    "result of to_local()."
                )
            from apex._dispatch._sharding import on_shards

            return on_shards(self, arguments)
        if is_wrapped(arguments[0]):
            return on_values(self, arguments)
        return transformed(self, arguments) if _is_transformed() else self.run(*arguments)


class RoutedFunction(torch.autograd.Function):
    """An autograd class that leaves to `_function` the calls that its two passes cannot serve."""

    _function: ClassVar[Any] = None
    _input_at: ClassVar[int] = 0

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # The function would pass over what a caller's subclass does.
        if "_function" not in vars(cls) and vars(cls).keys() & {"forward", "backward"}:
            cls._function = None

    @classmethod
    def apply(cls, *arguments: Any, **options: Any) -> Any:
        x = arguments[cls._input_at] if len(arguments) > cls._input_at else None
        if not is_ordinary(x) and cls._function and (is_special(x) or is_exporting()):
            return cls._function(*arguments, **options)
        return super().apply(*arguments, **options)
