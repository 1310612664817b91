"""`scale_loss`, `disable_casts`, and the handle that `init` returns."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from apex._compat import is_compiling
from apex.amp import _casts
from apex.amp._amp_state import _amp_state
from apex.amp._optimizer import Stash, check_overflow, find_stash
from apex.amp._wrappers import unsynchronized_parameters
from apex.amp.scaler import LossScaler


def listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, (list, tuple)) else [value]


def disable_casts() -> AbstractContextManager[None]:
    """Run a block without the casts of O1 or O4."""
    # The torch.compile of PyTorch 2.5 cannot trace a generator's context.
    return _casts.block(None) if is_compiling() else _casts.casting_to(None)


def _stash_of(optimizer: Any, master_weights: bool = False) -> Stash:
    if (stash := find_stash(optimizer)) is None:  # made after `initialize`
        if not hasattr(optimizer, "param_groups"):
            raise TypeError(
                "scale_loss takes the loss, then an optimizer or a list of them, "
                f"but was given a {type(optimizer).__name__}."
            )
        stash = Stash(optimizer)
        stash.adopt({} if master_weights else None)
    return stash


def _scalers_for(optimizers: list[Any]) -> list[LossScaler]:
    """Return the latest call's scalers, unless the optimizer was initialized for another kind."""
    latest = getattr(_amp_state, "loss_scalers", [])
    stash = find_stash(optimizers[0]) if optimizers else None
    own = stash.loss_scalers if stash else []
    if not own:
        return latest
    return latest if len(latest) >= len(own) and latest[0].setting == own[0].setting else own


@contextmanager
def _scaled(
    loss: Tensor,
    stashes: list[Stash],
    scaler: LossScaler,
    delay_unscale: bool = False,
    delay_overflow_check: bool = False,
) -> Iterator[Tensor]:
    _casts.join_thread()
    scale = scaler.loss_scale()
    if scale == 1 and not scaler.dynamic and not any(s.has_masters or s.scaled for s in stashes):
        yield loss.float()
        return
    # DistributedDataParallel averages only what is in `.grad` when it next synchronizes.
    if waiting := set(unsynchronized_parameters()):
        delay_unscale |= any(not waiting.isdisjoint(s.model_params()) for s in stashes)

    scaled_loss = loss.float() * scale
    beginning = [stash for stash in stashes if stash.scaled is None]
    taken: set[Tensor] = set()
    for stash in stashes:
        stash.begin(scaler, taken)
    try:
        yield scaled_loss
    except BaseException:
        for stash in beginning:
            stash.discard()
        raise
    # A step inside the block has done the rest already.
    if not delay_unscale and any(stash.scaled for stash in stashes):
        for stash in stashes:
            stash.unscale()
        if not delay_overflow_check:
            check_overflow(scaler, stashes)


@contextmanager
def scale_loss(
    loss: Tensor,
    optimizers: Any,
    loss_id: int = 0,
    model: Any = None,
    delay_unscale: bool = False,
    delay_overflow_check: bool = False,
) -> Iterator[Tensor]:
    """Yield the scaled loss for the block to call `backward` on, and unscale the gradients after.

    List every optimizer whose parameters the loss reaches. After an overflow each skips its next
    step. `delay_unscale` leaves the gradients scaled until a later exit, and
    `delay_overflow_check` leaves the check to one. `model` is unused.
    """
    if not hasattr(_amp_state, "opt_properties"):
        raise RuntimeError(
            "amp.scale_loss was called before amp.initialize. "
            "Call `model, optimizer = amp.initialize(model, optimizer, opt_level=...)` first."
        )
    optimizers = listed(optimizers)
    scalers = _scalers_for(optimizers)
    if not scalers:  # enabled=False
        yield loss
        return
    if not -len(scalers) <= loss_id < len(scalers):
        raise IndexError(
            f"loss_id is {loss_id}, but amp.initialize was given num_losses={len(scalers)}. "
            "Raise num_losses, and count the losses from 0."
        )
    masters = bool(_amp_state.opt_properties.master_weights)
    stashes = list(dict.fromkeys(_stash_of(optimizer, masters) for optimizer in optimizers))
    with _scaled(loss, stashes, scalers[loss_id], delay_unscale, delay_overflow_check) as scaled:
        yield scaled


class AmpHandle:
    """The interface from before `initialize`: O1's casts, and a loss scale of its own."""

    def __init__(self, loss_scale: float | str = "dynamic", active: bool = True) -> None:
        self._loss_scale = loss_scale
        self._default_scaler = LossScaler(loss_scale)
        self._is_active = active

    def is_active(self) -> bool:
        return self._is_active

    def scale_loss(self, loss: Tensor, optimizer: Any) -> AbstractContextManager[Tensor]:
        return self._scale_with(self._default_scaler, loss, optimizer)

    @contextmanager
    def _scale_with(self, scaler: LossScaler, loss: Tensor, optimizer: Any) -> Iterator[Tensor]:
        if not self._is_active:
            yield loss
            return
        with _scaled(loss, [_stash_of(each) for each in listed(optimizer)], scaler) as scaled:
            yield scaled

    def wrap_optimizer(self, optimizer: Any, num_loss: int = 1) -> Any:
        """Return the optimizer with a `scale_loss(loss)`. The losses of a step take turns."""
        if num_loss < 1:
            raise ValueError(f"num_loss must be at least 1, but is {num_loss}.")
        scalers = cycle([LossScaler(self._loss_scale) for _ in range(num_loss)])
        optimizer.scale_loss = lambda loss: self._scale_with(next(scalers), loss, optimizer)
        return optimizer

    def _disable_casts(self) -> AbstractContextManager[None]:
        return disable_casts()

    def _clear_cache(self) -> None:
        torch.clear_autocast_cache()

    def _deactivate(self) -> None:
        """End the casts."""
        if self._is_active:
            _casts.stop()
        self._is_active = False
