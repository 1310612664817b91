"""LayerNorm over the last axis, with output in the weight's dtype. The kernels are those of
`apex.normalization`, so any width will do."""

from typing import Any, Optional, Union

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from apex._dispatch import RoutedFunction
from apex._dispatch.norm import norm
from apex.normalization import _autograd
from apex.normalization.fused_layer_norm import _normalize, mixed_dtype_fused_layer_norm_affine

__all__ = ["FastLayerNorm", "FastLayerNormFN"]


class FastLayerNormFN(RoutedFunction):
    @staticmethod
    def _function(
        x: Tensor,
        gamma: Tensor,
        beta: Optional[Tensor],
        epsilon: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        settings = epsilon, False, gamma.dtype, memory_efficient
        return norm.call(x, tuple(gamma.shape), gamma, beta, *settings)

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gamma: Tensor,
        beta: Optional[Tensor],
        epsilon: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        return _autograd._forward(
            ctx, x, (gamma, beta), gamma.shape, epsilon, memory_efficient, dtype=gamma.dtype
        )

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Optional[Tensor], ...]:
        return *_autograd._backward(ctx, dy, rms=False), None, None


def _fast_layer_norm(
    x: Tensor,
    weight: Tensor,
    bias: Optional[Tensor],
    epsilon: float,
    memory_efficient: bool = False,
) -> Tensor:
    return mixed_dtype_fused_layer_norm_affine(
        x, weight, bias, weight.shape, epsilon, memory_efficient
    )


class FastLayerNorm(nn.Module):
    """`MixedFusedLayerNorm` for one axis. It keeps `eps` as `epsilon`."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        memory_efficient: bool = False,
        *,
        bias: bool = True,
        device: Union[torch.device, str, int, None] = None,
        dtype: Optional[torch.dtype] = None,
    ) -> None:
        super().__init__()
        self.epsilon = eps
        self.memory_efficient = memory_efficient
        self.weight = nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        self.register_parameter(
            "bias", nn.Parameter(torch.empty_like(self.weight)) if bias else None
        )
        self.normalized_shape = self.weight.shape
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        shape, efficient = self.normalized_shape, self.memory_efficient
        return _normalize(x, shape, self.weight, self.bias, self.epsilon, efficient, False, True)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.epsilon}"
