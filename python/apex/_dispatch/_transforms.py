"""Calls a layer under torch.func and forward-mode differentiation.

The kernels serve `vmap` and first derivatives in reverse mode. The layer's formula serves the rest:
PyTorch does not differentiate an autograd class's own forward-mode rule, and gives zeros instead.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import torch
from torch import Tensor
from torch.autograd import forward_ad

from apex._compat import are_transforms_active, is_compiling, is_functionalized
from apex._dispatch._axes import as_tuple, in_form_of
from apex._dispatch._description import Description


class _Pullback:
    """A layer's backward pass as a layer, of its arguments and then its results' gradients."""

    differentiable, axes = False, None

    def __init__(self, layer: Description | _Pullback, count: int, wanted: list[int]) -> None:
        self.name: str = layer.name
        self._layer, self._count, self._wanted = layer, count, wanted
        self.formula: Callable[..., Any] | None = self._by_formula if layer.formula else None

    def call(self, *both: Any) -> tuple[Tensor, ...]:
        """It repeats the forward pass, whose saved tensors belong to no transform's level."""
        arguments = [t.detach() if isinstance(t, Tensor) else t for t in both[: self._count]]
        inputs = [arguments[at].requires_grad_() for at in self._wanted]
        with torch.enable_grad():
            results = as_tuple(self._layer.call(*arguments))
        pairs = [pair for pair in zip(results, both[self._count :]) if pair[0].requires_grad]
        outputs, gradients = [y for y, _ in pairs], [dy for _, dy in pairs]
        found = torch.autograd.grad(outputs, inputs, gradients, allow_unused=True)
        return tuple(torch.zeros_like(x) if dx is None else dx for x, dx in zip(inputs, found))

    def _by_formula(self, *both: Any) -> tuple[Tensor, ...]:
        def of_wanted(*inputs: Tensor) -> tuple[Tensor, ...]:
            given = dict(zip(self._wanted, inputs))
            arguments = [given.get(at, each) for at, each in enumerate(both[: self._count])]
            return as_tuple(_formula_of(self._layer)(*arguments))

        _, pull = torch.func.vjp(of_wanted, *[both[at] for at in self._wanted])
        return pull(both[self._count :])


def _formula_of(layer: Description | _Pullback) -> Callable[..., Any]:
    if layer.formula is None:
        raise RuntimeError(
            f"{layer.name} has no rule for this derivative or transform. Take first derivatives "
            "of the layer in reverse mode, with torch.func.grad or backward()."
        )
    return layer.formula


def _once_more(layer: Description | _Pullback, arguments: Sequence[Any]) -> Any:
    """Make the call beneath a `vmap`, where other transforms and autograd may still watch."""
    return layer.call(*arguments) if layer.differentiable else _OnKernels.apply(layer, *arguments)


def _folded(layer: Description, size: int, batched: list[int], arguments: list[Any]) -> Any:
    """Make one call in which the batch is part of an axis of independent rows, if there is one."""
    samples = [each[0] if at in batched else each for at, each in enumerate(arguments)]
    axes = layer.axes(*samples)
    sizes = axes.sizes(layer.name, samples)
    needed = [*axes.outputs, *(axes.of(at, samples[at]) for at in batched)]
    labels = [n for n in sizes if n != axes.ordered and all(n in own for own in needed)]
    if not labels:
        return None
    label, folded = labels[0], list(arguments)
    for at, each in enumerate(samples):
        if isinstance(each, Tensor) and label in (own := axes.of(at, each)):
            whole = arguments[at] if at in batched else each.expand(size, *each.shape)
            axis = own.index(label)
            folded[at] = whole.movedim(0, axis).flatten(axis, axis + 1)
    results = _once_more(layer, folded)
    pairs = zip(as_tuple(results), (own.index(label) for own in axes.outputs))
    unfolded = [y.unflatten(axis, (size, sizes[label])).movedim(axis, 0) for y, axis in pairs]
    return in_form_of(results, unfolded)


def _batched(layer: Any, size: int, batched: list[int], arguments: list[Any]) -> Any:
    """The arguments at `batched` and all results have the batch as their first axis."""
    if layer.axes and layer.folds and size:
        results = _folded(layer, size, batched, arguments)
        if results is not None:
            return results
    if layer.formula or not size:
        dims = tuple(0 if at in batched else None for at in range(len(arguments)))
        return torch.vmap(_formula_of(layer), dims)(*arguments)
    each = [
        _once_more(layer, [t[n] if at in batched else t for at, t in enumerate(arguments)])
        for n in range(size)
    ]
    return in_form_of(each[0], [torch.stack(parts) for parts in zip(*map(as_tuple, each))])


class _OnKernels(torch.autograd.Function):
    @staticmethod
    def forward(layer: Description | _Pullback, *arguments: Any) -> Any:
        results = layer.call(*arguments)
        return results if isinstance(results, Tensor) else tuple(results)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.layer, *arguments = inputs
        ctx.save_for_backward(*[t if isinstance(t, Tensor) else None for t in arguments])
        ctx.settings = [None if isinstance(t, Tensor) else t for t in arguments]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        arguments = [s if t is None else t for t, s in zip(ctx.saved_tensors, ctx.settings)]
        needs = ctx.needs_input_grad[1:]
        wanted = [at for at, t in enumerate(ctx.saved_tensors) if t is not None and needs[at]]
        pullback, both = _Pullback(ctx.layer, len(arguments), wanted), (*arguments, *gradients)
        if ctx.layer.differentiable:
            found = dict(zip(wanted, transformed(pullback, both)))
        else:
            found = dict(zip(wanted, _formula_of(pullback)(*both)))
        return None, *[found.get(at) for at in range(len(arguments))]

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], layer: Any, *arguments: Any) -> tuple[Any, Any]:
        batched = [at for at, dim in enumerate(dims[1:]) if isinstance(dim, int)]
        moved = [
            t.movedim(dims[1 + at], 0) if at in batched else t for at, t in enumerate(arguments)
        ]
        results = _batched(layer, info.batch_size, batched, moved)
        return (
            (results, 0) if isinstance(results, Tensor) else (tuple(results), (0,) * len(results))
        )


def _has_tangent(arguments: Sequence[Any]) -> bool:
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    return any(forward_ad.unpack_dual(each).tangent is not None for each in tensors)


def transformed(layer: Any, arguments: Sequence[Any]) -> Any:
    if is_compiling():
        return _formula_of(layer)(*arguments)
    if forward_ad._current_level >= 0:
        if are_transforms_active() or _has_tangent(arguments):
            return _formula_of(layer)(*arguments)
        if not isinstance(layer, _Pullback):
            return layer.run(*arguments)
    if is_functionalized():
        return _formula_of(layer)(*arguments)
    return _OnKernels.apply(layer, *arguments)
