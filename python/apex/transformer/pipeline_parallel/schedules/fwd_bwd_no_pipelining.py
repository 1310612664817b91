"""Gradient accumulation: each microbatch goes forward and backward before the next begins."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from apex.transformer import parallel_state
from apex.transformer.pipeline_parallel.schedules._stage import SyncContext
from apex.transformer.pipeline_parallel.schedules.common import (
    FwdStepFunc,
    backward_step,
    forward_step,
    only_module,
)
from apex.transformer.pipeline_parallel.utils import get_kth_microbatch, get_num_microbatches

__all__ = ["forward_backward_no_pipelining"]


def forward_backward_no_pipelining(
    forward_step_func: FwdStepFunc,
    batch: Any,
    model: Any,
    *,
    forward_only: bool,
    dtype: torch.dtype | None = None,
    grad_scaler: Any = None,
    disable_autocast: bool = False,
    custom_sync_context_handler: SyncContext | None = None,
    **kwargs: Any,
) -> list[Any]:
    """Return the second result of each microbatch's loss function.

    All but the last microbatch run in the sync context, which by default is DDP's `no_sync`.
    """
    module = only_module(model)
    if not parallel_state.is_pipeline_last_stage():
        raise RuntimeError(
            "This schedule needs the whole model, but parallel_state has later stages. "
            "Take the schedule from get_forward_backward_func()."
        )
    usual = module.no_sync if isinstance(module, DistributedDataParallel) else nullcontext
    losses: list[Any] = []

    def run(k: int) -> None:
        microbatch = get_kth_microbatch(batch, k)
        loss = forward_step(
            forward_step_func, microbatch, module, None, losses, dtype, disable_autocast
        )
        if not forward_only:
            backward_step(None, loss, None, grad_scaler=grad_scaler)

    last = get_num_microbatches() - 1
    with (custom_sync_context_handler or usual)():
        for k in range(last):
            run(k)
    run(last)
    return losses
