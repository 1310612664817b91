"""One forward and one backward pass in turn, after enough forward passes to fill the pipeline."""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor

from apex.transformer import parallel_state
from apex.transformer.pipeline_parallel._exchange import Exchange, Shape, open_pipeline
from apex.transformer.pipeline_parallel.schedules._stage import (
    HeldSync,
    Stage,
    SyncContext,
    checkpoints_all,
    local_shape,
)
from apex.transformer.pipeline_parallel.schedules.common import (
    FwdStepFunc,
    device_of,
    has_two_sides,
    only_module,
)
from apex.transformer.pipeline_parallel.utils import get_num_microbatches

__all__ = ["forward_backward_pipelining_without_interleaving"]


def forward_backward_pipelining_without_interleaving(
    forward_step_func: FwdStepFunc,
    batch: Any,
    model: Any,
    *,
    forward_only: bool,
    tensor_shape: Shape | None = None,
    decoder_sequence_length: int | None = None,
    dtype: torch.dtype | None = None,
    grad_scaler: Any = None,
    disable_autocast: bool = False,
    sequence_parallel_enabled: bool = False,
    custom_sync_context_handler: SyncContext | None = None,
    custom_grad_sync_func: Callable[[], Any] | None = None,
    num_micro_batches_with_partial_activation_checkpoints: int | None = None,
    **kwargs: Any,
) -> list[Any]:
    """Return the second result of each microbatch's loss function, or [] before the last stage.

    The first stage leaves the sync context for its last backward pass. The others have time to
    spare after theirs, and call `custom_grad_sync_func()` then.
    """
    module = only_module(model)
    rank = parallel_state.get_pipeline_model_parallel_rank()
    stages = parallel_state.get_pipeline_model_parallel_world_size()
    if (parallel_state.get_virtual_pipeline_model_parallel_world_size() or 1) > 1:
        raise RuntimeError(
            "parallel_state has virtual stages, which this schedule cannot run. "
            "Pass the virtual size to build_model() and get_forward_backward_func()."
        )

    def shapes_after(stage: int) -> list[Shape]:
        if not 0 <= stage < stages - 1:
            return []
        shape = partial(local_shape, tensor_shape, sequence_parallel_enabled)
        if has_two_sides(module) and parallel_state.is_pipeline_stage_after_split(stage):
            return [shape(decoder_sequence_length), shape()]
        return [shape()]

    incoming, outgoing = shapes_after(rank - 1), shapes_after(rank)
    stage = Stage(
        forward_step_func,
        batch,
        module,
        outgoing,
        forward_only=forward_only,
        dtype=dtype,
        grad_scaler=grad_scaler,
        disable_autocast=disable_autocast,
    )
    count, device = get_num_microbatches(), device_of(module)
    warm_up = min(stages - rank - 1, count)
    partial_count = num_micro_batches_with_partial_activation_checkpoints

    def exchange(**messages: Any) -> Exchange:
        return Exchange(dtype or torch.float32, device, **messages).wait()

    def forward(gradients: list[Tensor]) -> list[Tensor]:
        """Send the last backward pass's gradients while the next input arrives."""
        inputs = exchange(to_prev=gradients, from_prev=incoming).from_prev
        return stage.forward(inputs, checkpoints_all(stage.forwards, warm_up, partial_count))

    open_pipeline(device)
    with HeldSync(custom_sync_context_handler) as sync:
        for _ in range(count if forward_only else warm_up):
            exchange(to_next=forward([]))
        if forward_only:
            return stage.losses
        gradients: list[Tensor] = []
        while stage.backwards_left:
            if stage.forwards < count:
                gradients = exchange(to_next=forward(gradients), from_next=outgoing).from_next
            else:
                exchange(to_prev=gradients)
                gradients = exchange(from_next=outgoing).from_next
            with sync.released() if rank == 0 and stage.backwards_left == 1 else nullcontext():
                gradients = stage.backward(gradients)
        exchange(to_prev=gradients)
    if rank > 0 and custom_grad_sync_func is not None:
        custom_grad_sync_func()
    return stage.losses
