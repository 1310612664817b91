"""The operators between a transformer's matrix products."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from apex import _abi
from apex._dispatch import is_special, is_wrapped, transformer_block
from apex._ops._tensors import described


def _check_tensors(op: str, **tensors: Any) -> None:
    lead = next(iter(tensors))
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) and (
            tensor is not None or name not in ("weight", "bias")
        ):
            raise TypeError(f"{op}: {name} is {described(tensor)}, but a tensor is needed.")
        if is_wrapped(tensor) and not is_wrapped(tensors[lead]):
            raise RuntimeError(
                f"{op}: {name} is a DTensor or nested, but {lead} is not. Pass both in one form."
            )


def _add_norm(
    op: str, x: Tensor, residual: Tensor, weight: Any, bias: Any, eps: float, offset: float
) -> tuple[Tensor, Tensor]:
    _check_tensors(op, x=x, residual=residual, weight=weight, bias=bias)
    if offset and weight is None:
        raise ValueError(f"{op}: weight_offset is {offset}, but there is no weight. Pass one.")
    rms = op == "fused_add_rms_norm"
    return transformer_block.norm.call(x, residual, weight, bias, eps, rms, float(offset), x.dtype)


def fused_add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-5,
    *,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Return the RMSNorm of `x + residual` over its last axis, and that sum as the new residual.

    The norm has x's dtype, so an fp32 residual may stand beside a 16-bit x. It is scaled by
    `weight + weight_offset`; Gemma's offset is 1.
    """
    return _add_norm("fused_add_rms_norm", x, residual, weight, None, eps, weight_offset)


def fused_add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """As `fused_add_rms_norm`, for LayerNorm."""
    return _add_norm("fused_add_layer_norm", x, residual, weight, bias, eps, weight_offset)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Return `silu(gate) * up`, and save only those two, which have one shape and dtype."""
    _check_tensors("swiglu", gate=gate, up=up)
    return transformer_block.gate.call(gate, up, _abi.SILU)


def geglu(gate: Tensor, up: Tensor, *, approximate: str = "none") -> Tensor:
    """As `swiglu`, for `gelu(gate, approximate=approximate) * up`. Gemma's is "tanh"."""
    _check_tensors("geglu", gate=gate, up=up)
    if approximate not in ("none", "tanh"):
        raise ValueError(f"geglu: approximate is {approximate!r}. Use 'none' or 'tanh'.")
    activation = _abi.GELU if approximate == "none" else _abi.GELU_TANH
    return transformer_block.gate.call(gate, up, activation)


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Return `x * cos + rotate_half(x) * sin` of q and of k, as transformers does, in their dtype.

    q and k are [batch, heads, positions, channels], and may differ in their heads. cos and sin are
    [batch or 1, positions, rotated], or lack the first axis. Channels past `rotated` are copied.
    The results lie in memory as [batch, positions, heads, channels].
    """
    _check_tensors("rope", q=q, k=k, cos=cos, sin=sin)
    cos, sin = (table.unsqueeze(0) if table.dim() == 2 else table for table in (cos, sin))
    if not is_special(q):
        return transformer_block.rope(q, k, cos, sin)
    turn = transformer_block.rope_of_one.call
    turned = turn(q, cos, sin)
    if is_wrapped(turned) and not is_wrapped(k):
        k = type(turned).from_local(k, turned.device_mesh, run_check=False)
    return turned, turn(k, cos, sin)
