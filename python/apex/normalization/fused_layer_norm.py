"""The norm modules, together with the functions and autograd classes of the same norms."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, Optional, Union

import torch
from torch import Tensor, nn

from apex._autocast_utils import _cast_if_autocast_enabled, _casts_the_result
from apex._compat import is_compiling
from apex._ops.norm import norm as _norm
from apex.normalization._autograd import (
    FusedLayerNormAffineFunction,
    FusedLayerNormAffineMixedDtypesFunction,
    FusedLayerNormFunction,
    FusedRMSNormAffineFunction,
    FusedRMSNormAffineMixedDtypesFunction,
    FusedRMSNormFunction,
)
from apex.normalization._functional import (
    fused_layer_norm,
    fused_layer_norm_affine,
    fused_rms_norm,
    fused_rms_norm_affine,
    mixed_dtype_fused_layer_norm_affine,
    mixed_dtype_fused_rms_norm_affine,
)
from apex.normalization._plain import is_16_bit, manual_rms_norm, plain_layer_norm

__all__ = [
    "FusedLayerNorm",
    "FusedLayerNormAffineFunction",
    "FusedLayerNormAffineMixedDtypesFunction",
    "FusedLayerNormFunction",
    "FusedRMSNorm",
    "FusedRMSNormAffineFunction",
    "FusedRMSNormAffineMixedDtypesFunction",
    "FusedRMSNormFunction",
    "MixedFusedLayerNorm",
    "MixedFusedRMSNorm",
    "fused_layer_norm",
    "fused_layer_norm_affine",
    "fused_rms_norm",
    "fused_rms_norm_affine",
    "manual_rms_norm",
    "mixed_dtype_fused_layer_norm_affine",
    "mixed_dtype_fused_rms_norm_affine",
]

_Shape = Union[int, Sequence[int]]


def _output_dtype(input: Tensor, weight: Optional[Tensor], rms: bool, mixed: bool) -> torch.dtype:
    if weight is None:
        return input.dtype
    if mixed or is_16_bit(weight):
        return weight.dtype
    return torch.promote_types(input.dtype, weight.dtype) if rms else input.dtype


def _is_eager() -> bool:
    return not (is_compiling() or torch.jit.is_tracing())


def _is_usual(
    input: Tensor, shape: list[int], weight: Optional[Tensor], bias: Optional[Tensor]
) -> bool:
    dtype = input.dtype
    one_dtype = (weight is None or weight.dtype is dtype) and (bias is None or bias.dtype is dtype)
    return one_dtype and input.shape[-1:] == shape


def _normalize(
    input: Tensor,
    shape: list[int],
    weight: Optional[Tensor],
    bias: Optional[Tensor],
    eps: float,
    memory_efficient: bool,
    rms: bool,
    mixed: bool,
) -> Tensor:
    """Run the kernel on a GPU. Elsewhere, and for a tracer or compiler, run plain PyTorch."""
    if not torch.jit.is_scripting():
        if input.is_cuda:
            if torch.is_autocast_enabled():
                if _casts_the_result(input):
                    settings = eps, memory_efficient, rms, mixed
                    with torch.autocast("cuda", enabled=False):
                        return _normalize(input.float(), shape, weight, bias, *settings).half()
                input, weight, bias = _cast_if_autocast_enabled(input, weight, bias)
            if _is_eager():
                same = weight is None or weight.dtype is input.dtype
                dtype = None if same else _output_dtype(input, weight, rms, mixed)
                return _norm(input, shape, weight, bias, eps, rms, dtype, memory_efficient)
        elif not rms and _is_eager() and _is_usual(input, shape, weight, bias):
            # The same result as below, without the time that its steps cost.
            output = torch.layer_norm(input, shape, weight, bias, eps)
            return output if output.dtype is input.dtype else output.to(input.dtype)
    if rms:
        output = manual_rms_norm(input, shape, weight, eps)
    else:
        output = plain_layer_norm(input, shape, weight, bias, eps)
    return output.to(_output_dtype(input, weight, rms, mixed))


class _FusedNorm(nn.Module):
    def __init__(
        self, normalized_shape: _Shape, eps: float, elementwise_affine: bool, memory_efficient: bool
    ) -> None:
        super().__init__()
        sizes = [normalized_shape] if isinstance(normalized_shape, Integral) else normalized_shape
        self.normalized_shape = torch.Size(sizes)
        self.eps = eps
        self.elementwise_affine = elementwise_affine
        self.memory_efficient = memory_efficient

    def _add_parameters(self, *names: str) -> None:
        for name in names:
            values = torch.empty(self.normalized_shape)
            self.register_parameter(name, nn.Parameter(values) if self.elementwise_affine else None)

    def extra_repr(self) -> str:
        return (
            f"{self.normalized_shape}, eps={self.eps}, elementwise_affine={self.elementwise_affine}"
        )


class FusedLayerNorm(_FusedNorm):
    """LayerNorm over the last dimensions, which must equal `normalized_shape`.

    With `memory_efficient`, the backward pass works from the output, so the input is not kept.
    That loses precision where a weight is near zero.
    """

    def __init__(
        self,
        normalized_shape: _Shape,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, memory_efficient)
        self._add_parameters("weight", "bias")
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        shape, efficient = self.normalized_shape, self.memory_efficient
        return _normalize(input, shape, self.weight, self.bias, self.eps, efficient, False, False)


class FusedRMSNorm(_FusedNorm):
    """RMSNorm, with the arguments of `FusedLayerNorm`. It has no bias."""

    def __init__(
        self,
        normalized_shape: _Shape,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, memory_efficient)
        self._add_parameters("weight")
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)

    def forward(self, input: Tensor) -> Tensor:
        shape, efficient = self.normalized_shape, self.memory_efficient
        return _normalize(input, shape, self.weight, None, self.eps, efficient, True, False)


def _require_affine(name: str, options: dict[str, Any]) -> None:
    if not options.get("elementwise_affine", True):
        raise RuntimeError(
            f"Mixed{name} takes its output dtype from its weight, so elementwise_affine=False "
            f"is not possible. Use {name}."
        )


class MixedFusedLayerNorm(FusedLayerNorm):
    """A `FusedLayerNorm` whose output always has the weight's dtype."""

    def __init__(
        self,
        normalized_shape: _Shape,
        eps: float = 1e-5,
        *,
        memory_efficient: bool = False,
        **kwargs: Any,
    ) -> None:
        _require_affine("FusedLayerNorm", kwargs)
        super().__init__(normalized_shape, eps, True, memory_efficient)

    def forward(self, input: Tensor) -> Tensor:
        shape, efficient = self.normalized_shape, self.memory_efficient
        return _normalize(input, shape, self.weight, self.bias, self.eps, efficient, False, True)


class MixedFusedRMSNorm(FusedRMSNorm):
    """A `FusedRMSNorm` whose output always has the weight's dtype."""

    def __init__(
        self,
        normalized_shape: _Shape,
        eps: float = 1e-5,
        *,
        memory_efficient: bool = False,
        **kwargs: Any,
    ) -> None:
        _require_affine("FusedRMSNorm", kwargs)
        super().__init__(normalized_shape, eps, True, memory_efficient)

    def forward(self, input: Tensor) -> Tensor:
        shape, efficient = self.normalized_shape, self.memory_efficient
        return _normalize(input, shape, self.weight, None, self.eps, efficient, True, True)
