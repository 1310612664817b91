"""Tuning results by kernel, for each size of OpenFold's parallel group. Ours need no tuning."""

from typing import Any

_auto_tuned_config_ampere: dict[int, dict[str, Any]] = {size: {} for size in (0, 1, 2, 4, 8)}
