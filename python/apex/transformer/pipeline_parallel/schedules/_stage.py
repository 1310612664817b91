"""What the two pipelined schedules share: a stage's passes, and when its gradients are reduced."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Callable

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from apex.transformer import parallel_state
from apex.transformer.pipeline_parallel._exchange import Shape, check_size
from apex.transformer.pipeline_parallel.schedules.common import FwdStepFunc, forward_step
from apex.transformer.pipeline_parallel.utils import get_kth_microbatch, get_num_microbatches
from apex.transformer.utils import divide

SyncContext = Callable[[], AbstractContextManager[Any]]


def local_shape(shape: Shape | None, sequence_parallel: bool, length: int | None = None) -> Shape:
    """Return the shape that one rank sends, for the shape's own sequence length or another."""
    if shape is None:
        raise RuntimeError("A pipeline needs tensor_shape=(sequence, micro batch, hidden).")
    ranks = parallel_state.get_tensor_model_parallel_world_size() if sequence_parallel else 1
    return divide(shape[0] if length is None else length, ranks), *shape[1:]


def checkpoints_all(index: int, warm_up: int, partial: int | None) -> bool | None:
    """Of the forward passes that are in flight together, the first `partial` checkpoint less."""
    return None if partial is None else index % (warm_up + 1) >= partial


class HeldSync(ExitStack):
    """Holds the caller's context, which keeps its optimizer from reducing gradients."""

    def __init__(self, handler: SyncContext | None) -> None:
        super().__init__()
        self._handler = handler or nullcontext

    def __enter__(self) -> HeldSync:
        self.enter_context(self._handler())
        return self

    @contextmanager
    def released(self) -> Iterator[None]:
        self.close()
        yield
        self.enter_context(self._handler())


class _Root(torch.autograd.Function):
    """Keeps the graph of some outputs without their memory. `gradients` is filled in later."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *outputs: Tensor) -> Tensor:
        ctx.gradients, ctx.shapes = gradients, [output.shape for output in outputs]
        return outputs[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(g.detach().view(shape) for g, shape in zip(ctx.gradients, ctx.shapes))


class Stage:
    """One module of a pipeline. Its microbatches go forward in order, and backward in order."""

    def __init__(
        self,
        step: FwdStepFunc,
        batch: Any,
        model: nn.Module,
        shapes: Sequence[Shape],
        *,
        forward_only: bool,
        dtype: torch.dtype | None,
        grad_scaler: Any,
        disable_autocast: bool,
    ) -> None:
        """`shapes` are those of what the stage sends forward."""
        self._step, self._batch, self.model, self._shapes = step, batch, model, shapes
        self._forward_only, self._dtype = forward_only, dtype
        self._scaler, self._disable_autocast = grad_scaler, disable_autocast
        self._in_flight: deque[tuple[list[Tensor], Tensor, list[Tensor]]] = deque()
        self._is_ddp = isinstance(model, DistributedDataParallel)
        self.forwards = 0
        self.backwards_left = get_num_microbatches()
        self.losses: list[Any] = []

    def forward(self, inputs: list[Tensor], checkpoints: bool | None) -> list[Tensor]:
        """Return what is to be sent. The first stage gets nothing and the last returns nothing."""
        microbatch = get_kth_microbatch(self._batch, self.forwards)
        self.forwards += 1
        with self.model.no_sync() if self._is_ddp else nullcontext():
            outputs = forward_step(
                self._step,
                microbatch,
                self.model,
                inputs or [None],
                self.losses,
                self._dtype,
                self._disable_autocast,
                checkpoints,
            )
        is_last = parallel_state.is_pipeline_last_stage()
        if not self._forward_only:
            gradients: list[Tensor] = []
            root = outputs[0] if is_last else _Root.apply(gradients, *outputs)
            self._in_flight.append((inputs, root, gradients))
        return [] if is_last else self._messages(outputs)

    def _messages(self, outputs: list[Tensor]) -> list[Tensor]:
        if len(outputs) != len(self._shapes):
            raise RuntimeError(
                f"The stage returned {len(outputs)} tensors, but the next one expects "
                f"{len(self._shapes)}. Return the hidden state alone."
            )
        for output, shape in zip(outputs, self._shapes):
            check_size(output, shape)
            if self._dtype is None and output.dtype != torch.float32:
                raise RuntimeError(
                    f"The stage returned {output.dtype}, but the next one expects float32. "
                    f"Pass dtype={output.dtype}."
                )
        return [output.detach().to(self._dtype or torch.float32) for output in outputs]

    def backward(self, gradients: list[Tensor]) -> list[Tensor]:
        """Return the gradients of the oldest microbatch's inputs, given those of its outputs."""
        inputs, root, slot = self._in_flight.popleft()
        slot += gradients
        self.backwards_left -= 1
        if self._scaler is not None:
            # Only a loss is changed by this, but a scaler cannot step until it has scaled.
            root = self._scaler.scale(root)
        if self._is_ddp and not self.backwards_left and self.model.require_backward_grad_sync:
            # DDP reduces in the backward pass after a forward pass, which here is not the last.
            self.model.reducer.prepare_for_backward([root])
            self.model.require_forward_param_sync = True
        # A stage before the last may be frozen.
        if root.requires_grad or not gradients:
            root.backward()
        return [torch.zeros_like(x) if x.grad is None else x.grad for x in inputs]
