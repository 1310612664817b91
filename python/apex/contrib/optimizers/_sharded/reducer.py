"""Takes the gradients out of `.grad` and reduces them, bucket by bucket, during backward.

A round sends every bucket once, in the layout's order. So the ranks issue the same collectives
even if they used different parameters: what backward has not completed goes when it ends.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from apex.contrib.optimizers._sharded.gradients import Gradients
from apex.contrib.optimizers._sharded.guard import is_guarded
from apex.contrib.optimizers._sharded.layout import Bucket, Layout, Slot
from apex.contrib.optimizers._sharded.marks import Marks, MovedGradient, remove_mark
from apex.contrib.optimizers._sharded.ranks import Work
from apex.contrib.optimizers._sharded.tensors import add_all
from apex.optimizers._scalars import WARM_UP, is_capturing, refuse_capture
from apex.parallel._backward import BackwardWatcher

# A parameter has one pair of hooks, so that a discarded optimizer takes nothing from its successor.
_hooks = WeakIdKeyDictionary()


class Pass:
    """What is known of the running backward pass."""

    def __init__(self, layout: Layout, watcher: BackwardWatcher) -> None:
        self.watcher = watcher
        self.arrived: set[Tensor] = set()
        self.missing = {
            bucket: {slot.param for slot in bucket.slots if slot.param.requires_grad}
            for bucket in layout.buckets
        }
        # Whether a parameter got two gradients, as a shared one does in reentrant checkpoints.
        self.repeats = False
        # The stream of the first gradient, which does all of the reducer's work.
        self.stream: Any = None


class Reducer:
    def __init__(
        self, layout: Layout, averages: bool, overlaps: bool, depth: int, keeps_buffers: bool
    ) -> None:
        self._layout, self._ranks = layout, layout.ranks
        self._divisor = layout.ranks.size if averages else 1
        self._depth = depth
        self.keeps_buffers = keeps_buffers
        # Whether backward sends buckets, and if not, whether it at least fills them.
        self.sends, self.collects = overlaps, True
        self.gradients = Gradients(layout)
        # The parameters whose `.grad` was taken since the last `clear()`.
        self.fed: set[Tensor] = set()
        # Those whose gradients the caller may add to the buffers itself.
        self.viewed: set[Tensor] = set()
        self._marks = Marks()
        self._watched: set[Tensor] = set()
        self._first_arrivals: dict[Tensor, None] = {}
        self._buffers: dict[Bucket, Tensor] = {}
        self._scattering: deque[tuple[Bucket, Work, Tensor, Tensor]] = deque()
        self._summing: deque[tuple[Bucket, Work, Tensor]] = deque()
        self._pass: Pass | None = None
        # The buckets that the running round has sent, and whether another round is due.
        self._sent, self._owed = 0, False
        # Whether a gradient has missed the running round.
        self._late = False
        # The last answer of this rank to `used`, on the device, and those that CUDA graphs read.
        self._flags: dict[tuple[bool, ...], Tensor] = {}
        self._captured: list[Tensor] = []

    def watch(self) -> None:
        """Hook the parameters that need a gradient and have no hook."""
        reference = weakref.ref(self)

        def hook(param: Tensor) -> None:
            if (reducer := reference()) is not None:
                reducer._on_gradient(param)

        def early_hook(owner: weakref.ref[Tensor], _: Tensor) -> None:
            if (reducer := reference()) is not None:
                reducer._before_gradient()
            remove_mark(owner())

        for param in self._layout.params:
            if param not in self._watched and param.requires_grad and param.is_leaf:
                for handle in _hooks.get(param, ()):
                    handle.remove()
                remove_mark(param)
                _hooks[param] = (
                    param.register_hook(partial(early_hook, weakref.ref(param))),
                    param.register_post_accumulate_grad_hook(hook),
                )
                self._watched.add(param)

    def buffer(self, bucket: Bucket) -> Tensor:
        """Return the sum of this rank's gradients that were collected and not yet sent."""
        if bucket not in self._buffers:
            self._buffers[bucket] = bucket.zeros(bucket.dtypes.grad_sync)
        return self._buffers[bucket]

    def place(self) -> None:
        self._layout.place_rest(self._first_arrivals)

    @property
    def is_due(self) -> bool:
        """Whether `gradients` lack something."""
        return (
            self._owed
            or self._sent > 0
            or len(self.gradients.shards) < len(self._layout.buckets)
            or any(type(p.grad) not in (type(None), MovedGradient) for p in self._layout.params)
        )

    def sync(self, prepare: Callable[[dict[Bucket, Tensor]], None] | None = None) -> None:
        """Bring `gradients` up to date. This sends nothing if it already is.

        `prepare` may change this rank's unsent gradients, which it gets all at once.
        """
        self._end_pass()  # of a backward that raised
        self._wait(0)
        self._lift_marks()
        self.place()
        while self.is_due:
            if prepare:
                for bucket in self._layout.buckets:
                    self._collect(bucket)
                prepare({bucket: self.buffer(bucket) for bucket in self._layout.buckets})
            self._finish_round()
        self._place_marks()

    def used(self, params: list[Tensor]) -> Tensor:
        """Return 1 for each parameter that has a gradient on any rank, else 0. A collective."""
        own = tuple(param in self.fed or param in self.viewed for param in params)
        device = self._layout.params[0].device
        if own not in self._flags:
            refuse_capture(device, "other parameters have gradients than in the last", WARM_UP)
            pins = device.type == "cuda"
            flags = torch.tensor(own, dtype=torch.int32, pin_memory=pins, device="cpu")
            self._flags = {own: flags.to(device, non_blocking=True)}
        if is_capturing(device):
            self._captured.append(self._flags[own])
        return self._ranks.any_of_all(self._flags[own].clone())

    def _place_marks(self) -> None:
        if self.fed and self._pass is None:
            self._marks.place(
                p for p in self._layout.slots if p.requires_grad and p not in self.viewed
            )

    def _lift_marks(self) -> None:
        """Discard the gradients that the caller has cleared, as by `model.zero_grad()`."""
        for param in self._marks.lift():
            self._wait(0)
            slot = self._layout.slots[param]
            self.fed.discard(param)
            self.gradients.discard(slot)
            if slot.bucket in self._buffers:
                self._buffers[slot.bucket][slot.in_bucket].zero_()

    @torch.no_grad()
    def _before_gradient(self) -> None:
        if self._marks.are_placed:
            self._lift_marks()
            # torch.autograd.grad accumulates nothing, so no pass would end and restore them.
            torch.autograd.Variable._execution_engine.queue_callback(self._place_marks)

    def clear(self) -> None:
        self._marks.lift()
        if self._pass is not None:
            self._pass.watcher.cancel()
        self._pass = None
        self._wait(0)
        if not self.keeps_buffers:
            self._buffers.clear()
        for buffer in self._buffers.values():
            buffer.zero_()
        for param in self._layout.params:
            param.grad = None
        self.gradients.clear()
        self.fed.clear()
        self._late = False
        self._close_round()
        self.watch()

    @torch.no_grad()
    def _on_gradient(self, param: Tensor) -> None:
        if is_guarded(param):
            raise RuntimeError(
                "A parameter got a gradient before its new value had arrived: something used it "
                "without a call to torch, such as a C++ extension or a CUDA graph. Call the "
                "optimizer's param_sync() before forward, or pass overlap_param_sync=False."
            )
        if self._pass is None:
            self._pass = self._begin_pass()
        running = self._pass
        running.watcher.watch()
        running.repeats |= param in running.arrived
        running.arrived.add(param)
        self._note_gradient(param)
        with self._on_stream(running, param.grad):
            self._advance(running, param)

    def _begin_pass(self) -> Pass:
        return Pass(self._layout, BackwardWatcher(self._end_pass))

    def _note_gradient(self, param: Tensor) -> None:
        self._owed = True
        if (slot := self._layout.slots.get(param)) is None:
            self._first_arrivals[param] = None
        elif slot.bucket.index < self._sent:
            self._late = True

    def _advance(self, running: Pass, param: Tensor) -> None:
        if (slot := self._layout.slots.get(param)) is None:
            return
        buckets, missing = self._layout.buckets, running.missing.get(slot.bucket, set())
        missing.discard(param)
        if self.sends:
            while self._sent < len(buckets) and not running.missing.get(buckets[self._sent]):
                self._send_next()
        elif self.collects and not missing:
            self._collect(slot.bucket)

    @contextmanager
    def _on_stream(self, running: Pass, grad: Tensor | None) -> Iterator[None]:
        if grad is None or not grad.is_cuda:
            yield
            return
        current = torch.cuda.current_stream(grad.device)
        if running.stream is None:
            running.stream = current
        if running.stream == current:
            yield
            return
        running.stream.wait_stream(current)
        if not grad.is_sparse:
            grad.record_stream(running.stream)
        with torch.cuda.stream(running.stream):
            yield

    @torch.no_grad()
    def _end_pass(self) -> None:
        ended, self._pass = self._pass, None
        if ended is None:
            return
        ended.watcher.cancel()
        if ended.stream is not None:
            current = torch.cuda.current_stream(ended.stream.device)
            if current != ended.stream:
                current.wait_stream(ended.stream)
        self._conclude(ended)
        self._place_marks()

    def _conclude(self, ended: Pass) -> None:
        if self.sends:
            self.place()
            self._finish_round()
            # Not only if the second gradient missed its bucket: that differs between ranks.
            self._owed |= ended.repeats
        elif self.collects:
            self.place()
            for bucket in self._layout.buckets:
                self._collect(bucket)

    def _collect(self, bucket: Bucket, only: list[Slot] | None = None) -> None:
        if self.keeps_buffers and any(bucket is sent[0] for sent in self._scattering):
            self._wait(0)
        slots = [slot for slot in only or bucket.slots if slot.param.grad is not None]
        if slots:
            buffer = self.buffer(bucket)
            grads = [slot.param.grad.to_dense() for slot in slots]
            add_all(grads, [buffer[slot.in_bucket] for slot in slots])
        for slot in slots:
            slot.param.grad = None
            self.fed.add(slot.param)

    def _finish_round(self) -> None:
        while self._sent < len(self._layout.buckets):
            self._send_next()
        self._wait(0)
        self._close_round()

    def _close_round(self) -> None:
        self._sent, self._owed, self._late = 0, self._late, False

    def _send_next(self) -> None:
        bucket = self._layout.buckets[self._sent]
        self._collect(bucket)
        buffer = self.buffer(bucket)
        if not self.keeps_buffers:
            del self._buffers[bucket]
        # fp16's sum could overflow. The other dtypes divide the shard, which is less work.
        if buffer.dtype == torch.float16 and self._divisor > 1:
            buffer.div_(self._divisor)
        self._scattering.append((bucket, *self._ranks.start_scatter(buffer), buffer))
        self._sent += 1
        self._wait(self._depth)

    def _wait(self, allowed: int) -> None:
        """Wait for all but the newest transfers. With NCCL the stream waits, and not the host."""
        while len(self._scattering) > allowed:
            bucket, work, shard, buffer = self._scattering.popleft()
            work.wait()
            if shard._is_view():
                shard = shard.clone()
            if self.keeps_buffers:
                buffer.zero_()
            self._summing.append((bucket, self._ranks.start_replica_sum(shard), shard))
        while len(self._summing) > allowed:
            bucket, work, shard = self._summing.popleft()
            if work is not None:
                work.wait()
            if shard.dtype != torch.float16 and self._divisor > 1:
                shard.div_(self._divisor)
            self.gradients.add(bucket, shard)
