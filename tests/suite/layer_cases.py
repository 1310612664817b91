"""A call of each layer beside its formula in float64, for the tests of what wraps a tensor."""

import math
from typing import Any, NamedTuple

import torch
from torch.nn import functional

import fused_bias_swiglu
import fused_rotary_positional_embedding
import scaled_upper_triang_masked_softmax_cuda
import xentropy_cuda
from apex import functional as fused
from apex import fused_dense, mlp, normalization
from apex.contrib.focal_loss.focal_loss import FocalLoss, focal_loss
from apex.contrib.group_norm import GroupNorm
from apex.contrib.index_mul_2d import index_mul_2d
from apex.contrib.layer_norm.layer_norm import FastLayerNorm, FastLayerNormFN
from apex.contrib.transducer import TransducerJoint, TransducerLoss
from apex.contrib.xentropy import SoftmaxCrossEntropyLoss
from apex.normalization import fused_layer_norm as norms
from apex.transformer import functional as rope
from apex.transformer.enums import AttnMaskType
from apex.transformer.functional import fused_softmax

from . import reference
from .support import random


class Case(NamedTuple):
    ours: Any
    formula: Any
    # The shape of each floating argument, and then the other arguments.
    shapes: list
    others: tuple = ()
    # The axes of the first argument along which a shard needs no other.
    rows: tuple = (0, 1)
    has_autograd: bool = True

    def arguments(self, device):
        floating = [random(shape, device=device) for shape in self.shapes]
        return [*floating, *(each.to(device) for each in self.others)]


def wide(tensor):
    return tensor.detach().to("cpu", torch.float64 if tensor.is_floating_point() else None)


def assert_matches(actual, expected):
    if isinstance(expected, torch.Tensor):
        assert actual.dtype == torch.float32
        torch.testing.assert_close(wide(actual), expected.detach(), rtol=2e-4, atol=2e-4)
    else:
        assert len(actual) == len(expected)
        for pair in zip(actual, expected):
            assert_matches(*pair)


def with_parameters(module):
    """Return `forward` with the parameters as arguments. An old CommDebugMode fails in hooks."""
    names = [name for name, _ in module.named_parameters()]
    for name in names:
        delattr(module, name)

    def call(x, *parameters):
        vars(module).update(zip(names, parameters))
        return module.forward(x)

    return call


def layer_norm(x, weight=None, bias=None):
    return reference.norm(x, 1, weight, bias, 1e-5, False)


def rms_norm(x, weight=None):
    return reference.norm(x, 1, weight, None, 1e-5, True)


def softmax(x, mask=None, causal=False):
    weights = (0.7 * x).exp()
    if mask is not None:
        weights = weights * ~mask
    if causal:
        weights = weights.tril(x.shape[-1] - x.shape[-2])
    return weights / weights.sum(-1, True)


def causal_softmax(x, mask=None):
    return softmax(x, mask, True)


def unfused_softmax(x, mask):
    def hide(scores, hidden):
        return scores.masked_fill(hidden, -math.inf)

    settings = AttnMaskType.causal, False, hide, True, 0.7
    return fused_softmax.FusedScaleMaskSoftmax(False, False, *settings).forward(x, mask)


def turned(x, angles, positions=None):
    angles = angles[: len(x)] if positions is None else angles[positions]
    half = angles.shape[-1] // 2
    a, b, kept = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    partner = torch.cat([-b, a], -1)
    return torch.cat([torch.cat([a, b], -1) * angles.cos() + partner * angles.sin(), kept], -1)


def swiglu(x, bias):
    a, b = (x + bias).chunk(2, -1)
    return a * b / (1 + (-a).exp())


def rope_qk(q, k, angles):
    angles = angles[:, None, None]
    by_position = (turned(x.permute(2, 0, 1, 3), angles).permute(1, 2, 0, 3) for x in (q, k))
    return mixed(*by_position)


def mixed(first, second):
    """One result that depends on two. The second may have a single head."""
    return first * second


def cross_entropy(x, labels):
    logs = x - x.exp().sum(1, True).log()
    hot = labels[:, None] == torch.arange(x.shape[1])
    return -((0.9 * hot.double() + 0.1 / x.shape[1]) * logs).sum(1) * (labels != 0)


def focal(x, targets):
    p, hot = x[..., :5].sigmoid(), (targets[..., None] == torch.arange(5)).double()
    soft = 0.9 * hot + 0.05
    focus = 0.25 * hot * (1 - p) ** 1.5 + 0.75 * (1 - hot) * p**1.5
    losses = -focus * (soft * p.log() + (1 - soft) * (1 - p).log())
    return (losses * (targets != -2)[..., None]).sum() / 3


def group_norm(x, weight, bias):
    normal = layer_norm(x.reshape(len(x), 2, -1)).reshape(x.shape)
    z = normal * weight[:, None, None] + bias[:, None, None]
    return z * z.sigmoid()


