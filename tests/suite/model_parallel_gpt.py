"""A small GPT with tied embeddings, twice: in plain PyTorch, and on apex.transformer."""

import torch
from torch import nn
from torch.nn import functional as F

from apex.transformer import parallel_state, tensor_parallel
from apex.transformer.layers import FusedLayerNorm

from .model_parallel_support import part_for

WORDS, LENGTH, HIDDEN, HEAD, LAYERS = 12, 4, 8, 2, 8
_LINEAR = {"qkv": (3, 1), "out": (1, 1), "up": (2, 1), "down": (1, 2)}


def random_weights():
    shapes = {"words.weight": (WORDS, HIDDEN), "positions": (LENGTH, 1, HIDDEN)}
    for i in range(LAYERS):
        for name, (rows, columns) in _LINEAR.items():
            shapes[f"blocks.{i}.{name}.weight"] = rows * HIDDEN, columns * HIDDEN
            shapes[f"blocks.{i}.{name}.bias"] = (rows * HIDDEN,)
        for name in ("norm1.weight", "norm1.bias", "norm2.weight", "norm2.bias"):
            shapes[f"blocks.{i}.{name}"] = (HIDDEN,)
    return {name: (torch.randn(shape) / 3).requires_grad_() for name, shape in shapes.items()}


def attend(qkv):
    q, k, v = qkv.unflatten(-1, (-1, 3, HEAD)).permute(3, 1, 2, 0, 4)
    future = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=qkv.device).triu(1)
    weights = (q @ k.mT).masked_fill(future, -torch.inf).softmax(-1)
    return (weights @ v).permute(2, 0, 1, 3).flatten(2)


def reference_losses(weights, tokens, labels):
    """Return the loss of each row."""

    def of(i, name):
        return weights[f"blocks.{i}.{name}.weight"], weights[f"blocks.{i}.{name}.bias"]

    x = weights["words.weight"][tokens.t()] + weights["positions"]
    for i in range(LAYERS):
        y = F.linear(F.layer_norm(x, (HIDDEN,), *of(i, "norm1")), *of(i, "qkv"))
        x = x + F.linear(attend(y), *of(i, "out"))
        y = F.linear(F.layer_norm(x, (HIDDEN,), *of(i, "norm2")), *of(i, "up"))
        x = x + F.linear(F.gelu(y), *of(i, "down"))
    logits = x @ weights["words.weight"].t()
    return F.cross_entropy(logits.permute(1, 2, 0), labels, reduction="none").mean(1)


class Block(nn.Module):
    def __init__(self, sequence):
        super().__init__()
        shared = {"params_dtype": torch.float64, "sequence_parallel_enabled": sequence}
        column = {"gather_output": False, "no_async_tensor_model_parallel_allreduce": sequence}
        row = {"input_is_parallel": True}
        self.norm1 = FusedLayerNorm(HIDDEN, sequence_parallel_enabled=sequence)
        self.norm2 = FusedLayerNorm(HIDDEN, sequence_parallel_enabled=sequence)
        self.qkv = tensor_parallel.ColumnParallelLinear(HIDDEN, 3 * HIDDEN, **column, **shared)
        self.out = tensor_parallel.RowParallelLinear(HIDDEN, HIDDEN, **row, **shared)
        self.up = tensor_parallel.ColumnParallelLinear(
            HIDDEN, 2 * HIDDEN, skip_bias_add=True, **column, **shared
        )
        self.down = tensor_parallel.RowParallelLinear(2 * HIDDEN, HIDDEN, **row, **shared)

    def forward(self, x):
        x = x + self.out(attend(self.qkv(self.norm1(x))[0]))[0]
        y, bias = self.up(self.norm2(x))
        return x + self.down(F.gelu(y + bias))[0]


class GPT(nn.Module):
    """The current stage's layers, under the names that they have in `weights`."""

    def __init__(self, weights, sequence, pre_process, post_process):
        super().__init__()
        self.sequence, self.pre_process, self.post_process = sequence, pre_process, post_process
        ranks = parallel_state.get_pipeline_model_parallel_world_size()
        chunks = parallel_state.get_virtual_pipeline_model_parallel_world_size() or 1
        chunk = parallel_state.get_virtual_pipeline_model_parallel_rank() or 0
        count = LAYERS // (ranks * chunks)
        first = (chunk * ranks + parallel_state.get_pipeline_model_parallel_rank()) * count
        self.blocks = nn.ModuleDict({str(first + i): Block(sequence) for i in range(count)})
        if pre_process or post_process:
            self.words = tensor_parallel.VocabParallelEmbedding(
                WORDS, HIDDEN, params_dtype=torch.float64
            )
        if pre_process:
            self.positions = nn.Parameter(torch.empty(LENGTH, 1, HIDDEN))
        with torch.no_grad():
            for name, parameter in self.named_parameters():
                parameter.copy_(part_for(parameter, weights[name]))

    def set_input_tensor(self, tensors):
        (self.input,) = tensors

    def forward(self, tokens, labels, recompute):
        x = self.input
        assert (x is None) == self.pre_process
        if self.pre_process:
            x = self.words(tokens.t()) + self.positions
            if self.sequence:
                x = tensor_parallel.scatter_to_sequence_parallel_region(x)
        for block in self.blocks.values():
            x = tensor_parallel.checkpoint(block, False, x) if recompute else block(x)
        if not self.post_process:
            return x
        logits = tensor_parallel.layers.linear_with_grad_accumulation_and_async_allreduce(
            input=x,
            weight=self.words.weight,
            bias=None,
            gradient_accumulation_fusion=False,
            async_grad_allreduce=not self.sequence,
            sequence_parallel_enabled=self.sequence,
        )
        return tensor_parallel.vocab_parallel_cross_entropy(logits, labels.t())


def forward_step(batch, model, recompute=False):
    return model(*batch, recompute), lambda losses: (losses.mean(), losses.detach().mean())
