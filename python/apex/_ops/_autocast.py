from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from apex._compat import is_autocast_enabled

_NOTHING = nullcontext()


def without_autocast(on: Tensor) -> AbstractContextManager[Any]:
    """For an operator's matrix products: its caller has cast what is to be cast."""
    device = "cuda" if on.is_cuda else "cpu"
    return torch.autocast(device, enabled=False) if is_autocast_enabled(device) else _NOTHING