def joint_parts(f, g):
    return [(f[b, :t, None] + g[b, :u]).relu() for b, (t, u) in enumerate(LATTICES)]


def padded_joint(f, g, *_):
    sizes = [(0, 0, 0, g.shape[1] - u, 0, f.shape[1] - t) for t, u in LATTICES]
    return torch.stack([functional.pad(*pair) for pair in zip(joint_parts(f, g), sizes)])


def transducer_loss(x, labels, *_):
    p = x.softmax(-1)

    def reach(b, t, u):
        if t < 0 or u < 0 or t == u == 0:
            return float(t == u == 0)
        by_blank = reach(b, t - 1, u) * p[b, t - 1, u, 0]
        return by_blank + reach(b, t, u - 1) * p[b, t, u - 1, int(LABELS[b, u - 1])]

    ends = [reach(b, t - 1, u - 1) * p[b, t - 1, u - 1, 0] for b, (t, u) in enumerate(LATTICES)]
    return -torch.stack(ends).log()


def dense_gelu_dense(x, w1, b1, w2, b2):
    return functional.gelu(x @ w1.T + b1, approximate="tanh") @ w2.T + b2


# On four ranks an axis of 5 or 3 leaves one shard empty, and on two it is uneven.
X, SCORES, HEADS = (3, 5, 6), (2, 3, 5, 5), (5, 3, 2, 6)
MASK = (torch.arange(50).view(2, 1, 5, 5) % 3 == 0) & (torch.arange(5) > 0)
ANGLES = torch.arange(28.0).view(7, 1, 1, 4).sin()
OFFSETS, POSITIONS = torch.tensor([0, 1, 5], dtype=torch.int32), [0, 0, 1, 2, 3]
TARGETS = torch.arange(15).view(3, 5) % 7 - 2
CLASSES = torch.tensor([3, 0, 5, 1, 1])
LATTICES, LABELS = [(3, 2), (1, 3), (2, 1)], torch.tensor([[1, 2], [3, 3], [2, 1]])
FRAMES, STEPS = torch.tensor(LATTICES).T.contiguous()
FOCAL = 3.0, 5, 0.25, 1.5, 0.1
ONE, TWO = [X, (6,)], [X, (6,), (6,)]
JOINT = [(3, 3, 5), (3, 3, 5)]


def norm_case(function, formula, shapes):
    return Case(lambda *tensors: function(*tensors, (6,), 1e-5), formula, shapes)


