"""The layers under torch.func, forward-mode differentiation and torch.export."""

from functools import partial

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

from apex._ops import ops
from apex.normalization import fused_layer_norm as norms

from .layer_cases import ALL_CASES, CASES, assert_matches, expected_of, layer_norm, wide
from .old_torch import require_torch
from .support import random

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script")
# PyTorch warns so when it falls back on a call for each sample.
without_fallback = pytest.mark.filterwarnings("error:.*performance drop")
each_case = pytest.mark.parametrize("name", ALL_CASES)
with_formula = pytest.mark.parametrize("name", [n for n in ALL_CASES if n != "transducer_loss"])


def compare(name, device, transform):
    """`transform(function, inputs, draw)` must give the same for the layer and its formula."""
    case = ALL_CASES[name]
    arguments, count = case.arguments(device), len(case.shapes)
    results = []
    for function, convert in ((case.ours, lambda t: t), (case.formula, wide)):
        torch.manual_seed(1)
        given = [convert(each) for each in arguments]

        def bound(*inputs, function=function, given=given):
            return function(*inputs, *given[count:])

        def draw(*shape, convert=convert):
            return convert(random(shape, device=device))

        results.append(transform(bound, given[:count], draw))
    assert_matches(*results)


def gradient_of(function, inputs):
    return func.grad(lambda *given: function(*given).sin().sum(), tuple(range(len(inputs))))


@without_fallback
@each_case
def test_grad_and_per_sample_gradients(device, name):
    def transform(function, inputs, draw):
        gradient, dims = gradient_of(function, inputs), (0, *[None] * len(inputs[1:]))
        samples = draw(2, *inputs[0].shape)
        return gradient(*inputs), func.vmap(gradient, dims)(samples, *inputs[1:])

    compare(name, device, transform)


@without_fallback
@each_case
def test_vmap_of_each_argument_and_autograd_through_it(device, name):
    def transform(function, inputs, draw):
        results = []
        for at, each in enumerate(inputs):
            batch = draw(*each.shape, 2).requires_grad_()
            dims = tuple(-1 if n == at else None for n in range(len(inputs)))
            y = func.vmap(function, dims)(*inputs[:at], batch, *inputs[at + 1 :])
            results.append(y)
            if ALL_CASES[name].has_autograd:
                results.append(torch.autograd.grad(y.sin().sum(), batch))
        return results

    compare(name, device, transform)


@with_formula
def test_forward_mode(device, name):
    def transform(function, inputs, draw):
        tangents = [draw(*each.shape) for each in inputs]
        with forward_ad.dual_level():
            dual = function(*inputs[:-1], forward_ad.make_dual(inputs[-1], tangents[-1]))
            of_last = forward_ad.unpack_dual(dual).tangent
        return of_last, func.jvp(function, tuple(inputs), tuple(tangents))

    compare(name, device, transform)


@pytest.mark.parametrize("name", ["layer_norm_affine", "causal_softmax", "rope", "cross_entropy"])
def test_jacobians_and_second_derivatives(device, name):
    def transform(function, inputs, draw):
        direction, x = draw(2, *inputs[0].shape), draw(2).requires_grad_()

        def on_plane(point):
            moved = inputs[0] + torch.tensordot(point, direction, 1) / 4
            return function(moved, *inputs[1:]).sin().flatten()[:7]

        ways = func.jacrev, func.jacfwd
        results = [outer(inner(on_plane))(x) for outer in ways for inner in ways]
        slope = func.grad(lambda point: on_plane(point).sum())(x)
        return *results, func.jacrev(on_plane)(x), torch.autograd.grad(slope.square().sum(), x)

    compare(name, device, transform)


@pytest.mark.filterwarnings("ignore:.*performance drop")
@pytest.mark.parametrize("name", ["layer_norm_affine", "GroupNorm", "softmax", "cross_entropy"])
def test_a_batch_of_gradients_for_one_forward_pass(device, name):
    case = CASES[name]
    if name == "GroupNorm":  # The module takes its operator only on a GPU.
        case = case._replace(ours=lambda x, *rest: ops.group_norm(x, 2, *rest, 1e-5, True))
    arguments, results = case.arguments(device), []
    dy = random((2, *case.ours(*arguments).shape), device=device)
    for function, given in (
        (case.ours, [*arguments, dy]),
        (case.formula, map(wide, [*arguments, dy])),
    ):
        *given, batch = given
        inputs = [each.requires_grad_() for each in given[: len(case.shapes)]]
        pull = partial(torch.autograd.grad, function(*given), inputs, retain_graph=True)
        results.append((pull(batch, is_grads_batched=True), func.vmap(pull)(batch)))
    assert_matches(*results)


