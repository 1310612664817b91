"""Random inputs and comparisons."""

import contextlib
import os
import warnings

import pytest
import torch

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
LAYOUTS = ["contiguous", "misaligned", "transposed", "gaps"]
# compute-sanitizer keeps the frames of Python that launch a kernel, and all that they refer to.
KEEPS_FRAMES = "APEX_SANITIZER" in os.environ


def short(value):
    return str(value).replace("torch.", "")


each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=short)


def torchscript(name):
    """Return torch.jit.script or torch.jit.trace, or skip the test: PyTorch 2.16 has neither."""
    return getattr(torch.jit, name, None) or pytest.skip(f"not run: no torch.jit.{name}")


def random(shape, dtype=torch.float32, device="cpu", layout="contiguous"):
    return arranged(torch.randn(shape, dtype=torch.float64).to(device, dtype), layout)


def arranged(tensor, layout):
    """Return the same values, laid out in memory as named."""
    if layout == "misaligned":
        result = tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape)
    elif layout == "transposed":
        result = tensor.new_empty(tensor.shape[::-1]).permute(tuple(reversed(range(tensor.dim()))))
    elif layout == "gaps":
        result = tensor.new_empty((*tensor.shape, 2))[..., 0]
    else:
        result = tensor.new_empty(tensor.shape)
    return result.copy_(tensor)


def exact(tensor):
    """Return a float64 copy on the CPU."""
    return None if tensor is None else tensor.detach().to("cpu", torch.float64, copy=True)


def new_flag(device):
    return torch.zeros(1, dtype=torch.int32, device=device)


def assert_close(actual, expected, arithmetic=torch.float32, scale=None):
    """Allow one rounding to the result's dtype, and a few in the arithmetic.

    The latter are relative to `scale`, by default the largest expected value.
    """
    if scale is None:
        scale = expected.abs().max().item() if expected.numel() else 0.0
    info = torch.finfo(actual.dtype)
    atol = 16 * torch.finfo(arithmetic).eps * scale + info.smallest_normal * info.eps
    torch.testing.assert_close(exact(actual), expected, rtol=info.eps / 2, atol=atol)


def arithmetic_of(*dtypes):
    return torch.float64 if torch.float64 in dtypes else torch.float32


def require_gpu_memory(gigabytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gigabytes * 2**30:
        pytest.skip(f"not run: needs {gigabytes} GiB of free GPU memory")


def as_lists(slots):
    """Return the lists of an `amp_C` call from the tensors of each slot."""
    return [list(tensors) for tensors in zip(*slots)]


@contextlib.contextmanager
def no_synchronisation():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
