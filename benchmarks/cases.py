"""What is timed."""

import torch

from benchmarks import (
    attention,
    convolutions,
    focal_loss,
    group_norm,
    index_mul_2d,
    legacy_optimizers,
    megatron,
    transducer,
    weight_gradient,
)
from benchmarks.case import Case
from benchmarks.layers import mlp_case, norm_case
from benchmarks.optimizers import MODELS, dtensor_case, list_case, master_cases

GPT2, SMALL = MODELS
FAMILIES = (
    megatron,
    weight_gradient,
    group_norm,
    convolutions,
    focal_loss,
    index_mul_2d,
    transducer,
    attention,
    legacy_optimizers,
)


def standard_cases() -> list[Case]:
    return [
        list_case("Adam", SMALL, 9582, wall_calls=10),
        list_case("SGD", SMALL, 3414, wall_calls=10),
        list_case("clip_grad_norm_", SMALL, 4621, wall_calls=10),
        dtensor_case(),
        norm_case(False, False, 128, 1024, 123, wall_calls=500),
        norm_case(False, True, 128, 1024, 711, wall_calls=200),
        mlp_case([480, 1024, 1024, 512, 256, 1], 1024, 1153),
        list_case("Adam", GPT2, 1341),
        list_case("SGD", GPT2, 978),
        list_case("LAMB", GPT2, 2401),
        list_case("clip_grad_norm_", GPT2, 581),
        *(list_case(job, GPT2) for job in ("Adagrad", "NovoGrad", "LARS", "l2norm", "scale")),
        norm_case(False, False, 524288, 128, 628),
        norm_case(False, False, 65536, 768, 174),
        norm_case(False, False, 16384, 4096, 160),
        norm_case(False, False, 4096, 16384, 324),
        norm_case(False, True, 524288, 128, 2600),
        norm_case(False, True, 65536, 768, 554),
        norm_case(False, True, 16384, 4096, 518),
        norm_case(False, True, 4096, 16384, 833),
        norm_case(True, False, 524288, 128),
        norm_case(True, False, 16384, 4096, 124),
        norm_case(True, True, 524288, 128),
        norm_case(True, True, 16384, 4096, 451),
        norm_case(True, True, 4096, 16384, 735),
        *(case for family in FAMILIES for case in family.cases()),
        *master_cases(),
    ]


def sweep_cases() -> list[Case]:
    """Return other widths and dtypes with about 2^26 elements each, and then with few rows."""
    whole = 64, 320, 1024, 1280, 2048, 3072, 5120, 8192, 12288, 20480, 32768, 65536
    odd = 65, 129, 257, 513, 1001, 1025, 4097, 8193, 16385, 50257
    many = [
        norm_case(False, backward, 2**26 // cols, cols, dtype=dtype, compiled=False)
        for dtype in (torch.bfloat16, torch.float16, torch.float32)
        for backward in (False, True)
        for cols in sorted(whole + odd)
    ]
    few = [
        norm_case(False, backward, rows, cols, compiled=False)
        for backward in (False, True)
        for rows in (8, 512)
        for cols in (768, 4097, 8192, 65536)
    ]
    return many + few + megatron.sweep_cases()


def cpu_cases() -> list[Case]:
    """Return the optimizers and norms that torch has too."""
    dtypes = torch.float32, torch.bfloat16
    return (
        [
            list_case(job, model, None, calls, "cpu", dtype)
            for job in ("Adam", "SGD", "Adagrad", "clip_grad_norm_")
            for model, calls in ((GPT2, 1), (SMALL, 2))
            for dtype in dtypes
        ]
        + [
            norm_case(rms, backward, rows, 1024, None, dtype, calls, "cpu")
            for rms in (False, True)
            for backward in (False, True)
            for rows, calls in ((128, 100), (4096, 5))
            for dtype in dtypes
        ]
        + [dtensor_case("cpu")]
    )
