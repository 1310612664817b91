"""Checks of the settings that several optimizers share."""

from __future__ import annotations

from typing import Any

from apex import _abi
from apex._ops._lists import Lists


def is_decoupled(op: str, mode: int) -> bool:
    if mode not in (0, 1):
        raise RuntimeError(
            f"{op}: mode is {mode}. "
            "Use 0 to add the weight decay to the gradient, or 1 to add it to the update."
        )
    return mode == 1


def moments(
    op: str, beta1: float, beta2: float, eps: float, mode: int, corrected: bool, decay: float
) -> Any:
    """Return an ApexAdam."""
    if corrected and not (0 <= beta1 < 1 and 0 <= beta2 < 1):
        raise RuntimeError(
            f"{op}: betas are ({beta1:g}, {beta2:g}). Bias correction needs both in [0, 1)."
        )
    return _abi.Adam(beta1, beta2, eps, decay, is_decoupled(op, mode), corrected)


def step_count(lists: Lists, step: int, corrected: bool) -> int:
    """While PyTorch traces, the count stays symbolic, so that one graph serves every step."""
    if corrected and step < 1:
        raise RuntimeError(f"{lists.op}: step is {step}. Count steps from 1.")
    return 1 if lists.is_meta else step
