"""One pass over a head's logits, a chunk of rows at a time, for the losses and the gradients."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from apex import _abi
from apex._compat import torch_is_before
from apex._dispatch.linear_cross_entropy import NAME, Settings, checked, labels_of, poison
from apex._ops._autocast import without_autocast
from apex._ops._call import Call
from apex._ops._registry import define
from apex._ops._tensors import Operands, aligned, arithmetic_of, has_work, in_kernel
from apex._ops.cross_entropy import cross_entropy_backward, cross_entropy_forward
from apex._ops.weight_gradient import weight_gradient

OPERANDS = "Tensor x, Tensor weight, Tensor? bias, Tensor target"
SETTINGS = (
    "int ignored, float smoothing, float? softcap, float z_loss, ScalarType? dtype, int? chunk_size"
)
# Every chunk reads and writes the whole of the weight's gradient, so chunks should be few.
_GPU_BYTES, _CPU_BYTES, _FEWEST_CHUNKS, _TILE = 2**29, 2**26, 4, 128


def default_chunk_size(rows: int, row_bytes: int, on_cpu: bool) -> int:
    fitting = (_CPU_BYTES if on_cpu else _GPU_BYTES) // (row_bytes * _TILE)
    return _TILE * max(1, min(fitting, -(-rows // (_FEWEST_CHUNKS * _TILE))))


def _losses_and_slopes(
    logits: Tensor, labels: Tensor, dloss: Tensor | None, settings: Settings
) -> tuple[Tensor, Tensor | None]:
    """The slopes are the gradient of the logits, which are overwritten."""
    smoothing, cap, z_loss = settings.smoothing, settings.softcap, settings.z_loss
    if in_kernel(logits):
        call, logits = Call(logits.device), aligned(logits)
        loss = logits.new_empty(labels.shape, dtype=torch.float32)
        arrays = call.array(logits), *map(call.address, (labels, dloss, loss))
        call.run(
            "apex_head_loss", _abi.HeadLoss(*logits.shape, *arrays, smoothing, cap or 0, z_loss)
        )
        return loss, None if dloss is None else logits
    if cap is not None:
        logits.div_(cap).tanh_().mul_(cap)
    loss, lse = cross_entropy_forward(logits, labels, smoothing, -1)
    if z_loss:
        counted_lse = lse.masked_fill(labels < 0, 0)
        loss.addcmul_(counted_lse, counted_lse, value=z_loss)
    if dloss is None:
        return loss, None
    if z_loss:
        # The kernel scales (softmax - target). The z-loss has no target, so that is given back.
        extra = (2 * z_loss * counted_lse * dloss).masked_fill_(labels < 0, 0)
        slopes = cross_entropy_backward(dloss + extra, logits, lse, labels, smoothing, -1)
        columns = labels.clamp(0, logits.shape[1] - 1).unsqueeze(1)
        slopes.scatter_add_(1, columns, extra.unsqueeze(1) * (1 - smoothing))
        if smoothing:
            slopes.add_(extra.unsqueeze(1), alpha=smoothing / logits.shape[1])
    else:
        slopes = cross_entropy_backward(dloss, logits, lse, labels, smoothing, -1)
    if cap is not None:
        slopes.addcmul_(slopes, logits.div_(cap).square_(), value=-1)
    return loss, slopes


def _start_sum(total: Tensor, inputs: Tensor, slopes: Tensor) -> None:
    """Write the first chunk's share of the weight's gradient over whatever `total` holds."""
    is_plain = total.is_cuda and 1 not in total.shape and slopes.numel() <= 2**30
    if is_plain and slopes.element_size() == 2 and not torch_is_before(2, 10):
        # What it refuses varies with the release and the GPU.
        with suppress(RuntimeError):
            torch.mm(slopes.t(), inputs, out_dtype=total.dtype, out=total)
            return
    weight_gradient(inputs, slopes, total.zero_())


def _check_range(target: Tensor, labels: Tensor, classes: int, ignored: int) -> None:
    outside = target.reshape(-1)[labels == classes]
    if len(outside):
        raise IndexError(
            f"{NAME}: target holds {int(outside[0])}. Use a class from 0 to {classes - 1}, or "
            f"ignore_index, which is {ignored}."
        )


@define(f"({OPERANDS}, Tensor? dloss, bool[] wanted, {SETTINGS}) -> Tensor[]")
def linear_cross_entropy_pass(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    dloss: Tensor | None,
    wanted: Sequence[bool],
    *rest: Any,
) -> list[Tensor]:
    """Return each row's loss, and then those that are wanted of the three operands' gradients.

    That of x has the products' dtype. The others are sums over the chunks, so never 16-bit.
    """
    settings = Settings(*rest)
    dtype = checked(x, weight, bias, target, settings.dtype)
    if len(wanted) != 3 or (wanted[2] and bias is None):
        raise RuntimeError(f"{NAME}: wanted must say for x, weight and a given bias which it is.")
    if any(wanted):
        Operands(NAME, "x", x).floating("the loss's gradient", dloss, target.shape)
    arithmetic, (classes, width) = arithmetic_of(dtype), weight.shape
    loss = x.new_empty(target.shape, dtype=arithmetic)
    dx = x.new_empty(x.shape, dtype=dtype) if wanted[0] else None
    dweight = x.new_empty(weight.shape, dtype=arithmetic) if wanted[1] else None
    dbias = x.new_zeros((classes,), dtype=arithmetic) if wanted[2] else None
    results = [each for each in (loss, dx, dweight, dbias) if each is not None]
    if not has_work(target):
        if dweight is not None:
            dweight.zero_()
        return results

    labels, rows = labels_of(target, classes, settings.ignored), target.numel()
    if x.is_cpu:
        _check_range(target, labels, classes, settings.ignored)
    factors = None
    if dloss is not None and any(wanted):
        factors = poison(labels, classes, arithmetic).mul_(dloss.reshape(rows))
    x, weight = x.reshape(rows, width), weight.to(dtype)
    bias = None if bias is None else bias.to(dtype)
    # Outside the kernel, each step of a cap or a z-loss would round.
    has_steps = (settings.softcap is not None or settings.z_loss) and not in_kernel(x)
    wide = arithmetic if has_steps else dtype
    size = settings.chunk_size or default_chunk_size(
        rows, classes * torch.finfo(wide).bits // 8, x.is_cpu
    )

    def run(chunk: slice) -> None:
        inputs = x[chunk].to(dtype)
        loss.view(rows)[chunk], slopes = _losses_and_slopes(
            torch.nn.functional.linear(inputs, weight, bias).to(wide),
            labels[chunk],
            None if factors is None else factors[chunk],
            settings,
        )
        if slopes is None:
            return
        if dbias is not None:
            dbias.add_(slopes.sum(0, dtype=arithmetic))
        slopes = slopes.to(dtype)
        if dx is not None:
            torch.mm(slopes, weight, out=dx.view(rows, width)[chunk])
        if dweight is not None and chunk.start:
            weight_gradient(inputs, slopes, dweight)
        elif dweight is not None:
            _start_sum(dweight, inputs, slopes)

    with without_autocast(x):
        for start in range(0, rows, size):
            run(slice(start, start + size))
    return results
