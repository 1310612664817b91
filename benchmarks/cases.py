"""What is timed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import prod

import torch
from torch import Tensor, nn

import amp_C
from apex.normalization import FusedLayerNorm, FusedRMSNorm
from apex.optimizers import FusedAdam
from benchmarks.timing import Call

Contenders = dict[str, Call]
Shapes = list[tuple[int, ...]]


@dataclass(frozen=True)
class Case:
    name: str
    # Makes the calls to time: "ours", "torch" and perhaps "compiled".
    prepare: Callable[[], Contenders]
    # The fewest bytes that the job must move.
    least_bytes: int
    # NVIDIA Apex 6424da3b in a separate run on an H100 80GB HBM3, in microseconds.
    apex_on_h100: float | None = None
    # If set, the host is the limit: this many calls in a row are timed by its clock.
    wall_calls: int = 0


def gpt2_shapes(width: int = 768) -> Shapes:
    """Return the shapes of GPT-2 124M's 148 parameters."""
    norm: Shapes = [(width,), (width,)]
    linears = [(1, 3), (1, 1), (1, 4), (4, 1)]
    block = 2 * norm + [s for i, o in linears for s in ((i * width, o * width), (o * width,))]
    return [(50257, width), (1024, width), *12 * block, *norm]


def _parameters(shapes: Shapes) -> list[Tensor]:
    params = [torch.randn(shape, device="cuda") for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def _adamw_formula(g: Tensor, p: Tensor, m: Tensor, v: Tensor, step: Tensor) -> None:
    m.copy_(0.9 * m + 0.1 * g)
    v.copy_(0.999 * v + 0.001 * g * g)
    p.sub_(1e-3 * (m / (1 - 0.9**step) / ((v / (1 - 0.999**step)).sqrt() + 1e-8) + 0.01 * p))


def _adam(shapes: Shapes, with_compiled: bool) -> Contenders:
    params = _parameters(shapes)
    contenders: Contenders = {
        "ours": FusedAdam(params, weight_decay=0.01).step,
        "torch": torch.optim.AdamW(params, fused=True).step,
    }
    if with_compiled:
        formula, step = torch.compile(_adamw_formula, dynamic=True), torch.ones((), device="cuda")
        slots = [[torch.rand(param.numel(), device="cuda") for _ in "gpmv"] for param in params]
        contenders["compiled"] = lambda: [formula(*slot, step) for slot in slots]
    return contenders


def _l2norm(shapes: Shapes) -> Contenders:
    tensors, flag = _parameters(shapes), torch.zeros(1, dtype=torch.int32, device="cuda")
    return {
        "ours": lambda: amp_C.multi_tensor_l2norm(65536, flag, [tensors], False),
        "torch": lambda: torch.stack(torch._foreach_norm(tensors)).norm(),
    }


def _scale(shapes: Shapes) -> Contenders:
    tensors, flag = _parameters(shapes), torch.zeros(1, dtype=torch.int32, device="cuda")
    return {
        "ours": lambda: amp_C.multi_tensor_scale(65536, flag, [tensors, tensors], 0.99),
        "torch": lambda: torch._foreach_mul_(tensors, 0.99),
    }


def _norm_formula(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    wide = x.float()
    if bias is not None:
        wide = wide - wide.mean(-1, keepdim=True)
    y = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-5) * weight
    return (y if bias is None else y + bias).to(x.dtype)


def _norm(rms: bool, backward: bool, rows: int, cols: int, dtype: torch.dtype) -> Contenders:
    ours = (FusedRMSNorm if rms else FusedLayerNorm)(cols).to("cuda", dtype)
    theirs = (nn.RMSNorm if rms else nn.LayerNorm)(cols, eps=1e-5).to("cuda", dtype)
    x = torch.randn(rows, cols, dtype=dtype, device="cuda", requires_grad=backward)
    dy, parameters = torch.randn_like(x), list(ours.parameters())
    for name, parameter in ours.named_parameters():
        setattr(theirs, name, nn.init.normal_(parameter).requires_grad_(backward))
    torch.compiler.reset()
    formula = torch.compile(_norm_formula, dynamic=False)

    def run(norm: Callable[[Tensor], Tensor]) -> object:
        return torch.autograd.grad(norm(x), [x, *parameters], dy) if backward else norm(x)

    norms = {"ours": ours, "torch": theirs, "compiled": lambda x: formula(x, *parameters)}
    return {name: partial(run, norm) for name, norm in norms.items()}


def norm_case(
    rms: bool,
    backward: bool,
    rows: int,
    cols: int,
    apex_on_h100: float | None = None,
    dtype: torch.dtype = torch.bfloat16,
    wall_calls: int = 0,
) -> Case:
    name = f"{'RMSNorm' if rms else 'LayerNorm'} forward{' + backward' * backward} {rows}x{cols}"
    # The forward reads x and writes y; the backward reads x and dy, and writes dx.
    least_bytes = (5 if backward else 2) * rows * cols * dtype.itemsize
    return Case(
        f"{name} {str(dtype).removeprefix('torch.')}",
        partial(_norm, rms, backward, rows, cols, dtype),
        least_bytes,
        apex_on_h100,
        wall_calls,
    )


def standard_cases() -> list[Case]:
    gpt2 = gpt2_shapes()
    size = sum(map(prod, gpt2))
    small: Shapes = [(4096,)] * 2000
    # Timing by the host's clock comes first: the profiler leaves launches slower once it has run.
    return [
        Case(
            "Adam, 2000 tensors of 4096", partial(_adam, small, False), 28 * 2000 * 4096, 9582, 10
        ),
        norm_case(False, False, 128, 1024, 123, wall_calls=500),
        norm_case(False, True, 128, 1024, 711, wall_calls=200),
        Case("Adam, GPT-2 124M", partial(_adam, gpt2, True), 28 * size, 1341),
        Case("l2norm, GPT-2 124M", partial(_l2norm, gpt2), 4 * size),
        Case("scale, GPT-2 124M", partial(_scale, gpt2), 8 * size),
        norm_case(False, False, 524288, 128, 628),
        norm_case(False, False, 65536, 768, 174),
        norm_case(False, False, 16384, 4096, 160),
        norm_case(False, False, 4096, 16384, 324),
        norm_case(False, True, 524288, 128, 2600),
        norm_case(False, True, 65536, 768, 554),
        norm_case(False, True, 16384, 4096, 518),
        norm_case(False, True, 4096, 16384, 833),
        norm_case(True, False, 16384, 4096, 124),
        norm_case(True, True, 16384, 4096, 451),
        norm_case(True, True, 4096, 16384, 735),
    ]


def sweep_cases() -> list[Case]:
    """Return LayerNorm at other widths and dtypes, with about 2^26 elements each."""
    widths = [64, 320, 1001, 1024, 1280, 2048, 3072, 4097, 5120, 8192, 12288, 32768, 65536]
    return [
        norm_case(False, backward, 2**26 // cols, cols, dtype=dtype)
        for dtype in (torch.bfloat16, torch.float16, torch.float32)
        for backward in (False, True)
        for cols in widths
    ]
