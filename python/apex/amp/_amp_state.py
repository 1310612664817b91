"""What the latest call of `initialize` left behind."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from apex.amp._properties import Properties
    from apex.amp.scaler import LossScaler


class AmpState:
    # Callers test with hasattr whether amp is in use, so these three exist only while it is.
    opt_properties: Properties
    loss_scalers: list[LossScaler]
    handle: Any

    def __init__(self) -> None:
        self.verbosity = 1
        self.allow_incoming_model_not_fp32 = False


_amp_state = AmpState()


def maybe_print(msg: str, rank0: bool = False) -> None:
    """Print unless the verbosity is 0; with `rank0`, in the first process of a job only."""
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if _amp_state.verbosity > 0 and not (rank0 and distributed and torch.distributed.get_rank()):
        print(msg)
