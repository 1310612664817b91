"""Checkpoints hold whole tensors, and no ranks or buckets. See docs/using/distributed.md."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from apex.contrib.optimizers._sharded.layout import Bucket, Layout
from apex.contrib.optimizers._sharded.ranks import Ranks
from apex.contrib.optimizers._sharded.tensors import copy_all
from apex.contrib.optimizers._sharded.weights import MOMENTS, Store
from apex.optimizers import _counts
from apex.optimizers._batches import Group, State
from apex.optimizers._checkpoints import MASTER, fit_settings, states_of

FORMAT, VERSION = "apex.sharded", 2
# Version 1 has no count for each parameter. Then come NVIDIA's format, and that of torch.optim.
_KNOWN = (FORMAT, VERSION), (FORMAT, 1), (2, None), (None, None)
Checkpoint = dict[str, Any]
# A parameter's position among those in the buckets, or -1. torch.distributed.checkpoint keeps only
# `state` and `param_groups`, so the order of the gradients must be in there too.
TURN = "turn"


def save(
    layout: Layout, store: Store, state: Mapping[Any, State], groups: list[Group]
) -> Checkpoint:
    """Return the checkpoint on every rank, given the groups as torch packs them. A collective."""
    index_of = {param: index for index, param in enumerate(layout.params)}
    saved: dict[int, State] = {}
    for param, index in index_of.items():
        if param in layout.slots:
            saved[index] = {"step": int(state[param]["step"]), TURN: state[param][TURN]}
        elif param.requires_grad:
            saved[index] = _untouched(param, layout.wishes.get(param, layout.dtypes).state)
    store.follow_model(layout.slots.values(), state)
    for bucket in layout.buckets:
        pieces = {key: [store.get(s, state[s.param], key) for s in bucket.slots] for key in MOMENTS}
        pieces["param"] = [store.read(slot, state[slot.param]) for slot in bucket.slots]
        for key, own in pieces.items():
            for slot, whole in zip(bucket.slots, _gather(bucket, own, layout.ranks)):
                saved[index_of[slot.param]][key] = whole
    return {
        "format": FORMAT,
        "version": VERSION,
        "state": saved,
        "param_groups": list(map(_plain, groups)),
        "layout": [[index_of[param] for param in run] for run in layout.runs],
    }


def _untouched(param: Tensor, dtype: torch.dtype) -> State:
    """torch.distributed.checkpoint loads into the tensors of a new optimizer's checkpoint."""
    wide = torch.promote_types(torch.promote_types(dtype, param.dtype), torch.float32)
    moments = {key: torch.zeros(param.shape, dtype=wide, device="cpu") for key in MOMENTS}
    values = torch.empty(param.shape, dtype=wide, device="cpu").copy_(param)
    return {"step": 0, TURN: -1, **moments, "param": values}


def as_apex(checkpoint: Checkpoint) -> Checkpoint:
    """Return Apex's format 2, in which a parameter has nothing but tensors of its own shape."""
    states, groups = checkpoint["state"], checkpoint["param_groups"]
    if any(
        states[index]["step"] != group[_counts.COUNTED]
        for group in groups
        for index in group["params"]
        if index in states
    ):
        warnings.warn(
            "Some parameters had no gradient in some steps, but Apex's format has no count for "
            "each parameter. After a load they take their group's count for the bias correction.",
            stacklevel=2,
        )
    tensors = {i: {key: state[key] for key in ("param", *MOMENTS)} for i, state in states.items()}
    return {"format": 2, "state": {"step": groups[0]["step"], **tensors}, "param_groups": groups}


def _gather(bucket: Bucket, pieces: list[Tensor], ranks: Ranks) -> list[Tensor]:
    flat = bucket.zeros(pieces[0].dtype)
    copy_all(pieces, [ranks.own(flat)[slot.in_shard] for slot in bucket.slots])
    ranks.start_gather(flat).wait()
    return [flat[slot.in_bucket].view(slot.shape).to("cpu", copy=True) for slot in bucket.slots]


def _plain(group: Group) -> Group:
    """Return a copy that shares no tensor with the running optimizer."""
    copies = {key: v.clone() if isinstance(v, Tensor) else v for key, v in group.items()}
    counts = {key: int(group.get(key, 0)) for key in ("step", _counts.COUNTED)}
    return {**copies, **counts, "lr": float(group["lr"])}


