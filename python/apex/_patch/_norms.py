"""The rules for norms. Each keeps the dtype of the module's result, under autocast too."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from apex._compat import is_autocast_enabled
from apex._ops._registry import is_differentiated
from apex._ops.add_norm import add_norm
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
from apex._patch._stand_ins import Stream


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


class StreamNorm(_Norm):
    """One of transformers' norms, which also takes the `Stream` of a patched decoder layer."""

    @abstractmethod
    def _settings(self, module: Any, dtype: torch.dtype) -> tuple[float, float, torch.dtype]:
        """Return eps, the weight's offset, and the result's dtype for an input's."""

    def forward(self, module: Any, x: Any = None, *others: Any, **options: Any) -> Any:
        weight, stream = module.weight, x if isinstance(x, Stream) else None
        x, residual = stream.terms if stream else (x, None)
        if others or options or not _fits(x, weight.shape[-1:], weight):
            return NotImplemented
        summed = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
        eps, offset, dtype = self._settings(module, summed)
        if dtype not in (summed, weight.dtype):
            return NotImplemented
        if residual is None and not offset and not (stream and is_differentiated(x)):
            return norm(x, weight.shape, weight, None, eps, True, dtype, False)
        y, total = add_norm(x, residual, weight, None, eps, True, offset, dtype)
        if stream:
            stream.terms = total, None
        return y


class LlamaNorm(StreamNorm):
    classes = in_transformers(LLAMA_LIKE, "RMSNorm")

    def _settings(self, module: Any, dtype: torch.dtype) -> tuple[float, float, torch.dtype]:
        return module.variance_epsilon, 0.0, torch.promote_types(dtype, module.weight.dtype)


class GemmaNorm(StreamNorm):
    classes = in_transformers(GEMMAS, "RMSNorm")
    methods = "forward", "_norm"

    def _settings(self, module: Any, dtype: torch.dtype) -> tuple[float, float, torch.dtype]:
        return module.eps, 1.0, dtype
