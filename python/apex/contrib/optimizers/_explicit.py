"""Steps that are handed scaled gradients, and tensors to receive the new parameters."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, Optional

import torch
from torch import Tensor

from apex._multi_tensor._arguments import Number
from apex._multi_tensor.shards import has_dtensor, shards_of
from apex._multi_tensor.spanning import joint, local_norms, spanned
from apex._ops import operator
from apex.optimizers._base import _DTYPES, FusedOptimizer, new_flag
from apex.optimizers._batches import Batch, Group, Work
from apex.optimizers._step import total_norm

# A tensor or None for each parameter: in one list, or in a list for each group.
PerParameter = Optional[Iterable[Any]]

_l2norm = operator("l2norm")


class ExplicitOptimizer(FusedOptimizer):
    def _gather_given(self, grads: PerParameter, output_params: PerParameter) -> Work:
        """Return for each group its batches, whose last list holds the outputs if they have any."""
        groups = self.param_groups
        given = _by_group(grads, groups, "grads"), _by_group(output_params, groups, "output_params")
        sorted_groups = []
        # All is checked before any state is made.
        for group, group_grads, outputs in zip(groups, *given):
            plain: list[tuple[Tensor, ...]] = []
            copied: list[tuple[Tensor, ...]] = []
            for param, grad, output in zip(group["params"], group_grads, outputs):
                if (grad := param.grad if grad is None else grad) is None:
                    continue
                self._check(grad, param, "gradient")
                if output is None:
                    plain.append((param, grad))
                else:
                    self._check(output, param, "output")
                    copied.append((param, grad, output))
            sorted_groups.append([slots for slots in (plain, copied) if slots])
        return [
            (group, [batch for slots in parts for batch in self._batches_of(group, slots)])
            for group, parts in zip(groups, sorted_groups)
        ]

    def _batches_of(self, group: Group, slots: list[tuple[Tensor, ...]]) -> list[Batch]:
        params, grads, *outputs = map(list, zip(*slots))
        return self._batches(group, [grads, params, *outputs])

    def _check(self, tensor: Any, param: Tensor, role: str) -> None:
        name = type(self).__name__
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name}: each {role} must be a tensor or None, not {tensor!r}.")
        if tensor.is_sparse or tensor.dtype not in _DTYPES:
            raise RuntimeError(
                f"{name} does not take {'sparse' if tensor.is_sparse else tensor.dtype} {role}s. "
                "Give their parameters to an optimizer of torch.optim."
            )
        if tensor.numel() != param.numel() or tensor.device != param.device:
            raise RuntimeError(
                f"{name}: the {role} of a parameter of shape {list(param.shape)} on {param.device} "
                f"has shape {list(tensor.shape)} on {tensor.device}. Pass one for each parameter, "
                "in the optimizer's order."
            )


def _by_group(given: PerParameter, groups: list[Group], name: str) -> list[list[Any]]:
    sizes = [len(group["params"]) for group in groups]
    if given is None:
        return [[None] * size for size in sizes]
    items = [given] if isinstance(given, Tensor) else list(given)
    if all(item is None or isinstance(item, Tensor) for item in items) and len(items) == sum(sizes):
        rest = iter(items)
        return [list(islice(rest, size)) for size in sizes]
    if len(items) == len(sizes) and not any(isinstance(item, Tensor) for item in items):
        lists = [[None] * size if item is None else list(item) for item, size in zip(items, sizes)]
        if list(map(len, lists)) == sizes:
            return lists
    raise ValueError(
        f"{name} does not fit the parameter groups, whose lengths are {sizes}. Pass a tensor or "
        "None for each parameter: in one list, or in a list for each group."
    )


def check_scale(scale: Number) -> None:
    """A tensor's value is not looked at, since that would wait for the GPU."""
    if scale.numel() != 1 if isinstance(scale, Tensor) else not scale > 0:
        raise ValueError(f"scale is {scale}. Pass the loss scale: one positive number.")


def norms_of(groups: list[list[Tensor]]) -> list[Tensor]:
    """Return the joint fp32 norm of each list of one or more tensors."""
    if not any(map(has_dtensor, groups)):
        return [_norm_of(tensors) for tensors in groups]
    shards, spreads = shards_of("The gradients' norm", [t for each in groups for t in each])
    norms = local_norms(shards)
    flag = norms.isfinite().all().logical_not().int()
    totals = torch.cat(
        [joint(each) for each in spanned(norms, spreads, flag).split([*map(len, groups)])]
    )
    # A plain tensor may have overflowed on another rank alone.
    return list(totals.masked_fill(flag.bool() & totals.isfinite().all(), torch.inf))


def _norm_of(tensors: Sequence[Tensor]) -> Tensor:
    by_device = defaultdict(list)
    for tensor in tensors:
        by_device[tensor.device].append(tensor)
    norms = [_l2norm(new_flag(on), each, False)[0] for on, each in by_device.items()]
    return total_norm(norms, tensors[0].device).reshape(())
