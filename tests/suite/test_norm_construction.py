"""The norms take the arguments of nn.LayerNorm and nn.RMSNorm."""

import pytest
import torch
from torch import nn

from apex import normalization
from apex.contrib.layer_norm import FastLayerNorm
from apex.transformer import layers

from . import reference
from .support import assert_close, exact, random

MARKING = [layers.FusedLayerNorm, layers.MixedFusedLayerNorm, layers.FastLayerNorm]
LAYER = [normalization.FusedLayerNorm, normalization.MixedFusedLayerNorm, FastLayerNorm, *MARKING]
RMS = [normalization.FusedRMSNorm, normalization.MixedFusedRMSNorm]


@pytest.mark.parametrize("norm", LAYER)
def test_without_a_bias(device, norm):
    module = norm(8, bias=False, device=device)
    assert module.bias is None
    module.load_state_dict({"weight": random(8)})
    x, dy = random((3, 8), device=device).requires_grad_(), random((3, 8), device=device)
    expected, gradients = reference.norm_with_gradients(x, 1, module.weight, None, 1e-5, False, dy)
    y = module(x)
    assert_close(y, expected)
    for pair in zip(torch.autograd.grad(y, (x, module.weight), dy), gradients):
        assert_close(*pair)


@pytest.mark.parametrize("norm", LAYER + RMS)
def test_built_on_meta(device, norm):
    module = norm(8, device="meta", dtype=torch.float64)
    assert {(p.device.type, p.dtype) for p in module.parameters()} == {("meta", torch.float64)}
    assert module(torch.empty(3, 8, device="meta", dtype=torch.float64)).shape == (3, 8)
    for parameter in module.to_empty(device=device).parameters():
        nn.init.constant_(parameter, torch.nan)
    module.reset_parameters()
    x = random((3, 8), torch.float64, device)
    expected = reference.norm(exact(x), 1, None, None, 1e-5, norm in RMS)
    assert_close(module(x), expected, torch.float64)


@pytest.mark.parametrize("norm", MARKING)
def test_the_mark_outlasts_a_move_from_meta(device, norm):
    module = norm(8, device="meta", sequence_parallel_enabled=True).to_empty(device=device)
    assert [p.sequence_parallel_enabled for p in module.parameters()] == [True, True]
