"""The norm modules, together with the functions and autograd classes of the same norms."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, Optional, Union

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from apex._autocast_utils import _cast_if_autocast_enabled, _casts_the_result
from apex._compat import HAS_DTENSOR, is_compiling, is_in_dynamo
from apex._dispatch import Layer, is_ordinary, is_wrapped
from apex._dispatch import norm as _layers
from apex._ops.norm import directly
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
_Device = Union[torch.device, str, int, None]
_Dtype = Optional[torch.dtype]


def _output_dtype(input: Tensor, weight: Optional[Tensor], rms: bool, mixed: bool) -> torch.dtype:
    if weight is None:
        return input.dtype
    if mixed or is_16_bit(weight):
        return weight.dtype
    return torch.promote_types(input.dtype, weight.dtype) if rms else input.dtype


def _is_eager() -> bool:
    return not (is_compiling() or torch._C._is_tracing())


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
        # The usual call comes first. The fast path declines what the rest is for.
        if not is_in_dynamo() and input.is_cuda and not torch.is_autocast_enabled():
            same = weight is None or weight.dtype is input.dtype
            if same and not input.is_nested and forward_ad._current_level < 0:
                output = directly(input, shape, weight, bias, eps, rms, memory_efficient)
                if output is not None:
                    return output
        ordinary = is_ordinary(input)
        if not ordinary and is_wrapped(input) and (HAS_DTENSOR or input.is_cuda or input.is_nested):
            return _unwrapping.call(input, shape, weight, bias, eps, memory_efficient, rms, mixed)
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
                run = _norm if ordinary else _layers.norm.call
                return run(input, shape, weight, bias, eps, rms, dtype, memory_efficient)
        elif not rms and _is_eager() and _is_usual(input, shape, weight, bias):
            # The same result as below, without the time that its steps cost.
            output = torch.layer_norm(input, shape, weight, bias, eps)
            return output if output.dtype is input.dtype else output.to(input.dtype)
    if rms:
        output = manual_rms_norm(input, shape, weight, eps)
    else:
        output = plain_layer_norm(input, shape, weight, bias, eps)
    return output.to(_output_dtype(input, weight, rms, mixed))


_unwrapping = Layer("fused norm", _normalize, _layers.axes, _normalize)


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

    def _add_parameter(self, name: str, wanted: bool, device: _Device, dtype: _Dtype) -> None:
        parameter = None
        if wanted and self.elementwise_affine:
            parameter = nn.Parameter(torch.empty(self.normalized_shape, device=device, dtype=dtype))
        self.register_parameter(name, parameter)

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
        *,
        bias: bool = True,
        device: _Device = None,
        dtype: _Dtype = None,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, memory_efficient)
        self._add_parameter("weight", True, device, dtype)
        self._add_parameter("bias", bias, device, dtype)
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
        *,
        device: _Device = None,
        dtype: _Dtype = None,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, memory_efficient)
        self._add_parameter("weight", True, device, dtype)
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
        bias: bool = True,
        device: _Device = None,
        dtype: _Dtype = None,
        **kwargs: Any,
    ) -> None:
        _require_affine("FusedLayerNorm", kwargs)
        super().__init__(
            normalized_shape, eps, True, memory_efficient, bias=bias, device=device, dtype=dtype
        )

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
        device: _Device = None,
        dtype: _Dtype = None,
        **kwargs: Any,
    ) -> None:
        _require_affine("FusedRMSNorm", kwargs)
        super().__init__(normalized_shape, eps, True, memory_efficient, device=device, dtype=dtype)

    def forward(self, input: Tensor) -> Tensor:
        shape, efficient = self.normalized_shape, self.memory_efficient
        return _normalize(input, shape, self.weight, None, self.eps, efficient, True, True)
