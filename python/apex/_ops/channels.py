"""Passes with a few numbers for each channel, which is axis 1: batch norm, and epilogues.

Each has a formula in plain PyTorch, an operator, and a function that chooses between the two.
A result lies in memory as `arranged` would put the first of the inputs x, y and dy.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from apex import _abi
from apex._compat import is_compiling
from apex._ops._call import Call
from apex._ops._registry import define, operator
from apex._ops._tensors import Operands, arithmetic_of, dense, has_work, in_kernel


def _is_last(x: Tensor) -> bool:
    return x.stride(1) == 1 and not x.is_contiguous()


def _ordered(tensor: Tensor, last: bool, dtype: torch.dtype | None = None) -> Tensor:
    return dense(tensor.movedim(1, -1), dtype).movedim(-1, 1) if last else dense(tensor, dtype)


def _uses_kernel(x: Tensor) -> bool:
    return not is_compiling() and in_kernel(x)


def arranged(tensor: Tensor, like: Tensor) -> Tensor:
    """Make the copy that the passes would, if any, so that one serves several."""
    return _ordered(tensor, _is_last(like)) if _uses_kernel(like) else tensor


def _shape(x: Tensor, last: bool) -> Any:
    inner = 1 if last else math.prod(x.shape[2:])
    return _abi.Channels(x.numel() // (x.shape[1] * inner), x.shape[1], inner)


def _checked(x: Tensor, whole: dict[str, Any], vectors: dict[str, Any]) -> Operands:
    operands = Operands("a pass over channels", "the input", x)
    if x.dim() < 2:
        raise operands.error(f"the input has shape {list(x.shape)}, but must have 2 or more axes.")
    for tensors, shape in ((whole, x.shape), (vectors, x.shape[1:2])):
        for name, tensor in tensors.items():
            if tensor is not None:
                operands.floating(name, tensor, shape)
    return operands


def _vector(call: Call, vector: Tensor | None) -> Any:
    if vector is None:
        return call.array(None)
    return call.array(dense(vector, None if in_kernel(vector) else torch.float32))


def _spread(vector: Tensor, x: Tensor) -> Tensor:
    return vector.to(arithmetic_of(x.dtype)).view([-1] + [1] * (x.dim() - 2))


def _other_axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _narrowed(wide: Tensor, dtype: torch.dtype) -> Tensor:
    # PyTorch 2.11's compiler loses the gradient of an output that a cast returned unchanged.
    return wide if wide.dtype == dtype else wide.to(dtype)


def _plain_moments(x: Tensor) -> Tensor:
    wide = arithmetic_of(x.dtype)
    if x.numel() == 0:
        return x.new_zeros((2, x.shape[1]), dtype=wide)
    var, mean = torch.var_mean(x.to(wide), _other_axes(x), correction=0)
    return torch.stack((mean, var))


@define("(Tensor x) -> Tensor")
def channel_moments(x: Tensor) -> Tensor:
    _checked(x, {}, {})
    if not (has_work(x) and in_kernel(x)):
        return _plain_moments(x)
    call, last = Call(x.device), _is_last(x)
    result = x.new_empty((2, x.shape[1]), dtype=torch.float32)
    array = call.array(_ordered(x, last))
    call.run("apex_channel_moments", _shape(x, last), array, result.data_ptr())
    return result


def plain_affine(
    x: Tensor,
    mean: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    z: Tensor | None,
    z_scale: Tensor | None,
    mask: Tensor | None,
    relu: bool,
) -> Tensor:
    y = x.to(arithmetic_of(x.dtype))
    y = y if mean is None else y - _spread(mean, x)
    y = y if scale is None else y * _spread(scale, x)
    y = y if shift is None else y + _spread(shift, x)
    if z is not None:
        y = y + (z if z_scale is None else z * _spread(z_scale, x))
    y = y if mask is None else torch.where(mask != 0, y, 0)
    return _narrowed(y.relu() if relu else y, x.dtype)


@define(
    "(Tensor x, Tensor? mean, Tensor? scale, Tensor? shift, Tensor? z, Tensor? z_scale, "
    "Tensor? mask, bool relu) -> Tensor"
)
def channel_affine(
    x: Tensor,
    mean: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    z: Tensor | None,
    z_scale: Tensor | None,
    mask: Tensor | None,
    relu: bool,
) -> Tensor:
    vectors = {"mean": mean, "scale": scale, "shift": shift, "z_scale": z_scale}
    operands = _checked(x, {"z": z}, vectors)
    if mask is not None:
        operands.present("mask", mask)
        operands.shaped("mask", mask, x.shape)
    last = _is_last(x)
    x = _ordered(x, last)
    y = torch.empty_like(x)
    if not has_work(x):
        return y
    if not in_kernel(x) or (z is not None and z.dtype is not x.dtype):
        return y.copy_(plain_affine(x, mean, scale, shift, z, z_scale, mask, relu))

    call = Call(x.device)
    if mask is not None:
        mask = _ordered(mask if mask.element_size() == 1 else mask != 0, last)
    settings = _abi.Epilogue(
        _shape(x, last),
        call.array(x),
        call.array(None if z is None else _ordered(z, last)),
        *(_vector(call, vector) for vector in vectors.values()),
        call.address(mask),
        relu,
    )
    call.run("apex_epilogue", settings, call.array(y))
    return y


def plain_gated(
    dy: Tensor,
    y: Tensor | None,
    x: Tensor | None,
    mean: Tensor | None,
    scale: Tensor | None,
    z_scale: Tensor | None,
    copies: int,
) -> list[Tensor]:
    g = dy.to(arithmetic_of(dy.dtype))
    g = g if y is None else torch.where(y <= 0, 0, g)
    total = g.sum(_other_axes(g))
    if x is None:
        moment = torch.zeros_like(total)
    else:
        moment = (g * (x if mean is None else x - _spread(mean, g))).sum(_other_axes(g))
    scaled = [g if by is None else g * _spread(by, g) for by in (scale, z_scale)[:copies]]
    return [torch.stack((total, moment)).to(g.dtype), *(_narrowed(t, dy.dtype) for t in scaled)]


@define(
    "(Tensor dy, Tensor? y, Tensor? x, Tensor? mean, Tensor? scale, Tensor? z_scale, int copies) "
    "-> Tensor[]"
)
def gated_sums(
    dy: Tensor,
    y: Tensor | None,
    x: Tensor | None,
    mean: Tensor | None,
    scale: Tensor | None,
    z_scale: Tensor | None,
    copies: int,
) -> list[Tensor]:
    vectors = {"mean": mean, "scale": scale, "z_scale": z_scale}
    operands = _checked(dy, {"y": y, "x": x}, vectors)
    if copies not in (0, 1, 2):
        raise operands.error(f"copies is {copies}, but must be 0, 1 or 2.")
    given = [tensor for tensor in (x, y, dy) if tensor is not None]
    last = _is_last(given[0])
    dy = _ordered(dy, last)
    results = [torch.empty_like(dy) for _ in range(copies)]
    if not has_work(dy):
        return [dy.new_zeros((2, dy.shape[1]), dtype=arithmetic_of(dy.dtype)), *results]
    if not in_kernel(dy) or any(tensor.dtype is not dy.dtype for tensor in given):
        sums, *scaled = plain_gated(dy, y, x, mean, scale, z_scale, copies)
        return [sums, *map(Tensor.copy_, results, scaled)]

    call, sums = Call(dy.device), dy.new_empty((2, dy.shape[1]), dtype=torch.float32)
    settings = _abi.GatedSums(
        _shape(dy, last),
        call.array(dy),
        *(call.array(None if tensor is None else _ordered(tensor, last)) for tensor in (y, x)),
        *(_vector(call, vector) for vector in vectors.values()),
        *map(call.array, results),
    )
    call.run("apex_gated_sums", settings, sums.data_ptr())
    return [sums, *results]


_moments, _affine, _gated = map(operator, ("channel_moments", "channel_affine", "gated_sums"))


def moments(x: Tensor) -> Tensor:
    """Return [2, channels]: the means and the biased variances, or zeros if there are no values."""
    return _moments(x) if _uses_kernel(x) else _plain_moments(x)


def affine(
    x: Tensor,
    mean: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    z: Tensor | None = None,
    z_scale: Tensor | None = None,
    mask: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    """Return (x - mean) * scale + shift + z * z_scale, but 0 where the mask is, and the ReLU."""
    function = _affine if _uses_kernel(x) else plain_affine
    return function(x, mean, scale, shift, z, z_scale, mask, relu)


def gated(
    dy: Tensor,
    y: Tensor | None,
    x: Tensor | None = None,
    mean: Tensor | None = None,
    scale: Tensor | None = None,
    z_scale: Tensor | None = None,
    copies: int = 0,
) -> list[Tensor]:
    """With g = dy, but 0 where y <= 0, return the sums of g and of g * (x - mean) as [2, channels].

    After them come the first `copies` of g * scale and g * z_scale.
    """
    function = _gated if _uses_kernel(dy) else plain_gated
    return function(dy, y, x, mean, scale, z_scale, copies)
