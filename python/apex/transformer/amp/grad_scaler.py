"""A loss scaler whose ranks skip a step together, though each sees only its part of the model."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from apex._compat import torch_is_before
from apex.transformer import parallel_state
from apex.transformer._devices import default_device

__all__ = ["GradScaler"]

_Verdicts = dict[torch.device, Tensor]


def _has_partners() -> bool:
    return (
        parallel_state.model_parallel_is_initialized()
        and dist.get_world_size(parallel_state.get_model_parallel_group()) > 1
    )


def _unscales_itself(optimizer: Any) -> bool:
    return getattr(optimizer, "_custom_amp_unscale_grads", False)


class GradScaler(torch.cuda.amp.GradScaler):
    """PyTorch's scaler, but an overflow anywhere in the model-parallel group counts everywhere.

    `unscale_` and `step` are collectives. Without a GPU it needs PyTorch 2.3, or turns itself off.
    """

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        settings = init_scale, growth_factor, backoff_factor, growth_interval, enabled
        if torch_is_before(2, 3):
            super().__init__(*settings)
        else:
            # The class between the two only fixes the device, and warns.
            device = "cuda" if torch.cuda.is_available() else "cpu"
            torch.amp.GradScaler.__init__(self, device, *settings)

    def _check_scale_growth_tracker(self, funcname: str) -> tuple[Tensor, Tensor]:
        # Only the last stage of a pipeline has a loss to scale.
        if self._scale is None and _has_partners():
            self._lazy_init_scale_growth_tracker(default_device())
        return super()._check_scale_growth_tracker(funcname)

    def _share(self, verdicts: _Verdicts) -> _Verdicts:
        if not _has_partners():
            return verdicts
        found = self._scale.new_zeros((), dtype=torch.float32)
        for verdict in verdicts.values():
            found += verdict.to(found.device).sum()
        dist.all_reduce(found, dist.ReduceOp.MAX, parallel_state.get_model_parallel_group())
        return {found.device: found}

    def _unscale_grads_(
        self, optimizer: Any, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool
    ) -> _Verdicts:
        if _unscales_itself(optimizer):
            return self._share(optimizer.unscale_grads(inv_scale, found_inf, allow_fp16))
        return self._share(super()._unscale_grads_(optimizer, inv_scale, found_inf, allow_fp16))

    def step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if self.is_enabled() and _unscales_itself(optimizer) and _has_partners():
            record = self._per_optimizer_states[id(optimizer)]
            if record["stage"].name == "READY":
                self.unscale_(optimizer)
            else:
                # The caller may have gone to the optimizer, which asks no other stage.
                record["found_inf_per_device"] = self._share(record["found_inf_per_device"])
            (found,) = record["found_inf_per_device"].values()
            if found.item():
                # Such an optimizer goes by a verdict of its own, so it must be told.
                optimizer.unscale_grads(torch.ones_like(found), found, True)
        return super().step(optimizer, *args, **kwargs)
