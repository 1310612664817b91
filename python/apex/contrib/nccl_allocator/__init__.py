"""GPU memory that NCCL's collectives use in place, on PyTorch's memory pools."""

import torch

from apex._compat import torch_is_before

if torch_is_before(2, 7):
    raise ImportError(
        f"apex.contrib.nccl_allocator needs PyTorch 2.7 or later, but this is {torch.__version__}. "
        "Update PyTorch.",
        name=__name__,
    )

from apex.contrib.nccl_allocator.nccl_allocator import create_nccl_mem_pool, init, nccl_mem

__all__ = ["create_nccl_mem_pool", "init", "nccl_mem"]
