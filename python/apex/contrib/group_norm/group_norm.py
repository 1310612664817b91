"""GroupNorm for channels-last tensors, with an optional SiLU."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from apex._dispatch import Axes, Layer, is_wrapped
from apex._ops import operator
from apex.mlp._layers import needs_plain_torch

__all__ = ["GroupNorm"]

_ACTIVATIONS = ("", "silu", "swish")
_group_norm = operator("group_norm")


def _in_plain_torch(
    input: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, silu: bool
) -> Tensor:
    if not input.is_floating_point():
        raise RuntimeError(
            f"GroupNorm: the input is {input.dtype}. Use float32, float16, bfloat16 or float64."
        )
    parameters, dtype = (weight, bias), input.dtype
    for parameter in parameters:
        dtype = dtype if parameter is None else torch.promote_types(dtype, parameter.dtype)
    weight, bias = (None if p is None else p.to(dtype) for p in parameters)
    # For a channels-last CPU input that needs no gradient, older PyTorch's backward crashes.
    dense = input.to(dtype).contiguous()
    output = torch.group_norm(dense, groups, weight, bias, eps)
    output = (functional.silu(output) if silu else output).to(input.dtype)
    if input.dim() > 2 and input.stride(1) == 1:
        last = input.dim() - 1
        return output.movedim(1, last).contiguous().movedim(last, 1)
    return output


def _run(input: Tensor, *rest: Any) -> Tensor:
    if input.is_cuda and input.stride(1) == 1 and not needs_plain_torch(input):
        return _group_norm(input, *rest)
    return _in_plain_torch(input, *rest)


def _axes(*_: Any) -> Axes:
    return Axes({0: (0,)}, [(0,)])


_layer = Layer("GroupNorm", _run, _axes, _in_plain_torch, nests=False)


class GroupNorm(nn.Module):
    """`torch.nn.GroupNorm`, then SiLU if `act` is "silu" or "swish".

    The output has the input's dtype, whatever that of the parameters, also under autocast.
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        act: str | None = None,
    ) -> None:
        super().__init__()
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(
                f"num_groups must be a positive divisor of num_channels, {num_channels}, "
                f"but is {num_groups}."
            )
        self.act = (act or "").lower()
        if self.act not in _ACTIVATIONS:
            raise ValueError(
                f'act must be "silu", "swish" or None, not {act!r}. Apply another after the norm.'
            )
        self.num_groups, self.num_channels = num_groups, num_channels
        self.eps, self.affine = eps, affine
        for name in ("weight", "bias"):
            empty = torch.empty(num_channels, device=device, dtype=dtype)
            self.register_parameter(name, nn.Parameter(empty) if affine else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.affine:
            nn.init.ones_(self.weight)
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        if input.dim() < 2 or input.shape[1] != self.num_channels:
            raise RuntimeError(
                f"GroupNorm: the input has shape {list(input.shape)}, but must have shape "
                f"[batch, {self.num_channels}, ...]. Channels-last is a matter of strides only."
            )
        run = _layer.call if is_wrapped(input) else _run
        return run(input, self.num_groups, self.weight, self.bias, self.eps, bool(self.act))

    def extra_repr(self) -> str:
        settings = f"{self.num_groups}, {self.num_channels}, eps={self.eps}, affine={self.affine}"
        return f"{settings}, act={self.act!r}" if self.act else settings
