"""Makes the first use of a parameter wait for its new value.

Module hooks would miss a parameter that is used outside its module's forward, as tied weights and
MultiheadAttention's are. So until its value arrives, a parameter belongs to a subclass of its own
class that sees every torch function called on it.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Callable

import torch
from torch import Tensor

# The properties that the optimizer and `zero_grad` use, none of which depends on the value.
_HARMLESS = ("grad", "requires_grad", "is_leaf")


def is_guarded(value: Any) -> bool:
    return hasattr(type(value), "_apex_unguarded_class")


def guard(param: Tensor, wait: Callable[[], None]) -> None:
    """Call `wait` before the parameter's next use. It must call `release`."""
    param._apex_wait = wait
    original: type = type(param)
    param.__class__ = _guarded_class(original)


def release(param: Tensor) -> None:
    if is_guarded(param):
        param.__class__ = param._apex_unguarded_class
    vars(param).pop("_apex_wait", None)


@contextmanager
def unguarded(param: Tensor) -> Iterator[None]:
    """Let a parameter be touched without waiting for its new value."""
    if not is_guarded(param):
        yield
        return
    param.__class__ = param._apex_unguarded_class
    try:
        yield
    finally:
        if "_apex_wait" in vars(param):
            guard(param, param._apex_wait)


def _wait_for(value: Any) -> Any:
    if is_guarded(value):
        value._apex_wait()
    elif isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            _wait_for(item)
    return value


def _intercept(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    if getattr(getattr(func, "__self__", None), "__name__", None) in _HARMLESS:
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args)
    _wait_for((args, kwargs))
    return func(*args, **(kwargs or {}))


@functools.cache
def _guarded_class(original: type) -> type:
    members = {
        "__slots__": (),
        "__torch_function__": classmethod(_intercept),
        # A copy or a pickle is of the original class.
        "__deepcopy__": lambda self, memo: copy.deepcopy(_wait_for(self), memo),
        "__reduce_ex__": lambda self, protocol: _wait_for(self).__reduce_ex__(protocol),
        "_apex_unguarded_class": original,
        # Apex's name, which NeMo reads.
        "_pre_forward_hook_is_enabled": True,
    }
    return type(original.__name__, (original,), members)
