"""Checkpoints hold whole tensors, and no ranks or buckets. See docs/using/distributed.md."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from apex.contrib.optimizers._sharded import weights
from apex.contrib.optimizers._sharded.layout import Bucket, Layout
from apex.contrib.optimizers._sharded.ranks import Ranks
from apex.contrib.optimizers._sharded.tensors import copy_all
from apex.optimizers import _counts
from apex.optimizers._batches import Group, State
from apex.optimizers._checkpoints import MASTER, fit_settings, states_of

FORMAT, VERSION = "apex.sharded", 2
# Version 1 has no count for each parameter. Then come NVIDIA's format, and that of torch.optim.
_KNOWN = (FORMAT, VERSION), (FORMAT, 1), (2, None), (None, None)
Checkpoint = dict[str, Any]


def save(layout: Layout, state: Mapping[Any, State], groups: list[Group]) -> Checkpoint:
    """Return the checkpoint on every rank, given the groups as torch packs them. A collective."""
    index_of = {param: index for index, param in enumerate(layout.params)}
    saved: dict[int, State] = {
        index_of[param]: {"step": int(state[param]["step"])} for param in layout.slots
    }
    weights.follow_model(layout.slots.values(), state)
    for bucket in layout.buckets:
        pieces = {key: [state[s.param][key] for s in bucket.slots] for key in weights.MOMENTS}
        pieces["param"] = [weights.read(slot, state[slot.param]) for slot in bucket.slots]
        for key, own in pieces.items():
            for slot, whole in zip(bucket.slots, _gather(bucket, own, layout.ranks)):
                saved[index_of[slot.param]][key] = whole
    groups = list(map(_plain, groups))
    return {
        "format": FORMAT,
        "version": VERSION,
        "state": {"step": groups[0]["step"], **dict(sorted(saved.items()))},
        "param_groups": groups,
        "layout": [[index_of[param] for param in run] for run in layout.runs],
    }


def _gather(bucket: Bucket, pieces: list[Tensor], ranks: Ranks) -> list[Tensor]:
    flat = bucket.zeros(pieces[0].dtype)
    copy_all(pieces, [ranks.own(flat)[slot.in_shard] for slot in bucket.slots])
    ranks.start_gather(flat).wait()
    return [flat[slot.in_bucket].view(slot.shape).to("cpu", copy=True) for slot in bucket.slots]


def _plain(group: Group) -> Group:
    """Return a copy that shares no tensor with the running optimizer."""
    copies = {key: v.clone() if isinstance(v, Tensor) else v for key, v in group.items()}
    return {**copies, **{key: int(group.get(key, 0)) for key in ("step", _counts.COUNTED)}}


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
        every = states_of(checkpoint)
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
        self._runs = [[param_at[index] for index in run] for run in checkpoint.get("layout", ())]

    def place(self, layout: Layout) -> None:
        for run in (*self._runs, reversed(self.states)):
            layout.place(run)

    def write(self, layout: Layout, state: Mapping[Any, State]) -> None:
        """Fill the new state of the placed parameters, and set the parameters that were saved."""
        for param, saved in self.states.items():
            slot = layout.slots[param]
            state[param]["step"] = saved["step"]
            for key in weights.MOMENTS:
                state[param][key].copy_(slot.piece_of(saved[key]))
            if "param" in saved:
                weights.write(slot, state[param], saved["param"])


def _check_format(checkpoint: Checkpoint) -> None:
    found = checkpoint.get("format"), checkpoint.get("version")
    if found not in _KNOWN or not ("state" in checkpoint and "param_groups" in checkpoint):
        raise ValueError(
            f"This checkpoint has format {found[0]!r}, version {found[1]!r} and the keys "
            f"{list(checkpoint)}. Pass one of format {FORMAT!r} up to version {VERSION}, or one of "
            "FusedAdam, FusedLAMB, torch.optim.Adam or NVIDIA's DistributedFusedAdam in format 2."
        )


def _check_state(param: Tensor, state: State) -> None:
    for key in (*weights.MOMENTS, *({"param"} & state.keys())):
        value: Any = state.get(key)
        if not isinstance(value, Tensor) or value.shape != param.shape:
            found = f"has shape {list(value.shape)}" if isinstance(value, Tensor) else "is missing"
            raise ValueError(
                f"The checkpoint's {key} {found}, but its parameter has shape {list(param.shape)}. "
                "Give the optimizer the same parameters, in the same order."
            )
