"""LAMB with its state divided among the data-parallel ranks.

Each rank finds the direction for its pieces. One all-reduce turns the pieces' norms into those of
the whole parameters and directions, whose ratio sets the length of each parameter's step.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from apex._ops.lamb import FIRST_PASS, SECOND_PASS
from apex.contrib.optimizers._sharded.gatherer import Gatherer
from apex.contrib.optimizers._sharded.layout import Bucket, Layout
from apex.contrib.optimizers._sharded.optimizer import ShardedOptimizer
from apex.contrib.optimizers._sharded.options import refuse_options, require_positive, sync_dtypes
from apex.contrib.optimizers._sharded.pieces import Pieces
from apex.contrib.optimizers._sharded.ranks import Ranks, grid
from apex.contrib.optimizers._sharded.reducer import Reducer
from apex.contrib.optimizers._sharded.tensors import squared_norms
from apex.contrib.optimizers._sharded.weights import Store
from apex.optimizers._lamb import follow_default_limit, lamb_step
from apex.optimizers._scalars import scalar
from apex.optimizers._settings import switch
from apex.parallel._groups import ProcessGroup, require_distributed

__all__ = ["DistributedFusedLAMB"]

# The transfers that may be under way at once.
_DEPTH = 2


class DistributedFusedLAMB(ShardedOptimizer):
    """`FusedLAMB` and data parallelism in one, with each rank holding its share of the state.

    It reduces the gradients itself, so the model is not wrapped in DistributedDataParallel. A step
    whose gradients have no finite norm is skipped, and not counted.
    """

    use_nvlamb = switch("use_nvlamb")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        grad_averaging: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        adam_w_mode: bool = True,
        use_nvlamb: bool = False,
        step_supports_amp_scaling: bool = True,
        overlap_reductions: bool = True,
        dwu_group_size: int = 0,
        dwu_num_blocks: int = 4,
        dwu_num_chunks: int = 4,
        dwu_num_rs_pg: int = 1,
        dwu_num_ar_pg: int = 4,
        dwu_num_ag_pg: int = 0,
        fused_norm: bool = False,
        e5m2_allgather: bool = False,
        verbose: bool = False,
        clip_after_ar: bool = True,
        full_ar: bool = False,
        set_param_views_to_flat_buffer: bool = False,
        skip_allgather: bool = False,
        fuse_scale: bool = False,
        param_order: Any = None,
        nccl_allgather_channels: int = 0,
        *,
        dtype: torch.dtype = torch.float32,
        grad_sync_dtype: torch.dtype | None = None,
        param_sync_dtype: torch.dtype | None = None,
        process_group: ProcessGroup = None,
        overlap_param_sync: bool = False,
    ) -> None:
        name = "DistributedFusedLAMB"
        refuse_options(
            name,
            step_supports_amp_scaling=(step_supports_amp_scaling, True),
            e5m2_allgather=(e5m2_allgather, False),
            verbose=(verbose, False),
            skip_allgather=(skip_allgather, False),
            param_order=(param_order, None),
            nccl_allgather_channels=(nccl_allgather_channels, 0),
        )
        # `dwu_num_*_pg`, `fused_norm` and `fuse_scale` only tune speed, and have no effect here.
        require_positive(
            dwu_num_blocks=dwu_num_blocks,
            dwu_num_chunks=dwu_num_chunks,
            dwu_num_rs_pg=dwu_num_rs_pg,
            dwu_num_ar_pg=dwu_num_ar_pg,
        )
        dtypes = sync_dtypes(dtype, grad_sync_dtype, param_sync_dtype)
        require_distributed(name)
        ranks = Ranks(process_group, *grid(process_group, dwu_group_size), scatters=not full_ar)

        self._default_limit = max_grad_norm
        self.global_scale: float | Tensor = 1.0
        # The norm of the last step's gradients, with the loss scale still in it.
        self.L2_grad_norm: Tensor | None = None
        self._clips_first, self._knows_scale = not clip_after_ar, False
        # A rank's own norm is known only once backward has ended.
        self._overlaps = overlap_reductions and clip_after_ar
        self._is_accumulation_step = self._is_last_step = False
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "grad_averaging": grad_averaging,
            "max_grad_norm": max_grad_norm,
            "adam_w_mode": adam_w_mode,
            "use_nvlamb": use_nvlamb,
        }
        layout = Layout(ranks, dtypes, lambda total: total / (dwu_num_blocks * dwu_num_chunks))
        reducer = Reducer(layout, True, self._overlaps, _DEPTH, keeps_buffers=False)
        gatherer = Gatherer(ranks, overlap_param_sync, _DEPTH, set_param_views_to_flat_buffer)
        super().__init__(params, defaults, layout, reducer, gatherer, Store())

    def set_global_scale(self, global_scale: float | Tensor) -> None:
        """Name the loss scale, for steps that get it from no GradScaler or `unscale_grads`."""
        self.global_scale, self._knows_scale = global_scale, True

    def set_is_accumulation_step(self, is_accumulation_step: bool) -> None:
        """While this is true, backward sends nothing."""
        self._is_accumulation_step = is_accumulation_step
        self._choose_sending()

    def set_last_step(self, last_step: bool) -> None:
        """While this is true, backward sends nothing."""
        self._is_last_step = last_step
        self._choose_sending()

    def _choose_sending(self) -> None:
        holds = self._is_accumulation_step or self._is_last_step
        self._reducer.sends = self._overlaps and not holds

    def grad_sync(self) -> None:
        """Reduce the gradients that backward has not. A collective."""
        self._reduce(None)

    def _sync_scaled(self, inv_scale: Tensor | float) -> None:
        is_default = not isinstance(self.global_scale, Tensor) and self.global_scale == 1
        if self._clips_first and self._gradients.shards and is_default and not self._knows_scale:
            raise RuntimeError(
                "With clip_after_ar=False the gradients were clipped before their loss scale was "
                "known. Call set_global_scale() or unscale_grads() before anything reduces them."
            )
        self._reduce(inv_scale)

    @torch.no_grad()
    def _reduce(self, inv_scale: Tensor | float | None) -> None:
        self._adopt()
        self._reducer.sync(partial(self._clip_own, inv_scale) if self._clips_first else None)

    def _clip_own(self, inv_scale: Tensor | float | None, buffers: dict[Bucket, Tensor]) -> None:
        """Hold this rank's unscaled gradients to `max_grad_norm`, before they are averaged."""
        follow_default_limit(self)
        norm = squared_norms(list(buffers.values()), self.device).sum().sqrt().float()
        if inv_scale is None:
            norm = norm / scalar(self.global_scale, self.device)
        else:
            norm = norm * scalar(inv_scale, self.device)
        # An overflow must reach the other ranks, not be clipped to zero.
        norm = norm.nan_to_num(nan=torch.nan, posinf=torch.nan)
        limit_of = {p: g["max_grad_norm"] for g in self.param_groups for p in g["params"]}
        for bucket, buffer in buffers.items():
            parts = [(limit_of[slot.param], slot.in_bucket) for slot in bucket.slots]
            if len({limit for limit, _ in parts}) == 1:
                parts = [(parts[0][0], slice(None))]
            for limit, part in parts:
                if limit and limit > 0:
                    # With a dimension, the factor is not rounded to a 16-bit buffer's dtype.
                    buffer[part].mul_((limit / norm).clamp(max=1.0).view(1))

    def complete_reductions(self) -> None:
        """Reduce the gradients that backward has not, and set `L2_grad_norm`. A collective."""
        self.grad_sync()
        self.L2_grad_norm = self._gradients.total_before_factor()

    # MLPerf's scripts call these two before and after backward.
    def _lazy_init_stage1(self) -> None:
        self._adopt()
        self._reducer.watch()

    def _lazy_init_stage2(self) -> None:
        self._reducer.place()

    def _prepare_gradients(self) -> None:
        self.complete_reductions()
        if self._gradients.overflow is None:
            self._unscale(scalar(self.global_scale, self.device).reciprocal())

    def _update(self, work: list[Pieces], skip: Tensor) -> None:
        follow_default_limit(self)
        norm = self.L2_grad_norm * self._gradients.factor
        sizes = [2 * len(pieces.counts) for pieces in work]
        norms = torch.zeros(sum(sizes), dtype=torch.float32, device=self.device)

        def run(which: int) -> None:
            for (group, lists, counts, factor, _), own in zip(work, norms.split(sizes)):
                settings = {**group, "max_grad_norm": 0.0} if self._clips_first else group
                lamb_step(settings, lists, counts, norm, own, skip, factor, which)

        run(FIRST_PASS)
        norms.copy_(self._layout.ranks.sum_over_shards(norms.double().square()).sqrt())
        run(SECOND_PASS)
