"""The optimizers and other operators on lists of tensors."""

import atexit
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, optim

import amp_C
from apex import optimizers
from apex.contrib.clip_grad import clip_grad_norm_
from benchmarks.case import Case, Contenders, dtype_name

Shapes = list[tuple[int, ...]]


def gpt2_shapes(width: int = 768) -> Shapes:
    """Return the shapes of GPT-2 124M's 148 parameters."""
    norm: Shapes = [(width,), (width,)]
    linears = [(1, 3), (1, 1), (1, 4), (4, 1)]
    block = 2 * norm + [s for i, o in linears for s in ((i * width, o * width), (o * width,))]
    return [(50257, width), (1024, width), *12 * block, *norm]


MODELS: dict[str, Shapes] = {"GPT-2 124M": gpt2_shapes(), "2000 tensors of 4096": [(4096,)] * 2000}


def _adamw_formula(g: Tensor, p: Tensor, m: Tensor, v: Tensor, step: Tensor) -> None:
    m.copy_(0.9 * m + 0.1 * g)
    v.copy_(0.999 * v + 0.001 * g * g)
    p.sub_(1e-3 * (m / (1 - 0.9**step) / ((v / (1 - 0.999**step)).sqrt() + 1e-8) + 0.01 * p))


def _compiled_adam(params: list[Tensor]) -> Contenders:
    formula, step = torch.compile(_adamw_formula, dynamic=True), torch.ones((), device="cuda")
    slots = [[torch.rand(param.numel(), device="cuda") for _ in "gpmv"] for param in params]
    return {"compiled": lambda: [formula(*slot, step) for slot in slots]}


def _steps(ours: Any, theirs: Any, params: list[Tensor], **options: Any) -> Contenders:
    contenders = {"ours": ours(params, lr=1e-3, **options).step}
    if theirs:
        contenders["torch"] = theirs(params, lr=1e-3, fused=True, **options).step
    return contenders


def _adagrad(params: list[Tensor]) -> Contenders:
    # torch has a fused Adagrad for the CPU alone.
    theirs = optim.Adagrad(params, fused=params[0].is_cpu or None)
    return {"ours": optimizers.FusedAdagrad(params).step, "torch": theirs.step}


def _clip(params: list[Tensor]) -> Contenders:
    return {
        "ours": partial(clip_grad_norm_, params, 1.0),
        "torch": partial(torch.nn.utils.clip_grad_norm_, params, 1.0, foreach=True),
    }


def _l2norm(tensors: list[Tensor]) -> Contenders:
    flag = tensors[0].new_zeros(1, dtype=torch.int32)
    return {
        "ours": lambda: amp_C.multi_tensor_l2norm(65536, flag, [tensors], False),
        "torch": lambda: torch.stack(torch._foreach_norm(tensors)).norm(),
    }


def _scale(tensors: list[Tensor]) -> Contenders:
    flag = tensors[0].new_zeros(1, dtype=torch.int32)
    return {
        "ours": lambda: amp_C.multi_tensor_scale(65536, flag, [tensors, tensors], 0.99),
        "torch": lambda: torch._foreach_mul_(tensors, 0.99),
    }


# Each job, and the bytes that it must move for an fp32 element.
JOBS: dict[str, tuple[Callable[[list[Tensor]], Contenders], int]] = {
    "Adam": (partial(_steps, optimizers.FusedAdam, optim.AdamW, weight_decay=0.01), 28),
    "SGD": (partial(_steps, optimizers.FusedSGD, optim.SGD, momentum=0.9), 20),
    "Adagrad": (_adagrad, 20),
    "LAMB": (partial(_steps, optimizers.FusedLAMB, None), 44),
    "NovoGrad": (partial(_steps, optimizers.FusedNovoGrad, None), 24),
    "LARS": (partial(_steps, optimizers.FusedLARS, None, momentum=0.9), 28),
    "clip_grad_norm_": (_clip, 12),
    "l2norm": (_l2norm, 4),
    "scale": (_scale, 8),
}


def list_case(
    job: str,
    model: str,
    apex_on_h100: float | None = None,
    wall_calls: int = 0,
    device: str = "cuda",
    dtype: torch.dtype = torch.float32,
) -> Case:
    make, bytes_each = JOBS[job]

    def prepare() -> Contenders:
        params = [torch.randn(shape, device=device, dtype=dtype) for shape in MODELS[model]]
        for param in params:
            param.grad = torch.randn_like(param)
        return make(params) | (_compiled_adam(params) if job == "Adam" and not wall_calls else {})

    name = f"{job}, {model}" + ("" if dtype == torch.float32 else f" {dtype_name(dtype)}")
    return Case(name, prepare, bytes_each * sum(map(prod, MODELS[model])), apex_on_h100, wall_calls)


def dtensor_case(device: str = "cuda") -> Case:
    """One rank's share of a sharded model. Its step needs no other rank."""
    count, shape = 300, (32, 32)

    def prepare() -> Contenders:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import DTensor, Shard

        if not dist.is_initialized():
            backend = "nccl" if device == "cuda" else "gloo"
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
            atexit.register(dist.destroy_process_group)
        mesh = init_device_mesh(device, (1,))

        def shard() -> Tensor:
            return DTensor.from_local(torch.randn(shape, device=device), mesh, [Shard(0)])

        params = [shard() for _ in range(count)]
        for param in params:
            param.grad = shard()
        return JOBS["Adam"][0](params)

    return Case(f"Adam, {count} DTensors", prepare, 28 * count * prod(shape), wall_calls=10)


def master_cases() -> list[Case]:
    """A bf16 model. With masters, the floor leaves out the reads that follow the model."""
    shapes = MODELS["GPT-2 124M"]

    def prepare(make: Any, **options: Any) -> Contenders:
        params = [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes]
        for param in params:
            param.grad = torch.randn_like(param)
        return {"ours": make(params, **options).step}

    adam = partial(prepare, optimizers.FusedAdam, capturable=True, master_weights=True)
    lamb = partial(
        prepare, optimizers.FusedMixedPrecisionLamb, reduced_precision_dtype=torch.bfloat16
    )
    moments = {"exp_avg_dtype": torch.bfloat16, "exp_avg_sq_dtype": torch.bfloat16}
    lean = partial(prepare, optimizers.FusedAdam, **moments, stochastic_rounding=True)
    exact = partial(prepare, optimizers.FusedAdam, **moments, store_param_remainders=True)
    count = sum(map(prod, shapes))
    return [
        Case("Adam, GPT-2 124M bfloat16, lean", lean, 14 * count),
        Case("Adam, GPT-2 124M bfloat16, lean with remainders", exact, 18 * count),
        Case("Adam, GPT-2 124M bfloat16 with masters", adam, 30 * count),
        Case("LAMB, GPT-2 124M bfloat16 with masters", lamb, 42 * count),
    ]
