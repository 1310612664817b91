"""The head and its loss on DTensors."""

from functools import partial

import pytest
import torch
from torch.distributed.tensor import Partial, Shard

from apex.functional import linear_cross_entropy

from .head_cases import head_loss
from .layer_cases import Case
from .layer_checks_sharded import compare, mesh_of, spread
from .support import random

TARGET = torch.arange(15).view(3, 5) % 7


def _call(function, reduction, x, weight, bias, target):
    return function(x, weight, target, bias, ignore_index=2, reduction=reduction, z_loss=0.1)


def check_placements(device, rank, size):
    for reduction, placement, rest in (
        ("mean", Shard(0), "sharded"),
        ("mean", Partial(), "replicated"),
        ("sum", Shard(1), "plain"),
        ("none", Shard(1), "replicated"),
        ("none", Shard(2), "sharded"),
    ):
        functions = [partial(_call, f, reduction) for f in (linear_cross_entropy, head_loss)]
        case = Case(*functions, [(3, 5, 6), (7, 6), (7,)], (TARGET,))
        compare(case, device, mesh_of(device, size), [placement], rest)


def check_a_sharded_weight_beside_a_plain_input(device, rank, size):
    weight = spread(random((7, 6), device=device), mesh_of(device, size), Shard(0))
    with pytest.raises(RuntimeError, match="weight is a DTensor"):
        linear_cross_entropy(random((3, 5, 6), device=device), weight, TARGET.to(device))
