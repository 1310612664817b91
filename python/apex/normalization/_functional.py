"""The norms as functions. Under CUDA autocast they cast to its dtype, and under amp to fp32."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from apex._autocast_utils import _cast_if_autocast_enabled, _casts_the_result
from apex._dispatch import is_ordinary
from apex._dispatch.norm import norm


def _apply(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    shape: int | Sequence[int],
    eps: float,
    memory_efficient: bool,
    rms: bool = False,
    mixed: bool = False,
) -> Tensor:
    shape = (shape,) if isinstance(shape, int) else shape
    run = norm.run if is_ordinary(input) else norm.call
    if _casts_the_result(input):
        return run(input.float(), shape, weight, bias, eps, rms, None, memory_efficient).half()
    input, weight, bias = _cast_if_autocast_enabled(input, weight, bias)
    dtype = weight.dtype if mixed and weight is not None else None
    return run(input, shape, weight, bias, eps, rms, dtype, memory_efficient)


def fused_layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """Return LayerNorm without a weight or bias."""
    return _apply(input, None, None, normalized_shape, eps, memory_efficient)


def fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    normalized_shape: int | Sequence[int],
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """Return LayerNorm in the input's dtype."""
    return _apply(input, weight, bias, normalized_shape, eps, memory_efficient)


def mixed_dtype_fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    normalized_shape: int | Sequence[int],
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """Return LayerNorm in the weight's dtype."""
    return _apply(input, weight, bias, normalized_shape, eps, memory_efficient, mixed=True)


def fused_rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """Return RMSNorm without a weight."""
    return _apply(input, None, None, normalized_shape, eps, memory_efficient, rms=True)


def fused_rms_norm_affine(
    input: Tensor,
    weight: Tensor | None,
    normalized_shape: int | Sequence[int],
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """Return RMSNorm in the input's dtype."""
    return _apply(input, weight, None, normalized_shape, eps, memory_efficient, rms=True)


def mixed_dtype_fused_rms_norm_affine(
    input: Tensor,
    weight: Tensor,
    normalized_shape: int | Sequence[int],
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """Return RMSNorm in the weight's dtype."""
    return _apply(input, weight, None, normalized_shape, eps, memory_efficient, True, mixed=True)
