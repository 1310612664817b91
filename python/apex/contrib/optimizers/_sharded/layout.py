"""Where each parameter lies in the buckets. It is the same on all ranks, and only ever grows."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Callable, NamedTuple

import torch
from torch import Tensor

from apex.contrib.optimizers._sharded.ranks import Ranks
from apex.contrib.optimizers._sharded.tensors import FLOATS, INTEGERS

# Parameters and shards start at multiples of this many elements, for the kernels' wide loads.
ALIGNMENT = 32


class Dtypes(NamedTuple):
    state: torch.dtype
    grad_sync: torch.dtype
    # None stands for each parameter's own.
    param_sync: torch.dtype | None

    def check(self) -> Dtypes:
        for name, dtype in zip(("dtype", "grad_sync_dtype", "param_sync_dtype"), self):
            takes_integers = name == "param_sync_dtype"
            if dtype not in (None, *FLOATS, *INTEGERS * takes_integers):
                raise NotImplementedError(
                    f"{name}={dtype!r} is not implemented. Pass torch.float32, torch.float16, "
                    f"torch.bfloat16 or torch.float64{', or an integer dtype' * takes_integers}."
                )
        return self

    def over(self, defaults: Dtypes) -> Dtypes:
        return Dtypes(*(new or old for new, old in zip(self, defaults))).check()


class Slot:
    """A parameter's place in its bucket, and the piece of it that this rank owns: perhaps none."""

    def __init__(self, param: Tensor, bucket: Bucket, start: int, shard: range) -> None:
        self.param, self.shape, self.bucket = param, param.shape, bucket
        end = start + param.numel()
        self.in_bucket = slice(start, end)
        first, last = max(start, shard.start), min(end, shard.stop)
        owned = first < last
        # Elements are counted in row-major order, whatever the parameter's strides.
        self.in_param = slice(first - start, last - start) if owned else slice(0, 0)
        self.in_shard = slice(first - shard.start, last - shard.start) if owned else slice(0, 0)

    def piece_of(self, whole: Tensor) -> Tensor:
        """Return this rank's elements of a tensor like the parameter. It may be a view."""
        if not self.in_param.stop:
            return whole.new_empty(0)
        return whole.detach().reshape(-1)[self.in_param]


class Bucket:
    """Whole parameters of one dtype, padded so that all shards have one size."""

    def __init__(self, params: list[Tensor], dtypes: Dtypes, layout: Layout) -> None:
        self.param_dtype, ranks = params[0].dtype, layout.ranks
        self.param_sync_dtype = dtypes.param_sync or self.param_dtype
        self.dtypes = dtypes._replace(param_sync=self.param_sync_dtype)
        self.index = len(layout.buckets)
        # Where it starts in one buffer for all buckets of these dtypes.
        self.offset: int = sum(
            other.size for other in layout.buckets if other.dtypes == self.dtypes
        )
        self.device = params[0].device
        starts = [0]
        for param in params:
            starts.append(starts[-1] + _round_up(param.numel(), ALIGNMENT))
        self.size: int = _round_up(max(starts[-1], 1), ALIGNMENT * ranks.shard_count)
        length = self.shard_size = self.size // ranks.shard_count
        shard = range(ranks.shard_index * length, (ranks.shard_index + 1) * length)
        self.slots = [Slot(param, self, start, shard) for param, start in zip(params, starts)]

    def zeros(self, dtype: torch.dtype) -> Tensor:
        return torch.zeros(self.size, dtype=dtype, device=self.device)


class Layout:
    """The buckets, in the order in which their gradients are expected and sent."""

    def __init__(self, ranks: Ranks, dtypes: Dtypes, capacity: Callable[[int], float]) -> None:
        """`capacity` gives the bytes of gradients in a bucket, from those of all to be placed."""
        self.ranks, self.dtypes, self._capacity = ranks, dtypes, capacity
        # All parameters, placed or not, in the order of the groups.
        self.params: list[Tensor] = []
        self.buckets: list[Bucket] = []
        self.slots: dict[Tensor, Slot] = {}
        # The dtypes that were chosen for parameters before they were placed.
        self.wishes: dict[Tensor, Dtypes] = {}
        # What each call of `place` has placed. Repeating the calls gives the same buckets.
        self.runs: list[list[Tensor]] = []

    def place(self, params: Iterable[Tensor], together: bool = False) -> None:
        """Put into new buckets, in this order, those of the parameters that are in none."""
        run = [param for param in dict.fromkeys(params) if param not in self.slots]
        if not run:
            return
        kinds = [(param.dtype, self.wishes.get(param, self.dtypes)) for param in run]
        sizes = [p.numel() * dtypes.grad_sync.itemsize for p, (_, dtypes) in zip(run, kinds)]
        capacity = float("inf") if together else self._capacity(sum(sizes))
        for members in _divide(sizes, kinds, capacity):
            bucket = Bucket([run[index] for index in members], kinds[members[0]][1], self)
            self.buckets.append(bucket)
            self.slots.update((slot.param, slot) for slot in bucket.slots)
        self.runs.append(run)

    def place_rest(self, arrivals: Iterable[Tensor]) -> None:
        """Place what is trained and has no bucket, as its gradients arrived on the first rank.

        If there is any such parameter this is a collective, and the host waits for it.
        """
        rest = [
            param
            for param in reversed(self.params)
            if param not in self.slots
            and (param.requires_grad or param.grad is not None or param in self.wishes)
        ]
        if not rest:
            return
        turn_of = {param: turn for turn, param in enumerate(arrivals)}
        turns = torch.tensor([turn_of.get(param, -1) for param in rest], device=rest[0].device)
        agreed = enumerate(self.ranks.copy_from_first(turns).tolist())
        self.place(rest[index] for _, index in sorted((t, i) for i, t in agreed if t >= 0))
        # Unused parameters go last, where they hold up no others.
        self.place(rest)


def _divide(sizes: list[int], kinds: Sequence[Hashable], capacity: float) -> list[list[int]]:
    """Return the indices in each bucket, ordered by when the bucket is complete."""
    buckets: list[list[int]] = []
    filling: dict[Hashable, tuple[list[int], int]] = {}
    for index, (size, kind) in enumerate(zip(sizes, kinds)):
        members, used = filling.get(kind, ([], 0))
        if not members or used + size > capacity:
            members, used = [], 0
            buckets.append(members)
        members.append(index)
        filling[kind] = members, used + size
    return sorted(buckets, key=max)


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
