"""silu(a) * b, where a and b are the halves of the last axis of x + bias; without autograd."""

from __future__ import annotations

from torch import Tensor

from apex._dispatch.swiglu import either_pass as _swiglu


def forward(x: Tensor, bias: Tensor | None) -> Tensor:
    return _swiglu.call(x, bias, None)


def backward(dy: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
    """Return dx. Its sum over the leading axes is the gradient of the bias."""
    if dy is None:
        raise TypeError("fused_bias_swiglu: the output's gradient is None, but a tensor is needed.")
    return _swiglu.call(x, bias, dy)
