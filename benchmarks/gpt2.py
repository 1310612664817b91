"""A whole training step of GPT-2 124M, under bf16 autocast with fp32 weights."""

import gc
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from apex.contrib.clip_grad import clip_grad_norm_
from apex.contrib.xentropy import SoftmaxCrossEntropyLoss
from apex.fused_dense import FusedDenseGeluDense
from apex.normalization import FusedLayerNorm
from apex.optimizers import FusedAdam
from benchmarks import timing

# The vocabulary is padded to a multiple of 64, as is usual.
VOCABULARY, WIDTH, HEADS, LAYERS, BATCH, LENGTH = 50304, 768, 12, 12, 16, 1024
NAME = f"GPT-2 124M training step, {BATCH}x{LENGTH} tokens"


def _norm(ours: bool) -> nn.Module:
    return FusedLayerNorm(WIDTH) if ours else nn.LayerNorm(WIDTH)


class Block(nn.Module):
    def __init__(self, ours: bool) -> None:
        super().__init__()
        self.first, self.second = _norm(ours), _norm(ours)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = (
            FusedDenseGeluDense(WIDTH, 4 * WIDTH, WIDTH)
            if ours
            else nn.Sequential(
                nn.Linear(WIDTH, 4 * WIDTH), nn.GELU("tanh"), nn.Linear(4 * WIDTH, WIDTH)
            )
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.first(x)).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.second(x))


class Head(nn.Module):
    def __init__(self, ours: bool) -> None:
        super().__init__()
        self.ours, self.norm = ours, _norm(ours)

    def forward(self, x: Tensor, embedding: Tensor, labels: Tensor) -> Tensor:
        logits = functional.linear(self.norm(x), embedding).flatten(0, 1)
        if self.ours:
            return SoftmaxCrossEntropyLoss.apply(logits, labels.flatten(), 0.0, -100).mean()
        return functional.cross_entropy(logits, labels.flatten())


class GPT2(nn.Module):
    def __init__(self, ours: bool) -> None:
        super().__init__()
        self.tokens = nn.Parameter(torch.empty(VOCABULARY, WIDTH))
        self.places = nn.Parameter(torch.empty(LENGTH, WIDTH))
        self.blocks = nn.Sequential(*(Block(ours) for _ in range(LAYERS)))
        self.head = Head(ours)
        # The same weights in both kinds of model, so that their losses can be compared.
        torch.manual_seed(0)
        for name, parameter in self.named_parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.02)
            elif "bias" in name:
                nn.init.zeros_(parameter)

    def forward(self, text: Tensor) -> Tensor:
        x = functional.embedding(text[:, :-1], self.tokens) + self.places
        return self.head(self.blocks(x), self.tokens, text[:, 1:])


def _measure(ours: bool, compiled: bool) -> dict[str, float]:
    with torch.device("cuda"):
        model, text = GPT2(ours), torch.randint(VOCABULARY, (BATCH, LENGTH + 1))
    if compiled:
        torch.compiler.reset()
        # The blocks share one compilation.
        for module in (*model.blocks, model.head):
            module.compile(fullgraph=True)
    params = list(model.parameters())
    options: dict[str, Any] = {"lr": 3e-4, "weight_decay": 0.1}
    optimizer = (
        FusedAdam(params, **options) if ours else torch.optim.AdamW(params, fused=True, **options)
    )
    clip = clip_grad_norm_ if ours else torch.nn.utils.clip_grad_norm_

    def step() -> Tensor:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(text)
        loss.backward()
        clip(params, 1.0)
        optimizer.step()
        return loss

    third_loss = [step().item() for _ in range(3)][-1]
    torch.cuda.reset_peak_memory_stats()
    time = timing.wall_times({"step": step}, calls=4, rounds=5)["step"]
    return {"time": time, "peak_bytes": torch.cuda.max_memory_allocated(), "loss": third_loss}


def measure(with_compiled: bool) -> dict[str, dict[str, float] | str]:
    """Return the microseconds of a step, the peak memory and the third step's loss of each way."""
    results = {}
    for compiled in (False, True)[: 1 + with_compiled]:
        for name in ("ours", "torch"):
            gc.collect()
            figures = timing.if_it_fits(partial(_measure, name == "ours", compiled))
            results[name + ", compiled" * compiled] = figures
    return results
