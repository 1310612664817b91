"""SelfMultiheadAttn against torch.nn.MultiheadAttention, which is not asked for its weights."""

from functools import partial

import torch
from torch import nn

from apex.contrib.multihead_attn import SelfMultiheadAttn
from benchmarks.case import Case, Contenders

WIDTH, HEADS = 1024, 16


def _prepare(time: int, batch: int, padded: bool) -> Contenders:
    x = torch.randn(time, batch, WIDTH, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    dy = torch.randn_like(x)
    lengths = torch.randint(time // 2, time + 1, (batch, 1), device=x.device)
    mask = torch.arange(time, device=x.device) >= lengths if padded else None
    layers = {
        "ours": SelfMultiheadAttn(WIDTH, HEADS, dropout=0.1, bias=True),
        "torch": nn.MultiheadAttention(WIDTH, HEADS, dropout=0.1),
    }

    def run(layer: nn.Module, inputs: list[torch.Tensor]) -> object:
        y, _ = layer(x, x, x, key_padding_mask=mask, need_weights=False)
        return torch.autograd.grad(y, inputs, dy)

    return {name: partial(run, m.to(x), [x, *m.parameters()]) for name, m in layers.items()}


def cases() -> list[Case]:
    return [
        Case(
            f"SelfMultiheadAttn forward + backward {time}x{batch}x{WIDTH} bfloat16"
            + (", padded" if padded else ""),
            partial(_prepare, time, batch, padded),
            (5 * time * batch + 12 * WIDTH) * WIDTH * 2,
            wall_calls=wall_calls,
        )
        for time, batch, wall_calls in ((512, 32, 0), (64, 4, 20))
        for padded in (False, True)
    ]
