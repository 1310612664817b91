"""Loads a checkpoint of any release, of Apex or of torch.optim. It is checked whole beforehand."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex._multi_tensor.shards import copy_into
from apex.optimizers._batches import Group, State
from apex.optimizers._settings import FOREIGN, LEAN, complete

Checkpoint = dict[str, Any]
MASTER = "master_param"
REMAINDER = "param_remainder"


def load(optimizer: Any, checkpoint: Checkpoint, load_by_torch: Any) -> None:
    """The optimizer adapts it with its `_fit_group`, `_take_state` and `_receive`."""
    # torch would cast the state to its parameter's dtype, and check no shape, so the tensors go
    # round it. The hooks run after the user's pre-hooks and before the user's post-hooks.
    kept: dict[Tensor, State] = {}
    rates = [group.get("lr") for group in optimizer.param_groups]

    def take_out(_: Any, saved: Checkpoint) -> Checkpoint:
        groups = [dict(group) for group in saved["param_groups"]]
        sizes = [[len(g["params"]) for g in each] for each in (groups, optimizer.param_groups)]
        if sizes[0] != sizes[1]:
            return saved  # torch reports this
        states = states_of(saved)
        for group, own in zip(groups, optimizer.param_groups):
            fit_settings(type(optimizer).__name__, group, own, optimizer.defaults)
            theirs = [states.get(index, {}) for index in group["params"]]
            optimizer._fit_group(group, theirs, own["params"])
            for param, state in zip(own["params"], theirs):
                if taken := optimizer._take_state(group, param, state):
                    kept[param] = taken
        return {**saved, "state": {k: v for k, v in states.items() if v}, "param_groups": groups}

    def put_back(_: Any) -> None:
        keep_rates(optimizer.param_groups, rates)
        optimizer._receive(kept)

    with (
        optimizer.register_load_state_dict_pre_hook(take_out),
        optimizer.register_load_state_dict_post_hook(put_back, prepend=True),
    ):
        load_by_torch(checkpoint)


def states_of(checkpoint: Checkpoint) -> dict[Any, State]:
    """Return copies of the parameters' dicts. Release 0.1 kept the masters beside them."""
    states = {key: dict(v) for key, v in checkpoint["state"].items() if isinstance(v, dict)}
    indices = (index for group in checkpoint["param_groups"] for index in group["params"])
    for index, master in zip(indices, checkpoint.get("master_params", ())):
        if master is not None:
            states.setdefault(index, {})[MASTER] = master
    return states


def fit_settings(name: str, saved: Group, own: Group, defaults: Group) -> None:
    for key in FOREIGN:
        if saved.get(key):
            raise ValueError(
                f"The checkpoint was saved with {key}={saved[key]}, which {name} lacks. "
                "Resume it with the class that saved it."
            )
    if "adam_w_mode" in defaults and "decoupled_weight_decay" in saved:
        saved["adam_w_mode"] = saved.pop("decoupled_weight_decay")
    complete(saved, own, {**defaults, **{key: own[key] for key in LEAN if key in own}})
    if isinstance(saved["lr"], Tensor):
        saved["lr"] = saved["lr"].item()


@torch.no_grad()
def keep_rates(groups: list[Group], before: list[Any]) -> None:
    """Put each loaded `lr` into the tensor that its group had, which someone else may hold."""
    values: dict[Tensor, float] = {}
    for group, tensor in zip(groups, before):
        if isinstance(tensor, Tensor) and values.setdefault(tensor, group["lr"]) == group["lr"]:
            group["lr"] = tensor.fill_(group["lr"])


def copy_for(param: Tensor, saved: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """Return a checkpoint's tensor with the device, memory order and shards of its parameter."""
    if saved.shape != param.shape:
        raise ValueError(
            f"The checkpoint's {name} has shape {list(saved.shape)}, but its parameter has shape "
            f"{list(param.shape)}. Give the optimizer the same parameters, in the same order."
        )
    return copy_into(torch.empty_like(param, dtype=dtype), saved)