def test_vmap_of_labels_and_masks(device):
    for name in ("cross_entropy", "masked_softmax"):
        case = CASES[name]
        x, other = case.arguments(device)
        others = torch.stack([other, other.roll(1, 0)])
        found = func.vmap(case.ours, (None, 0))(x, others)
        assert_matches(found, [case.formula(wide(x), wide(each)) for each in others])


def test_vmap_is_one_call_of_the_kernel_and_grad_uses_the_backward_kernel(device):
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.extend([str(op)] if str(op).startswith("apex") else [])
            return op(*args, **(kwargs or {}))

    x = random((4, 3, 6), device=device)
    with Watch():
        func.vmap(CASES["softmax"].ours)(x)
        assert seen == ["apex.softmax_forward.default"]
        func.grad(lambda x: CASES["softmax"].ours(x).sin().sum())(x)
    assert seen[-1] == "apex.softmax_backward.default"


def test_a_derivative_without_a_rule_is_an_error(device):
    case = CASES["transducer_loss"]
    x, *rest = case.arguments(device)
    with pytest.raises(RuntimeError, match="TransducerLoss has no rule"):
        func.jvp(lambda x: case.ours(x, *rest), (x,), (x,))
    with pytest.raises(RuntimeError, match="TransducerLoss has no rule"):
        func.grad(lambda x: func.grad(lambda x: case.ours(x, *rest).sum())(x).square().sum())(x)


def test_a_subclass_with_its_own_forward_is_not_passed_over(device):
    class Doubled(norms.FusedRMSNormFunction):
        @staticmethod
        def forward(ctx, x):
            return 2 * norms.FusedRMSNormFunction.forward(ctx, x, (6,), 1e-5)

    with pytest.raises(RuntimeError, match="setup_context"):
        func.vmap(Doubled.apply)(random((2, 6), device=device))


class Together(nn.Module):
    """One graph for many layers, since each export or compilation has a large fixed cost."""

    def __init__(self, cases):
        super().__init__()
        self.functions = [case.ours for case in cases]

    def forward(self, arguments):
        return [function(*own) for function, own in zip(self.functions, arguments)]


def check_together(device, names, convert):
    cases = [ALL_CASES[name] for name in names]
    other = convert(Together(cases), [case.arguments(device) for case in cases])
    arguments = [case.arguments(device) for case in cases]
    for case, own in zip(cases, arguments):
        own[0].requires_grad_(case.has_autograd)
    for case, own, y in zip(cases, arguments, other(arguments)):
        expected, dy, gradients = expected_of(case, own)
        assert_matches(y, expected)
        if case.has_autograd:
            assert_matches(torch.autograd.grad(y, own[0], dy)[0], gradients[0])


def test_export(device):
    require_torch((2, 5), "an export that keeps an operator's derivative")
    names = "rms_norm", "LayerNormFunction", "cross_entropy", "swiglu", "FocalLoss", "MlpFunction"
    check_together(
        device, names, lambda model, x: torch.export.export(model, (x,), strict=False).module()
    )


CLASSES = "LayerNormFunction", "cross_entropy", "FocalLoss", "MlpFunction", "GeluDenseFunc"


def test_a_strict_export_keeps_the_gradients_of_autograd_classes(device):
    require_torch((2, 5), "an export that keeps an operator's derivative")
    check_together(
        device, CLASSES, lambda model, x: torch.export.export(model, (x,), strict=True).module()
    )


def test_layers_compile_into_one_graph_after_another_operation(device):
    norm = norms.FusedLayerNorm(6, device=device)

    def model(x):
        return norms.fused_rms_norm(norm(x.sin()), (6,), 1e-5)

    x = random((3, 5, 6), device=device)
    expected = CASES["rms_norm"].formula(layer_norm(wide(x).sin()))
    with torch.no_grad():
        assert_matches(torch.compile(model, backend="eager", fullgraph=True)(x), expected)


def test_a_compiled_vmap(device):
    require_torch((2, 5), "a compiler that follows torch.func")
    case = CASES["softmax"]
    compiled = torch.compile(func.vmap(case.ours), backend="eager", fullgraph=True)
    (x,) = case.arguments(device)
    assert_matches(compiled(x), case.formula(wide(x)))
