"""The rule for a language model's head.

The model's forward and its loss function stay its own, so every release shifts the labels and
weighs accumulated batches as it always does. Only the head's result changes, to deferred logits.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from apex._compat import get_autocast_dtype, is_autocast_enabled
from apex._ops._registry import is_differentiated
from apex._patch._deferred import defer
from apex._patch._rule import (
    GEMMAS,
    LLAMA_LIKE,
    Rule,
    ancestor,
    foreign_method,
    has_hooks,
    in_transformers,
    is_plain_call,
)

_MODELS = in_transformers((*LLAMA_LIKE, *GEMMAS), "ForCausalLM")


class Head(Rule):
    replacement = "linear_cross_entropy, in training"

    def claims(self, module: nn.Module, parent: nn.Module | None) -> bool:
        return ancestor(parent, _MODELS) is not None and getattr(parent, "lm_head", None) is module

    def objection(self, module: nn.Module) -> str | None:
        return foreign_method(module, nn.Linear, "forward")

    def forward(self, module: Any, x: Any = None, *others: Any, **options: Any) -> Any:
        weight, bias = module.weight, module.bias
        if others or options or not is_plain_call(x, weight, bias) or has_hooks(module):
            return NotImplemented
        if not module.training or not is_differentiated(x, weight, bias):
            return NotImplemented
        # With fewer tokens than the width, the logits are smaller than the copy of the weight.
        if x.dim() < 2 or x.shape[-1:] != weight.shape[1:] or x.numel() < x.shape[-1] ** 2:
            return NotImplemented
        operands = [each for each in (x, weight, bias) if each is not None]
        dtypes = {each.dtype for each in operands}
        if is_autocast_enabled(x.device.type) and torch.float64 not in dtypes:
            dtypes = {get_autocast_dtype(x.device.type)}
        if len(dtypes) > 1:
            return NotImplemented
        (dtype,) = dtypes
        # The logits may be read after a step has changed the weight, or FSDP has freed it.
        return defer(*[each.to(dtype, copy=True) for each in operands])
