"""table[index] * b, and its transpose. The derivatives of each, of any order, are made of both."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex import _abi
from apex._ops._call import Call
from apex._ops._registry import define, ops
from apex._ops._tensors import Operands, arithmetic_of, dense, has_work


def checked(a: Tensor, b: Tensor, index: Tensor) -> Operands:
    operands = Operands("index_mul_2d", "in1", a)
    operands.ranked("in1", a, "table rows", "columns")
    operands.integral("idx1", index)
    operands.ranked("idx1", index, "rows")
    operands.floating("in2", b, (index.shape[0], a.shape[1]))
    return operands


def _from_start(index: Tensor, table_rows: int) -> Tensor:
    """Count the index from the table's start, and check its range where that needs no waiting."""
    wide = index.long()
    if wide.is_cpu:
        low, high = map(int, wide.aminmax())
        if low < -table_rows or high >= table_rows:
            raise IndexError(
                f"index_mul_2d: idx1 holds {low if high < table_rows else high}, but in1 has "
                f"{table_rows} rows."
            )
    return wide.add(wide < 0, alpha=table_rows)


def _sorted(rows: Tensor, table_rows: int) -> tuple[Tensor, Tensor]:
    """Return the keys, from -1 to `table_rows`, and the order. The sort takes a pass a byte."""
    dtype = torch.int16 if table_rows < 2**15 else torch.int32 if table_rows < 2**31 else rows.dtype
    return rows.clamp(-1, table_rows).to(dtype).sort(stable=True)


def _describe(call: Call, table_rows: int, a: Tensor, b: Tensor, out: Tensor, index: Tensor) -> Any:
    arrays = call.array(dense(a, out.dtype)), call.array(dense(b, out.dtype)), call.array(out)
    return _abi.IndexMul(table_rows, *b.shape, *arrays, call.address(dense(index, torch.int64)))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])


def _gather_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    table, b, index = ctx.saved_tensors
    of_table, of_b = ctx.needs_input_grad[:2]
    if of_table and of_b and not torch.is_grad_enabled():
        return *ops.index_mul_backward.default(grad, table, b, index), None
    return (
        ops.index_mul_scatter.default(grad, b, index, table.shape[0]) if of_table else None,
        ops.index_mul_gather.default(table, grad, index) if of_b else None,
        None,
    )


def _scatter_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, b, index = ctx.saved_tensors
    of_a, of_b = ctx.needs_input_grad[:2]
    return (
        ops.index_mul_gather.default(grad, b, index) if of_a else None,
        ops.index_mul_gather.default(grad, a, index) if of_b else None,
        None,
        None,
    )


@define("(Tensor table, Tensor b, Tensor index) -> Tensor", _save, _gather_backward)
def index_mul_gather(table: Tensor, b: Tensor, index: Tensor) -> Tensor:
    checked(table, b, index)
    dtype = torch.promote_types(table.dtype, b.dtype)
    if not has_work(b):
        return b.new_empty(b.shape, dtype=dtype)
    if len(table) == 0:
        raise IndexError("index_mul_2d: idx1 is not empty, but in1 has 0 rows.")
    if b.is_cpu:
        return dense(table.index_select(0, _from_start(index, len(table))), dtype).mul_(b)
    call, out = Call(b.device), b.new_empty(b.shape, dtype=dtype)
    call.run("apex_index_mul_gather", _describe(call, len(table), table, b, out, index))
    return out


@define("(Tensor a, Tensor b, Tensor index, SymInt table_rows) -> Tensor", _save, _scatter_backward)
def index_mul_scatter(a: Tensor, b: Tensor, index: Tensor, table_rows: int) -> Tensor:
    checked(a, b, index).shaped("the gradient", a, b.shape)
    out = b.new_empty((table_rows, b.shape[1]), dtype=torch.promote_types(a.dtype, b.dtype))
    if not has_work(out) or not has_work(b):
        return out.zero_()
    rows = _from_start(index, table_rows)
    if b.is_cpu:
        wide = arithmetic_of(out.dtype)
        return out.to(wide).zero_().index_add_(0, rows, a.to(wide) * b).to(out.dtype)
    call, (keys, order) = Call(b.device), _sorted(rows, table_rows)
    settings = _describe(call, table_rows, a, b, out, keys)
    call.run("apex_index_mul_scatter", settings, call.address(dense(order)))
    return out


@define("(Tensor grad, Tensor table, Tensor b, Tensor index) -> (Tensor, Tensor)")
def index_mul_backward(
    grad: Tensor, table: Tensor, b: Tensor, index: Tensor
) -> tuple[Tensor, Tensor]:
    """Return both gradients of the gather. The GPU reads `grad` only once for them."""
    checked(table, b, index).floating("the gradient", grad, b.shape)
    table_rows, dtype = table.shape[0], torch.promote_types(grad.dtype, b.dtype)
    alike = dtype is torch.promote_types(grad.dtype, table.dtype)
    if not (b.is_cuda and alike and has_work(b) and has_work(table)):
        return index_mul_scatter(grad, b, index, table_rows), index_mul_gather(table, grad, index)
    call, (keys, order) = Call(b.device), _sorted(_from_start(index, table_rows), table_rows)
    of_table, of_b = (b.new_empty(t.shape, dtype=dtype) for t in (table, b))
    settings = _describe(call, table_rows, grad, b, of_table, keys)
    arrays = call.array(dense(table, dtype)), call.array(of_b)
    call.run("apex_index_mul_backward", settings, call.address(dense(order)), *arrays)
    return of_table, of_b
