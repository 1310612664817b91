"""Lets one call of a forward find other functions under the names of those that it uses."""

from __future__ import annotations

from collections.abc import Mapping
from types import CellType, FunctionType
from typing import Any


def rebound(function: Any, inmost: Any, stand_ins: Mapping[str, Any]) -> Any:
    """Return a copy of the function, whose decorators lead to `inmost` with other globals."""
    names, cells = function.__globals__, function.__closure__
    if function is inmost:
        names = {**names, **stand_ins}
    else:
        inner = function.__wrapped__
        cells = tuple(
            CellType(rebound(inner, inmost, stand_ins)) if cell.cell_contents is inner else cell
            for cell in cells
        )
    copy = FunctionType(function.__code__, names, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    vars(copy).update(vars(function))
    return copy
