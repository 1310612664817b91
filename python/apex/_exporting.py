"""Tells a layer when to step aside for PyTorch's own operators, the only ones that ONNX knows."""

import torch

from apex._compat import is_compiling

# Before 2.7, PyTorch does not tell an export from a compilation.
_in_export = getattr(torch.compiler, "is_exporting", is_compiling)


def is_exporting() -> bool:
    return torch.jit.is_tracing() or _in_export()
