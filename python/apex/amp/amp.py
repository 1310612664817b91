"""Casts for the script's own functions, and the older `init`."""

from __future__ import annotations

import functools
from typing import Any

import torch

from apex._autocast_utils import _cast
from apex._compat import is_autocast_enabled
from apex.amp import _casts, _rules
from apex.amp._amp_state import _amp_state
from apex.amp._casts import Decorator, Function
from apex.amp._initialize import device_of
from apex.amp._properties import properties_of
from apex.amp.handle import AmpHandle


def _casting(function: Function, dtype: torch.dtype | None) -> Function:
    """Cast the arguments to `dtype`, or for None to the widest, wherever amp's casts are on."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        casts = _casts.current
        if casts is None or not is_autocast_enabled(casts.device):
            return function(*args, **kwargs)
        target = dtype or _rules.widest((args, kwargs))
        if target is not None:
            args, kwargs = _cast((args, kwargs), target, casts.device)
        if dtype != torch.float32:
            return function(*args, **kwargs)
        with torch.autocast(casts.device, enabled=False):
            return function(*args, **kwargs)

    return wrapper


def half_function(fn: Function) -> Function:
    """Under O1 and O4, give the function its floating-point tensors in fp16."""
    return _casting(fn, torch.float16)


def bfloat16_function(fn: Function) -> Function:
    """Under O1 and O4, give the function its floating-point tensors in bf16."""
    return _casting(fn, torch.bfloat16)


def float_function(fn: Function) -> Function:
    """Under O1 and O4, give the function its tensors in fp32, and run it without casts."""
    return _casting(fn, torch.float32)


def promote_function(fn: Function) -> Function:
    """Under O1 and O4, give the function its tensors in fp32 if their dtypes differ."""
    return _casting(fn, None)


def _register(module: Any, name: str, decorate: Decorator) -> None:
    if not callable(getattr(module, name, None)):
        owner = getattr(module, "__name__", type(module).__name__)
        raise ValueError(f"{owner} has no function named {name!r}. Pass its owner, then its name.")
    registration = module, name, decorate
    if registration not in _casts.registered:
        _casts.registered.append(registration)
        if _casts.current is not None:
            _casts.current.patch(*registration)


def register_half_function(module: Any, name: str) -> None:
    """Apply `half_function` to `module.name` while there are casts."""
    _register(module, name, half_function)


def register_bfloat16_function(module: Any, name: str) -> None:
    """Apply `bfloat16_function` to `module.name` while there are casts."""
    _register(module, name, bfloat16_function)


def register_float_function(module: Any, name: str) -> None:
    """Apply `float_function` to `module.name` while there are casts."""
    _register(module, name, float_function)


def register_promote_function(module: Any, name: str) -> None:
    """Apply `promote_function` to `module.name` while there are casts."""
    _register(module, name, promote_function)


def init(
    enabled: bool = True,
    loss_scale: float | str = "dynamic",
    enable_caching: bool = True,
    verbose: bool = False,
    allow_banned: bool = False,
) -> AmpHandle:
    """Start O1's casts, on the GPU if there is one, and return a handle that scales losses.

    `allow_banned` runs binary_cross_entropy on fp16 in fp32. `enable_caching` and `verbose` are
    unused.
    """
    handle = AmpHandle(properties_of("O1", loss_scale=loss_scale).loss_scale, enabled)
    if enabled:
        _casts.start(device_of([]), torch.float16, allow_banned, knows_models=False)
    else:
        _casts.stop()
    _amp_state.handle = handle
    return handle
