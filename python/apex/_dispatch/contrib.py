"""The layers of apex.contrib whose operators have their own derivatives."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from apex._dispatch import Axes, Layer, leading
from apex._ops import focal_loss as focal_operator
from apex._ops import index_mul as index_operator
from apex._ops import ops
from apex._ops._tensors import arithmetic_of

_BATCH = (0,)


def _focal_axes(logits: Tensor, *_: Any) -> Axes:
    anchors = leading(logits.dim() - 1)
    return Axes({0: anchors, 1: anchors}, [()])


def _focal_formula(logits: Tensor, targets: Tensor, divisor: Tensor, *settings: Any) -> Tensor:
    focal_operator.checked(logits, targets, divisor, *settings)
    classes, alpha, gamma, smoothing = settings
    left_out = targets.long().unsqueeze(-1) == -2
    x = logits[..., :classes].to(arithmetic_of(logits.dtype)).masked_fill(left_out, 0)
    hot = targets.unsqueeze(-1) == torch.arange(classes, device=x.device)
    toward = torch.where(hot, x, -x)
    right, wrong = logsigmoid(toward), logsigmoid(-toward)
    losses = -(gamma * wrong).exp() * ((1 - smoothing / 2) * right + smoothing / 2 * wrong)
    weighted = torch.where(hot, alpha * losses, (1 - alpha) * losses)
    return weighted.masked_fill(left_out, 0).sum() / divisor.to(x.dtype).reshape(())


def _index_run(b: Tensor, table: Tensor, index: Tensor) -> Tensor:
    return ops.index_mul_gather.default(table, b, index)


def _index_axes(*_: Tensor) -> Axes:
    return Axes({0: (0, 1), 1: (None, 1), 2: (0,)}, [(0, 1)])


def _index_formula(b: Tensor, table: Tensor, index: Tensor) -> Tensor:
    index_operator.checked(table, b, index)
    return table[index.long()] * b


def _joint_axes(f: Tensor, g: Tensor, f_len: Tensor, g_len: Tensor, ends: Any, *_: Any) -> Axes:
    if ends is not None:
        return Axes({0: (None, None, 1), 1: (None, None, 1)}, [(None, 1)])
    return Axes({0: (0, None, 1), 1: (0, None, 1), 2: _BATCH, 3: _BATCH}, [(0, None, None, 1)])


def _joint_formula(
    f: Tensor, g: Tensor, f_len: Tensor, g_len: Tensor, ends: Tensor | None, rows: int, relu: bool
) -> Tensor:
    if ends is None:
        in_f = torch.arange(f.shape[1], device=f.device) < f_len[:, None]
        in_g = torch.arange(g.shape[1], device=f.device) < g_len[:, None]
        sums, is_node = f[:, :, None] + g[:, None], in_f[:, :, None] & in_g[:, None]
    else:
        row = torch.arange(rows, device=f.device)
        is_node = row < ends[-1]
        sequence = (row[:, None] >= ends).sum(1) * is_node
        node = (row - (ends - f_len.long() * g_len)[sequence]) * is_node
        steps = g_len[sequence].clamp_min(1)
        sums = f[sequence, node // steps] + g[sequence, node % steps]
    joint = sums.masked_fill(~is_node.unsqueeze(-1), 0)
    return joint.relu() if relu else joint


def _loss_axes(x: Tensor, labels: Tensor, f_len: Tensor, y_len: Tensor, ends: Any, _: int) -> Axes:
    rows = _BATCH if ends is None else ()
    return Axes({0: rows, 1: rows, 2: rows, 3: rows}, [rows, rows])


focal_loss = Layer("focal_loss", ops.focal_loss.default, _focal_axes, _focal_formula)
index_mul = Layer("index_mul_2d", _index_run, _index_axes, _index_formula)
joint = Layer(
    "TransducerJoint", ops.transducer_joint.default, _joint_axes, _joint_formula, nests=False
)
transducer_loss = Layer("TransducerLoss", ops.transducer_loss.default, _loss_axes, nests=False)
