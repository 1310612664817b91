"""The steps of a batch norm over several ranks, without autograd. The caller communicates.

The channel is axis 1, or in the `c_last` forms the last axis. Statistics and sums are fp32, or fp64
for fp64 input. A weight or bias may be None.
"""

from __future__ import annotations

import torch
from torch import Tensor

from apex.parallel import _batch_norm
from syncbn import _arguments


@torch.no_grad()
def welford_mean_var(input: Tensor) -> list[Tensor]:
    """Return this rank's [mean, biased variance]."""
    _arguments.check_input(input)
    return list(_batch_norm.local_statistics(input))


@torch.no_grad()
def welford_parallel(mean: Tensor, var: Tensor, count: Tensor, eps: float) -> list[Tensor]:
    """Return all ranks' [mean, unbiased variance, inv_std], given a row and a count for each."""
    _arguments.check_input(mean)
    counts = _arguments.counts(count, mean)
    for name, rows in (("mean", mean), ("var", var)):
        _arguments.check(name, rows, (counts.shape[0], mean.shape[-1]), mean)
    total, mean, var = _batch_norm.combined(counts, mean.to(counts.dtype), var.to(counts.dtype))
    return [mean, var * (total / (total - 1).clamp(min=1)), torch.rsqrt(var + eps)]


@torch.no_grad()
def batchnorm_forward(
    input: Tensor, mean: Tensor, inv_std: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    """Return `(input - mean) * inv_std * weight + bias` in the input's dtype."""
    _arguments.check_input(input)
    return _forward(input, None, mean, inv_std, weight, bias, False)


def _forward(
    input: Tensor,
    z: Tensor | None,
    mean: Tensor,
    inv_std: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    relu: bool,
) -> Tensor:
    weight, bias = _arguments.or_filled(weight, 1, input), _arguments.or_filled(bias, 0, input)
    mean, inv_std, weight, bias = _arguments.per_channel(
        input, mean=mean, inv_std=inv_std, weight=weight, bias=bias
    )
    return _batch_norm.normalized(input, mean, inv_std, weight, bias, z, relu)


@torch.no_grad()
def reduce_bn(
    dy: Tensor, input: Tensor, mean: Tensor, inv_std: Tensor, weight: Tensor | None
) -> list[Tensor]:
    """Return this rank's [sum of dy, sum of dy * (input - mean), dweight, dbias]."""
    dy, weight = _arguments.like_input("dy", dy, input), _arguments.or_filled(weight, 1, input)
    vectors = _arguments.per_channel(input, mean=mean, inv_std=inv_std, weight=weight)
    total, moment = _batch_norm.gradient_sums(dy, input, vectors[0]).unbind()
    # dbias is a copy, because callers reduce the sums in place.
    return [total, moment, (moment * inv_std).to(weight.dtype), total.to(weight.dtype, copy=True)]


@torch.no_grad()
def batchnorm_backward(
    dy: Tensor,
    input: Tensor,
    mean: Tensor,
    inv_std: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    count: Tensor,
) -> Tensor:
    """Return the input's gradient, given `reduce_bn`'s sums over all ranks and each one's count."""
    dy, weight = _arguments.like_input("dy", dy, input), _arguments.or_filled(weight, 1, input)
    mean, inv_std, weight, *sums = _arguments.per_channel(
        input, mean=mean, inv_std=inv_std, weight=weight, sum_dy=sum_dy, sum_dy_xmu=sum_dy_xmu
    )
    means = torch.stack(sums) / _arguments.counts(count, input).sum().clamp(min=1)
    return _batch_norm.input_gradient(dy, input, mean, inv_std, weight, means)


def welford_mean_var_c_last(input: Tensor) -> list[Tensor]:
    return welford_mean_var(_arguments.as_rows(input))


@torch.no_grad()
def batchnorm_forward_c_last(
    input: Tensor,
    z: Tensor | None,
    mean: Tensor,
    inv_std: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    fuse_relu: bool,
) -> Tensor:
    """Normalize, add `z` if given, then apply the ReLU if asked."""
    rows = _arguments.as_rows(input)
    z = None if z is None else _arguments.as_rows(_arguments.like_input("z", z, input))
    return _forward(rows, z, mean, inv_std, weight, bias, bool(fuse_relu)).reshape(input.shape)


@torch.no_grad()
def relu_bw_c_last(
    dy: Tensor,
    input: Tensor,
    z: Tensor | None,
    mean: Tensor,
    inv_std: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    """Return `dy` with zeros where the ReLU gave zero. That is also the gradient of `z`."""
    dy = _arguments.like_input("dy", dy, input)
    output = batchnorm_forward_c_last(input, z, mean, inv_std, weight, bias, False)
    return torch.ops.aten.threshold_backward.default(dy, output, 0)


def reduce_bn_c_last(
    dy: Tensor, input: Tensor, mean: Tensor, inv_std: Tensor, weight: Tensor | None
) -> list[Tensor]:
    dy = _arguments.like_input("dy", dy, input)
    return reduce_bn(_arguments.as_rows(dy), _arguments.as_rows(input), mean, inv_std, weight)


def batchnorm_backward_c_last(
    dy: Tensor,
    input: Tensor,
    mean: Tensor,
    inv_std: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    count: Tensor,
) -> Tensor:
    rows = _arguments.as_rows(_arguments.like_input("dy", dy, input)), _arguments.as_rows(input)
    grad = batchnorm_backward(*rows, mean, inv_std, weight, sum_dy, sum_dy_xmu, count)
    return grad.reshape(input.shape)
