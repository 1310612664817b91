"""A pipeline that passes each of its P ranks V times. Chunk c on rank p is stage c * P + p.

A rank runs P microbatches through one chunk, then through the next, and backward in the reverse
order of chunks. The ranks go in step. In each tick a rank runs a forward pass, exchanges
activations, runs a backward pass and exchanges gradients, as far as it has any. Rank p begins its
forward passes at tick p, and its backward passes at tick (V + 1) * P - 2 - p. So whatever is sent
in one tick is used in the next, from the last rank to the first as well.
"""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor, nn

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
    check_virtual_size,
    device_of,
)
from apex.transformer.pipeline_parallel.utils import get_num_microbatches

__all__ = ["_forward_backward_pipelining_with_interleaving"]

_ChunkFunc = Callable[[list[nn.Parameter]], Any]


def check_microbatches(count: int, ranks: int) -> None:
    if count % ranks:
        raise RuntimeError(
            f"The interleaved schedule cannot run {count} microbatches on {ranks} pipeline ranks. "
            f"Choose batch sizes that give a multiple of {ranks}."
        )


def _forward_backward_pipelining_with_interleaving(
    forward_step_func: FwdStepFunc,
    batch: Any,
    model: list[nn.Module],
    *,
    forward_only: bool,
    tensor_shape: Shape | None = None,
    dtype: torch.dtype | None = None,
    grad_scaler: Any = None,
    disable_autocast: bool = False,
    sequence_parallel_enabled: bool = False,
    custom_sync_context_handler: SyncContext | None = None,
    custom_grad_sync_func: _ChunkFunc | None = None,
    custom_param_sync_func: _ChunkFunc | None = None,
    num_micro_batches_with_partial_activation_checkpoints: int | None = None,
    async_comm: bool = False,
    overlap_p2p_comm: bool = False,
    batch_p2p_comm: bool = True,
    **kwargs: Any,
) -> list[Any]:
    """Return the second result of each microbatch's loss function, or [] before the last rank.

    `custom_param_sync_func` gets a chunk's parameters one chunk ahead of their first use.
    `custom_grad_sync_func` gets them after their last backward pass, outside the sync context.
    Without it, that pass itself runs outside.
    """
    if not isinstance(model, list):
        raise RuntimeError("The interleaved schedule needs the list that build_model() returns.")
    rank = parallel_state.get_pipeline_model_parallel_rank()
    ranks, chunks = parallel_state.get_pipeline_model_parallel_world_size(), len(model)
    check_virtual_size(chunks)
    check_microbatches(get_num_microbatches(), ranks)
    passes = get_num_microbatches() * chunks
    first_backward = (chunks + 1) * ranks - 2 - rank
    warm_up = min(first_backward - rank, passes)
    partial_count = num_micro_batches_with_partial_activation_checkpoints
    shapes = [local_shape(tensor_shape, sequence_parallel_enabled)]
    device = device_of(model[0])
    stages = [
        Stage(
            forward_step_func,
            batch,
            module,
            shapes,
            forward_only=forward_only,
            dtype=dtype,
            grad_scaler=grad_scaler,
            disable_autocast=disable_autocast,
        )
        for module in model
    ]
    start = partial(Exchange, dtype or torch.float32, device, batched=batch_p2p_comm)
    sync = HeldSync(custom_sync_context_handler)

    def exchange(**messages: Any) -> Exchange:
        return start(**messages) if overlap_p2p_comm or async_comm else start(**messages).wait()

    def turn(index: int) -> int:
        """Return how many of this rank's chunks come before that of a pass, in its direction."""
        return index // ranks % chunks

    def expected(index: int, entry: int) -> list[Shape]:
        """Return what a pass receives, where its direction begins on the rank `entry`."""
        begins = rank == entry and turn(index) == 0
        return shapes if 0 <= index < passes and not begins else []

    def fetch_parameters(chunk: int) -> None:
        if custom_param_sync_func is not None and chunk < chunks:
            custom_param_sync_func(list(model[chunk].parameters()))

    def forward(index: int, arrived: Exchange) -> Exchange:
        inputs = arrived.wait().from_prev
        outputs: list[Tensor] = []
        if 0 <= index < passes:
            chunk = turn(index)
            parallel_state.set_virtual_pipeline_model_parallel_rank(chunk)
            if not stages[chunk].forwards:
                fetch_parameters(chunk + 1)
            outputs = stages[chunk].forward(inputs, checkpoints_all(index, warm_up, partial_count))
        return exchange(to_next=outputs, from_prev=expected(index + 1, 0))

    def backward(index: int, arrived: Exchange) -> Exchange:
        gradients, following = arrived.wait().from_next, expected(index + 1, ranks - 1)
        if not 0 <= index < passes:
            return exchange(from_next=following)
        chunk = chunks - 1 - turn(index)
        parallel_state.set_virtual_pipeline_model_parallel_rank(chunk)
        is_last = stages[chunk].backwards_left == 1
        with sync.released() if is_last and custom_grad_sync_func is None else nullcontext():
            gradients = stages[chunk].backward(gradients)
        sent = exchange(to_prev=gradients, from_next=following)
        if is_last and custom_grad_sync_func is not None:
            with sync.released():
                custom_grad_sync_func(list(model[chunk].parameters()))
        return sent

    open_pipeline(device)
    outer_chunk = parallel_state.get_virtual_pipeline_model_parallel_rank()
    try:
        with sync:
            fetch_parameters(0)
            activations = gradients = start()
            for tick in range(passes + (rank if forward_only else first_backward)):
                activations = forward(tick - rank, activations)
                if not forward_only:
                    gradients = backward(tick - first_backward, gradients)
            activations.wait()
            gradients.wait()
    finally:
        parallel_state.set_virtual_pipeline_model_parallel_rank(outer_chunk)
    return stages[-1].losses
