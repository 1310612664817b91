"""Each parameter counts its own steps, in `state["step"]`.

Apex has one count for a group, which Megatron, NeMo and many scripts read and write. So a group
still counts the calls of `step()`, and `counted_step` repeats what the last of them left there. If
the two differ, someone has written the group's count, and every parameter takes it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor

from apex.optimizers._batches import Batch, Group, State, divide
from apex.optimizers._scalars import WARM_UP, Packs, refuse_capture, scalar

COUNTED = "counted_step"
# Only in a checkpoint. See `fit`.
HIGHEST = "highest_step"

States = Mapping[Tensor, State]
# Takes a batch, and the number of its step: an int, or a vector with one for each parameter.
Update = Callable[[Batch, Any], None]


def _older(state: States, group: Group, batches: list[Batch]) -> list[State]:
    fresh = {param for batch in batches if batch.is_fresh for param in batch.params}
    return [state[p] for p in group["params"] if p not in fresh and state.get(p)]


def step_on_host(
    state: States, group: Group, batches: list[Batch], is_partial: bool, update: Update
) -> None:
    """With `is_partial`, each call has only some of the group's parameters, as under ZeRO-3."""
    step = int(group.get("step") or 0)
    if step != group.get(COUNTED, 0):
        for each in _older(state, group, batches) or [s for b in batches for s in b.states]:
            each["step"] = step
        group[COUNTED] = step
    highest = step if is_partial else step + 1
    for batch in batches:
        counts: list[Any] = [each.get("step") for each in batch.states]
        if isinstance(counts[0], int) and counts.count(counts[0]) == len(counts):
            parts = [(counts[0], batch)]
        else:
            # Moments that came without a count have the group's.
            for each in _older(state, group, batches) if None in counts else ():
                each.setdefault("step", step)
            parts = list(divide(batch, [int(each["step"]) for each in batch.states]).items())
        for count, part in parts:
            count += 1
            update(part, count)
            for each in part.states:
                each["step"] = count
            highest = max(highest, count)
    group["step"] = group[COUNTED] = highest


def place(group: Group, device: torch.device) -> None:
    """Make the group's two counts tensors on the device, unless they are that."""
    for key in ("step", COUNTED):
        value = group.get(key)
        if not isinstance(value, Tensor) or (value.device, value.dtype) != (device, torch.int32):
            refuse_capture(device, f"its group's {key} is not on the GPU yet", WARM_UP)
            group[key] = scalar(0 if value is None else value, device, torch.int32).view(1).clone()


def step_on_device(
    state: States,
    packs: Packs,
    group: Group,
    batches: list[Batch],
    is_partial: bool,
    skip: Tensor,
    update: Update,
) -> None:
    """As `step_on_host`, but a step is not counted if `skip` is 1, and a graph sees a write."""
    place(group, skip.device)
    step, counted = group["step"], group[COUNTED]
    written, taken = step != counted, 1 - skip.view_as(step)
    resting = _resting(state, group, batches)
    has_older = bool(resting) or not all(batch.is_fresh for batch in batches)
    highest = [step if is_partial else step + taken]

    def follow(counts: Tensor) -> None:
        counts.copy_(torch.where(written.to(counts.device), step.to(counts.device), counts))

    def advance(batch: Batch, counts: Tensor) -> None:
        if not (batch.is_fresh and has_older):
            follow(counts)
        update(batch, counts.add_(taken.to(counts.device)))
        if is_partial:
            highest[0] = torch.maximum(highest[0], counts.max().to(step.device))

    for params in resting:
        states = [state[param] for param in params]
        packs.apply(params, _with_counts(states, step), "step", torch.int32, follow)
    for batch in batches:
        states = _with_counts(batch.states, step)
        packs.apply(batch.params, states, "step", torch.int32, partial(advance, batch))
    torch._foreach_copy_([step, counted], [highest[0], highest[0].view_as(counted)])


def _with_counts(states: list[State], step: Tensor) -> list[State]:
    for state in states:
        if "step" not in state:
            state["step"] = step.view(1)
    return states


def _resting(state: States, group: Group, batches: list[Batch]) -> list[list[Tensor]]:
    """Return, for each device, the parameters that have state but no gradient."""
    by_device = defaultdict(list)
    if sum(len(batch.states) for batch in batches) < len(group["params"]):
        stepping = {param for batch in batches for param in batch.params}
        for param in group["params"]:
            if param not in stepping and state.get(param):
                by_device[param.device].append(param)
    return list(by_device.values())


def to_host(saved: Group, states: dict[Any, State]) -> None:
    """Make ints of the counts of a new checkpoint's group, and leave the optimizer's alone."""
    for key in ("step", COUNTED):
        if isinstance(saved.get(key), Tensor):
            saved[key] = int(saved[key])
    for index in saved["params"]:
        if isinstance(states.get(index, {}).get("step"), Tensor):
            states[index] = {**states[index], "step": int(states[index]["step"])}


def highest_of(states: list[State]) -> int:
    return max((int(state["step"]) for state in states if "step" in state), default=0)


def fit(group: Group, states: list[State], are_live: bool) -> None:
    """Make ints of the counts in a checkpoint's group and states, whoever wrote it.

    Megatron loads the saved groups with the optimizer's own states, `are_live`, and fills in the
    moments afterwards. Those states' counts are then not the checkpoint's.
    """
    highest = group.pop(HIGHEST, None)
    if are_live and highest is not None and highest != highest_of(states):
        for state in states:
            state.pop("step", None)
    if group.get("step") is None and not any("step" in state for state in states):
        return
    step = int(group.get("step") or 0)
    for state in states:
        if "steps_behind" in state:  # release 0.1
            state["step"] = step - state.pop("steps_behind")
        elif "step" in state:
            state["step"] = int(state["step"])
    counted = int(group.get(COUNTED, step))
    if counted == step:
        step = counted = max(step, highest_of(states))
    group["step"], group[COUNTED] = step, counted
