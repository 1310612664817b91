"""Adam with less memory: bf16 moments, remainders in place of masters, and stochastic rounding.

The same kernel clips the gradients as it reads them.
A group has the settings of `LEAN` only if someone gave them, and only then comes this way.
csrc/include/apex/rules/lean_adam.h describes the rounding.
"""

from __future__ import annotations

from math import prod
from typing import Any, Callable

import torch
from torch import Tensor

from apex._multi_tensor._arguments import on_host_or_device
from apex._multi_tensor.shards import local_of
from apex._ops import operator
from apex.optimizers._base import outside_graphs
from apex.optimizers._batches import Batch, Group, State, Work, divide
from apex.optimizers._checkpoints import MASTER, REMAINDER, copy_for
from apex.optimizers._clipping import clipping_factor, gradient_norm
from apex.optimizers._mixed_precision import MixedPrecisionOptimizer
from apex.optimizers._scalars import WARM_UP, refuse_capture
from apex.optimizers._settings import LEAN, is_flattened
from apex.optimizers._step import Step

_lean_adam = operator("lean_adam")

_DTYPE_KEYS = ("exp_avg_dtype", "exp_avg_sq_dtype")
# A checkpoint holds their names, since a dtype does not load with `weights_only` in every release.
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def lean_defaults(*values: Any) -> Group:
    """Take a value for each of `LEAN`. An optimizer that uses none has none in its checkpoints."""
    settings = dict(zip(LEAN, values))
    return {} if settings == LEAN else settings


def is_lean(group: Group) -> bool:
    # torch.compile traces this.
    return (
        "stochastic_rounding" in group
        or "exp_avg_dtype" in group
        or "exp_avg_sq_dtype" in group
        or "store_param_remainders" in group
        or "clip_grad_norm" in group
    )


def _setting(group: Group, key: str) -> Any:
    value = group.get(key, LEAN[key])
    return _DTYPES.get(value, value) if isinstance(value, str) else value


