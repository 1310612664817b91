"""A language model's head and its loss, without the whole logits."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from apex._compat import get_autocast_dtype, is_autocast_enabled
from apex._dispatch import Layer, is_special, is_wrapped
from apex._dispatch.linear_cross_entropy import NAME, formula, row_axes, sum_axes
from apex._exporting import is_exporting
from apex._ops._tensors import described
from apex.functional._head_autograd import head_loss


def _run_rows(x: Tensor, weight: Tensor, bias: Any, target: Tensor, *settings: Any) -> Tensor:
    if is_exporting():
        return formula(x, weight, bias, target, *settings)
    return head_loss(x, weight, bias, target, False, *settings)


def _with_count(total: Tensor, target: Tensor, ignored: int) -> tuple[Tensor, Tensor]:
    return total, (target.long() != ignored).sum().to(total.dtype)


def _sum_formula(x: Tensor, weight: Tensor, bias: Any, target: Tensor, *settings: Any) -> Any:
    return _with_count(formula(x, weight, bias, target, *settings).sum(), target, settings[0])


def _run_sum(x: Tensor, weight: Tensor, bias: Any, target: Tensor, *settings: Any) -> Any:
    if is_exporting():
        return _sum_formula(x, weight, bias, target, *settings)
    return _with_count(head_loss(x, weight, bias, target, True, *settings), target, settings[0])


_rows = Layer(NAME, _run_rows, row_axes, formula)
_sum = Layer(NAME, _run_sum, sum_axes, _sum_formula)


def _check_tensors(x: Any, weight: Any, bias: Any, target: Any) -> None:
    for name, tensor in (("x", x), ("weight", weight), ("bias", bias), ("target", target)):
        if not isinstance(tensor, Tensor) and not (name == "bias" and tensor is None):
            raise TypeError(f"{NAME}: {name} is {described(tensor)}, but a tensor is needed.")
        if is_wrapped(tensor) and not is_wrapped(x):
            raise RuntimeError(
                f"{NAME}: {name} is a DTensor or nested, but x is not. Pass x in the same form. "
                "Under FSDP, make the call inside the forward of the module that owns the weight."
            )


def _refuse(name: str, value: object, remedy: str) -> None:
    raise ValueError(f"{NAME}: {name} is {value!r}. Use {remedy}.")


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    chunk_size: int | None = None,
) -> Tensor:
    """Return `cross_entropy(linear(x, weight, bias).float(), target)`, in chunks of rows.

    x is [..., width], weight [classes, width] and target [...]. The loss is fp32, or fp64 for fp64.

    softcap     replaces the logits with `softcap * tanh(logits / softcap)`
    z_loss      adds `z_loss * logsumexp(logits) ** 2` to each row that is not ignored
    chunk_size  the number of rows whose logits exist at once

    A target out of range is an IndexError on the CPU. A GPU is not waited for, so there it makes
    the loss and the gradients NaN. Forward mode, second derivatives, per-sample gradients and
    exports use the whole logits.
    """
    _check_tensors(x, weight, bias, target)
    if not isinstance(ignore_index, int):
        _refuse("ignore_index", ignore_index, "an int")
    if reduction not in ("mean", "sum", "none"):
        _refuse("reduction", reduction, "'mean', 'sum' or 'none'")
    if not 0 <= label_smoothing <= 1:
        _refuse("label_smoothing", label_smoothing, "a value from 0 to 1")
    if softcap is not None and not 0 < softcap < math.inf:
        _refuse("softcap", softcap, "a finite value above 0, or None")
    if not 0 <= z_loss < math.inf:
        _refuse("z_loss", z_loss, "a finite value of 0 or more")
    if chunk_size is not None and (not isinstance(chunk_size, int) or chunk_size < 1):
        _refuse("chunk_size", chunk_size, "an int of 1 or more, or None")

    device = "cuda" if x.is_cuda else "cpu"
    dtype = get_autocast_dtype(device) if is_autocast_enabled(device) else None
    settings = ignore_index, label_smoothing, softcap, z_loss, dtype, chunk_size
    arguments = x, weight, bias, target, *settings
    if reduction == "none":
        return _rows.call(*arguments)
    if is_special(x) and not is_wrapped(x):
        # vmap can fold its batch only into rows that have not been summed.
        total, count = _with_count(_rows.call(*arguments).sum(), target, ignore_index)
    else:
        total, count = _sum.call(*arguments)
    if reduction == "sum":
        return total
    # As in PyTorch, the mean of no rows is NaN and has gradients of zero.
    return (total / count.clamp(min=1)).masked_fill(count == 0, math.nan)
