"""The operators between a transformer's matrix products: add and norm, gates, and RoPE."""

from __future__ import annotations

from typing import Any, Callable

from torch import Tensor

from apex._dispatch import Axes, Layer, leading
from apex._exporting import is_exporting
from apex._ops import add_norm, gated, operator, rope_qk

Function = Callable[..., Any]


def _run(name: str, formula: Function) -> Function:
    fused = operator(name)
    return lambda *arguments: (formula if is_exporting() else fused)(*arguments)


def _norm_axes(x: Tensor, *_: Any) -> Axes:
    rows = leading(x.dim() - 1)
    return Axes({0: rows, 1: rows}, [rows, rows])


def _gate_axes(gate: Tensor, *_: Any) -> Axes:
    every = leading(gate.dim())
    return Axes({0: every, 1: every}, [every])


def _rope_axes(x: Tensor, cos: Tensor, _: Tensor) -> Axes:
    heads, table = leading(3), (None if cos.shape[0] == 1 else 0, 2)
    return Axes({0: heads, 1: table, 2: table}, [heads])


def _of_one(rotate: Function) -> Function:
    return lambda x, cos, sin: rotate(x, x.detach()[:, :0], cos, sin)[0]


norm = Layer("fused add and norm", _run("add_norm", add_norm.formula), _norm_axes, add_norm.formula)
gate = Layer("gated activation", _run("gated", gated.formula), _gate_axes, gated.formula)
rope = _run("rope_qk", rope_qk.formula)
# q and k differ in their heads, which no label could describe. So they are cut one at a time.
rope_of_one = Layer(rope_qk.NAME, _of_one(rope), _rope_axes, _of_one(rope_qk.formula), nests=False)
