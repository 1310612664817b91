"""Batch normalization over the ranks of a group. The channel is axis 1.

Each rank contributes its count, mean and variance, and all combine them around the common mean, so
no sum of squares can cancel. Nothing is read on the host.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from apex._compat import is_compiling, outside_old_graphs
from apex._ops import channels
from apex.parallel._groups import ProcessGroup


def wide_dtype(input: Tensor) -> torch.dtype:
    return torch.float64 if input.dtype == torch.float64 else torch.float32


def _use_kernels(input: Tensor) -> bool:
    return input.is_cuda and input.numel() > 0 and not is_compiling()


@outside_old_graphs
def summed(tensor: Tensor, group: ProcessGroup) -> Tensor:
    if is_compiling():
        collectives = torch.ops._c10d_functional
        return collectives.wait_tensor(collectives.all_reduce(tensor, "sum", group.group_name))
    dist.all_reduce(tensor, group=group)
    return tensor


def batch_norm_alone(
    input: Tensor,
    mean: Tensor | None,
    var: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    """Return torch's batch norm, but not cuDNN's, which faults on a misaligned tensor."""
    if not torch.jit.is_tracing() and _use_kernels(input) and input.numel() > input.shape[1]:
        return torch.native_batch_norm(input, weight, bias, mean, var, training, momentum, eps)[0]
    return torch.nn.functional.batch_norm(input, mean, var, weight, bias, training, momentum, eps)


def local_statistics(input: Tensor) -> tuple[Tensor, Tensor]:
    """Return each channel's mean and biased variance, or zeros if there are no values."""
    return channels.moments(input).unbind()


def combined(counts: Tensor, means: Tensor, variances: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the count, mean and biased variance of all ranks, given a row for each."""
    count = counts.sum()
    shares = counts / count.clamp(min=1)
    mean = (shares * means).sum(0)
    return count, mean, (shares * (variances + (means - mean).square())).sum(0)


def statistics(input: Tensor, group: ProcessGroup) -> tuple[Tensor, Tensor, Tensor]:
    """Return the number of values per channel on all ranks, their mean and biased variance."""
    width = input.shape[1]
    mean, var = local_statistics(input.detach())
    # A sum of rows that are zero but for one's own gathers them, on every backend.
    rows = mean.new_zeros(dist.get_world_size(group), 1 + 2 * width)
    rows[dist.get_rank(group)] = torch.cat([mean.new_full([1], input.numel() // width), mean, var])
    return combined(*summed(rows, group).split([1, width, width], dim=1))


def normalized(
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor,
    bias: Tensor,
    z: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    """Return the output, in the input's dtype. Here and below, per-channel tensors are wide."""
    return channels.affine(input, mean, invstd * weight, bias, z, relu=relu)


def gradient_sums(grad: Tensor, input: Tensor, mean: Tensor) -> Tensor:
    """Return [2, channels]: the sums of `grad` and of `grad * (input - mean)`."""
    return channels.gated(grad, None, input, mean)[0]


def input_gradient(
    grad: Tensor, input: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor, means: Tensor
) -> Tensor:
    """Return it, given all ranks' `gradient_sums` over their count."""
    gain = invstd * weight
    shift, slope = (means * -gain).unbind()
    return channels.affine(input, mean, slope * invstd.square(), shift, grad, gain)


class Normalize(torch.autograd.Function):
    """Normalizes by `statistics`, and differentiates through them. All but the input is wide."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor,
        count: Tensor,
        mean: Tensor,
        invstd: Tensor,
        group: ProcessGroup,
    ) -> Tensor:
        ctx.group = group
        ctx.save_for_backward(input, weight, count, mean, invstd)
        return normalized(input, mean, invstd, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() and not is_compiling():
            raise RuntimeError(
                "SyncBatchNorm has no second derivative across ranks. "
                "Use torch.nn.BatchNorm where create_graph=True is needed."
            )
        input, weight, count, mean, invstd = ctx.saved_tensors
        grad, input = channels.arranged(grad, input), channels.arranged(input, input)
        sums, grad_input = gradient_sums(grad, input, mean), None
        if ctx.needs_input_grad[0]:
            means = summed(sums.clone(), ctx.group) / count.clamp(min=1)
            grad_input = input_gradient(grad, input, mean, invstd, weight, means)
        return grad_input, sums[1] * invstd, sums[0], None, None, None, None
