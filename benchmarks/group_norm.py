"""GroupNorm with SiLU, at channels-last shapes of diffusion models."""

from functools import partial

import torch
from torch import nn

from apex.contrib.group_norm import GroupNorm
from benchmarks.case import Case, Contenders


def _prepare(batch: int, channels: int, side: int) -> Contenders:
    x = torch.randn(batch, side, side, channels, dtype=torch.bfloat16, device="cuda")
    x = x.movedim(-1, 1).requires_grad_()
    dy = torch.randn_like(x)
    norms = {
        "ours": GroupNorm(32, channels, act="silu"),
        "torch": nn.Sequential(nn.GroupNorm(32, channels), nn.SiLU()),
    }

    def run(norm: nn.Module, inputs: list[torch.Tensor]) -> object:
        return torch.autograd.grad(norm(x), inputs, dy)

    return {name: partial(run, n.to(x), [x, *n.parameters()]) for name, n in norms.items()}


def cases() -> list[Case]:
    return [
        Case(
            f"GroupNorm + SiLU forward + backward {batch}x{channels}x{side}x{side} bfloat16",
            partial(_prepare, batch, channels, side),
            5 * batch * channels * side**2 * 2,
        )
        for batch, channels, side in ((16, 320, 64), (8, 1280, 16), (1, 128, 512))
    ]
