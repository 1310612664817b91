"""Adam with its state divided among the data-parallel ranks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from apex.contrib.optimizers._sharded.guard import unguarded
from apex.contrib.optimizers._sharded.layout import Layout
from apex.contrib.optimizers._sharded.options import require_positive, sync_dtypes
from apex.contrib.optimizers._sharded.pieces import Pieces
from apex.contrib.optimizers._sharded.ranks import Ranks
from apex.contrib.optimizers._sharded.registered import RegisteredReducer
from apex.contrib.optimizers._sharded.steering import SteeredReducer
from apex.contrib.optimizers._sharded.subclassing import Subclassable
from apex.contrib.optimizers._sharded.weights import Store
from apex.optimizers._settings import refuse_amsgrad
from apex.optimizers.fused_adam import adam_step
from apex.parallel._groups import ProcessGroup, require_distributed

__all__ = ["DistributedFusedAdam"]

# The parameters whose scaled moments are in fp32 at one time.
_WIDENED_AT_ONCE = 16

_disable_pre_forward_hook = unguarded


def _coalescing_manager(*_: Any, **__: Any) -> AbstractContextManager[None]:
    """For NeMo 1.17, which waits for each collective that it starts inside. They go one by one."""
    return nullcontext()


@torch.no_grad()
def _multi_tensor_copy(
    buffers_in: Sequence[Tensor],
    buffers_out: Sequence[Tensor],
    dummy_overflow_buf: Tensor | None = None,
) -> None:
    """Copy each tensor into its partner of as many elements, whatever their dtypes and devices."""
    sizes = [[tensor.numel() for tensor in each] for each in (buffers_in, buffers_out)]
    if sizes[0] != sizes[1]:
        raise ValueError(
            f"Tensors of {sizes[0]} elements cannot be copied into tensors of {sizes[1]}. "
            "Pass lists of the same sizes."
        )
    for source, target in zip(buffers_in, buffers_out):
        target.copy_(source.reshape(target.shape))


class DistributedFusedAdam(Subclassable):
    """`FusedAdam` and data parallelism in one, with each rank holding its share of the state.

    It reduces the gradients itself, so the model is not wrapped in DistributedDataParallel. The
    gradients leave `.grad` during backward: use `clip_grad_norm` and `unscale_grads` on them.
    """

    process_group = property(lambda self: self._layout.ranks.everyone)
    process_group_size = property(lambda self: self._layout.ranks.size)
    distributed_process_group = property(lambda self: self._layout.ranks.shards)
    distributed_size = property(lambda self: self._layout.ranks.shard_count)
    distributed_rank = property(lambda self: self._layout.ranks.shard_index)
    redundant_process_group = property(lambda self: self._layout.ranks.replicas)
    redundant_size = property(lambda self: self._layout.ranks.replica_count)
    overlap_param_sync = property(lambda self: self._gatherer.overlaps)
    contiguous_grad_buffer = property(lambda self: self._reducer.keeps_buffers)
    nccl_ub = property(lambda self: isinstance(self._reducer, RegisteredReducer))

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        dtype: torch.dtype = torch.float32,
        grad_sync_dtype: torch.dtype | None = None,
        param_sync_dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        process_group: ProcessGroup = None,
        distributed_process_group: ProcessGroup = None,
        redundant_process_group: ProcessGroup = None,
        average_grad_sync: bool = True,
        overlap_grad_sync: bool = True,
        overlap_param_sync: bool = False,
        bucket_cap_mb: float = 100.0,
        pipeline_size: int = 2,
        contiguous_param_buffer: bool = False,
        contiguous_grad_buffer: bool = False,
        store_params: bool = True,
        store_param_remainders: bool = False,
        with_scaled_states: bool = False,
        nccl_ub: bool = False,
        capturable: bool = False,
    ) -> None:
        name = "DistributedFusedAdam"
        refuse_amsgrad(amsgrad, name)
        if nccl_ub and not contiguous_grad_buffer:
            raise RuntimeError(
                "nccl_ub registers gradient buffers that last. Pass contiguous_grad_buffer=True."
            )
        is_narrow = dtype in (torch.float16, torch.bfloat16)
        if with_scaled_states and (not is_narrow or not store_params or store_param_remainders):
            raise RuntimeError(
                "with_scaled_states keeps master weights and moments in 16 bits. Pass it with "
                "dtype=torch.float16 or torch.bfloat16, store_params=True and no remainders."
            )
        require_positive(bucket_cap_mb=bucket_cap_mb, pipeline_size=pipeline_size)
        dtypes = sync_dtypes(dtype, grad_sync_dtype, param_sync_dtype)
        require_distributed(name)
        ranks = Ranks(process_group, distributed_process_group, redundant_process_group)

        self.capturable, self.with_scaled_states = capturable, with_scaled_states
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "adam_w_mode": adam_w_mode,
        }
        layout = Layout(ranks, dtypes, lambda _: bucket_cap_mb * 2**20)
        reducer = (RegisteredReducer if nccl_ub else SteeredReducer)(
            layout, average_grad_sync, overlap_grad_sync, pipeline_size, contiguous_grad_buffer
        )
        # A graph must hold the whole step, its gathers included.
        overlaps = overlap_param_sync and not capturable
        gatherer = self._connect(reducer, ranks, overlaps, pipeline_size, contiguous_param_buffer)
        store = Store(store_params, store_param_remainders, with_scaled_states)
        super().__init__(params, defaults, layout, reducer, gatherer, store, device)

    def _update(self, work: list[Pieces], skip: Tensor) -> None:
        for group, lists, counts, factor, slots in work:
            if not self._store.scaled:
                adam_step(group, lists, counts, skip, factor)
                continue
            for start in range(0, len(slots), _WIDENED_AT_ONCE):
                part = slice(start, start + _WIDENED_AT_ONCE)
                with self._store.moments(slots[part], self.state) as moments:
                    widened = [lists[0][part], lists[1][part], *moments]
                    adam_step(group, widened, counts[part], skip, factor)
