"""y = silu(a) * b, where a and b are the halves of each row of x + bias."""

from __future__ import annotations

from torch import Tensor

from apex import _abi
from apex._ops._call import Call
from apex._ops._registry import define
from apex._ops._tensors import Operands, aligned, arithmetic_of, has_work, in_kernel


def check(x: Tensor, bias: Tensor | None, dy: Tensor | None) -> None:
    operands = Operands("fused_bias_swiglu", "the input", x)
    if x.dim() == 0 or x.shape[-1] % 2 != 0:
        raise operands.error(
            f"the input has shape {list(x.shape)}. Its last size must be even, since that axis is "
            "halved."
        )
    width = x.shape[-1]
    if dy is not None:
        operands.floating("the output's gradient", dy, (*x.shape[:-1], width // 2))
    if bias is not None:
        operands.floating("bias", bias)
        if bias.shape[-1:] != (width,) or bias.numel() != width:
            operands.shaped("bias", bias, (width,))


def _in_torch(x: Tensor, dy: Tensor | None, result: Tensor) -> None:
    a, b = x.chunk(2, -1)
    gate = a.sigmoid()
    if dy is None:
        result.copy_((a * gate).mul_(b))
        return
    da, db = result.chunk(2, -1)
    da.copy_((1 - gate).mul_(a).add_(1).mul_(gate).mul_(b).mul_(dy))
    db.copy_((a * gate).mul_(dy))


@define("(Tensor x, Tensor? bias, Tensor? dy) -> Tensor")
def swiglu(x: Tensor, bias: Tensor | None, dy: Tensor | None) -> Tensor:
    """Return y, or the gradient of x if there is a dy."""
    check(x, bias, dy)
    width = x.shape[-1]
    halved = (*x.shape[:-1], width // 2)
    result = x.new_empty(halved if dy is None else x.shape)
    if not has_work(x):
        return result
    if not in_kernel(x):
        wide = x.to(arithmetic_of(x.dtype))
        _in_torch(wide if bias is None else wide + bias.flatten(), dy, result)
        return result

    call = Call(x.device)
    arrays = [call.array(None if tensor is None else aligned(tensor)) for tensor in (x, bias, dy)]
    settings = _abi.Swiglu(x.numel() // width, width // 2, *arrays)
    call.run("apex_swiglu", settings, call.array(result))
    return result
