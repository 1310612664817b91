"""Norms whose parameters carry the attribute `sequence_parallel_enabled`.

Under sequence parallelism each rank sees a part of the tokens. The caller finds the parameters by
that attribute, and sums their gradients over the ranks.
"""

from collections.abc import Sequence
from typing import Any, Optional, Union

import torch
from torch import nn

from apex import normalization
from apex.contrib import layer_norm

__all__ = ["FastLayerNorm", "FusedLayerNorm", "MixedFusedLayerNorm"]


class _MarksParameters(nn.Module):
    def _mark(self, enabled: bool) -> None:
        self.sequence_parallel_enabled = enabled
        for parameter in self.parameters(recurse=False):
            parameter.sequence_parallel_enabled = enabled

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        # A move from the meta device makes new parameters.
        super()._apply(*arguments, **options)
        self._mark(self.sequence_parallel_enabled)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A deep copy of a parameter has none of its attributes.
        super().__setstate__(state)
        self._mark(self.sequence_parallel_enabled)


class FusedLayerNorm(_MarksParameters, normalization.FusedLayerNorm):
    def __init__(
        self,
        normalized_shape: Union[int, Sequence[int]],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
        *,
        sequence_parallel_enabled: bool = False,
        bias: bool = True,
        device: Union[torch.device, str, int, None] = None,
        dtype: Optional[torch.dtype] = None,
    ) -> None:
        super().__init__(
            normalized_shape,
            eps,
            elementwise_affine,
            memory_efficient,
            bias=bias,
            device=device,
            dtype=dtype,
        )
        self._mark(sequence_parallel_enabled)


class MixedFusedLayerNorm(_MarksParameters, normalization.MixedFusedLayerNorm):
    def __init__(
        self,
        normalized_shape: Union[int, Sequence[int]],
        eps: float = 1e-5,
        *,
        sequence_parallel_enabled: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(normalized_shape, eps, **kwargs)
        self._mark(sequence_parallel_enabled)


class FastLayerNorm(_MarksParameters, layer_norm.FastLayerNorm):
    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        memory_efficient: bool = False,
        *,
        sequence_parallel_enabled: bool = False,
        bias: bool = True,
        device: Union[torch.device, str, int, None] = None,
        dtype: Optional[torch.dtype] = None,
    ) -> None:
        super().__init__(hidden_size, eps, memory_efficient, bias=bias, device=device, dtype=dtype)
        self._mark(sequence_parallel_enabled)
