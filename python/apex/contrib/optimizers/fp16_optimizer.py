"""Master weights and loss scaling around an optimizer that unscales and rounds in its own step."""

from __future__ import annotations

import inspect
import math
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from apex import optimizers
from apex._autocast_utils import _16_BIT
from apex._optimizer_wrapper import MasterWrapper
from apex.contrib.optimizers._explicit import norms_of
from apex.fp16_utils.loss_scaler import DynamicLossScaler, checked_scale
from apex.optimizers._base import Closure, evaluate
from apex.optimizers._masters import check_saved, load_saved, new_master, swap_in

_PLAIN_KEYS = "dynamic_loss_scale", "cur_scale", "cur_iter"
_DYNAMIC_KEYS = "last_overflow_iter", "scale_factor", "scale_window"


# Clients call update_master_grads and clip_master_grads if they find them, so there must be none.
class FP16_Optimizer(MasterWrapper, DynamicLossScaler):
    """Puts fp32 masters in place of the fp16 and bf16 parameters of FusedAdam or FusedSGD.

    Call `backward(loss)` on this object instead of `loss.backward()`. The gradients stay scaled,
    and have no fp32 copies. A step waits for the GPU once, to learn whether they are finite.
    """

    def __init__(
        self,
        init_optimizer: torch.optim.Optimizer,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: dict[str, Any] | None = None,
        verbose: bool = True,
    ) -> None:
        MasterWrapper.__init__(self, init_optimizer)
        if not _takes_gradients(init_optimizer):
            raise TypeError(
                f"The step of {type(init_optimizer).__name__} takes no grads and output_params. "
                "Use the FusedAdam or FusedSGD of apex.contrib.optimizers, or wrap this optimizer "
                "in apex.fp16_utils.FP16_Optimizer."
            )
        if dynamic_loss_scale:
            DynamicLossScaler.__init__(self, **{"init_scale": 2**16, **(dynamic_loss_args or {})})
        else:
            DynamicLossScaler.__init__(self, static_loss_scale)
        self.dynamic_loss_scale = bool(dynamic_loss_scale)
        self.verbose = verbose
        self.overflow = False
        # The model's parameters and their masters. One that is not 16-bit is its own master.
        self.fp16_groups: list[list[Tensor]] = []
        self.fp32_groups: list[list[Tensor]] = []
        self._make_masters()

    def zero_grad(self, set_grads_to_None: bool = True, set_to_none: bool | None = None) -> None:
        """Reset the model's gradients. `set_to_none` is torch's spelling."""
        drops = set_grads_to_None if set_to_none is None else set_to_none
        for param in chain.from_iterable(self.fp16_groups):
            if param.grad is not None:
                param.grad = None if drops else param.grad.detach().zero_()

    @torch.no_grad()
    def step(self, closure: Closure = None) -> Any:
        """Step unless a gradient is inf or NaN, adapt the scale, and return the closure's loss."""
        loss = evaluate(closure)
        # A group may have been added to the wrapped optimizer itself.
        self._make_masters()
        grads = [[param.grad for param in group] for group in self.fp16_groups]
        norms = _norms(grads)
        self.overflow = not all(map(math.isfinite, norms))
        if not self.overflow:
            self._reconcile()
            outputs = [
                [None if param is master else param for param, master in zip(*pair)]
                for pair in zip(self.fp16_groups, self.fp32_groups)
            ]
            self.optimizer.step(
                grads=grads, output_params=outputs, scale=self.cur_scale, grad_norms=norms
            )
            self._reconcile()  # for the new digests
        if self.dynamic_loss_scale:
            self.update_scale(self.overflow)
        else:
            self.cur_iter += 1
        if self.overflow and self.verbose:
            print(f"Gradient overflow: step skipped, loss scale now {self.cur_scale}.")
        return loss

    def state_dict(self) -> dict[str, Any]:
        self._reconcile()
        return {
            **{key: getattr(self, key) for key in _scale_keys(self.dynamic_loss_scale)},
            "optimizer_state_dict": self.optimizer.state_dict(),
            "fp32_groups": [[master.detach() for master in group] for group in self.fp32_groups],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore all but the model's 16-bit parameters, which `model.load_state_dict` restores."""
        keys = _scale_keys(state_dict.get("dynamic_loss_scale", False))
        if missing := [
            key for key in (*keys, "optimizer_state_dict", "fp32_groups") if key not in state_dict
        ]:
            raise KeyError(
                f"This is no checkpoint of apex.contrib's FP16_Optimizer: it lacks "
                f"{', '.join(missing)}. Load a plain optimizer's into that optimizer, before "
                "wrapping it."
            )
        saved = list(chain.from_iterable(state_dict["fp32_groups"]))
        masters = list(chain.from_iterable(self.fp32_groups))
        check_saved(masters, saved)
        checked_scale(state_dict["cur_scale"])
        self.optimizer.load_state_dict(state_dict["optimizer_state_dict"])
        for key in keys:
            setattr(self, key, state_dict[key])
        load_saved(self._sync, masters, saved)

    def _weights(self) -> list[tuple[Tensor, Tensor]]:
        return list(zip(*map(chain.from_iterable, (self.fp16_groups, self.fp32_groups))))

    def _make_masters(self) -> None:
        for group in self.param_groups[len(self.fp16_groups) :]:
            self._reconcile()
            self.fp16_groups.append(params := list(group["params"]))
            swap_in(self.optimizer, {p: new_master(p) for p in params if p.dtype in _16_BIT})
            self.fp32_groups.append(list(group["params"]))
            self._reconcile()


def _scale_keys(is_dynamic: bool) -> tuple[str, ...]:
    return (*_PLAIN_KEYS, *_DYNAMIC_KEYS) if is_dynamic else _PLAIN_KEYS


def _takes_gradients(optimizer: torch.optim.Optimizer) -> bool:
    # That one names them only to refuse them.
    if type(optimizer).step is optimizers.FusedAdam.step:
        return False
    parameters = inspect.signature(optimizer.step).parameters.values()
    return any(one.name == "grads" or one.kind is one.VAR_KEYWORD for one in parameters)


def _norms(groups: list[list[Tensor | None]]) -> list[float]:
    """Return each group's norm. All are read from the device at once."""
    present = [[grad for grad in group if grad is not None] for group in groups]
    norms = norms_of([grads for grads in present if grads])
    values = iter(torch.stack([n.to(norms[0].device) for n in norms]).tolist() if norms else ())
    return [next(values) if grads else 0.0 for grads in present]