CASES = {
    "FusedLayerNorm": Case(with_parameters(normalization.FusedLayerNorm(6)), layer_norm, TWO),
    "FusedRMSNorm": Case(with_parameters(normalization.FusedRMSNorm(6)), rms_norm, ONE),
    "FastLayerNorm": Case(with_parameters(FastLayerNorm(6, bias=False)), layer_norm, ONE),
    "layer_norm_affine": norm_case(norms.fused_layer_norm_affine, layer_norm, TWO),
    "rms_norm": norm_case(norms.fused_rms_norm, rms_norm, [X]),
    "LayerNormFunction": norm_case(norms.FusedLayerNormAffineFunction.apply, layer_norm, TWO),
    "RMSNormFunction": norm_case(norms.FusedRMSNormAffineMixedDtypesFunction.apply, rms_norm, ONE),
    "FastLayerNormFN": Case(lambda *t: FastLayerNormFN.apply(*t, 1e-5), layer_norm, TWO),
    "softmax": Case(lambda x: fused_softmax.scaled_masked_softmax(x, None, 0.7), softmax, [X]),
    "masked_softmax": Case(
        lambda x, mask: fused_softmax.scaled_masked_softmax(x, mask, 0.7),
        *(softmax, [SCORES], (MASK,), (0, 1, 2)),
    ),
    "causal_softmax": Case(
        lambda x: fused_softmax.scaled_upper_triang_masked_softmax(x, None, 0.7),
        *(causal_softmax, [SCORES[1:]]),
    ),
    "causal_masked_softmax": Case(
        lambda x, mask: fused_softmax.scaled_upper_triang_masked_softmax(x, mask, 0.7),
        *(causal_softmax, [SCORES], (MASK,), (0, 1, 2)),
    ),
    "unfused_softmax": Case(
        unfused_softmax, causal_softmax, [(2, 3, 3, 5)], (MASK[:, :, :3],), (0, 1, 2)
    ),
    "softmax_pass": Case(
        lambda x: scaled_upper_triang_masked_softmax_cuda.forward(x, 0.7),
        *(causal_softmax, [SCORES[1:]]),
        has_autograd=False,
    ),
    "rope": Case(
        lambda x, angles: rope.fused_apply_rotary_pos_emb(x, angles, True),
        *(turned, [HEADS], (ANGLES,), (0, 1, 2)),
    ),
    "rope_learned": Case(
        rope.fused_apply_rotary_pos_emb, turned, [HEADS, (5, 1, 1, 4)], rows=(0, 1, 2)
    ),
    "rope_cached": Case(
        lambda x, angles: rope.fused_apply_rotary_pos_emb_cached(x, angles.cos(), angles.sin()),
        *(turned, [HEADS], (ANGLES,), (0, 1, 2)),
    ),
    "rope_packed": Case(
        rope.fused_apply_rotary_pos_emb_thd,
        lambda x, _, angles: turned(x[:, None], angles, POSITIONS)[:, 0],
        *([(5, 3, 6)], (OFFSETS, ANGLES)),
    ),
    "rope_pass": Case(
        lambda dy, angles: fused_rotary_positional_embedding.backward(dy, angles, False),
        lambda dy, angles: torch.func.vjp(lambda x: turned(x, angles), dy)[1](dy)[0],
        *([HEADS], (ANGLES,), (0, 1, 2), False),
    ),
    "swiglu": Case(fused_bias_swiglu.forward, swiglu, ONE, has_autograd=False),
    "swiglu_backward": Case(
        lambda x, bias, dy: fused_bias_swiglu.backward(dy, x, bias),
        lambda x, bias, dy: torch.func.vjp(swiglu, x, bias)[1](dy)[0],
        [*ONE, (3, 5, 3)],
        has_autograd=False,
    ),
    "add_layer_norm": Case(
        lambda *tensors: mixed(*fused.fused_add_layer_norm(*tensors, weight_offset=1)),
        lambda x, residual, w, b: mixed(layer_norm(x + residual, w + 1, b), x + residual),
        [X, *TWO],
    ),
    "gated": Case(fused.swiglu, lambda a, b: a * a.sigmoid() * b, [X, X]),
    "rope_qk": Case(
        lambda q, k, t: mixed(*fused.rope(q, k, t.cos(), t.sin())),
        *(rope_qk, [(3, 2, 5, 6), (3, 1, 5, 6)], (ANGLES[:5, 0, 0],), (0, 1, 2)),
    ),
    "cross_entropy": Case(
        lambda x, labels: SoftmaxCrossEntropyLoss.apply(x, labels, 0.1),
        *(cross_entropy, [(5, 6)], (CLASSES,), (0,)),
    ),
    "cross_entropy_pass": Case(
        lambda x, labels: xentropy_cuda.forward(x, labels, 0.1, True)[0],
        *(cross_entropy, [(5, 6)], (CLASSES.clamp_min(1),), (0,), False),
    ),
    "focal_loss": Case(lambda *t: focal_loss(*t, *FOCAL), focal, [X], (TARGETS,)),
    "FocalLoss": Case(lambda *t: FocalLoss.apply(*t, *FOCAL), focal, [X], (TARGETS,)),
    "index_mul_2d": Case(
        lambda b, table, index: index_mul_2d(table, b, index),
        lambda b, table, index: table[index] * b,
        *([(5, 3), (6, 3)], (CLASSES,)),
    ),
    "GroupNorm": Case(
        with_parameters(GroupNorm(2, 4, act="silu")),
        *(group_norm, [(3, 4, 2, 3), (4,), (4,)], (), (0,)),
    ),
    "joint": Case(TransducerJoint(relu=True).forward, padded_joint, JOINT, (FRAMES, STEPS), (0, 2)),
    "joint_packed": Case(
        lambda *tensors: TransducerJoint(True, True).forward(*tensors, 11),
        lambda f, g, *_: torch.cat([part.flatten(0, 1) for part in joint_parts(f, g)]),
        *(JOINT, (FRAMES, STEPS, (FRAMES * STEPS).cumsum(0)), (2,)),
    ),
    "transducer_loss": Case(
        lambda *tensors: TransducerLoss().forward(*tensors, 0),
        *(transducer_loss, [(3, 3, 3, 4)], (LABELS, FRAMES, STEPS - 1), (0,)),
    ),
}
# These are PyTorch's matrix products, and take what `functional.linear` takes.
DENSE_CASES = {
    "MlpFunction": Case(
        lambda *tensors: mlp.MlpFunction.apply(1, 2, *tensors),
        *(lambda x, w, b: (x @ w.T + b).sigmoid(), [(4, 5, 6), (4, 6), (4,)]),
    ),
    "GeluDenseFunc": Case(
        fused_dense.FusedDenseGeluDenseFunc.apply,
        *(dense_gelu_dense, [(4, 5, 6), (4, 6), (4,), (4, 4), (4,)]),
    ),
}
ALL_CASES = {**CASES, **DENSE_CASES}


def expected_of(case, arguments):
    """Return the formula's result, a random gradient for it, and the floating arguments'."""
    count = len(case.shapes)
    inputs = [wide(each).requires_grad_() for each in arguments[:count]]
    y = case.formula(*inputs, *map(wide, arguments[count:]))
    dy = random(y.shape, device=arguments[0].device)
    return y, dy, torch.autograd.grad(y, inputs, wide(dy))
