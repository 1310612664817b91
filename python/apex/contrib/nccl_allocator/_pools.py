"""Makes pools on NCCL's allocator, and registers them with a group's communicator."""

from __future__ import annotations

import ctypes
import warnings
import weakref
from typing import Any

import torch
import torch.distributed as dist

from apex._compat import torch_is_before
from apex.parallel._groups import ProcessGroup, require_distributed

Pool = Any

# From PyTorch 2.9 on, a pool is made symmetric by its registration.
_symmetric: weakref.WeakSet[Pool] = weakref.WeakSet()
# These are never freed, since PyTorch aborts if a pool is destroyed while another is in use.
_shared: dict[torch.device, Pool] = {}
# It also aborts if a registered pool is destroyed after its group, even while Python exits. The
# extra reference keeps this set from ever being collected.
_registered: set[Pool] = set()
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_registered))


def backend_of(group: ProcessGroup) -> Any:
    require_distributed("NCCL's memory")
    group = dist.group.WORLD if group is None else group
    if "nccl" not in (name := dist.get_backend(group)) and not _has_default_nccl(name):
        raise RuntimeError(
            f'NCCL\'s memory needs a process group on NCCL, but this one is on "{name}". '
            'Make it with backend="nccl".'
        )
    return group._get_backend(torch.device("cuda"))


def _has_default_nccl(backend: str) -> bool:
    """A group for which no backend was named has NCCL for its GPUs."""
    return backend == "undefined" and dist.is_nccl_available() and torch.cuda.is_available()


def gpu_of(device: torch.device | str | int | None) -> torch.device:
    named = torch.device("cuda", device) if isinstance(device, int) else device
    gpu = torch.device(named or "cuda")
    if gpu.type != "cuda":
        raise ValueError(f"NCCL's memory is on a GPU, but the device is {gpu}. Pass a GPU.")
    return torch.device("cuda", torch.cuda.current_device()) if gpu.index is None else gpu


def new_pool(backend: Any, symmetric: bool = False) -> Pool:
    """Return a pool on the current GPU."""
    if symmetric and torch_is_before(2, 8):
        raise ValueError(
            f"A symmetric pool needs PyTorch 2.8 or later, but this is {torch.__version__}. "
            "Update PyTorch, or leave out `symmetric`."
        )
    try:
        allocator = backend.mem_allocator
    except RuntimeError as error:
        if symmetric:
            raise RuntimeError(
                "A symmetric pool needs NCCL's allocator, which PyTorch does not offer here "
                f"({error}). Leave out `symmetric`."
            ) from error
        # Some releases offer it only on GPUs that can multicast.
        warnings.warn(
            f"PyTorch does not offer NCCL's allocator here ({error}), so the pool holds ordinary "
            "GPU memory. Results are the same.",
            stacklevel=3,
        )
        allocator = None
    options: dict[str, Any] = {"symmetric": True} if symmetric and torch_is_before(2, 9) else {}
    pool = torch.cuda.MemPool(allocator, **options)
    if symmetric and not options:
        _symmetric.add(pool)
    return pool


def shared_pool(backend: Any, device: torch.device) -> Pool:
    if device not in _shared:
        with torch.cuda.device(device):
            _shared[device] = new_pool(backend)
    return _shared[device]


def register(backend: Any, pool: Pool) -> None:
    """What is registered already stays so, since a running collective may be using it."""
    try:
        backend.register_mem_pool(pool, **({"symm": True} if pool in _symmetric else {}))
    except RuntimeError as error:
        warnings.warn(
            f"NCCL did not register the pool, so collectives will copy its tensors ({error}). "
            "If the group has no communicator yet, pass device_id to init_process_group.",
            stacklevel=4,
        )
    else:
        _registered.add(pool)
