"""A Llama with our norms, its data, and its plan for tensor and sequence parallelism."""

import torch
from torch import nn
from torch.nn import functional

from apex.normalization import FusedRMSNorm

WORDS, WIDTH, HEAD, LENGTH, BATCH = 24, 16, 4, 6, 4


def rotated(x):
    rates = 100.0 ** -torch.linspace(0, 1, HEAD // 2, dtype=x.dtype, device=x.device)
    angles = torch.arange(LENGTH, dtype=x.dtype, device=x.device)[:, None] * rates
    first, second = x.chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x):
        heads = (layer(x).unflatten(-1, (-1, HEAD)) for layer in (self.q, self.k, self.v))
        q, k, v = (each.transpose(1, 2) for each in heads)
        mixed = functional.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = (nn.Linear(WIDTH, 2 * WIDTH, bias=False) for _ in range(2))
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return self.down(functional.silu(self.gate(x)) * self.up(x))


class Llama(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.attention, self.feed = Attention(), FeedForward()
        self.norms = nn.ModuleList(FusedRMSNorm(WIDTH) for _ in range(3))
        self.head = nn.Linear(WIDTH, WORDS, bias=False)

    def forward(self, tokens):
        x = self.embed(tokens[:, :-1])
        x = x + self.attention(self.norms[0](x))
        x = x + self.feed(self.norms[1](x))
        logits = self.head(self.norms[2](x))
        return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def new_llama(device, dtype):
    """Return the same weights, whatever the default dtype."""
    model, generator = Llama(), torch.Generator().manual_seed(0)
    for param in model.parameters():
        values = torch.randn(param.shape, generator=generator, dtype=torch.float32)
        param.data = values / 4 + (param.dim() == 1)
    return model.to(device, dtype)


def parallelize(model, mesh):
    from torch.distributed.tensor import Replicate, Shard, parallel

    sequence = Shard(1)
    gathering = {"input_layouts": (sequence,), "desired_input_layouts": (Replicate(),)}
    plan = {
        "embed": parallel.RowwiseParallel(input_layouts=Replicate(), output_layouts=sequence),
        "head": parallel.ColwiseParallel(input_layouts=sequence, output_layouts=Replicate()),
    }
    for name in ("attention", "feed"):
        plan[name] = parallel.PrepareModuleInput(**gathering)
    for name in ("attention.q", "attention.k", "attention.v", "feed.gate", "feed.up"):
        plan[name] = parallel.ColwiseParallel()
    for name in ("attention.out", "feed.down"):
        plan[name] = parallel.RowwiseParallel(output_layouts=sequence)
    for index in range(3):
        plan[f"norms.{index}"] = parallel.SequenceParallel()
    parallel.parallelize_module(model, mesh, plan)


def train(model, optimizer, steps, device, part=0, parts=1):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        tokens = torch.randint(WORDS, (BATCH, LENGTH + 1), generator=generator)
        optimizer.zero_grad()
        model(tokens.chunk(parts)[part].to(device)).backward()
        optimizer.step()
