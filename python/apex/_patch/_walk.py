"""Offers each module of a model to the rules."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn

from apex._patch import _classes
from apex._patch._attention import Attention
from apex._patch._decoder import Decoder
from apex._patch._head import Head
from apex._patch._layer import DecoderLayer
from apex._patch._mlp import GatedMLP
from apex._patch._norms import GemmaNorm, LlamaNorm, TorchLayerNorm, TorchRMSNorm
from apex._patch._report import Report
from apex._patch._rule import Rule, full_name, has_hooks

RULES: list[Rule] = [
    *(TorchLayerNorm(), TorchRMSNorm(), LlamaNorm(), GemmaNorm()),
    *(Decoder(), DecoderLayer(), Attention(), GatedMLP(), Head()),
]


def _modules(caller: str, model: nn.Module) -> Iterator[tuple[str, nn.Module, nn.Module | None]]:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"apex.{caller}: the model is of type {type(model).__name__}. Pass an instance of "
            "torch.nn.Module."
        )
    named = dict(model.named_modules())
    for name, module in named.items():
        yield name, module, named[name.rpartition(".")[0]] if name else None


def _objection(module: nn.Module, rule: Rule) -> str | None:
    if has_hooks(module):
        return "it has a hook"
    if rule.is_leaf and next(module.children(), None) is not None:
        return "an adapter or a parametrization has changed it"
    return rule.objection(module)


def _is_worth_a_line(name: str, module: nn.Module, parent: nn.Module | None) -> bool:
    """Whether a user might expect the module to be replaced."""
    cls, last = type(module), name.rpartition(".")[2]
    if cls.__module__.startswith("apex.") or parent is None:
        return False
    return "Norm" in cls.__name__ or cls.__name__.endswith("MLP") or last == "lm_head"


def patch(model: nn.Module) -> Report:
    """Put fused operators into this model, in place, and return what was replaced and what left.

    It serves torch's LayerNorm and RMSNorm, and the norms, residuals, RoPE, MLPs, head and loss of
    transformers' Llama, Mistral, Qwen 2 and 3, Gemma 2 and 3 and Phi-3. The modules and their
    parameters stay the same objects, and compute the same but for rounding. `unpatch` undoes it.
    """
    report = Report()
    for name, module, parent in _modules("patch", model):
        rule, reason = _classes.rule_in_class(module), None
        if rule is None:
            rule = next((each for each in RULES if each.claims(module, parent)), None)
            reason = rule and _objection(module, rule)
        if rule is None:
            if _is_worth_a_line(name, module, parent):
                report.left[name] = f"no rule serves {full_name(type(module))} here"
        elif reason:
            report.left[name] = reason
        else:
            _classes.install(module, rule)
            report.replaced[name] = rule.replacement
    return report


def unpatch(model: nn.Module) -> None:
    """Undo `patch`, on the model or on a copy of it."""
    for _, module, _ in _modules("unpatch", model):
        _classes.remove(module)
