"""The process's microbatch calculator, and small helpers for a training loop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from apex.transformer import parallel_state
from apex.transformer._checks import require
from apex.transformer.microbatches import (
    NumMicroBatchesCalculator,
    build_num_microbatches_calculator,
)

# Clients read and assign this name.
_GLOBAL_NUM_MICROBATCHES_CALCULATOR: NumMicroBatchesCalculator | None = None


def setup_microbatch_calculator(
    rank: int,
    rampup_batch_size: Sequence[int] | None,
    global_batch_size: int,
    micro_batch_size: int,
    data_parallel_size: int,
) -> None:
    require(
        _GLOBAL_NUM_MICROBATCHES_CALCULATOR is None,
        "The microbatch calculator is already set up. Call _reconfigure_microbatch_calculator().",
    )
    _reconfigure_microbatch_calculator(
        rank, rampup_batch_size, global_batch_size, micro_batch_size, data_parallel_size
    )


def _reconfigure_microbatch_calculator(
    rank: int,
    rampup_batch_size: Sequence[int] | None,
    global_batch_size: int,
    micro_batch_size: int,
    data_parallel_size: int,
) -> None:
    global _GLOBAL_NUM_MICROBATCHES_CALCULATOR
    _GLOBAL_NUM_MICROBATCHES_CALCULATOR = build_num_microbatches_calculator(
        rank, rampup_batch_size, global_batch_size, micro_batch_size, data_parallel_size
    )


def _calculator() -> NumMicroBatchesCalculator:
    if _GLOBAL_NUM_MICROBATCHES_CALCULATOR is None:
        # The type is that of Apex, which calls a method of None.
        raise AttributeError(
            "There is no microbatch calculator yet. Call setup_microbatch_calculator() first."
        )
    return _GLOBAL_NUM_MICROBATCHES_CALCULATOR


def get_num_microbatches() -> int:
    return _calculator().get()


def get_micro_batch_size() -> int:
    return _calculator().micro_batch_size


def get_current_global_batch_size() -> int:
    return _calculator().get_current_global_batch_size()


def update_num_microbatches(consumed_samples: int, consistency_check: bool = True) -> None:
    _calculator().update(consumed_samples, consistency_check)


def get_kth_microbatch(batch: Any, k: int) -> Any:
    """Slice axis 0 of the tensors in a list or tuple. Anything else passes through."""
    if not isinstance(batch, (list, tuple)):
        return batch
    size = get_micro_batch_size()

    def part(item: Any) -> Any:
        if not isinstance(item, Tensor) or item.dim() == 0:
            return item
        require(
            k * size < len(item),
            f"Microbatch {k} starts at row {k * size}, but a tensor of the batch has {len(item)} "
            "rows. Pass this rank's rows for the whole step.",
        )
        return item[k * size : (k + 1) * size]

    return [part(item) for item in batch]


def listify_model(model: Any) -> list[nn.Module]:
    return model if isinstance(model, list) else [model]


def unwrap_model(model: Any, module_instances: Any = (DistributedDataParallel,)) -> Any:
    """Take the wrappers off a module, or off each in a list."""
    if isinstance(model, list):
        return [unwrap_model(chunk, module_instances) for chunk in model]
    while isinstance(model, module_instances):
        model = model.module
    return model


def average_losses_across_data_parallel_group(losses: Sequence[Tensor]) -> Tensor:
    totals = torch.cat([loss.detach().reshape(1) for loss in losses])
    dist.all_reduce(totals, group=parallel_state.get_data_parallel_group())
    return totals / parallel_state.get_data_parallel_world_size()


def is_last_rank() -> bool:
    return not dist.is_initialized() or dist.get_rank() == dist.get_world_size() - 1


def print_rank_0(message: str) -> None:
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(message, flush=True)


def print_rank_last(message: str) -> None:
    if is_last_rank():
        print(message, flush=True)


def get_ltor_masks_and_position_ids(
    data: Tensor,
    eod_token: int,
    reset_position_ids: bool,
    reset_attention_mask: bool,
    eod_mask_loss: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the attention mask, where True hides, the loss mask and the positions.

    `data` is [batch, sequence]. A new document begins after each `eod_token`.
    """
    rows, length = data.shape
    steps = torch.arange(length, device=data.device)
    ends = data == eod_token
    # Where the document of each token begins.
    starts = (ends.roll(1, dims=1) * steps).cummax(dim=1).values
    hidden = (steps > steps[:, None])[None]
    if reset_attention_mask:
        hidden = hidden | (steps < starts[:, :, None])
    counted = ~ends if eod_mask_loss else torch.ones_like(ends)
    positions = steps - starts if reset_position_ids else steps.repeat(rows, 1)
    return hidden[:, None], counted.float(), positions
