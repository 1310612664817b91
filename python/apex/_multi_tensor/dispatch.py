"""Calls the multi-tensor operators on plain tensors, DTensors or both."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from apex import _fast
from apex._compat import is_compiling, outside_old_graphs
from apex._multi_tensor.shards import Shards, Spread, has_dtensor, is_dtensor, local_of
from apex._multi_tensor.spanning import agree, joint, local_norms, spanned
from apex._ops import lamb, operator, ops
from apex._ops._registry import Function, _kernels


def list_operator(name: str) -> Function:
    """As `operator`. Given DTensors, it works on their shards, and its norms and flag span them."""
    plain, kernel, is_direct = operator(name), _kernels[name], _fast.is_direct
    finish = _FINISHES.get(name, _by_element)

    @torch._disable_dynamo
    @torch.no_grad()
    def on_shards(*arguments: Any) -> Any:
        shards = Shards(name)
        local, spreads = _local_arguments(shards, name, arguments)
        shards.fetch()
        result = finish(name, plain, local, spreads)
        shards.write_back()
        return result

    def call(*arguments: Any) -> Any:
        if not is_compiling() and is_direct(arguments):
            return kernel(*arguments)
        for each in arguments:
            if has_dtensor(each if isinstance(each, (list, tuple)) else (each,)):
                return on_shards(*arguments)
        return plain(*arguments)

    return outside_old_graphs(call)


def _local_arguments(
    shards: Shards, name: str, arguments: tuple[Any, ...]
) -> tuple[list[Any], list[Spread]]:
    local, access = list(arguments), ""
    places: list[int] = []
    formals = getattr(ops, name).default._schema.arguments
    for place, (value, formal) in enumerate(zip(local, formals)):
        is_written = formal.alias_info is not None and formal.alias_info.is_write
        # An empty list after the first is absent, or else the operator reports it.
        if isinstance(formal.type, torch.ListType) and (len(value) or not places):
            places.append(place)
            access += "w" if is_written else "r"
        elif is_dtensor(value):
            if all(placement.is_replicate() for placement in value.placements):
                local[place] = local_of(value)
            elif not is_written:
                local[place] = local_of(value.full_tensor())
            else:
                raise RuntimeError(
                    f"{name}: {formal.name} is a DTensor with placements {value.placements}. "
                    "Pass a plain tensor, or a replicated one."
                )
    if not places:
        return local, []
    lists, spreads = shards.add(access, [local[place] for place in places])
    for place, each in zip(places, lists):
        local[place] = each
    return local, spreads


def _by_element(name: str, run: Function, arguments: list[Any], spreads: list[Spread]) -> None:
    run(*arguments)


def _checking(name: str, run: Function, arguments: list[Any], spreads: list[Spread]) -> None:
    run(*arguments)
    agree(arguments[0], spreads)


def _norms(
    name: str, run: Function, arguments: list[Any], spreads: list[Spread]
) -> tuple[Tensor, Tensor]:
    flag, per_tensor = arguments[0], arguments[-1]
    each = spanned(run(*arguments[:-1], True)[1], spreads, flag)
    total = joint(each)
    _check(flag, total)
    return total, each.float() if per_tensor else total.new_empty(0)


def _lamb(name: str, run: Function, arguments: list[Any], spreads: list[Spread]) -> None:
    flag = arguments[0] if name == "lamb" else None  # lamb_mp only reads its flag

    def span(norms: Tensor) -> None:
        norms.copy_(spanned(norms, spreads * 2, flag))
        if flag is not None:
            _check(flag, norms)

    for tensor in (tensor for each in arguments if isinstance(each, list) for tensor in each):
        if type(tensor) not in (Tensor, torch.nn.Parameter):
            raise RuntimeError(
                f"multi_tensor_{name}: among DTensors, a {type(tensor).__name__} is not supported. "
                "Use apex.optimizers.FusedLAMB."
            )
    getattr(lamb, name)(*arguments, between=span)


def _novograd(name: str, run: Function, arguments: list[Any], spreads: list[Spread]) -> None:
    flag, grads, running, beta2, norm_type = (arguments[place] for place in (0, 1, 4, 7, 14))
    if grads and norm_type in (0, 2) and running.numel() == len(grads):  # or the operator raises
        order = norm_type or math.inf
        advance(running, spanned(local_norms(grads, order), spreads, flag, order), beta2, order)
        _check(flag, running)
    run(*arguments, False)


def advance(running: Tensor, norms: Tensor, beta2: float, order: float) -> None:
    """Move NovoGrad's running norms towards those of the gradients."""
    old, new = running.double(), norms.view_as(running)
    if order == 2:
        running.copy_((beta2 * old.square() + (1 - beta2) * new.square()).float().sqrt())
    else:
        running.copy_(beta2 * old + (1 - beta2) * new)


def _check(flag: Tensor, norms: Tensor) -> None:
    flag.masked_fill_(~norms.isfinite().all(), 1)


_FINISHES: dict[str, Function] = {
    **dict.fromkeys(("scale", "axpby"), _checking),
    **dict.fromkeys(("l2norm", "l2norm_scale", "unscale_l2norm"), _norms),
    **dict.fromkeys(("lamb", "lamb_mp"), _lamb),
    "novograd": _novograd,
}
