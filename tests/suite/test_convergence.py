"""A small transformer reaches the loss of plain fp32 PyTorch."""

import functools
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

from apex import amp, optimizers
from apex.contrib import optimizers as older
from apex.normalization import FusedLayerNorm

from .amp_support import backward, fresh_amp  # noqa: F401
from .optimizing import BF16_MOMENTS, LEAN
from .support import KEEPS_FRAMES

pytestmark = pytest.mark.skipif(KEEPS_FRAMES, reason="not run: too slow under a sanitizer")

WORDS, WIDTH, LENGTH, STEPS = 12, 24, 6, 100


class Transformer(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.norms = nn.ModuleList(norm(WIDTH) for _ in range(3))
        self.qkv, self.head = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WORDS)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, words):
        x = self.words(words) + self.places.weight
        q, k, v = self.qkv(self.norms[0](x)).chunk(3, -1)
        x = x + functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.head(self.norms[2](x + self.mlp(self.norms[1](x))))


def loss_of(model, size, generator):
    """A word is to be told from the first of its row, which takes attention. A fifth are noise."""
    words, noise = torch.randint(WORDS, (2, size, LENGTH), generator=generator)
    is_noise = torch.rand(size, LENGTH, generator=generator) < 0.2
    targets = torch.where(is_noise, noise, (5 * words[:, :1] + 1) % WORDS)
    device = model.head.weight.device
    logits = model(words.to(device)).float()
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten().to(device))


def trained_loss(device, make, level=None, norm=FusedLayerNorm, dtype=torch.float32):
    torch.manual_seed(0)
    model, generator = Transformer(norm).to(device, dtype), torch.Generator().manual_seed(1)
    optimizer = make(model.parameters())
    if level:
        amp.initialize(model, optimizer, opt_level=level, max_loss_scale=1024, verbosity=0)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, STEPS)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = loss_of(model, 32, generator)
        backward(loss, optimizer) if level else loss.backward()
        optimizer.step()
        schedule.step()
    return loss_of(model, 512, generator).item()


@functools.cache
def torchs_loss(device):
    loss = trained_loss(device, partial(torch.optim.AdamW, lr=0.01), norm=nn.LayerNorm)
    # Guessing gives 2.48, and the noise leaves 0.92.
    assert loss < 1.0
    return loss


ADAM = partial(optimizers.FusedAdam, lr=0.01, weight_decay=0.01)
MAKERS = {
    "Adam": ADAM,
    "Adam with masters": partial(ADAM, capturable=True, master_weights=True),
    "LAMB": partial(optimizers.FusedLAMB, lr=0.04),
    "mixed LAMB": partial(optimizers.FusedMixedPrecisionLamb, lr=0.04),
    "SGD": partial(optimizers.FusedSGD, lr=0.2, momentum=0.9),
    "LARS": partial(optimizers.FusedLARS, lr=1.0, momentum=0.9, trust_coefficient=0.015),
    "Adagrad": partial(optimizers.FusedAdagrad, lr=0.06),
    "NovoGrad": partial(optimizers.FusedNovoGrad, lr=0.4, betas=(0.9, 0.25)),
    "older Adam": partial(older.FusedAdam, lr=0.01),
    "older LAMB": partial(older.FusedLAMB, lr=0.04),
    "older SGD": partial(older.FusedSGD, lr=0.2, momentum=0.9),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=list(MAKERS))
def test_each_optimizer(device, make):
    assert trained_loss(device, make) < 1.03 * torchs_loss(device)


@pytest.mark.parametrize(
    "options",
    [LEAN, {**BF16_MOMENTS, "store_param_remainders": True}],
    ids=["rounding", "remainders"],
)
def test_the_lean_adam_on_a_bf16_model(device, options):
    loss = trained_loss(device, partial(ADAM, **options), dtype=torch.bfloat16)
    assert loss == pytest.approx(torchs_loss(device), rel=0.01)


@pytest.mark.parametrize("level", ["O0", "O1", "O2", "O3", "O4", "O5"])
def test_each_level_of_amp(device, level):
    expected = torchs_loss(device)
    assert trained_loss(device, ADAM, level) == pytest.approx(expected, rel=0.01)
