"""The group batch norm and the bottleneck, at channels-last shapes of ResNet-50."""

from functools import partial

import torch
from torch import Tensor, nn

from apex.contrib.bottleneck import Bottleneck
from apex.contrib.groupbn import BatchNorm2d_NHWC
from benchmarks.case import Case, Contenders

SHAPE = 64, 256, 56, 56
BYTES = 64 * 256 * 56 * 56 * 2


def _random() -> Tensor:
    x = torch.randn(SHAPE, dtype=torch.float16, device="cuda")
    return x.contiguous(memory_format=torch.channels_last).requires_grad_()


def _batch_norm() -> Contenders:
    x, z, dy = _random(), _random(), _random()
    ours = BatchNorm2d_NHWC(SHAPE[1], fuse_relu=True, torch_channels_last=True).cuda()
    plain = nn.BatchNorm2d(SHAPE[1]).cuda()
    return {
        "ours": lambda: torch.autograd.grad(ours(x, z), [x, z, *ours.parameters()], dy),
        "torch": lambda: torch.autograd.grad(
            plain(x).add_(z).relu_(), [x, z, *plain.parameters()], dy
        ),
    }


def _bottleneck() -> Contenders:
    x, dy = _random(), _random()

    def run(block: nn.Module) -> object:
        return torch.autograd.grad(block(x), [x, *block.parameters()], dy)

    blocks = {
        name: Bottleneck(256, 64, 256, use_cudnn=name == "ours") for name in ("ours", "torch")
    }
    return {
        name: partial(run, block.to(x, memory_format=torch.channels_last))
        for name, block in blocks.items()
    }


def cases() -> list[Case]:
    return [
        # The four passes read x. One reads z, two a gradient and one y, and three write.
        Case(
            "groupbn + add + ReLU forward + backward 64x256x56x56 float16", _batch_norm, 11 * BYTES
        ),
        # Only the block's own inputs and outputs count here, so nothing comes near this floor.
        Case("Bottleneck forward + backward 64x256x56x56 float16", _bottleneck, 5 * BYTES),
    ]
