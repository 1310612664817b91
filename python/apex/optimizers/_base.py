"""What the fused optimizers share."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

Group = dict[str, Any]


class FusedOptimizer(torch.optim.Optimizer):
    # Per-parameter state that stays fp32, whatever the parameter's dtype.
    _fp32_state: tuple[str, ...] = ()
    # Attributes that a copy or a pickle keeps, besides those that torch keeps.
    _attributes: tuple[str, ...] = ("set_grad_none", "_dummy_overflow_buf")

    def __init__(self, params: Iterable[Any], defaults: Group, set_grad_none: bool) -> None:
        super().__init__(params, defaults)
        self.set_grad_none = set_grad_none
        # Subclasses pass this as the flag of `amp_C` functions.
        devices = (p.device for p in self._parameters_in_order() if not p.is_meta)
        self._dummy_overflow_buf = torch.zeros(1, dtype=torch.int32, device=next(devices, "cpu"))

    def __getstate__(self) -> dict[str, Any]:
        return {
            **super().__getstate__(),
            **{name: getattr(self, name) for name in self._attributes},
        }

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Reset the gradients: to None or to zeros, by default as `set_grad_none` says."""
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # torch casts state to its parameter's dtype, so the fp32 entries go round it. The hooks
        # run after the user's pre-hooks and before the user's post-hooks.
        kept: list[tuple[Tensor, str, Tensor]] = []

        def take_out(_: Any, checkpoint: dict[str, Any]) -> dict[str, Any]:
            states = {index: dict(state) for index, state in checkpoint["state"].items()}
            groups = checkpoint["param_groups"]
            if [len(g["params"]) for g in groups] != [len(g["params"]) for g in self.param_groups]:
                return checkpoint  # torch reports this
            indices = (index for group in groups for index in group["params"])
            for index, param in zip(indices, self._parameters_in_order()):
                for key in states.get(index, {}).keys() & self._fp32_state:
                    kept.append((param, key, fp32_copy(states[index].pop(key), param, key)))
            return {**checkpoint, "state": states}

        def put_back(_: Any) -> None:
            for param, key, value in kept:
                self.state[param][key] = value
            for group in self.param_groups:
                self._adopt_group(group)

        with (
            self.register_load_state_dict_pre_hook(take_out),
            self.register_load_state_dict_post_hook(put_back, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _adopt_group(self, group: Group) -> None:
        """Complete a loaded group, which another optimizer class may have saved."""
        for key, value in self.defaults.items():
            group.setdefault(key, value)

    def _parameters_in_order(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]


def fp32_copy(saved: Tensor, param: Tensor, name: str) -> Tensor:
    """Return a checkpoint's tensor in fp32, with the device and memory order of its parameter."""
    if saved.shape != param.shape:
        raise ValueError(
            f"The checkpoint's {name} has shape {list(saved.shape)}, but its parameter has shape "
            f"{list(param.shape)}. Give the optimizer the same parameters, in the same order."
        )
    return torch.empty_like(param, dtype=torch.float32).copy_(saved.detach())