class LeanAdam(MixedPrecisionOptimizer):
    """The part of FusedAdam that serves such groups. An fp64 parameter takes the usual step."""

    _state_keys = ("exp_avg", "exp_avg_sq")
    # With `clip_grad_norm`, the norm that the last step found before it clipped.
    grad_norm: Tensor | None = None

    def _check(self, group: Group) -> None:
        for key in _DTYPE_KEYS:
            if (dtype := _setting(group, key)) not in _DTYPES.values():
                cause = "Small gradients vanish in it. " if dtype is torch.float16 else ""
                raise ValueError(f"{key} is {dtype!r}. {cause}Use torch.float32 or torch.bfloat16.")
        seed = _setting(group, "rounding_seed")
        if not isinstance(seed, int) or not 0 <= seed < 2**63:
            raise ValueError(f"rounding_seed is {seed!r}. Use an int from 0 to 2**63 - 1.")
        if _setting(group, "store_param_remainders") and self._has_masters():
            raise ValueError(
                "store_param_remainders=True takes the place of master weights. "
                "Leave out master_weights=True."
            )

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            self._check({**self.defaults, **param_group})
        super().add_param_group(param_group)

    def _dtype_in(self, group: Group, key: str, param: Tensor) -> torch.dtype:
        if param.dtype is torch.float64 or not is_lean(group):
            return self._state_dtype(param)
        dtype: torch.dtype = _setting(group, f"{key}_dtype")
        return dtype

    # A step

    def _run(self, step: Callable[[], None]) -> None:
        if any(is_lean(group) for group in self.param_groups):
            outside_graphs(self._run_checked, step)
        else:
            super()._run(step)

    def _run_checked(self, step: Callable[[], None]) -> None:
        for group in self.param_groups:
            self._check(group)
        step()

    def _step(self, work: Work, step: Step, update: Any) -> None:
        work = [
            (group, self._fitted(group, batches) if is_lean(group) else batches)
            for group, batches in work
        ]
        super()._step(work, step, update)

    def _survey(self, step: Step, batches: list[Batch]) -> None:
        if not any(_setting(group, "clip_grad_norm") for group in self.param_groups):
            return
        if any(is_flattened(batch.params[0]) for batch in batches):
            raise ValueError(
                "clip_grad_norm needs the norm of all gradients, but FullyShardedDataParallel has "
                "cut them into shards. Leave it out, and call that model's clip_grad_norm_."
            )
        self.grad_norm = norm = gradient_norm(batches)
        if norm is not None:
            step.norm = norm.float() * step.inv_scale(norm.device)
            self.grad_norm = step.norm[0]

    def _clipped(self, step: Step, group: Group, batch: Batch) -> Batch:
        """For fp64, whose kernel cannot clip."""
        if not (limit := _setting(group, "clip_grad_norm")):
            return batch
        factor = clipping_factor(step, limit, batch.device)[0]
        return Batch([[grad * factor for grad in batch.lists[0]], *batch.lists[1:]], batch.states)

    def _fitted(self, group: Group, batches: list[Batch]) -> list[Batch]:
        """Return batches of one dtype each, whose state is as the group now asks.

        A setting may have changed, the model may have been cast, and amp widens the state.
        """
        parts = [
            part
            for batch in batches
            for part in divide(batch, [param.dtype for param in batch.params]).values()
        ]
        for part in parts:
            if not self._is_on_device():
                cause = "its count is on the host, so each replay would round alike"
                refuse_capture(part.device, cause, "Use FusedAdam(capturable=True).")
            self._fit_moments(group, part)
            self._fit_remainders(group, part)
        return parts

    def _fit_moments(self, group: Group, batch: Batch) -> None:
        for key, moments in zip(self._state_keys, batch.lists[2:]):
            dtype = self._dtype_in(group, key, batch.params[0])
            for index in [i for i, moment in enumerate(moments) if moment.dtype is not dtype]:
                refuse_capture(batch.device, f"a parameter's {key} is not {dtype} yet", WARM_UP)
                moments[index] = batch.states[index][key] = moments[index].to(dtype)

    def _fit_remainders(self, group: Group, batch: Batch) -> None:
        if not _has_remainder(group, batch.params[0]):
            is_asked = _setting(group, "store_param_remainders")
            is_fp16 = batch.params[0].dtype is torch.float16
            if is_asked and is_fp16 and not _setting(group, "stochastic_rounding"):
                raise RuntimeError(
                    "store_param_remainders=True needs bf16 parameters, but one is fp16. Add "
                    "stochastic_rounding=True for those, or use master_weights=True instead."
                )
            for state in batch.states:
                state.pop(REMAINDER, None)
            return
        for param, state in zip(batch.params, batch.states):
            if REMAINDER not in state:
                refuse_capture(batch.device, "each replay would make the state anew", WARM_UP)
                state[REMAINDER] = torch.zeros_like(param, dtype=torch.int16)
        batch.lists.append([state[REMAINDER] for state in batch.states])

    def _update_lean(self, step: Step, group: Group, batch: Batch, count: Any) -> None:
        device, (beta1, beta2) = batch.device, group["betas"]
        counting: tuple[Any, ...] = (count, None, None)
        scale = None
        if isinstance(count, Tensor):
            counting, scale = (1, count, step.skip(device)), step.inv_scale(device)
        if limit := _setting(group, "clip_grad_norm"):
            factor = clipping_factor(step, limit, device)
            scale = factor if scale is None else factor * scale
        _lean_adam(
            *(*batch.lists[:4], batch.lists[4] if len(batch.lists) > 4 else []),
            *(*on_host_or_device(group["lr"], device), *counting, scale),
            *(float(beta1), float(beta2), float(group["eps"]), bool(group["adam_w_mode"])),
            *(bool(group["bias_correction"]), float(group["weight_decay"])),
            *(bool(_setting(group, "stochastic_rounding")), _setting(group, "rounding_seed")),
            _offsets(batch),
        )

    # Checkpoints

    def _add_to_checkpoint(self, states: dict[Any, State], saved: Group, group: Group) -> None:
        super()._add_to_checkpoint(states, saved, group)
        for key in saved.keys() & _DTYPE_KEYS:
            saved[key] = str(saved[key]).removeprefix("torch.")

    def _fit_group(self, group: Group, states: list[State], params: list[Tensor]) -> None:
        self._check(group)
        for key in group.keys() & _DTYPE_KEYS:
            group[key] = _setting(group, key)
        super()._fit_group(group, states, params)

    def _take_state(self, group: Group, param: Tensor, saved: State) -> State:
        remainder, master = saved.pop(REMAINDER, None), saved.get(MASTER)
        taken = super()._take_state(group, param, saved)
        if taken and _has_remainder(group, param):
            if master is not None:
                remainder = _remainder_of(master)
            # torch.optim casts it, if the checkpoint has passed through that.
            if remainder is not None and remainder.dtype is torch.int16:
                taken[REMAINDER] = copy_for(param, remainder, torch.int16, REMAINDER)
        return taken


def _has_remainder(group: Group, param: Tensor) -> bool:
    return bool(_setting(group, "store_param_remainders")) and param.dtype is torch.bfloat16


def _remainder_of(master: Tensor) -> Tensor:
    """Its parameter was rounded to even, so a tie may lie just beyond an int16."""
    values, remainder = local_of(master).detach(), torch.empty_like(master, dtype=torch.int16)
    bits, rounded = (each.float().view(torch.int32) for each in (values, values.bfloat16()))
    local_of(remainder).copy_((bits - rounded).clamp_(-(2**15), 2**15 - 1))
    return remainder


def _offsets(batch: Batch) -> list[int]:
    """Number the elements of a DTensor shard by shard. For shards of rows, that is their order."""
    offsets: list[int] = []
    # Asking a mesh takes longer than all else here.
    places: dict[int, list[tuple[int, int]]] = {}
    for param, spread in zip(batch.params, batch.spreads or ()):
        offsets.append(0)
        if spread is None:
            continue
        mesh, placements = spread
        if id(mesh) not in places:
            places[id(mesh)] = list(zip(mesh.shape, mesh.get_coordinate() or ()))
        shape = list(param.shape)
        for placement, (ranks, rank) in zip(placements, places[id(mesh)]):
            if (dim := getattr(placement, "dim", None)) is not None:
                size, shape[dim] = shape[dim], 1
                each = -(-size // ranks)
                first = min(rank * each, size)
                offsets[-1] += first * prod(shape)
                shape[dim] = min(each, size - first)
    return offsets
