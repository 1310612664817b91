"""The softmaxes, RoPE, SwiGLU and cross entropy, in bf16."""

from collections.abc import Callable
from functools import partial
from math import prod

import torch
from torch import Tensor
from torch.nn import functional

import fused_bias_swiglu
import fused_rotary_positional_embedding
import scaled_masked_softmax_cuda
import scaled_softmax_cuda
import scaled_upper_triang_masked_softmax_cuda
from apex.contrib.xentropy import SoftmaxCrossEntropyLoss
from benchmarks.case import Case, Contenders, dtype_name

Shape = tuple[int, ...]
SCALE = 0.125


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def _against(
    ours: Callable[[], object], formula: Callable[..., object], *args: Tensor
) -> Contenders:
    torch.compiler.reset()
    compiled = torch.compile(formula, dynamic=False)
    return {"ours": ours, "torch": partial(formula, *args), "compiled": partial(compiled, *args)}


def _softmax_formula(x: Tensor, mask: Tensor) -> Tensor:
    return (x.float() * SCALE).masked_fill(mask, -10000).softmax(-1).to(x.dtype)


def _masked_softmax(shape: Shape) -> Contenders:
    x, mask = _random(*shape), _random(shape[0], 1, *shape[2:]) > 1
    ours = partial(scaled_masked_softmax_cuda.forward, x, mask, SCALE)
    return _against(ours, _softmax_formula, x, mask)


def _causal_softmax(shape: Shape) -> Contenders:
    x = _random(*shape)
    ours = partial(scaled_upper_triang_masked_softmax_cuda.forward, x, SCALE)
    return _against(ours, _softmax_formula, x, torch.ones_like(x[0], dtype=torch.bool).triu(1))


def _softmax_backward(shape: Shape) -> Contenders:
    def formula(dy: Tensor, y: Tensor) -> Tensor:
        return torch._softmax_backward_data(dy, y, -1, y.dtype) * SCALE

    dy, y = _random(*shape), _random(*shape).softmax(-1)
    return _against(partial(scaled_masked_softmax_cuda.backward, dy, y, SCALE), formula, dy, y)


def _rope(shape: Shape) -> Contenders:
    def formula(x: Tensor, angles: Tensor) -> Tensor:
        a, b = x.chunk(2, -1)
        return (x * angles.cos() + torch.cat([-b, a], -1) * angles.sin()).to(x.dtype)

    rates = 1e4 ** -torch.arange(0, 1, 2 / shape[3], device="cuda")
    angles = torch.arange(shape[0], device="cuda").view(-1, 1, 1, 1) * rates.repeat(2)
    x = _random(*shape)
    ours = partial(fused_rotary_positional_embedding.forward, x, angles, False)
    return _against(ours, formula, x, angles)


def _swiglu(shape: Shape) -> Contenders:
    def formula(x: Tensor, bias: Tensor) -> Tensor:
        a, b = (x + bias).chunk(2, -1)
        return functional.silu(a) * b

    x, bias = _random(*shape), _random(shape[-1])
    return _against(partial(fused_bias_swiglu.forward, x, bias), formula, x, bias)


def _cross_entropy(shape: Shape) -> Contenders:
    logits = _random(*shape).requires_grad_()
    labels = torch.randint(shape[1], shape[:1], device="cuda")
    dloss = torch.rand(shape[0], device="cuda")

    def formula(logits: Tensor) -> Tensor:
        return functional.cross_entropy(logits.float(), labels, reduction="none")

    def run(loss: Callable[[Tensor], Tensor]) -> object:
        return torch.autograd.grad(loss(logits), logits, dloss)

    torch.compiler.reset()
    return {
        "ours": partial(run, lambda x: SoftmaxCrossEntropyLoss.apply(x, labels, 0.0, -100)),
        "torch": partial(run, formula),
        "compiled": partial(run, torch.compile(formula, dynamic=False)),
    }


def cases() -> list[Case]:
    # The last two are the bytes moved for each element of the input, and Apex's time.
    rows = [
        ("Masked softmax forward", _masked_softmax, (4, 16, 2048, 2048), 4 + 1 / 16, 1131),
        ("Causal softmax forward", _causal_softmax, (64, 2048, 2048), 3, 559),
        ("Softmax backward", _softmax_backward, (4, 16, 2048, 2048), 6, None),
        ("RoPE forward", _rope, (4096, 4, 32, 128), 4, 152),
        ("SwiGLU forward", _swiglu, (8192, 22016), 3, None),
        ("Cross entropy forward + backward", _cross_entropy, (8192, 50257), 6, 1153),
        ("Cross entropy forward + backward", _cross_entropy, (8192, 128256), 6, 2850),
    ]
    return [
        Case(
            f"{name} {'x'.join(map(str, shape))} bfloat16",
            partial(prepare, shape),
            int(bytes_each * prod(shape)),
            apex,
        )
        for name, prepare, shape, bytes_each, apex in rows
    ]


def _softmax(rows: int, cols: int, dtype: torch.dtype) -> Contenders:
    x = _random(1, 1, rows, cols).to(dtype)
    return {"ours": partial(scaled_softmax_cuda.forward, x, 1.0), "torch": partial(x.softmax, -1)}


def sweep_cases() -> list[Case]:
    return [
        Case(
            f"Softmax forward {2**26 // cols}x{cols} {dtype_name(dtype)}",
            partial(_softmax, 2**26 // cols, cols, dtype),
            2 * (2**26 // cols) * cols * dtype.itemsize,
        )
        for dtype in (torch.bfloat16, torch.float16, torch.float32)
        for cols in (64, 197, 512, 1001, 4097, 8192, 32768, 50257, 65536)
    ]
