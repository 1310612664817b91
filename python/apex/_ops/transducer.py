"""The joint and the loss of an RNN transducer, on padded or packed lattices."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from apex import _abi
from apex._ops._call import Call
from apex._ops._registry import define, ops
from apex._ops._tensors import Operands, arithmetic_of, dense, kernel_dtype

_JOINT = (
    "Tensor f, Tensor g, Tensor f_len, Tensor g_len, Tensor? ends, SymInt packed_rows, bool relu"
)
_LOSS = "Tensor x, Tensor labels, Tensor f_len, Tensor y_len, Tensor? ends, SymInt blank"
_NODE_WIDTH = len(_abi.TransducerNode._fields_)


class _Lattices(Operands):
    """The lengths of a batch, and the ends of its sequences if they are packed."""

    # A lattice has this many steps more than its length says.
    extra_steps: int
    steps_name: str

    def take(self, batch: int, frames: Tensor, steps: Tensor, ends: Tensor | None) -> None:
        self.integral("f_len", frames, (batch,))
        self.integral(self.steps_name, steps, (batch,))
        if ends is not None:
            self.integral("batch_offset", ends, (batch,))
        self.batch, self._lengths = batch, (frames, steps, ends)
        self.has_work = not frames.is_meta and batch > 0
        self.call = Call(self.device)

    def lattices(self, rows: int, cols: int, frames: int, steps: int) -> Any:
        if self.device.type == "cpu":  # Elsewhere the check would wait for a GPU.
            self._check_lengths(rows, frames, steps - self.extra_steps)
        *counts, ends = (
            self.call.address(None if t is None else dense(t, torch.int64)) for t in self._lengths
        )
        return _abi.Lattices(self.batch, rows, cols, frames, steps, *counts, self.extra_steps, ends)

    def _check_lengths(self, rows: int, most_frames: int, most_steps: int) -> None:
        frames, steps, ends = (None if t is None else t.tolist() for t in self._lengths)
        end = 0
        for b, (f, s) in enumerate(zip(frames or (), steps or ())):
            end += f * (s + self.extra_steps)
            packed_well = ends is None or ends[b] == end <= rows
            if packed_well and 0 <= f <= most_frames and 0 <= s <= most_steps:
                continue
            packing = (
                " batch_offset must be the running sum of f_len * "
                f"{'(y_len + 1)' if self.extra_steps else 'g_len'}, and end within the {rows} "
                "packed rows."
            )
            raise self.error(
                f"sequence {b} has f_len {f} and {self.steps_name} {s}. They must be from 0 to "
                f"{most_frames} and to {most_steps}.{packing if ends else ''}"
            )


class _Joint(_Lattices):
    extra_steps, steps_name = 0, "g_len"

    def __init__(
        self,
        f: Tensor,
        g: Tensor,
        f_len: Tensor,
        g_len: Tensor,
        ends: Tensor | None,
        packed_rows: int,
        relu: bool,
    ) -> None:
        super().__init__("TransducerJoint", "f", f)
        self.ranked("f", f, "batch", "frames", "hidden")
        self.floating("g", g)
        self.ranked("g", g, "batch", "steps", "hidden")
        (batch, frames, cols), steps = f.shape, g.shape[1]
        self.shaped("g", g, (batch, steps, cols))
        self.take(batch, f_len, g_len, ends)
        self.shape = (batch, frames, steps, cols) if ends is None else (packed_rows, cols)
        self.dtype = torch.promote_types(f.dtype, g.dtype)
        self.kernel_dtype = kernel_dtype(f, self.dtype)
        if self.has_work:
            lattices = self.lattices(math.prod(self.shape[:-1]), cols, frames, steps)
            arrays = (self.call.array(dense(t, self.kernel_dtype)) for t in (f, g))
            self.settings = _abi.TransducerJoint(lattices, *arrays, relu)


class _Loss(_Lattices):
    extra_steps, steps_name = 1, "y_len"

    def __init__(
        self,
        x: Tensor,
        labels: Tensor,
        f_len: Tensor,
        y_len: Tensor,
        ends: Tensor | None,
        blank: int,
    ) -> None:
        super().__init__("TransducerLoss", "x", x)
        padded = ends is None
        leading = ("batch", "frames", "labels + 1") if padded else ("packed rows",)
        self.ranked("x", x, *leading, "classes")
        self.integral("label", labels)
        self.ranked("label", labels, "batch", "labels")
        batch, label_cols, cols = (x if padded else labels).shape[0], labels.shape[1], x.shape[-1]
        self.shaped("label", labels, (batch, label_cols))
        self.take(batch, f_len, y_len, ends)
        if not 0 <= blank < cols:
            raise self.error(f"blank_idx is {blank}, but must be from 0 to {cols - 1}.")
        if padded and x.shape[2] > label_cols + 1:
            raise self.error(
                f"x has {x.shape[2]} steps, but label has only {label_cols} columns. It needs one "
                "for each step but the last."
            )
        self.node_shape = (*x.shape[:-1], _NODE_WIDTH)
        if not self.has_work:
            return
        frames, steps = x.shape[1:3] if padded else (x.shape[0], label_cols + 1)
        labels = dense(labels, torch.int64)
        self.settings = _abi.TransducerLoss(
            self.lattices(x.numel() // cols, cols, frames, steps),
            self.call.array(dense(x, kernel_dtype(x, x.dtype))),
            *(self.call.address(labels), label_cols, blank),
        )
        if x.is_cpu:
            used = torch.arange(label_cols, device="cpu") < y_len.unsqueeze(1)
            for b, u in (used & ((labels < 0) | (labels >= cols))).nonzero().tolist():
                raise IndexError(
                    f"TransducerLoss: label[{b}, {u}] is {int(labels[b, u])}, but must be from 0 "
                    f"to {cols - 1}."
                )


def _save_joint(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.settings = inputs[5:]


@once_differentiable
def _joint_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grads = ops.transducer_joint_backward.default(grad, *ctx.saved_tensors, *ctx.settings)
    return *grads, None, None, None, None, None


@define(f"({_JOINT}) -> Tensor", _save_joint, _joint_backward)
def transducer_joint(f: Tensor, *rest: Any) -> Tensor:
    joint = _Joint(f, *rest)
    if not joint.has_work:
        return f.new_zeros(joint.shape, dtype=joint.dtype)
    out = f.new_empty(joint.shape, dtype=joint.kernel_dtype)
    joint.call.run("apex_transducer_joint_forward", joint.settings, joint.call.array(out))
    return out.to(joint.dtype)


@define(f"(Tensor dout, {_JOINT}) -> (Tensor, Tensor)")
def transducer_joint_backward(
    dout: Tensor, f: Tensor, g: Tensor, *rest: Any
) -> tuple[Tensor, Tensor]:
    joint = _Joint(f, g, *rest)
    joint.floating("the output's gradient", dout, joint.shape)
    df, dg = (t.new_empty(t.shape, dtype=joint.kernel_dtype) for t in (f, g))
    if joint.has_work:
        arrays = map(joint.call.array, (dense(dout, joint.kernel_dtype), df, dg))
        joint.call.run("apex_transducer_joint_backward", joint.settings, *arrays)
    return df.to(f.dtype), dg.to(g.dtype)


def _save_loss(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1], *inputs[:5])
    ctx.blank = inputs[5]


@once_differentiable
def _loss_backward(ctx: Any, grad: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 6
    grad_x = ops.transducer_loss_backward.default(grad, *ctx.saved_tensors, ctx.blank)
    return grad_x, None, None, None, None, None


@define(f"({_LOSS}) -> (Tensor, Tensor)", _save_loss, _loss_backward)
def transducer_loss(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """Return the losses, and an ApexTransducerNode in place of each row of x."""
    loss = _Loss(x, *rest)
    losses = x.new_empty(loss.batch, dtype=arithmetic_of(x.dtype))
    nodes = x.new_empty(loss.node_shape, dtype=torch.float64)
    if not loss.has_work:
        return losses, nodes.zero_()
    loss.settings.nodes = nodes.data_ptr()
    loss.call.run("apex_transducer_loss_forward", loss.settings, losses.data_ptr())
    return losses, nodes


@define(f"(Tensor dlosses, Tensor nodes, {_LOSS}) -> Tensor")
def transducer_loss_backward(dlosses: Tensor, nodes: Tensor, x: Tensor, *rest: Any) -> Tensor:
    loss = _Loss(x, *rest)
    loss.floating("the losses' gradient", dlosses, (loss.batch,))
    loss.floating("nodes", nodes, loss.node_shape)
    if not loss.has_work:
        return x.new_zeros(x.shape)
    call, dx = loss.call, x.new_empty(x.shape, dtype=kernel_dtype(x, x.dtype))
    loss.settings.nodes = call.address(dense(nodes, torch.float64))
    scales = call.address(dense(dlosses, arithmetic_of(x.dtype)))
    call.run("apex_transducer_loss_backward", loss.settings, scales, call.array(dx))
    return dx.to(x.dtype)
