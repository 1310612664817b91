"""Registers operators with PyTorch's dispatcher, and goes round it where it would add nothing."""

from __future__ import annotations

import sys
from typing import Any, Callable

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad

from apex import _fast
from apex._compat import F, is_compiling, outside_old_graphs, register_autograd, torch_is_before

Function = Callable[..., Any]

ops = torch.ops.apex
# A second import, after `del sys.modules[...]`, finds the operators of the first.
_IS_FIRST = not hasattr(ops, "scale")
_library = torch.library.Library("apex", "FRAGMENT")
_TAGS = {} if torch_is_before(2, 2) else {"tags": (torch.Tag.pt2_compliant_tag,)}
_kernels: dict[str, Function] = {}


def _uncompiled(function: Function) -> Function:
    """Keep torch.compile out of a kernel, without the seconds that it takes to import."""
    disabled = torch._disable_dynamo(function)

    def kernel(*arguments: Any) -> Any:
        return (disabled if "torch._dynamo" in sys.modules else function)(*arguments)

    return kernel


def _without_grad(function: Function) -> Function:
    def kernel(*arguments: Any) -> Any:
        if not is_grad_enabled():
            return function(*arguments)
        with torch.no_grad():
            return function(*arguments)

    return kernel


def _register(schema: str, name: str, kernel: Function, key: str) -> None:
    _kernels[name] = _uncompiled(kernel)
    if _IS_FIRST:
        _library.define(name + schema, **_TAGS)
        _library.impl(name, _kernels[name], key)


def define(
    schema: str, save: Function | None = None, backward: Function | None = None
) -> Callable[[F], F]:
    """Make a function the operator of its name. Autograd sees it only if there is a `backward`.

    One function serves every device. It is also the operator's fake: given meta tensors, whose
    sizes may be symbolic, it must only check its arguments and allocate its results.
    """

    def decorate(function: F) -> F:
        name = function.__name__
        _register(schema, name, _without_grad(function), "CompositeExplicitAutograd")
        if _IS_FIRST and backward:
            register_autograd(f"apex::{name}", backward, setup_context=save, lib=_library)
        elif _IS_FIRST:
            _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        return function

    return decorate


def compose(schema: str) -> Callable[[F], F]:
    """As `define`, for a function that is made of other operators and autograd classes."""

    def decorate(function: F) -> F:
        _register(schema, function.__name__, function, "CompositeImplicitAutograd")
        return function

    return decorate


def operator(name: str) -> Function:
    """Return what does the same as `torch.ops.apex.<name>`, for less of the host's time.

    Use it for every operator that writes to an argument.
    """
    op, kernel, is_direct = getattr(ops, name).default, _kernels[name], _fast.is_direct

    def call(*arguments: Any) -> Any:
        return (op if is_compiling() or not is_direct(arguments) else kernel)(*arguments)

    return outside_old_graphs(call) if op._schema.is_mutable else call


def is_differentiated(*tensors: Tensor | None) -> bool:
    if is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    # An autograd class refuses a tangent, which an operator would drop.
    return forward_ad._current_level >= 0
