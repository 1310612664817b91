"""The values that a step updates, for this rank's piece of a parameter.

They are a master copy in `state["param"]`, or the parameter itself, or for bf16 the parameter plus
`state["param_remainder"]`: the difference of their bits, which gives back the fp32 value exactly.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from apex.contrib.optimizers._sharded.layout import Slot
from apex.optimizers._batches import State
from apex.optimizers._masters import Masters

MOMENTS = ("exp_avg", "exp_avg_sq")


def new_state(slot: Slot, masters: bool, remainders: bool) -> State:
    bucket, piece = slot.bucket, slot.piece_of(slot.param)
    dtype, model_dtypes = bucket.dtypes.state, {bucket.param_dtype, bucket.param_sync_dtype}
    state: State = {key: torch.zeros_like(piece, dtype=dtype) for key in MOMENTS}
    state["step"] = 0
    if remainders and dtype == torch.float32 and model_dtypes == {torch.bfloat16}:
        state["param_remainder"] = torch.zeros_like(piece, dtype=torch.int16)
    elif (masters or remainders) and model_dtypes != {dtype}:
        state["param"] = piece.to(dtype, copy=True)
    return state


def follow_model(slots: Iterable[Slot], state: Mapping[Tensor, State]) -> None:
    """Where a master does not round to its parameter, give it the parameter's value."""
    pairs = []
    for slot in slots:
        if (master := state[slot.param].get("param")) is not None:
            piece, sent = slot.piece_of(slot.param), slot.bucket.param_sync_dtype
            if sent in (piece.dtype, master.dtype):
                pairs.append((piece, master))
            else:  # it is rounded twice on its way
                master.copy_(torch.where(master.to(sent).to(piece.dtype) == piece, master, piece))
    Masters().reconcile(pairs)


def read(slot: Slot, state: State) -> Tensor:
    """Return the values. After they are changed in place, they go to `settle`."""
    if (master := state.get("param")) is not None:
        return master
    piece = slot.piece_of(slot.param)
    if (remainder := state.get("param_remainder")) is None:
        return piece
    values = piece.float()
    # Below the bits of a zero, which someone else may have written, lie those of a NaN.
    values.view(torch.int32).add_(remainder.masked_fill(piece == 0, 0))
    return values


def settle(values: Tensor, state: State) -> Tensor:
    """Return what the parameter becomes, and keep what that leaves out."""
    if "param_remainder" in state:
        values, remainder = split(values)
        state["param_remainder"].copy_(remainder)
    return values


def split(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return fp32 values rounded to bf16, ties away from zero, and their remainders."""
    bits = values.view(torch.int32)
    remainder = bits.to(torch.int16).masked_fill_(values.isnan(), 0)
    return (bits - remainder).view(torch.float32), remainder


def write(slot: Slot, state: State, whole: Tensor) -> None:
    """Set the values, and the parameter as a step would, from those of the whole parameter."""
    if "param" in state:
        state["param"].copy_(slot.piece_of(whole))
    elif "param_remainder" in state:
        whole, remainder = split(whole.float())
        state["param_remainder"].copy_(slot.piece_of(remainder))
    slot.param.copy_(whole.to(slot.bucket.param_sync_dtype))
