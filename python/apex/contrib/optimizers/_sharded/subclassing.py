"""The private members of Apex's DistributedFusedAdam that NeMo's subclass uses.

A subclass that replaces one of `_REPLACEABLE` is taken to be written for Apex's class. It finds
`state["buckets"]` and `state[param]["fragments"]`, and its checkpoints are in Apex's format.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from typing import Any, Callable

import torch
from torch import Tensor

from apex.contrib.optimizers._sharded import checkpoint, fragments, wire
from apex.contrib.optimizers._sharded.gatherer import Gatherer
from apex.contrib.optimizers._sharded.layout import Bucket, Dtypes
from apex.contrib.optimizers._sharded.optimizer import ShardedOptimizer
from apex.contrib.optimizers._sharded.options import refuse_options
from apex.contrib.optimizers._sharded.steering import SteeredReducer
from apex.contrib.optimizers._sharded.tensors import copy_all
from apex.optimizers._base import new_flag

_REPLACEABLE = (
    "_make_post_backward_hook",
    "_init_param_state",
    "_param_copy_fragments",
    "_check_params_shard_dtypes",
)
_APEX_FORMAT = 2


def _forwarded(part: str, name: str) -> Any:
    return property(
        lambda self: getattr(getattr(self, part), name),
        lambda self, value: setattr(getattr(self, part), name, value),
    )


class Subclassable(ShardedOptimizer):
    ParameterFragment = fragments.ParameterFragment
    ParameterBucket = fragments.ParameterBucket
    StateBucket = fragments.StateBucket

    _reducer: SteeredReducer

    greedy_grad_copy = _forwarded("_reducer", "collects")
    overlap_grad_sync = _forwarded("_reducer", "sends")
    contiguous_param_buffer = _forwarded("_gatherer", "keeps_buffers")
    _param_buffers = _forwarded("_gatherer", "flat")
    _grad_scale = property(lambda self: self._gradients.factor)
    _dummy_overflow_buf = property(lambda self: new_flag(self.device))

    def _connect(self, reducer: SteeredReducer, *gathering: Any) -> Gatherer:
        """Before the constructor: route the work through the methods that a subclass replaces."""
        cls = type(self)
        replaced = {n for n in _REPLACEABLE if getattr(cls, n) is not getattr(Subclassable, n)}
        self._is_extended = bool(replaced)
        self._lock = threading.Lock()
        self._params_buckets: dict[int, fragments.ParameterBucket] = {}
        self._described: list[fragments.StateBucket] = []
        self._ids: dict[Tensor, tuple[int, int]] = {}
        if "_make_post_backward_hook" in replaced:
            reducer.make_hook = lambda param: self._make_post_backward_hook(param, *self._id(param))
        if not replaced:
            return Gatherer(*gathering)
        gatherer = fragments.SteeredGatherer(*gathering)
        gatherer.optimizer = self
        return gatherer

    def _check_parameters(self, params: list[Tensor]) -> None:
        super()._check_parameters(params)
        if self._is_extended and not all(param.is_contiguous() for param in params):
            raise NotImplementedError(
                f"{type(self).__name__} would read a parameter that is not contiguous, such as one "
                "in channels_last, in another order than its bucket has. Make the parameters "
                "contiguous, or use DistributedFusedAdam itself."
            )

    def parameter(self, *where: Any) -> Tensor:
        """Return the parameter of a fragment, or of a group's number and its own in that group."""
        group, index = where if len(where) > 1 else (where[0].param_group_id, where[0].param_id)
        return self.param_groups[group]["params"][index]

    def _id(self, param: Tensor) -> tuple[int, int]:
        if param not in self._ids:
            for number, group in enumerate(self.param_groups):
                self._ids.update((p, (number, index)) for index, p in enumerate(group["params"]))
        return self._ids[param]

    def _state_buckets(self) -> list[fragments.StateBucket]:
        for bucket in self._layout.buckets[len(self._described) :]:
            own = [fragments.fragment_of(slot, *self._id(slot.param)) for slot in bucket.slots]
            self._described.append(fragments.StateBucket(bucket, own))
        return self._described

    def _make_state(self) -> None:
        super()._make_state()
        if not self._is_extended:
            return
        self.state["buckets"] = self._state_buckets()
        for bucket, described in zip(self._layout.buckets, self._described):
            for slot, fragment in zip(bucket.slots, described.fragments):
                if not self.state[slot.param].get("fragments"):
                    self.state[slot.param]["fragments"] = [fragment]

    def _enrol(self, params: list[Tensor], dtypes: Dtypes) -> None:
        given = dict(zip(("dtype", "grad_sync_dtype", "param_sync_dtype"), dtypes))
        for param in params:
            self._init_param_state(param, *self._id(param), **given)

    def _init_param_state(
        self,
        param: Tensor,
        param_group_id: int,
        param_id: int,
        dtype: torch.dtype | None = None,
        grad_sync_dtype: torch.dtype | None = None,
        param_sync_dtype: torch.dtype | None = None,
    ) -> None:
        """Choose a parameter's dtypes. `init_params` or `grad_sync` then gives it a bucket."""
        if param is not self.parameter(param_group_id, param_id):
            raise ValueError(
                f"The tensor is not parameter {param_id} of group {param_group_id}. "
                "Pass the parameter itself, not a copy."
            )
        super()._enrol([param], Dtypes(dtype, grad_sync_dtype, param_sync_dtype))
        if self._is_extended:
            self.state[param].setdefault("fragments", [])

    def _make_post_backward_hook(
        self, param: Tensor, param_group_id: int, param_id: int
    ) -> Callable[..., None]:
        """Return what runs after each gradient of the parameter has been accumulated."""

        def hook(*_: Any) -> None:
            if self.greedy_grad_copy:
                self._grad_copy(param)
            if self.overlap_grad_sync:
                self._try_start_bucket_grad_sync([param])

        return hook

    def _grad_copy(self, param: Tensor) -> None:
        self._reducer.take(param)

    def _try_start_bucket_grad_sync(
        self, params: Iterable[Tensor] | None = None, ignore_last_bucket: bool = False
    ) -> None:
        """Take the gradients of these parameters as final, and send the complete buckets."""

        def awaited(bucket: Bucket) -> Iterator[Tensor]:
            return map(self.parameter, reversed(self._state_buckets()[bucket.index].fragments))

        self._reducer.send_complete(() if params is None else params, awaited, ignore_last_bucket)

    @torch.no_grad()
    def _finish_bucket_grad_sync(self) -> None:
        self._reducer.finish_transfers()

    def _try_start_bucket_param_sync(self, params: Iterable[Tensor] | None = None) -> None:
        """See that these parameters are on their way. They are: `step()` starts all gathers."""

    @property
    def _grad_norm(self) -> Tensor | None:
        """What `grad_norm()` returns, without `_grad_scale`, until the gradients change."""
        chosen = self._gradients.chosen
        return None if chosen is None or self._reducer.is_due else chosen

    @_grad_norm.setter
    def _grad_norm(self, norm: Tensor | None) -> None:
        self._gradients.chosen = norm

    @torch.no_grad()
    def _local_grad_norm(
        self, parameters: Iterable[Tensor] | None = None, norm_type: float = 2.0
    ) -> Tensor:
        """Return the sum of the squares in this rank's shards, without `_grad_scale`."""
        refuse_options(type(self).__name__, norm_type=(norm_type, 2.0))
        self.grad_sync()
        chosen = None if parameters is None else self._own(parameters)
        return self._gradients.local_squares(chosen)[0].float()

    def _norm_for_overflow(self) -> Tensor:
        if not self._is_extended:
            return super()._norm_for_overflow()
        # NeMo's norm spans the model-parallel ranks too, and they must all skip together.
        chosen = self._gradients.chosen
        norm = self.grad_norm(force=True)
        self._gradients.chosen = chosen
        return norm

    def _check_params_shard_dtypes(
        self, params_buckets: dict[int, fragments.ParameterBucket]
    ) -> None:
        """Cast each `params_shard` to the dtype in which it is sent."""
        for index, transit in params_buckets.items():
            transit.params_shard = wire.encode(transit.params_shard, self._layout.buckets[index])

    @torch.no_grad()
    def _param_copy_fragments(self, fragments: Iterable[fragments.ParameterFragment]) -> None:
        """Copy gathered values into the parameters."""
        sources, targets = [], []
        for fragment in fragments:
            transit, (start, end) = (
                self._params_buckets.get(fragment.bucket_id),
                fragment.param_range,
            )
            if start < end and transit and transit.params_bucket is not None:
                sent = transit.params_bucket[slice(*fragment.bucket_range)]
                sources.append(wire.decode(sent, self._layout.buckets[fragment.bucket_id]))
                targets.append(self.parameter(fragment).detach().view(-1)[start:end])
        copy_all(sources, targets)

    def state_dict(
        self, *, state_dict_format: int | None = None, gather_on_root: bool | None = None
    ) -> checkpoint.Checkpoint:
        """Return the whole state on every rank, whatever `gather_on_root` is. A collective.

        `state_dict_format=2` asks for Apex's format.
        """
        if state_dict_format not in (None, _APEX_FORMAT):
            raise NotImplementedError(
                f"state_dict_format={state_dict_format!r} is not implemented. Pass 2 or None."
            )
        return self._save(as_apex=self._is_extended or state_dict_format is not None)
