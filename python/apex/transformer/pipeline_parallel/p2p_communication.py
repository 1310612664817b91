"""Sends activations to the next stage and gradients to the one before, for schedules of your own.

Every function takes the keywords of `_communicate`. Received tensors require grad. With NCCL, the
first call on the pipeline group must come from all its ranks, so begin with a barrier on it.
"""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from apex.transformer._devices import default_device
from apex.transformer.parallel_state import is_pipeline_first_stage, is_pipeline_last_stage
from apex.transformer.pipeline_parallel._exchange import Exchange, Shape, check_size


class FutureTensor:
    """A tensor that may still be on its way."""

    def __init__(self, tensor: Tensor, waitfunc: Callable[[], Any] | None) -> None:
        self.tensor, self.waitfunc = tensor, waitfunc

    def get(self) -> Tensor:
        if self.waitfunc is not None:
            self.waitfunc()
            self.waitfunc = None
        return self.tensor


def _communicate(
    name: str,
    to_next: Tensor | None,
    to_prev: Tensor | None,
    recv_prev: bool,
    recv_next: bool,
    tensor_shape: Shape | None,
    overlaps: bool = False,
    *,
    dtype: torch.dtype | None = None,
    async_comm: bool = False,
    batch_p2p_comm: bool = True,
    timers: Any = None,
    sequence_parallel_enabled: bool = False,
    sync_batch_comm: bool = True,
    override_scatter_gather_tensors_in_pipeline: bool = False,
) -> tuple[Any, Any, list[Exchange]]:
    """Return what came from the previous stage, what came from the next, and handles to wait for.

    What is sent is cast to `dtype`, if that is given, and what is received has it, or else fp32.
    The last three keywords have no effect: tensors travel whole, in the order of their stream.
    """
    if tensor_shape is None and (recv_prev or recv_next):
        raise RuntimeError("The shape of the tensor to receive is unknown. Pass tensor_shape.")
    shape = () if tensor_shape is None else tensor_shape

    def outgoing(tensor: Tensor | None) -> list[Tensor]:
        if tensor is None:
            return []
        if tensor_shape is not None:
            check_size(tensor, tensor_shape)
        return [tensor.detach().to(dtype or tensor.dtype)]

    if timers is not None:
        timers(name).start()
    exchange = Exchange(
        dtype or torch.float32,
        default_device(),
        to_next=outgoing(to_next),
        to_prev=outgoing(to_prev),
        from_prev=[shape] if recv_prev else [],
        from_next=[shape] if recv_next else [],
        batched=batch_p2p_comm,
    )
    if not overlaps and not (async_comm and (recv_prev or recv_next)):
        exchange.wait()
    if timers is not None:
        timers(name).stop()

    def result(tensors: list[Tensor]) -> Any:
        if not tensors:
            return None
        return FutureTensor(tensors[0], exchange.wait) if async_comm else tensors[0]

    return result(exchange.from_prev), result(exchange.from_next), [exchange]


def recv_forward(tensor_shape: Shape, **options: Any) -> Any:
    if is_pipeline_first_stage():
        return None
    return _communicate("forward-recv", None, None, True, False, tensor_shape, **options)[0]


def recv_backward(tensor_shape: Shape | None = None, **options: Any) -> Any:
    if is_pipeline_last_stage():
        return None
    return _communicate("backward-recv", None, None, False, True, tensor_shape, **options)[1]


def send_forward(
    output_tensor: Tensor,
    override_scatter_gather_tensors_in_pipeline: bool = False,
    tensor_shape: Shape | None = None,
    **options: Any,
) -> None:
    if not is_pipeline_last_stage():
        _communicate("forward-send", output_tensor, None, False, False, tensor_shape, **options)


def send_backward(input_tensor_grad: Tensor, tensor_shape: Shape, **options: Any) -> None:
    if not is_pipeline_first_stage():
        name = "backward-send"
        _communicate(name, None, input_tensor_grad, False, False, tensor_shape, **options)


def send_forward_recv_backward(output_tensor: Tensor, tensor_shape: Shape, **options: Any) -> Any:
    if is_pipeline_last_stage():
        return None
    name = "forward-send-backward-recv"
    return _communicate(name, output_tensor, None, False, True, tensor_shape, **options)[1]


def send_backward_recv_forward(
    input_tensor_grad: Tensor, tensor_shape: Shape, **options: Any
) -> Any:
    if is_pipeline_first_stage():
        return None
    name = "backward-send-forward-recv"
    return _communicate(name, None, input_tensor_grad, True, False, tensor_shape, **options)[0]


def send_forward_recv_forward(
    output_tensor: Tensor | None,
    recv_prev: bool,
    tensor_shape: Shape,
    *,
    overlap_p2p_comm: bool = False,
    **options: Any,
) -> Any:
    """Wraps around. With `overlap_p2p_comm`, also returns handles whose `wait()` must be called."""
    name = "forward-send-forward-recv"
    received, _, handles = _communicate(
        name, output_tensor, None, recv_prev, False, tensor_shape, overlap_p2p_comm, **options
    )
    return (received, handles) if overlap_p2p_comm else received


def send_backward_recv_backward(
    input_tensor_grad: Tensor | None,
    recv_next: bool,
    tensor_shape: Shape,
    *,
    overlap_p2p_comm: bool = False,
    **options: Any,
) -> Any:
    """As `send_forward_recv_forward`, in the other direction."""
    name = "backward-send-backward-recv"
    _, received, handles = _communicate(
        name, None, input_tensor_grad, False, recv_next, tensor_shape, overlap_p2p_comm, **options
    )
    return (received, handles) if overlap_p2p_comm else received


def send_forward_backward_recv_forward_backward(
    output_tensor: Tensor | None,
    input_tensor_grad: Tensor | None,
    recv_prev: bool,
    recv_next: bool,
    tensor_shape: Shape,
    *,
    overlap_p2p_comm: bool = False,
    **options: Any,
) -> tuple[Any, ...]:
    """As `send_forward_recv_forward`, in both directions at once."""
    name = "forward-backward-send-forward-backward-recv"
    both = output_tensor, input_tensor_grad, recv_prev, recv_next
    results = _communicate(name, *both, tensor_shape, overlap_p2p_comm, **options)
    return results if overlap_p2p_comm else results[:2]
