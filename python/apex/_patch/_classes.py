"""Gives one module a rule's forward, by moving it to a subclass of its class.

A forward on the instance would be bound to it, and DataParallel's replicas would all call that.
"""

from __future__ import annotations

import inspect
from functools import cache
from typing import Any

from torch import nn

from apex._patch._rule import Rule

# FSDP and parametrizations derive their own class from ours, which then cannot be taken out. So
# the rule applies only while the instance has this attribute.
_MARK = "_apex_patched"


def _blank(base: type, kind: type[Rule]) -> Any:
    return object.__new__(_subclass(base, kind))


@cache
def _subclass(base: Any, kind: type[Rule]) -> Any:
    rule, recognised = kind(), base.forward

    def forward(self: Any, *arguments: Any, **options: Any) -> Any:
        if hasattr(self, _MARK) and base.forward is recognised:
            result = rule.forward(self, *arguments, **options)
            if result is not NotImplemented:
                return result
        return base.forward(self, *arguments, **options)

    def reduce(self: Any, protocol: int) -> Any:
        parts = base.__reduce_ex__(self, max(protocol, 2))
        return (_blank, (base, kind), *parts[2:]) if type(self) is subclass else parts

    forward.__signature__ = inspect.signature(recognised)  # type: ignore[attr-defined]
    # torch.compile limits the variants of each code object.
    forward.__code__ = forward.__code__.replace()
    # Libraries choose weight decay, initialisation and wrapping by the names of classes.
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    members = {"forward": forward, "__reduce_ex__": reduce, "_apex_rule": rule}
    members["_apex_forwards"] = base, recognised, forward
    subclass = type(base)(base.__name__, (base,), {**names, **members})
    return subclass


def rule_in_class(module: nn.Module) -> Rule | None:
    return getattr(type(module), "_apex_rule", None)


def own_forward(module: Any) -> Any:
    """Return the function in whose place a rule runs."""
    return module._apex_forwards[1]


def rule_in_force(module: Any) -> Rule | None:
    """Return the rule that the class's forward will consult, if it is the first to see a call."""
    if not hasattr(module, _MARK):
        return None
    base, recognised, forward = module._apex_forwards
    is_first = type(module).forward is forward and base.forward is recognised
    return rule_in_class(module) if is_first else None


def install(module: nn.Module, rule: Rule) -> None:
    if rule_in_class(module) is None:
        module.__class__ = _subclass(module.__class__, rule.__class__)
    setattr(module, _MARK, True)


def remove(module: nn.Module) -> None:
    vars(module).pop(_MARK, None)
    if "_apex_rule" in vars(type(module)):
        module.__class__ = type(module).__bases__[0]
