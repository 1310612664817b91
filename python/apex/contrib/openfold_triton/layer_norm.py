from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from apex._dispatch.norm import norm


class LayerNormSmallShapeOptImpl:
    """Called like an autograd function."""

    @staticmethod
    def apply(
        inputs: Tensor,
        normalized_shape: int | Sequence[int],
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float = 1e-5,
    ) -> Tensor:
        """Return LayerNorm, contiguous and in the input's dtype, also under autocast."""
        shape = (normalized_shape,) if isinstance(normalized_shape, int) else normalized_shape
        return norm.call(inputs, shape, weight, bias, eps, False, None, False)
