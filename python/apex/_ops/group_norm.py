"""GroupNorm with an optional SiLU. The input may have any strides; results are channels-last.

The kernels serve the GPU, and PyTorch the CPU, fp64, empty tensors and second derivatives.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from apex import _abi
from apex._ops._call import Call
from apex._ops._registry import compose, define, is_differentiated, operator
from apex._ops._tensors import Operands, arithmetic_of, dense, is_batched

_PARAMETERS = "Tensor x, int groups, Tensor? weight, Tensor? bias, float eps, bool silu"


class _Norm(Operands):
    """The checked operands of either pass."""

    def __init__(
        self,
        x: Tensor,
        groups: int,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        silu: bool,
    ) -> None:
        super().__init__("GroupNorm", "the input", x)
        if x.dim() < 2 or groups <= 0 or x.shape[1] % groups != 0:
            raise self.error(
                f"the input has shape {list(x.shape)}, but must have shape [batch, channels, ...], "
                f"with channels a multiple of the {groups} groups."
            )
        self.x, self.groups, self.weight, self.bias = x, groups, weight, bias
        self.eps, self.silu = eps, silu
        self.arithmetic = arithmetic_of(x.dtype)
        for name, parameter in (("weight", weight), ("bias", bias)):
            if parameter is not None:
                self.floating(name, parameter, x.shape[1:2])
                self.arithmetic = arithmetic_of(self.arithmetic, parameter.dtype)
        self.statistics_shape = x.shape[0], groups, 2
        self.in_kernel = x.is_cuda and self.arithmetic is torch.float32 and x.numel() > 0

    def allocate_like_x(self) -> Tensor:
        x = self.x
        order = 0, *range(2, x.dim()), 1
        return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device)

    def describe(self, call: Call, statistics: Tensor) -> Any:
        batch, channels = self.x.shape[:2]
        return _abi.GroupNorm(
            *(batch, self.x.numel() // (batch * channels), channels, self.groups),
            call.array(_channels_last(self.x)),
            *[call.array(None if p is None else dense(p)) for p in (self.weight, self.bias)],
            *(call.address(dense(statistics, torch.float32)), self.eps, self.silu),
        )


def _channels_last(image: Tensor) -> Tensor:
    ready = image.dim() == 4 and image.is_contiguous(memory_format=torch.channels_last)
    return image if ready and not image.is_neg() else dense(image.movedim(1, -1))


def _average(tensor: Tensor) -> Tensor:
    return tensor.mean((2, 3), True)


class _Formula:
    """Its tensors have the shape [batch, groups, channels of a group, positions]."""

    def __init__(self, norm: _Norm) -> None:
        self._norm = norm
        x = self._split(norm.x)
        self._mean = _average(x)
        centred = x - self._mean
        self._invstd = (_average(centred.square()) + norm.eps).rsqrt()
        self._affine = self._normal = centred * self._invstd
        if norm.weight is not None:
            self._affine = self._affine * self._spread(norm.weight)
        if norm.bias is not None:
            self._affine = self._affine + self._spread(norm.bias)

    def write(self, y: Tensor, statistics: Tensor) -> None:
        z = self._affine
        y.copy_((z * z.sigmoid() if self._norm.silu else z).reshape(y.shape))
        statistics[..., 0], statistics[..., 1] = self._mean.flatten(1), self._invstd.flatten(1)

    def gradients(self, dy: Tensor) -> list[Tensor | None]:
        """They are in the arithmetic's dtype, and can be differentiated."""
        norm, z, normal, dz = self._norm, self._affine, self._normal, self._split(dy)
        if norm.silu:
            dz = dz * z.sigmoid() * (z * (-z).sigmoid() + 1)
        dnormal = dz if norm.weight is None else dz * self._spread(norm.weight)
        dx = (dnormal - _average(dnormal) - normal * _average(dnormal * normal)) * self._invstd
        return [
            dx.reshape(norm.x.shape),
            None if norm.weight is None else (dz * normal).sum((0, 3)).reshape(norm.x.shape[1]),
            None if norm.bias is None else dz.sum((0, 3)).reshape(norm.x.shape[1]),
        ]

    def _split(self, tensor: Tensor) -> Tensor:
        return self._by_group(tensor.reshape(*tensor.shape[:2], math.prod(tensor.shape[2:])), 1)

    def _spread(self, parameter: Tensor) -> Tensor:
        return self._by_group(parameter, 0).unsqueeze(-1)

    def _by_group(self, tensor: Tensor, axis: int) -> Tensor:
        shape = tensor.shape
        sizes = self._norm.groups, shape[axis] // self._norm.groups
        return tensor.to(self._norm.arithmetic).reshape(*shape[:axis], *sizes, *shape[axis + 1 :])


@define(f"({_PARAMETERS}) -> (Tensor, Tensor)")
def group_norm_forward(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """Return y, and the mean and inverse deviation of each group."""
    norm = _Norm(x, *rest)
    y, statistics = (
        norm.allocate_like_x(),
        x.new_empty(norm.statistics_shape, dtype=norm.arithmetic),
    )
    if norm.in_kernel:
        call = Call(x.device)
        call.run("apex_group_norm_forward", norm.describe(call, statistics), call.array(y))
    elif not x.is_meta:
        _Formula(norm).write(y, statistics)
    return y, statistics


@define(f"(Tensor dy, Tensor statistics, {_PARAMETERS}) -> Tensor[]")
def group_norm_backward(dy: Tensor, statistics: Tensor, x: Tensor, *rest: Any) -> list[Tensor]:
    """Return dx, then the gradients of whichever of weight and bias are given."""
    norm = _Norm(x, *rest)
    norm.floating("the output's gradient", dy, x.shape)
    norm.floating("statistics", statistics, norm.statistics_shape)
    parameters = norm.weight, norm.bias
    results = [
        norm.allocate_like_x(),
        *[None if p is None else p.new_empty(p.shape) for p in parameters],
    ]
    if norm.in_kernel:
        call = Call(x.device)
        arrays = map(call.array, (_channels_last(dy.to(x.dtype)), *results))
        call.run("apex_group_norm_backward", norm.describe(call, statistics), *arrays)
    elif not x.is_meta:
        for result, wide in zip(results, _Formula(norm).gradients(dy)):
            if result is not None:
                result.copy_(wide)
    return [result for result in results if result is not None]


_forward, _backward = operator("group_norm_forward"), operator("group_norm_backward")


class FusedGroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, groups: int, *rest: Any) -> Tensor:
        y, statistics = _forward(x, groups, *rest)
        ctx.save_for_backward(statistics, x, *rest[:2])
        ctx.groups, ctx.settings = groups, rest[2:]
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        statistics, x, weight, bias = ctx.saved_tensors
        arguments = x, ctx.groups, weight, bias, *ctx.settings
        if torch.is_grad_enabled() or is_batched(dy):
            dx, dweight, dbias = _Formula(_Norm(*arguments)).gradients(dy)
        else:
            dx, *rest = _backward(dy, statistics, *arguments)
            dweight, dbias = None if weight is None else rest[0], None if bias is None else rest[-1]
        return dx, None, dweight, dbias, None, None


@compose(f"({_PARAMETERS}) -> Tensor")
def group_norm(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, silu: bool
) -> Tensor:
    if is_differentiated(x, weight, bias):
        return FusedGroupNorm.apply(x, groups, weight, bias, eps, silu)
    return _forward(x, groups, weight, bias, eps, silu)[0]
