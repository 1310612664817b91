"""Checks of a parameter group."""

from __future__ import annotations

from collections.abc import Iterable
from numbers import Real
from typing import Any

from torch import Tensor

_NEVER_NEGATIVE = ("lr", "eps", "weight_decay", "momentum", "trust_coefficient")


def check_settings(defaults: dict[str, Any], group: Any) -> None:
    """Raise for a group that is about to be added. A GPU tensor is not read, which would wait."""
    settings = {**defaults, **group} if isinstance(group, dict) else defaults
    for name in _NEVER_NEGATIVE:
        value = settings.get(name)
        is_known = isinstance(value, Real) or (isinstance(value, Tensor) and value.is_cpu)
        if is_known and not value >= 0:  # type: ignore[operator]
            raise ValueError(f"{name} is {value}. It must not be negative.")


def check_whole_tensors(name: str, params: Iterable[Tensor]) -> None:
    """For an optimizer that scales each layer's step by that layer's norms."""
    if any(
        hasattr(param, "_fsdp_flattened") or hasattr(param, "_is_flat_param") for param in params
    ):
        raise ValueError(
            f"{name} needs the norm of each layer, but FullyShardedDataParallel has merged the "
            "layers and cut them into shards. Use FusedAdam, or shard with DistributedFusedLAMB."
        )
