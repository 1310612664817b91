"""Random numbers that differ between tensor-parallel ranks, and recomputation that repeats them.

The states are those of the current GPU's generator, or of the CPU's if PyTorch sees no GPU.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Callable

import torch
import torch.utils.checkpoint
from torch import Tensor

from apex.transformer._devices import default_device
from apex.transformer.parallel_state import get_tensor_model_parallel_rank
from apex.transformer.tensor_parallel import memory
from apex.transformer.utils import divide

__all__ = [
    "CudaRNGStatesTracker",
    "checkpoint",
    "get_cuda_rng_tracker",
    "init_checkpointed_activations_memory_buffer",
    "model_parallel_cuda_manual_seed",
    "reset_checkpointed_activations_memory_buffer",
]

_MODEL_PARALLEL_RNG_TRACKER_NAME = "model-parallel-rng"
_ACTIVATIONS = "checkpointed activations"


def _generator() -> torch.Generator:
    device = default_device()
    if device.type == "cpu":
        return torch.default_generator
    torch.cuda.init()
    return torch.cuda.default_generators[device.index]


class CudaRNGStatesTracker:
    """Named streams of random numbers, each of which can stand in for the default one."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.states_: dict[str, Tensor] = {}
        self.seeds_: set[int] = set()

    def get_states(self) -> dict[str, Tensor]:
        return dict(self.states_)

    def set_states(self, states: dict[str, Tensor]) -> None:
        self.states_ = dict(states)

    def add(self, name: str, seed: int) -> None:
        if seed in self.seeds_:
            raise RuntimeError(f"The seed {seed} is in use. Choose another, or call reset().")
        if name in self.states_:
            raise RuntimeError(f"The name {name!r} is in use. Choose another, or call reset().")
        self.states_[name] = torch.Generator(default_device()).manual_seed(seed).get_state()
        self.seeds_.add(seed)

    @contextmanager
    def fork(self, name: str = _MODEL_PARALLEL_RNG_TRACKER_NAME) -> Iterator[None]:
        if name not in self.states_:
            raise RuntimeError(
                f"There is no random state {name!r}. Call model_parallel_cuda_manual_seed() "
                "first, or add() for a name of your own."
            )
        generator = _generator()
        outside = generator.get_state()
        # Loading a checkpoint may have moved the state to a GPU.
        generator.set_state(self.states_[name].cpu())
        try:
            yield
        finally:
            self.states_[name] = generator.get_state()
            generator.set_state(outside)


_CUDA_RNG_STATE_TRACKER = CudaRNGStatesTracker()


def get_cuda_rng_tracker() -> CudaRNGStatesTracker:
    return _CUDA_RNG_STATE_TRACKER


def model_parallel_cuda_manual_seed(seed: int) -> None:
    """Seed the default stream alike on every rank, and the tracker's by the tensor rank."""
    own_seed = seed + 2718 + get_tensor_model_parallel_rank()
    _generator().manual_seed(seed)
    _CUDA_RNG_STATE_TRACKER.reset()
    _CUDA_RNG_STATE_TRACKER.add(_MODEL_PARALLEL_RNG_TRACKER_NAME, own_seed)


def checkpoint(function: Callable[..., Any], distribute_saved_activations: bool, *args: Any) -> Any:
    """Run `function(*args)` now, and again in backward with the same random numbers and autocast.

    `distribute_saved_activations` has no effect.
    """
    if not torch.is_grad_enabled():
        return function(*args)
    tracker = get_cuda_rng_tracker()
    before, has_run = tracker.get_states(), False

    def run(*inputs: Any) -> Any:
        nonlocal has_run
        if not has_run:
            has_run = True
            return function(*inputs)
        current = tracker.get_states()
        tracker.set_states(before)
        try:
            return function(*inputs)
        finally:
            tracker.set_states(current)

    # The reentrant form is Apex's, but it loses the weights' gradients if no input has one.
    reentrant = any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
    return torch.utils.checkpoint.checkpoint(run, *args, use_reentrant=reentrant)


def init_checkpointed_activations_memory_buffer(
    micro_batch_size: int,
    max_position_embeddings: int,
    hidden_size: int,
    num_layers: int,
    tensor_model_parallel_size: int,
    checkpoint_num_layers: int,
    fp16: bool,
) -> None:
    """Allocate the buffer "checkpointed activations", with room for each checkpoint's input."""
    each = micro_batch_size * max_position_embeddings * hidden_size // tensor_model_parallel_size
    numel = each * divide(num_layers, checkpoint_num_layers)
    memory.allocate_mem_buff(_ACTIVATIONS, numel, torch.half if fp16 else torch.float, False)


def reset_checkpointed_activations_memory_buffer() -> None:
    if buffer := memory._buffers.get(_ACTIVATIONS):
        buffer.reset()
