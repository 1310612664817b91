from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from apex import _fast
from apex._compat import is_compiling
from apex._multi_tensor.shards import has_dtensor, local_of, shards_of
from apex._multi_tensor.spanning import local_norms, spanned
from apex._ops import operator

# The kernels give an fp32 norm, which would lose the precision of fp64.
_FUSED_DTYPES = {torch.float32, torch.float16, torch.bfloat16}
_l2norm, _scale = operator("l2norm"), operator("scale")


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Scale the gradients so that their joint norm is at most `max_norm`, and return that norm.

    This is `torch.nn.utils.clip_grad_norm_`, which it calls for plain tensors unless the kernels
    can take their L2 norm. The norm of DTensors is a plain tensor, the same on every rank. Only
    `error_if_nonfinite` waits for the GPU.
    """
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if float(norm_type) != 2 or not (by_device := _gradients_by_device(parameters)):
        grads = [param.grad for param in parameters if param.grad is not None]
        if float(norm_type) > 0 and has_dtensor(grads):
            return _clip_shards(grads, float(max_norm), float(norm_type), error_if_nonfinite)
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type, error_if_nonfinite)

    calls = [(each[0].new_zeros(1, dtype=torch.int32), each) for each in by_device]
    norms = [_l2norm(flag, each, False)[0].to(calls[0][0].device) for flag, each in calls]
    total = norms[0][0] if len(norms) == 1 else torch.linalg.vector_norm(torch.cat(norms))
    factor = _factor(total, float(max_norm), error_if_nonfinite)
    for flag, each in calls:
        _scale(flag, each, each, 0.0, factor.to(flag.device))
    return total


def _factor(total: Tensor, max_norm: float, error_if_nonfinite: bool) -> Tensor:
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(
            "The total norm of the gradients is non-finite, so they cannot be clipped. To scale "
            "them by it all the same, pass error_if_nonfinite=False."
        )
    return (max_norm / (total + 1e-6)).clamp_(max=1)


@torch._disable_dynamo
def _clip_shards(
    grads: list[Tensor], max_norm: float, order: float, error_if_nonfinite: bool
) -> Tensor:
    values, spreads = shards_of("clip_grad_norm_", grads)
    is_fused = all(map(_is_plain, values))
    if is_fused and order == 2:
        norms = local_norms(values)
    else:
        norms = torch.stack([_wide_norm(each, order).to(values[0].device) for each in values])
    total = torch.linalg.vector_norm(spanned(norms, spreads, order=order), order).to(norms.dtype)
    factor = _factor(total, max_norm, error_if_nonfinite)
    # The terms of a partial gradient are scaled where they are.
    by_device = defaultdict(list)
    for shard in map(local_of, grads):
        by_device[shard.device].append(shard)
    for device, each in by_device.items():
        if is_fused:
            _scale(each[0].new_zeros(1, dtype=torch.int32), each, each, 0.0, factor.to(device))
        else:
            torch._foreach_mul_(each, factor.to(device))
    return total


def _wide_norm(shard: Tensor, order: float) -> Tensor:
    """An empty shard has no largest element."""
    dtype = torch.promote_types(shard.dtype, torch.float32)
    return torch.linalg.vector_norm(
        shard if shard.numel() else shard.new_zeros(1), order, dtype=dtype
    )


def _gradients_by_device(parameters: list[Tensor]) -> list[list[Tensor]]:
    """Return no list if the kernels cannot take every gradient."""
    if found := not is_compiling() and _fast.gradients(parameters):
        owners, has_double = found
        return [] if has_double or not owners else [list(_fast.GradientsOf(owners))]
    by_device = defaultdict(list)
    for param in parameters:
        if (grad := param.grad) is not None:
            if not _is_plain(grad):
                return []
            by_device[grad.get_device()].append(grad)
    return list(by_device.values())


def _is_plain(grad: Tensor) -> bool:
    return (
        type(grad) is Tensor
        and grad.dtype in _FUSED_DTYPES
        and grad.layout is torch.strided
        and (grad.is_cuda or grad.is_cpu)
    )
