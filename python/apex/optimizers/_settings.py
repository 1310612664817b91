"""A parameter group holds every setting that changes the arithmetic."""

from __future__ import annotations

from collections.abc import Iterable
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from apex.optimizers._batches import Group
from apex.optimizers._scalars import refuse_capture, scalar

_NEVER_NEGATIVE = ("lr", "eps", "weight_decay", "momentum", "trust_coefficient", "clip_grad_norm")
# Settings of torch.optim that no fused optimizer has.
FOREIGN = ("amsgrad", "lr_decay")
# FusedAdam's settings that save memory or a pass over it, and what a group that lacks one has.
LEAN = {
    "exp_avg_dtype": torch.float32,
    "exp_avg_sq_dtype": torch.float32,
    "store_param_remainders": False,
    "stochastic_rounding": False,
    "rounding_seed": 0,
    "clip_grad_norm": None,
}


def switch(key: str, inverted: bool = False) -> Any:
    """Return the attribute, 0 or 1, under which Apex has a setting. Writing it sets all groups."""

    def read(optimizer: Any) -> int:
        return int(bool(optimizer.param_groups[0].get(key, optimizer.defaults[key])) != inverted)

    def write(optimizer: Any, value: Any) -> None:
        # A subclass may write it before the constructor does.
        if hasattr(optimizer, "param_groups"):
            for group in (optimizer.defaults, *optimizer.param_groups):
                group[key] = bool(value) != inverted

    return property(read, write)


def _is_known(value: Any) -> bool:
    """A GPU tensor is not read, which would wait."""
    return isinstance(value, Real) or (isinstance(value, Tensor) and value.is_cpu)


def check_settings(defaults: Group, group: Any) -> None:
    """Raise for a group that is about to be added."""
    settings = {**defaults, **group} if isinstance(group, dict) else defaults
    for name in _NEVER_NEGATIVE:
        if _is_known(value := settings.get(name)) and not value >= 0:  # type: ignore[operator]
            raise ValueError(f"{name} is {value}. It must not be negative.")
    for beta in filter(_is_known, settings["betas"] if "betas" in defaults else ()):
        if not 0 <= beta <= 1 or (beta == 1 and settings["bias_correction"]):
            raise ValueError(f"betas are {settings['betas']}. Both must be in [0, 1).")
    is_nesterov = "nesterov" in defaults and settings["nesterov"]
    if is_nesterov and (settings["momentum"] == 0 or settings["dampening"] != 0):
        raise ValueError("nesterov=True needs a momentum above 0, and a dampening of 0.")
    for name in (*FOREIGN, "initial_accumulator_value"):
        if settings.get(name):
            raise ValueError(
                f"A group has {name}={settings[name]}, which the fused optimizers lack. "
                "Give its parameters to an optimizer of torch.optim."
            )


def refuse_amsgrad(amsgrad: bool, name: str) -> None:
    if amsgrad:
        raise RuntimeError(f"{name} has no AMSGrad variant. Use torch.optim.Adam for it.")


def complete(group: Group, source: Group, defaults: Group) -> None:
    """Give a group the settings that it lacks: the source's, or else the defaults."""
    for key, value in defaults.items():
        # torch adds the first to the defaults when it loads, and the second is no setting.
        if key not in group and key not in ("differentiable", "step"):
            group[key] = source.get(key, value)


def place_rate(group: Group, device: torch.device) -> None:
    """Make `lr` a tensor on the device. One that is a tensor stays that object, for its owner."""
    lr = group["lr"]
    if not isinstance(lr, Tensor):
        group["lr"] = scalar(lr, device)
    elif lr.is_cpu and device.type == "cuda":
        remedy = "Pass a number or a GPU tensor, and take one step before the capture."
        refuse_capture(device, "its lr is on the CPU", remedy)
        if lr._base is None:
            lr.data = scalar(lr, device, lr.dtype).view_as(lr)


def moment_settings(group: Group, step: Any) -> tuple[Any, ...]:
    """Return the arguments of LAMB's and NovoGrad's functions from `beta1` to `grad_averaging`."""
    switches = int(group["bias_correction"]), group["weight_decay"], int(group["grad_averaging"])
    return *group["betas"], group["eps"], step, *switches


def is_flattened(param: Tensor) -> bool:
    """Whether it is a shard of FullyShardedDataParallel's."""
    return hasattr(param, "_fsdp_flattened") or hasattr(param, "_is_flat_param")


def check_whole_tensors(name: str, params: Iterable[Tensor]) -> None:
    """For an optimizer that scales each layer's step by that layer's norms."""
    if any(map(is_flattened, params)):
        raise ValueError(
            f"{name} needs the norm of each layer, but FullyShardedDataParallel has merged the "
            "layers and cut them into shards. Use FusedAdam, or shard with DistributedFusedLAMB."
        )
