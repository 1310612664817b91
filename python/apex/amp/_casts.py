"""The casts of O1 and O4: torch's autocast, left switched on for one type of device.

_rules.py keeps it from narrowing what has nothing to do with the model.
Its cache of cast weights stays off, because only the end of a `with` block would clear it.
"""

from __future__ import annotations

import functools
import inspect
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Callable

import torch
from torch.autograd.function import BackwardCFunction

from apex._autocast_utils import amp_dtypes
from apex._compat import (
    get_autocast_dtype,
    is_autocast_enabled,
    set_autocast_dtype,
    set_autocast_enabled,
    torch_is_before,
)
from apex.amp import _rules

Function = Callable[..., Any]
Decorator = Callable[[Function], Function]
_ABSENT = object()


class Casts:
    """The changes to torch that the casts need, from construction until `close`."""

    def __init__(
        self, device: str, dtype: torch.dtype, allow_banned: bool, knows_models: bool
    ) -> None:
        self.device, self.dtype = device, dtype
        self.allow_banned, self.knows_models = allow_banned, knows_models
        self._library = _rules.register(device, allow_banned, knows_models)
        self._replaced: list[tuple[Any, str, Any]] = []
        # Autocast would otherwise also cast the operators that make up each derivative.
        for name in ("backward", "grad") if torch_is_before(2, 3) else ("_engine_run_backward",):
            self.patch(torch.autograd, name, _without_casts)
        # A backward written in Python expects the casts that its forward had.
        self.patch(BackwardCFunction, "__init__", _noting_casts)
        for name in ("apply", "apply_boxed"):
            if hasattr(BackwardCFunction, name):
                self.patch(BackwardCFunction, name, _with_noted_casts)
        for registration in registered:
            self.patch(*registration)

    def patch(self, owner: Any, name: str, decorate: Decorator) -> None:
        replacement: Any = decorate(getattr(owner, name))
        found = inspect.getattr_static(owner, name, None)
        if isinstance(owner, type) and isinstance(found, (staticmethod, classmethod)):
            replacement = staticmethod(replacement)
        self._replaced.append((owner, name, vars(owner).get(name, _ABSENT)))
        setattr(owner, name, replacement)

    def close(self) -> None:
        if not torch_is_before(2, 2):
            self._library._destroy()
        del self._library
        for owner, name, original in reversed(self._replaced):
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)


class _Thread(threading.local):
    # The casts that this thread's autocast was last set for, and the dtype and cache before that.
    casts: Casts | None = None
    before: tuple[torch.dtype, bool]


current: Casts | None = None
# What `register_*_function` was given. It is patched in only while there are casts.
registered: list[tuple[Any, str, Decorator]] = []
_thread = _Thread()


def check(device: str, dtype: torch.dtype) -> None:
    if device == "cpu" and dtype == torch.float16 and torch_is_before(2, 2):
        raise NotImplementedError(
            f"PyTorch {torch.__version__} has no fp16 autocast on the CPU. Move the model to the "
            'GPU before amp.initialize, or use opt_level="O4".'
        )


def start(
    device: str, dtype: torch.dtype, allow_banned: bool = False, knows_models: bool = True
) -> None:
    global current
    check(device, dtype)
    stop()
    current = Casts(device, dtype, allow_banned, knows_models)
    amp_dtypes[device] = dtype
    join_thread()


def stop() -> None:
    global current
    if current is not None:
        current.close()
    current = None
    amp_dtypes.clear()
    join_thread()


@torch._disable_dynamo
def join_thread() -> None:
    """Bring this thread's autocast in line with the process's casts.

    Not inside an autocast block: that decides for itself, and would undo the change at its end.
    """
    if _thread.casts is current:
        return
    if _rules.is_in_block():
        return
    _leave_thread()
    if current is not None:
        _thread.before = get_autocast_dtype(current.device), torch.is_autocast_cache_enabled()
        _set_autocast(current.device, True, current.dtype, False)
        _thread.casts = current


def _leave_thread() -> None:
    if _thread.casts is not None:
        _set_autocast(_thread.casts.device, False, *_thread.before)
        _thread.casts = None


# A DataLoader's workers prepare data. A child that calls the model joins again.
os.register_at_fork(after_in_child=_leave_thread)


def _set_autocast(device: str, enabled: bool, dtype: torch.dtype, cache: bool) -> None:
    set_autocast_enabled(device, enabled)
    set_autocast_dtype(device, dtype)
    torch.set_autocast_cache_enabled(cache)


def active_dtype() -> torch.dtype | None:
    """Return the 16-bit dtype if amp has casts and they are on at this point, otherwise None."""
    if current is None or not is_autocast_enabled(current.device):
        return None
    return get_autocast_dtype(current.device)


def block(dtype: torch.dtype | None) -> AbstractContextManager[Any]:
    """Return a context with the casts that `active_dtype` once reported; None is none."""
    if current is None:
        return nullcontext()
    return torch.autocast(current.device, dtype or current.dtype, dtype is not None, False)


def throughout() -> AbstractContextManager[Any]:
    """Return the context of a model's forward, where the casts that are on reach every operator."""
    return block(active_dtype())


@contextmanager
def casting_to(dtype: torch.dtype | None) -> Iterator[None]:
    """As `block`, but decided on entry, so that it can also decorate a function."""
    with block(dtype):
        yield


def _without_casts(function: Function) -> Function:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with block(None):
            return function(*args, **kwargs)

    return wrapper


def _noting_casts(init: Function) -> Function:
    def wrapper(ctx: Any, *args: Any, **kwargs: Any) -> None:
        init(ctx, *args, **kwargs)
        ctx._amp_dtype = active_dtype()

    return torch._disable_dynamo(wrapper)


def _with_noted_casts(apply: Function) -> Function:
    @functools.wraps(apply)
    def wrapper(ctx: Any, *args: Any) -> Any:
        with block(getattr(ctx, "_amp_dtype", None)):
            return apply(ctx, *args)

    return wrapper
