"""Batch normalization over the ranks of a group. The channel is axis 1.

Each rank contributes its count, mean and variance, and all combine them around the common mean, so
no sum of squares can cancel. Nothing is read on the host. On a GPU the passes over the input are
kernels, all but one ATen's; elsewhere, and for a compiler, they are written out.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from apex._compat import is_compiling, outside_old_graphs
from apex._ops import ops
from apex.parallel._groups import ProcessGroup


def wide_dtype(input: Tensor) -> torch.dtype:
    return torch.float64 if input.dtype == torch.float64 else torch.float32


def _use_kernels(input: Tensor) -> bool:
    return input.is_cuda and input.numel() > 0 and not is_compiling()


def _dense(tensor: Tensor) -> Tensor:
    formats = torch.channels_last, torch.channels_last_3d
    channels_last = any(tensor.is_contiguous(memory_format=layout) for layout in formats)
    return tensor if channels_last else tensor.contiguous()


def _other_axes(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def _spread(per_channel: Tensor, input: Tensor) -> Tensor:
    return per_channel.view([-1] + [1] * (input.dim() - 2))


@outside_old_graphs
def _summed(tensor: Tensor, group: ProcessGroup) -> Tensor:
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
    if input.numel() == 0:
        mean = input.new_zeros(input.shape[1], dtype=wide_dtype(input))
        return mean, torch.zeros_like(mean)
    if _use_kernels(input):
        # The kernel returns (var + eps) ** -0.5. This eps only keeps that finite.
        mean, invstd = torch.batch_norm_stats(_dense(input), 1e-30)
        return mean, invstd.pow(-2)
    var, mean = torch.var_mean(input.to(wide_dtype(input)), _other_axes(input), correction=0)
    return mean, var


def combined(counts: Tensor, means: Tensor, variances: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the count, mean and biased variance of all ranks, given a row for each."""
    count = counts.sum()
    shares = counts / count.clamp(min=1)
    mean = (shares * means).sum(0)
    return count, mean, (shares * (variances + (means - mean).square())).sum(0)


def statistics(input: Tensor, group: ProcessGroup) -> tuple[Tensor, Tensor, Tensor]:
    """Return the number of values per channel on all ranks, their mean and biased variance."""
    channels = input.shape[1]
    mean, var = local_statistics(input.detach())
    # A sum of rows that are zero but for one's own gathers them, on every backend.
    rows = mean.new_zeros(dist.get_world_size(group), 1 + 2 * channels)
    rows[dist.get_rank(group)] = torch.cat(
        [mean.new_full([1], input.numel() // channels), mean, var]
    )
    return combined(*_summed(rows, group).split([1, channels, channels], dim=1))


def normalized(input: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return the output, in the input's dtype. Here and below, per-channel tensors are wide."""
    if _use_kernels(input):
        return torch.batch_norm_elemt(_dense(input), weight, bias, mean, invstd, 0.0)
    centred = input - _spread(mean, input)
    output = centred * _spread(invstd * weight, input) + _spread(bias, input)
    # PyTorch 2.11's compiler loses the gradient of an output that a cast returned unchanged.
    return output if output.dtype == input.dtype else output.to(input.dtype)


def gradient_sums(
    grad: Tensor, input: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each channel's sums of `grad` and of `grad * (input - mean)`."""
    if _use_kernels(input):
        grad, input = _dense(grad), _dense(input)
        if grad.stride(1) != 1 or input.stride(1) != 1:
            # ATen's kernel for this layout rounds each product to the input's dtype.
            return ops.channel_sums.default(grad, input, mean).unbind()
        total, moment, _, _ = torch.batch_norm_backward_reduce(
            grad, input, mean, invstd, weight, True, True, True
        )
        return total, moment
    grad, centred = grad.to(mean.dtype), input - _spread(mean, input)
    return grad.sum(_other_axes(input)), (grad * centred).sum(_other_axes(input))


def input_gradient(
    grad: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor,
    sums: Tensor,
    count: Tensor,
) -> Tensor:
    """Return it from all ranks' count, and their two `gradient_sums` one after the other."""
    mean_grad, mean_moment = (sums / count.clamp(min=1)).chunk(2)
    if _use_kernels(input):
        # The kernel divides its sums by a count, and these are means already.
        one = torch.ones(1, dtype=torch.int32, device=input.device)
        return torch.batch_norm_backward_elemt(
            _dense(grad), _dense(input), mean, invstd, weight, mean_grad, mean_moment, one
        )
    centred, slope = input - _spread(mean, input), _spread(mean_moment * invstd.square(), input)
    inner = grad - _spread(mean_grad, input) - centred * slope
    return (inner * _spread(invstd * weight, input)).to(input.dtype)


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
        if _use_kernels(input):  # One copy serves both passes.
            grad, input = _dense(grad), _dense(input)
        total, moment = gradient_sums(grad, input, mean, invstd, weight)
        grad_input = None
        if ctx.needs_input_grad[0]:
            sums = _summed(torch.cat([total, moment]), ctx.group)
            grad_input = input_gradient(grad, input, mean, invstd, weight, sums, count)
        return grad_input, moment * invstd, total, None, None, None, None
