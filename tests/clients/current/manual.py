"""Runs the manual's examples, and compares the weights that they reach."""

import re
from pathlib import Path

import torch
from torch import nn

PAGE = Path(__file__).parents[3] / "docs" / "using" / "clients.md"


def run_example(title, names):
    """Run the block that starts with `# Part of <title>`. Return `names`, with what it defined."""
    blocks = re.findall(r"(?s)```python\n(.*?)```", PAGE.read_text())
    (block,) = (block for block in blocks if block.startswith(f"# Part of {title}\n"))
    exec(compile(block, f"<{title}>", "exec"), names)
    return names


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        # Two ranks get unequal shards of 23 rows.
        self.norm, self.up, self.down = norm(16, eps=1e-5), nn.Linear(16, 23), nn.Linear(23, 16)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Model(nn.Module):
    def __init__(self, norm=nn.RMSNorm):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.head = nn.Sequential(Block(norm), Block(norm)), nn.Linear(16, 16)

    def forward(self, x):
        return self.head(self.layers(x))


def batch(step, rank=0, device="cpu"):
    x = torch.randn(8, 16, generator=torch.Generator().manual_seed(10 * step + rank)).to(device)
    return x, 10 * x.flip(1)


def weights(model):
    whole = (p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters())
    return torch.cat([p.detach().flatten().cpu() for p in whole])


def assert_follows_and_resumes(start, adamw, unbroken, resumed):
    """Take the weights at the start, and after each run's six steps at a rate of 1e-3."""
    assert (adamw - start).abs().max() > 3e-3
    # A weight decay of 0.01 moves a norm's weight by 6e-5.
    torch.testing.assert_close(unbroken, adamw, rtol=0, atol=5e-6)
    assert torch.equal(resumed, unbroken)
