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


def sgd(g, p, buffer, decay, momentum, dampening, lr, nesterov, first_run, decay_after, scale):
    """Return the new p and buffer."""
    d, p, buffer = exact(g) * scale, exact(p), exact(buffer)
    if not decay_after:
        d = d + decay * p
    if momentum:
        buffer = d if first_run else momentum * buffer + (1 - dampening) * d
        d = d + momentum * buffer if nesterov else buffer
    return p - lr * (d + decay * p if decay_after else d), buffer


def lars(
    g, p, buffer, lr, trust, eps, decay, momentum, nesterov, is_skipped, dampening, decay_after
):
    """Return the new p and buffer."""
    g, p, buffer = map(exact, (g, p, buffer))
    if not is_skipped and g.norm() > 0 and p.norm() > 0:
        lr = lr * trust * p.norm() / (g.norm() + decay * p.norm() + eps)
    g, late = (g, decay * p) if decay_after else (g + decay * p, 0)
    buffer = momentum * buffer - (1 - dampening) * lr * g
    return p + (momentum * buffer - lr * g if nesterov else buffer) - lr * late, buffer


def adagrad(g, p, h, lr, eps, mode, decay):
    """Return the new p and sum."""
    g, p, h = map(exact, (g, p, h))
    g = g if mode else g + decay * p
    h = h + g**2
    return p - lr * (g / (h.sqrt() + eps) + mode * decay * p), h


def novograd(g, p, m, n, lr, b1, b2, eps, step, corrects, decay, averages, mode, norm_type):
    """Return the new p, m and norm."""
    g, p, m, n = map(exact, (g, p, m, n))
    if norm_type == 2:
        n = (b2 * n**2 + (1 - b2) * g.square().sum()).sqrt()
    else:
        n = b2 * n + (1 - b2) * (g.abs().max() if g.numel() else 0)
    c1, c2 = (1 - b1**step, 1 - b2**step) if corrects else (1, 1)
    b3, denominator = 1 - b1 if averages else 1, n / c2**0.5 + eps
    if mode == 0:
        m = b1 * m + b3 * (g / denominator + decay * p)
        return p - lr * m / c1, m, n
    m = b1 * m + b3 * g
    return p - lr * (m / c1 / denominator + decay * p), m, n


def lamb_update(g, p, m, v, b1, b2, eps, step, corrects, decay, averages, mode, norm, limit):
    """Return the update, and the new m and v."""
    g, p, m, v = map(exact, (g, p, m, v))
    g = g / (norm / limit) if norm > limit > 0 else g
    g = g if mode else g + decay * p
    m = b1 * m + (1 - b1 if averages else 1) * g
    v = b2 * v + (1 - b2) * g**2
    c1, c2 = (1 - b1**step, 1 - b2**step) if corrects else (1, 1)
    return m / c1 / ((v / c2).sqrt() + eps) + mode * decay * p, m, v


def lamb_step(p, update, lr, adapts):
    """Return the new p."""
    p, update = exact(p), exact(update)
    ratio = p.norm() / update.norm() if adapts and p.norm() > 0 and update.norm() > 0 else 1
    return p - lr * ratio * update
