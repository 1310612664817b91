"""Tells a layer when to step aside for PyTorch's own operators, the only ones that ONNX knows."""

from typing import Any, Callable

import torch
from torch import Tensor

from apex._compat import is_compiling, is_in_dynamo, torch_is_before

# Before 2.7, PyTorch does not tell an export from a compilation.
_in_export = getattr(torch.compiler, "is_exporting", is_compiling)
_KEEPS_DERIVATIVES = not torch_is_before(2, 5)
_FLAGS_STRICT_EXPORTS = not torch_is_before(2, 8)


def is_exporting() -> bool:
    return torch.jit.is_tracing() or _in_export()


def _may_be_in_strict_export() -> bool:
    # Dynamo answers `is_exporting` with True in a compilation too, in some releases.
    if _FLAGS_STRICT_EXPORTS:
        return getattr(torch.compiler, "_is_exporting_flag", True)
    return _KEEPS_DERIVATIVES


def exportable(result: Tensor, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Return the result of an autograd class's forward, which `function` also computes.

    A strict export passes over `apply`, drops the backward and turns gradients off in the forward.
    """
    if not (is_in_dynamo() and _may_be_in_strict_export()):
        return result
    with torch.enable_grad():
        return function(*arguments)