class Loaded:
    """A checkpoint that fits the optimizer. Making one checks that, and writes nothing."""

    def __init__(self, checkpoint: Checkpoint, groups: list[Group], defaults: Group) -> None:
        _check_format(checkpoint)
        counts = [[len(g["params"]) for g in each] for each in (checkpoint["param_groups"], groups)]
        if counts[0] != counts[1]:
            raise ValueError(
                f"The checkpoint's groups have {counts[0]} parameters, but the optimizer's have "
                f"{counts[1]}. Give the optimizer the same groups, in the same order."
            )
        self.groups: list[Group] = []
        self.states: dict[Tensor, State] = {}
        param_at: dict[Any, Tensor] = {}
        every = {key: _present(key, state) for key, state in states_of(checkpoint).items()}
        for given, own in zip(checkpoint["param_groups"], groups):
            # NVIDIA's Apex keeps one count for all groups, beside the parameters' state.
            saved = {"step": checkpoint["state"].get("step", 0), **given}
            states = [every.get(index, {}) for index in saved["params"]]
            fit_settings("a sharded optimizer", saved, own, defaults)
            _counts.fit(saved, states, are_live=False)
            self.groups.append(saved)
            param_at.update(zip(saved["params"], own["params"]))
            for param, state in zip(own["params"], states):
                if state.keys() - {MASTER}:
                    masters = {"param": state[MASTER]} if MASTER in state else {}
                    self.states[param] = {"step": saved["step"], **state, **masters}
        for param, state in self.states.items():
            _check_state(param, state)
        self.states = {p: state for p, state in self.states.items() if not _is_untouched(state)}
        self._runs = [[param_at[index] for index in run] for run in checkpoint.get("layout", ())]

    def place(self, layout: Layout) -> None:
        turns = {p: state[TURN] for p, state in self.states.items() if state.get(TURN, -1) >= 0}
        for run in (*self._runs, sorted(turns, key=turns.__getitem__), reversed(self.states)):
            layout.place(run)

    def write(self, layout: Layout, store: Store, state: Mapping[Any, State]) -> None:
        """Fill the state of the placed parameters in place, and set those that were saved."""
        for param, saved in self.states.items():
            slot = layout.slots[param]
            state[param]["step"] = refilled(state[param]["step"], saved["step"])
            for key in MOMENTS:
                store.put(slot, state[param], key, slot.piece_of(saved[key]))
            if "param" in saved:
                store.write(slot, state[param], saved["param"])
            elif "param" in state[param]:
                store.restart(slot, state[param])


def refilled(old: Any, count: int) -> Any:
    """A CUDA graph may hold the address of a count."""
    return old.fill_(count) if isinstance(old, Tensor) else count


def _present(key: Any, state: State) -> State:
    """set_state_dict rebuilds a flattened state from the optimizer's keys, with {} for a miss."""
    present = {name: v for name, v in state.items() if not (isinstance(v, dict) and not v)}
    if isinstance(key, str) and not present:
        raise ValueError(
            f"The checkpoint's state of {key} is empty. If it was flattened, call the optimizer's "
            "init_params() before set_state_dict()."
        )
    return present


def _is_untouched(state: State) -> bool:
    return state.get(TURN) == -1 and state["step"] == 0 and not state["exp_avg_sq"].any()


def _check_format(checkpoint: Checkpoint) -> None:
    found = checkpoint.get("format"), checkpoint.get("version")
    if found not in _KNOWN or not ("state" in checkpoint and "param_groups" in checkpoint):
        raise ValueError(
            f"This checkpoint has format {found[0]!r}, version {found[1]!r} and the keys "
            f"{list(checkpoint)}. Pass one of format {FORMAT!r} up to version {VERSION}, or one of "
            "FusedAdam, FusedLAMB, torch.optim.Adam or NVIDIA's DistributedFusedAdam in format 2."
        )


def _check_state(param: Tensor, state: State) -> None:
    for key in (*MOMENTS, *({"param"} & state.keys())):
        value: Any = state.get(key)
        if not isinstance(value, Tensor) or value.shape != param.shape:
            found = f"has shape {list(value.shape)}" if isinstance(value, Tensor) else "is missing"
            raise ValueError(
                f"The checkpoint's {key} {found}, but its parameter has shape {list(param.shape)}. "
                "Give the optimizer the same parameters, in the same order."
            )
