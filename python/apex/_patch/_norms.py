"""The rules for norms. Each keeps the dtype of the module's result, under autocast too."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from apex._compat import is_autocast_enabled
from apex._ops.norm import norm
from apex._patch._rule import (
    GEMMAS,
    LLAMA_LIKE,
    Rule,
    ancestor,
    foreign_method,
    in_transformers,
    is_plain_call,
)


def _fits(x: Any, shape: tuple[int, ...], *parameters: Tensor | None) -> bool:
    return (
        is_plain_call(x, *parameters)
        and x.numel() > 0
        and x.shape[-len(shape) :] == shape
        and all(each is None or each.shape == shape for each in parameters)
    )


def _all_are(dtype: torch.dtype, *tensors: Tensor | None) -> bool:
    return all(each is None or each.dtype is dtype for each in tensors)


class _Norm(Rule):
    replacement = "fused RMSNorm"
    classes: frozenset[str]
    methods: tuple[str, ...] = ("forward",)

    def claims(self, module: nn.Module, parent: nn.Module | None) -> bool:
        return ancestor(module, self.classes) is not None

    def objection(self, module: nn.Module) -> str | None:
        home = ancestor(module, self.classes)
        if reason := foreign_method(module, home, *self.methods):
            return reason
        return None if self._agrees(home) else f"this release's {home.__name__} is not known"

    def _agrees(self, home: Any) -> bool:
        """Try a small instance, since a later release may give the class another formula."""
        values = torch.arange(32, dtype=torch.float32, device="cpu").view(4, 8).sin() + 0.3
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                sample = home(8, eps=0.25)
                for name, row in zip(sample._parameters, values[2:]):
                    sample._parameters[name] = nn.Parameter(row)
                ours, theirs = self.forward(sample, values[:2]), sample.forward(values[:2])
                return torch.allclose(ours, theirs, atol=1e-5)
        except (AttributeError, TypeError, RuntimeError):
            return False


class TorchLayerNorm(_Norm):
    replacement = "fused LayerNorm"
    classes = frozenset({"torch.nn.modules.normalization.LayerNorm"})

    def forward(self, module: Any, x: Any = None, *others: Any, **options: Any) -> Any:
        shape, weight, bias = tuple(module.normalized_shape), module.weight, module.bias
        if others or options or not _fits(x, shape, weight, bias):
            return NotImplemented
        dtype = x.dtype
        if x.element_size() == 2 and is_autocast_enabled(x.device.type):
            # A GPU's autocast gives fp32, which the operator does only beside an fp32 weight.
            if not x.is_cuda or weight is None:
                return NotImplemented
            dtype = torch.float32
        if not _all_are(dtype, weight, bias) or (weight is None and bias is not None):
            return NotImplemented
        return norm(x, shape, weight, bias, module.eps, False, dtype, False)


class TorchRMSNorm(_Norm):
    classes = frozenset({"torch.nn.modules.normalization.RMSNorm"})

    def forward(self, module: Any, x: Any = None, *others: Any, **options: Any) -> Any:
        shape, weight, eps = tuple(module.normalized_shape), module.weight, module.eps
        if others or options or not _fits(x, shape, weight) or not _all_are(x.dtype, weight):
            return NotImplemented
        # For 16 bits, the default eps and what autocast does vary with PyTorch's release.
        if x.element_size() == 2 and (eps is None or is_autocast_enabled(x.device.type)):
            return NotImplemented
        eps = torch.finfo(x.dtype).eps if eps is None else eps
        return norm(x, shape, weight, None, eps, True, None, False)


class LlamaNorm(_Norm):
    classes = in_transformers(LLAMA_LIKE, "RMSNorm")

    def forward(self, module: Any, x: Any = None, *others: Any, **options: Any) -> Any:
        weight = module.weight
        if others or options or not _fits(x, weight.shape[-1:], weight):
            return NotImplemented
        dtype = torch.promote_types(x.dtype, weight.dtype)
        if dtype not in (x.dtype, weight.dtype):
            return NotImplemented
        return norm(x, weight.shape, weight, None, module.variance_epsilon, True, dtype, False)


class GemmaNorm(_Norm):
    """Its weight is an offset from 1."""

    classes = in_transformers(GEMMAS, "RMSNorm")
    methods = "forward", "_norm"

    def forward(self, module: Any, x: Any = None, *others: Any, **options: Any) -> Any:
        weight = module.weight
        if others or options or not _fits(x, weight.shape[-1:], weight):
            return NotImplemented
        return norm(x, weight.shape, 1 + weight.float(), None, module.eps, True, None, False)
