"""How a rank keeps its piece of a parameter's state.

The values that a step updates are a master copy in `state["param"]`, or the parameter itself. For
bf16, `state["param"]` may instead hold int16 remainders: the difference between the parameter's
bits and those of the fp32 value.

A scaled state is 16-bit, and each piece has an fp32 scale that lifts its largest value to the top
of fp16's range. Scales are powers of two, so that widening and narrowing again change nothing.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from apex.contrib.optimizers._sharded.layout import Slot
from apex.contrib.optimizers._sharded.wire import as_received
from apex.optimizers._batches import State
from apex.optimizers._masters import Masters

MOMENTS = ("exp_avg", "exp_avg_sq")
_EXPONENT_BITS = 0x7F800000
# A piece's largest value is stored as 1 to 2 times this.
_TOP = 2.0**14


class Store:
    def __init__(
        self, masters: bool = True, remainders: bool = False, scaled: bool = False
    ) -> None:
        self._masters, self._remainders, self.scaled = masters, remainders, scaled
        self._scales: dict[Slot, dict[str, Tensor]] = {}

    def new_state(self, slot: Slot) -> State:
        bucket, piece = slot.bucket, slot.piece_of(slot.param)
        dtype, model_dtypes = bucket.dtypes.state, {bucket.param_dtype, bucket.param_sync_dtype}
        state: State = {key: torch.zeros_like(piece, dtype=dtype) for key in MOMENTS}
        state["step"] = 0
        if self.scaled and dtype.itemsize == 2:
            scales = piece.new_ones(3, dtype=torch.float32)
            self._scales[slot] = dict(zip(("param", *MOMENTS), scales.unbind()))
            state["param"] = torch.empty_like(piece, dtype=dtype)
            self.put(slot, state, "param", piece)
        elif self._remainders and dtype == torch.float32 and model_dtypes == {torch.bfloat16}:
            state["param"] = torch.zeros_like(piece, dtype=torch.int16)
        elif (self._masters or self._remainders) and model_dtypes != {dtype}:
            state["param"] = piece.to(dtype, copy=True)
        return state

    def get(self, slot: Slot, state: State, key: str) -> Tensor:
        """Return a moment or a master. If it is scaled, this is a copy in fp32."""
        if slot in self._scales:
            return state[key].float().mul_(self._scales[slot][key])
        return state[key]

    def put(self, slot: Slot, state: State, key: str, values: Tensor) -> None:
        if slot in self._scales and values.numel():
            values, scale = values.to(state[key].device, torch.float32), self._scales[slot][key]
            power = (values.abs().max().view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
            scale.copy_((power / _TOP).clamp_(min=torch.finfo(torch.float32).tiny))
            values = values / scale
        if values is not state[key]:
            state[key].copy_(values)

    @contextmanager
    def moments(
        self, slots: list[Slot], state: Mapping[Tensor, State]
    ) -> Iterator[list[list[Tensor]]]:
        """Lend the two lists of moments, unscaled, and keep what is written to them."""
        lists = [[self.get(slot, state[slot.param], key) for slot in slots] for key in MOMENTS]
        yield lists
        for key, tensors in zip(MOMENTS, lists):
            for slot, values in zip(slots, tensors):
                self.put(slot, state[slot.param], key, values)

    def follow_model(self, slots: Iterable[Slot], state: Mapping[Tensor, State]) -> None:
        """Where a master does not round to its parameter, give it the parameter's value."""
        pairs = []
        for slot in slots:
            own = state[slot.param]
            if "param" not in own or _has_remainder(own):
                continue
            piece, master = slot.piece_of(slot.param), self.get(slot, own, "param")
            if slot in self._scales:
                self.put(slot, own, "param", master.where(_may_be(slot, piece, master), piece))
            elif slot.bucket.param_sync_dtype in (piece.dtype, master.dtype):
                pairs.append((piece, master))
            else:  # it is rounded twice on its way
                master.copy_(master.where(as_received(master, slot.bucket) == piece, piece))
        Masters().reconcile(pairs)

    def read(self, slot: Slot, state: State) -> Tensor:
        """Return the values. After they are changed in place, they go to `settle`."""
        if "param" not in state:
            return slot.piece_of(slot.param)
        if not _has_remainder(state):
            return self.get(slot, state, "param")
        piece = slot.piece_of(slot.param)
        values = piece.float()
        # Below the bits of a zero, which someone else may have written, lie those of a NaN.
        values.view(torch.int32).add_(state["param"].masked_fill(piece == 0, 0))
        return values

    def settle(self, slot: Slot, state: State, values: Tensor, skip: Tensor) -> Tensor:
        """Return what the parameter becomes, and keep what that leaves out."""
        if _has_remainder(state):
            values, remainder = split(values)
            state["param"].copy_(remainder)
        elif slot in self._scales and values.numel():
            self.put(slot, state, "param", values)
            # The parameter was made from finer values than the master holds.
            return values.where(skip == 0, slot.piece_of(slot.param))
        return values

    def restart(self, slot: Slot, state: State) -> None:
        """Forget what the values hold beyond the parameter."""
        if _has_remainder(state):
            state["param"].zero_()
        else:
            self.put(slot, state, "param", slot.piece_of(slot.param))

    def write(self, slot: Slot, state: State, whole: Tensor) -> None:
        """Set the values, and the parameter as a step would, from those of the whole parameter."""
        if _has_remainder(state):
            whole, remainder = split(whole.float())
            state["param"].copy_(slot.piece_of(remainder))
        elif "param" in state:
            self.put(slot, state, "param", slot.piece_of(whole))
        received = as_received(whole, slot.bucket)
        if slot in self._scales:
            fits = _may_be(slot, slot.param, whole.to(slot.param.device, torch.float32))
            received = slot.param.where(fits, received.to(slot.param.device))
        slot.param.copy_(received)


def _has_remainder(state: State) -> bool:
    return "param" in state and state["param"].dtype == torch.int16


def _may_be(slot: Slot, param: Tensor, master: Tensor) -> Tensor:
    """Return where a parameter and its scaled master can be roundings of one value."""
    if not master.numel():
        return torch.ones_like(master, dtype=torch.bool)
    sizes, info = master.abs(), torch.finfo(slot.bucket.dtypes.state)
    # Half a step between neighbouring values, be they normal or subnormal.
    error = (sizes + sizes.max() / _TOP * info.tiny) * (info.eps / 2)
    lowest, highest = (as_received(end, slot.bucket) for end in (master - error, master + error))
    return (lowest <= param) & (param <= highest)


def split(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return fp32 values rounded to bf16, ties away from zero, and their remainders."""
    bits = values.view(torch.int32)
    remainder = bits.to(torch.int16).masked_fill_(values.isnan(), 0)
    return (bits - remainder).view(torch.float32), remainder
