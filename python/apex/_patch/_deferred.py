"""Logits that are made when they are first read, which `cross_entropy` does not do.

They are a node of autograd's graph like any other, so every other use has its usual gradient.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map

from apex._compat import is_autocast_enabled
from apex._dispatch import is_ordinary
from apex._ops._autocast import without_autocast
from apex._patch._recipe import Product, Recipe
from apex.functional import linear_cross_entropy
from apex.functional._chunks import default_chunk_size

# These reach a tensor's memory without an operator.
_READERS = {
    *("tolist", "numpy", "data_ptr", "untyped_storage", "storage", "__array__", "__dlpack__"),
    *("__repr__", "__format__", "__reduce_ex__", "__deepcopy__"),
}
_WATCHERS = {"register_hook", "retain_grad", "detach_", "requires_grad_"}


def _chunk_size(rows: int, weight: Tensor) -> int | None:
    """Beside a whole model's activations, larger chunks cost little of a GPU's memory."""
    if weight.is_cpu:
        return None
    return 2 * default_chunk_size(rows, len(weight) * weight.element_size(), False)


def _fused_loss(
    input: Any,
    target: Any,
    weight: Any = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    **others: Any,
) -> Tensor | None:
    """Serve a call of `cross_entropy`, if `linear_cross_entropy` computes the same."""
    if not isinstance(input, DeferredLogits) or not is_ordinary(target) or input.dim() != 2:
        return None
    if weight is not None or any(each is not None for each in others.values()):
        return None
    if (target.dtype, target.device, target.shape) != (torch.int64, input.device, input.shape[:1]):
        return None
    head, product = input._recipe.as_head(), input._recipe.product
    if head is None or not isinstance(ignore_index, int):
        return None
    product.is_bypassed = True
    with without_autocast(target):
        loss = linear_cross_entropy(
            head[0],
            product.weight,
            target,
            product.bias,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            softcap=head[1],
            chunk_size=_chunk_size(len(target), product.weight),
        )
    return loss if is_autocast_enabled(target.device.type) else loss.to(input.dtype)


def _read(value: Any) -> Any:
    return value._recipe.value() if isinstance(value, DeferredLogits) else value


class DeferredLogits(Tensor):
    _recipe: Recipe

    @staticmethod
    def __new__(cls, recipe: Recipe) -> DeferredLogits:
        meta = recipe.meta
        tensor = Tensor._make_wrapper_subclass(
            cls,
            meta.shape,
            strides=meta.stride(),
            storage_offset=meta.storage_offset(),
            dtype=meta.dtype,
            device=recipe.product.x.device,
        )
        tensor._recipe = recipe
        return tensor

    @classmethod
    @torch._disable_dynamo
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", None), kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func is functional.cross_entropy:
                loss = _fused_loss(*args, **kwargs)
                if loss is not None:
                    return loss
            elif name in _READERS:
                return func(_read(args[0]), *args[1:], **kwargs)
            elif name in _WATCHERS:
                product = args[0]._recipe.product
                if name == "retain_grad" and product.is_bypassed:
                    raise RuntimeError(
                        "apex.patch has computed the loss without these logits, so they get no "
                        "gradient from it. Call apex.unpatch(model.lm_head) first."
                    )
                product.is_watched = True
            return func(*args, **kwargs)

    @classmethod
    @torch._disable_dynamo
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], cls):
            if recipe := args[0]._recipe.then(func, args[1:], kwargs):
                return cls(recipe)
            if torch.Tag.inplace_view in func.tags and func is not torch.ops.aten.detach_.default:
                raise RuntimeError(
                    f"{func} cannot reshape the logits of a model under apex.patch in place. Use "
                    "the method without the underscore."
                )
        return func(*tree_map(_read, args), **tree_map(_read, kwargs))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        meta = torch.empty((*x.shape[:-1], len(weight)), dtype=x.dtype, device="meta")
        return DeferredLogits(Recipe(Product(x, weight, bias), meta))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (of_x, of_weight, of_bias) = ctx.saved_tensors, ctx.needs_input_grad
        rows = dy.reshape(-1, dy.shape[-1])
        with without_autocast(x):
            return (
                (rows @ weight).view(x.shape) if of_x else None,
                rows.t() @ x.reshape(-1, x.shape[-1]) if of_weight else None,
                rows.sum(0) if of_bias else None,
            )


def defer(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `linear(x, weight, bias)`. The operands have one dtype, and must never change."""
    return _Linear.apply(x, weight, bias)
