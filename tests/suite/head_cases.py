"""A head and its loss in float64, and random operands for it."""

import torch

from .support import exact, random


def head_loss(
    x,
    weight,
    target,
    bias=None,
    ignore_index=-100,
    reduction="mean",
    label_smoothing=0.0,
    softcap=None,
    z_loss=0.0,
):
    logits = x @ weight.T + (0 if bias is None else bias)
    if softcap:
        logits = softcap * (logits / softcap).tanh()
    lse, counted = logits.exp().sum(-1).log(), target != ignore_index
    hot = (target[..., None] == torch.arange(len(weight))).double()
    wanted = (1 - label_smoothing) * hot + label_smoothing / len(weight)
    losses = (lse - (wanted * logits).sum(-1) + z_loss * lse**2) * counted
    if reduction == "none":
        return losses
    return losses.sum() / (counted.sum() if reduction == "mean" else 1)


def operands(device, dtype=torch.float32, rows=(3, 5), width=6, classes=11, ignored=-100):
    """Return x, weight, target and bias. Every third row but the first is ignored."""
    x, weight, bias = (
        (random(shape, torch.float64, device) * scale).to(dtype).requires_grad_()
        for shape, scale in (((*rows, width), 1), ((classes, width), width**-0.5), (classes, 1))
    )
    target = torch.randint(classes, rows)
    target.view(-1)[1::3] = ignored
    return x, weight, target.to(device), bias


def in_float64(tensors):
    return [
        exact(t).requires_grad_(t.requires_grad) if t.is_floating_point() else t.cpu()
        for t in tensors
    ]


def with_gradients(loss, tensors, upstream=1.0):
    upstream = torch.as_tensor(upstream).to(loss).expand(loss.shape)
    return [loss, *torch.autograd.grad(loss, [t for t in tensors if t.requires_grad], upstream)]


def relative_error(actual, expected):
    return ((exact(actual) - exact(expected)).norm() / exact(expected).norm()).item()


def assert_all_near(actual, expected, tolerance=2e-5):
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected):
        torch.testing.assert_close(exact(ours), exact(theirs), rtol=tolerance, atol=tolerance)
