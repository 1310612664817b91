from types import SimpleNamespace

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import fmhalib
from apex.contrib.fmha import FMHAFun
from apex.contrib.fmha.fmha import FMHA

from .support import exact, random

H, D = 2, 8


def packed(lengths, device, spare=0, dtype=torch.float64):
    offsets = torch.tensor([0, *lengths]).cumsum(0).to(device, torch.int32)
    qkv = random((sum(lengths) + spare, 3, H, D), dtype, device)
    qkv[sum(lengths) :] = torch.nan
    return qkv.requires_grad_(), offsets, random((len(qkv), H, D), dtype, device)


def reference(qkv, lengths, dy, factors=None):
    """Return the context and the gradient, computed one sequence at a time."""
    qkv, parts = exact(qkv).requires_grad_(), []
    for index, rows in enumerate(qkv[: sum(lengths)].split(lengths)):
        q, k, v = rows.unbind(1)
        weights = (torch.einsum("ihd,jhd->hij", q, k) / D**0.5).softmax(-1)
        if factors is not None:
            weights = weights * factors[index, :, : len(rows), : len(rows)]
        parts.append(torch.einsum("hij,jhd->ihd", weights, v))
    y = torch.cat([*parts, qkv.new_zeros(len(qkv) - sum(lengths), H, D)])
    return [y.detach(), *torch.autograd.grad(y, qkv, exact(dy))]


@settings(max_examples=15)
@given(st.lists(st.integers(0, 6), min_size=1, max_size=5), st.integers(0, 3), st.integers(0, 2))
@example([3, 0, 5, 1], 2, 0)
@example([0], 2, 0)
def test_any_lengths(device, lengths, spare, slack):
    qkv, offsets, dy = packed(lengths, device, spare)
    expected, max_s = reference(qkv, lengths, dy), max(lengths) + slack
    y = FMHAFun.apply(qkv, offsets, 0.3, max_s, False, True)
    torch.testing.assert_close([exact(y), exact(*torch.autograd.grad(y, qkv, dy))], expected)
    for p in (0.0, 0.3):
        y, record = fmhalib.fwd(qkv, offsets, p, max_s, False, False, True, None)
        grad, _ = fmhalib.bwd(dy, qkv, record, offsets, p, max_s, True)
        torch.testing.assert_close([exact(y), exact(grad)], expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float16, 4e-3)])
def test_both_passes_drop_the_same_weights(device, dtype, tolerance):
    lengths = [9, 4, 12]
    qkv, offsets, dy = packed(lengths, device, 1, dtype)

    def forward():
        generator = torch.Generator(device).manual_seed(3)
        return fmhalib.fwd(qkv, offsets, 0.25, 12, True, True, False, generator)

    y, record = forward()
    assert record.shape == (3, H, 128, 128) and record.dtype == y.dtype == dtype
    assert not y.requires_grad and torch.equal(y, forward()[0])
    assert 0.68 < exact(record)[:, :, :12, :12].mean() < 0.82
    with torch.no_grad():
        grad, _, _ = fmhalib.bwd_nl(dy, qkv, record, offsets, 0.25, 12, False)
    expected = reference(qkv, lengths, dy, exact(record) / 0.75)
    torch.testing.assert_close([exact(y), exact(grad)], expected, atol=tolerance, rtol=tolerance)


def test_module(device):
    config = SimpleNamespace(
        attention_probs_dropout_prob=0.5, num_attention_heads=H, hidden_size=16
    )
    qkv, offsets, dy = packed([4, 2], device, dtype=torch.float32)
    layer = FMHA(config)
    y = layer(qkv.flatten(1), offsets, 4, is_training=False)
    expected = reference(qkv, [4, 2], dy)[0].flatten(1)
    torch.testing.assert_close(exact(y), expected, atol=1e-5, rtol=1e-5)
    assert not torch.allclose(layer(qkv.flatten(1), offsets, 4), y)
    config.hidden_size = 15
    with pytest.raises(AssertionError, match="multiple of num_attention_heads"):
        FMHA(config)


def test_bad_input():
    # On the CPU only: on a GPU, wrong offsets are a device-side assertion.
    qkv, offsets, dy = packed([4, 2], "cpu")
    for wrong in ([0, 5, 6], [0, 4, 7], [0, 4, 3], [1, 4, 6]):
        with pytest.raises(RuntimeError, match="must rise from 0"):
            FMHAFun.apply(qkv, torch.tensor(wrong), 0.0, 4, True, False)
    with pytest.raises(RuntimeError, match="must be int32"):
        FMHAFun.apply(qkv, offsets.float(), 0.0, 4, True, False)
    with pytest.raises(RuntimeError, match="tokens, 3, heads"):
        FMHAFun.apply(qkv.transpose(1, 2), offsets, 0.0, 4, True, False)
    with pytest.raises(ValueError, match="between 0 and 1"):
        FMHAFun.apply(qkv, offsets, 1.5, 4, True, False)
    with pytest.raises(RuntimeError, match="the S that fwd returned"):
        fmhalib.bwd(dy, qkv, dy, offsets, 0.0, 4, False)
