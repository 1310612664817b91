"""The rotary embeddings of AMD's AITER, for those who ask for them."""

from __future__ import annotations

import importlib
import os
import warnings
from types import ModuleType
from typing import Any, Callable

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from apex._compat import is_compiling
from apex._dispatch import is_ordinary
from apex._exporting import is_exporting
from apex._ops._registry import is_differentiated
from apex._ops.rope import check

SWITCH = "USE_ROCM_AITER_ROPE_BACKEND"
_DEVICE = "cuda"
_DTYPES = torch.float32, torch.float16, torch.bfloat16
# Its rotate_style, reuse_freqs_front_part and nope_first: halves turn with each other, a table has
# an entry for each turning channel, and those channels come first.
_STYLE = 0, False, False


def is_asked_for() -> bool:
    value = os.environ.get(SWITCH, "").strip()
    if value not in ("", "0", "1"):
        raise ValueError(f"{SWITCH} is {value!r}. Set it to 0 or 1.")
    return value == "1"


def load() -> ModuleType | None:
    """Return AITER's functions, or warn and return None."""
    if torch.version.hip is None:
        reason = "this PyTorch is not built for ROCm"
    else:
        try:
            return importlib.import_module("aiter.ops.rope")
        except Exception as error:  # it compiles and looks for a GPU as it is imported
            reason = f"aiter does not import ({type(error).__name__}: {error})"
    warnings.warn(f"{SWITCH} is 1, but {reason}. RoPE uses apex's own kernel.", stacklevel=2)
    return None


def takes(x: Tensor, *tables: Tensor) -> bool:
    """Whether this is a plain eager call on the GPU, with tables that need no gradient."""
    return (
        not (is_compiling() or is_exporting())
        and all(is_ordinary(t) and t.dtype in _DTYPES and t.numel() for t in (x, *tables))
        and x.device.type == _DEVICE
        and len({(table.dtype, table.device) for table in tables}) == 1
        and not is_differentiated(*tables)
    )


class _Turn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, run: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        ctx.run = run
        ctx.save_for_backward(*tensors)
        return run("fwd", x if x.stride(-1) == 1 else x.contiguous(), *tensors)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        dx = ctx.run("bwd", dy if dy.stride(-1) == 1 else dy.contiguous(), *tensors)
        return dx, None, *[None] * len(tensors)


def sequences(aiter: Any, x: Tensor, batch_first: bool, *tables: Tensor) -> Tensor:
    """Take the angles, or their cosines and sines."""
    is_cached = len(tables) == 2
    check(x, tables[0], tables[1] if is_cached else None, None, 1)

    def run(way: str, *tensors: Tensor) -> Tensor:
        function = getattr(aiter, f"rope_cached_{way}" if is_cached else f"rope_{way}")
        return function(*tensors, *_STYLE, batch_first)

    return _Turn.apply(x, run, *(table[: len(x)].contiguous() for table in tables))


def packed(aiter: Any, x: Tensor, offsets: Tensor, angles: Tensor) -> Tensor:
    """Take [tokens, 1, h, d]."""
    check(x, angles, None, offsets, 1)
    torch._assert_async(
        (offsets.diff() <= len(angles)).all() & (offsets[-1] <= len(x)),
        "fused RoPE: cu_seqlens goes past the input's end or the table's. Use a longer table.",
    )

    def run(way: str, x: Tensor, offsets: Tensor, angles: Tensor) -> Tensor:
        y = getattr(aiter, f"rope_thd_{way}")(x, offsets, angles, *_STYLE)
        # AITER does not write the tokens after the last sequence.
        is_spare = torch.arange(len(x), device=x.device) >= offsets[-1]
        return y.masked_fill_(is_spare[:, None, None], 0)

    return _Turn.apply(x.squeeze(1), run, offsets.int().contiguous(), angles.contiguous())


def images(aiter: Any, x: Tensor, height: int, width: int, *tables: Tensor) -> Tensor:
    def run(way: str, *tensors: Tensor) -> Tensor:
        return getattr(aiter, f"rope_2d_{way}")(*tensors, height, width, *_STYLE)

    return _Turn.apply(x, run, *(table.contiguous() for table in tables))
