"""Rotary position embedding, and its transpose."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from apex import _abi
from apex._ops._call import Call
from apex._ops._registry import define
from apex._ops._tensors import (
    Operands,
    aligned,
    arithmetic_of,
    described,
    has_work,
    in_kernel,
)


def check(
    x: Tensor, table: Tensor, sines: Tensor | None, offsets: Tensor | None, blocks: int
) -> None:
    operands = Operands("fused RoPE", "the input", x)
    operands.floating("the table", table)
    if sines is not None:
        operands.floating("the sines", sines, table.shape)
    if x.dim() != 4 or table.dim() != 4 or table.shape[1:3] != (1, 1):
        raise operands.error(
            f"the input has shape {list(x.shape)} and the table {list(table.shape)}. "
            "They must be [s, b, h, d] and [s, 1, 1, r]."
        )
    positions, _, _, rotated = table.shape
    if blocks <= 0 or rotated % (2 * blocks) != 0 or rotated > x.shape[3]:
        raise operands.error(
            f"the table has {rotated} channels. Use a multiple of {2 * blocks} that is at most "
            f"the input's {x.shape[3]}."
        )
    if offsets is None:
        if positions < x.shape[0]:
            raise operands.error(
                f"the input has {x.shape[0]} positions, but the table only {positions}. "
                "Use a longer table."
            )
        return
    operands.present("cu_seqlens", offsets)
    is_vector = offsets.dtype in (torch.int32, torch.int64) and offsets.dim() == 1
    if not is_vector or offsets.shape[0] == 0 or positions == 0:
        raise operands.error(
            f"cu_seqlens is {described(offsets)} and the table has {positions} positions. Give "
            "batch + 1 integer offsets, and a table as long as the longest sequence."
        )


def rows_of(table: Tensor, starts: Tensor | None, x: Tensor, first: int = 0) -> Tensor:
    """Return a table's row for each step along the input's first axis, counted from `first`."""
    if starts is None:
        return table[first : first + len(x)].to(arithmetic_of(x.dtype))
    tokens = torch.arange(first, first + len(x), dtype=starts.dtype, device=starts.device)
    sequences = torch.searchsorted(starts, tokens, right=True).sub_(1).clamp_min_(0)
    positions = tokens - starts.index_select(0, sequences)
    known = positions.clamp(0, len(table) - 1)
    rows = table.index_select(0, known).to(arithmetic_of(x.dtype))
    lacking = (known != positions) & (tokens < starts[-1])
    return rows.masked_fill_(lacking.view(-1, 1, 1, 1), math.nan)


def _in_torch(x: Tensor, cos: Tensor, sin: Tensor, half: int, transposed: bool, y: Tensor) -> None:
    rotated = cos.shape[3]
    y[..., rotated:] = x[..., rotated:]
    for start in range(0, rotated, 2 * half or 1):
        first, second = slice(start, start + half), slice(start + half, start + 2 * half)
        for own, other, sign in ((first, second, -1), (second, first, 1)):
            cross = x[..., other] * sin[..., other if transposed else own]
            along = x[..., own] * cos[..., own]
            y[..., own] = along.add_(cross, alpha=-sign if transposed else sign)


def _describe(call: Call, tensor: Tensor) -> Any:
    strides = tuple(0 if tensor.shape[axis] == 1 else tensor.stride(axis) for axis in range(3))
    return _abi.RopeTensor(call.array(tensor), strides)


@define(
    "(Tensor x, Tensor table, Tensor? sines, Tensor? offsets, int blocks, bool transposed,"
    " bool batch_first) -> Tensor"
)
def rope(
    x: Tensor,
    table: Tensor,
    sines: Tensor | None,
    offsets: Tensor | None,
    blocks: int,
    transposed: bool,
    batch_first: bool,
) -> Tensor:
    """The table holds angles, or cosines if there are sines.

    Its channels form `blocks` blocks, whose halves turn with each other. With `batch_first` the
    result lies in memory as [b, s, h, d].
    """
    check(x, table, sines, offsets, blocks)
    s, b, h, d = x.shape
    y = x.new_empty((b, s, h, d)).transpose_(0, 1) if batch_first else x.new_empty(x.shape)
    if not has_work(x):
        return y

    rotated = table.shape[3]
    half = rotated // (2 * blocks)
    starts = None if offsets is None else aligned(offsets.int())
    if not in_kernel(x):
        rows = rows_of(table, starts, x)
        cos, sin = (rows.cos(), rows.sin()) if sines is None else (rows, rows_of(sines, starts, x))
        _in_torch(x, cos, sin, half, transposed, y)
        return y

    call = Call(x.device)
    settings = _abi.Rope(
        *(s, b, h, d, rotated, half, call.array(aligned(table))),
        *(call.array(None if sines is None else aligned(sines)), table.shape[0]),
        *(call.address(starts), 0 if starts is None else starts.numel(), transposed),
    )
    source = x if x.stride(3) == 1 and not x.is_neg() else aligned(x)
    call.run("apex_rope", settings, _describe(call, source), _describe(call, y))
    return y
