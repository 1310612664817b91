"""The formulas in float64, written without any of apex's code."""

import torch

from .support import exact


def norm(x, dims, weight, bias, eps, rms):
    axes = tuple(range(-dims, 0))
    centred = x if rms else x - x.mean(axes, keepdim=True)
    y = centred / torch.sqrt((centred * centred).mean(axes, keepdim=True) + eps)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def norm_with_gradients(x, dims, weight, bias, eps, rms, dy):
    """Return the output, and the gradients of those of x, weight and bias that are given."""
    x, weight, bias = (t if t is None else exact(t).requires_grad_() for t in (x, weight, bias))
    y = norm(x, dims, weight, bias, eps, rms)
    given = [t for t in (x, weight, bias) if t is not None]
    return y.detach(), torch.autograd.grad(y, given, exact(dy))


def adam(g, p, m, v, lr, beta1, beta2, eps, step, mode, bias_correction, weight_decay):
    """Return the new p, m and v."""
    g, p, m, v = map(exact, (g, p, m, v))
    if mode == 0:
        g = g + weight_decay * p
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g**2
    c1, c2 = (1 - beta1**step, 1 - beta2**step) if bias_correction else (1, 1)
    update = (m / c1) / ((v / c2).sqrt() + eps)
    if mode == 1:
        update = update + weight_decay * p
    return p - lr * update, m, v
