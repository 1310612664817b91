"""The operators of `apex.functional` that stand between a transformer's matrix products."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from apex._ops import gated
from apex.functional import fused_add_layer_norm, fused_add_rms_norm, geglu, rope, swiglu

from . import reference
from .head_cases import assert_all_near, in_float64
from .support import (
    DTYPES,
    LAYOUTS,
    arithmetic_of,
    assert_close,
    exact,
    no_synchronisation,
    random,
    short,
)

NARROW = DTYPES[:3]
GATES = {
    "silu": (swiglu, lambda a: 1 / (1 + (-a).exp())),
    "gelu": (geglu, lambda a: (1 + (a / math.sqrt(2)).erf()) / 2),
    "tanh": (
        lambda gate, up: geglu(gate, up, approximate="tanh"),
        lambda a: (1 + (math.sqrt(2 / math.pi) * (a + 0.044715 * a**3)).tanh()) / 2,
    ),
}


def drawn(device, *shapes, trained=False):
    return [random(shape, device=device).requires_grad_(trained) for shape in shapes]


X, HEADS, TABLES = (3, 8), [(2, 3, 4, 8), (2, 1, 4, 8)], [(1, 4, 6)] * 2
NORM = 1e-5, False, 1.0
OPERATOR_ARGUMENTS = {
    "add_norm": lambda d: (*drawn(d, X, X, 8, 8, trained=True), *NORM, torch.float32),
    "add_norm_forward": lambda d: (*drawn(d, X, X, 8, 8), *NORM, torch.float32),
    "add_norm_backward": lambda d: (*drawn(d, X, X, X, (2, 3), 8, 8), *NORM, torch.float16, True),
    "gated": lambda d: (*drawn(d, X, X, trained=True), 2),
    "gated_forward": lambda d: (*drawn(d, X), None, 0),
    "gated_backward": lambda d: (*drawn(d, X, X, X), 1, True),
    "rope_qk": lambda d: (*drawn(d, *HEADS, trained=True), *drawn(d, *TABLES)),
    "rope_qk_pass": lambda d: (*drawn(d, *HEADS, *TABLES), True),
}


def compare(ours, formula, tensors, layout="contiguous"):
    """Allow the results and the gradients one rounding each."""
    wide = in_float64(tensors)
    found, expected = ours(*tensors), formula(*wide)
    slopes = [random(y.shape, y.dtype, y.device, layout) for y in found]
    found, expected = (
        [*ys, *torch.autograd.grad(ys, [t for t in xs if t.requires_grad], list(dys))]
        for ys, xs, dys in ((found, tensors, slopes), (expected, wide, map(exact, slopes)))
    )
    for actual, wanted in zip(found, expected):
        scale = max(wanted.abs().max().item(), 4) if wanted.numel() else 0
        assert_close(actual, wanted.detach(), arithmetic_of(actual.dtype), scale)


def check_gate(name, shape, dtype, device, layout="contiguous"):
    function, opening = GATES[name]
    tensors = [random(shape, dtype, device, layout).mul_(2).requires_grad_() for _ in range(2)]
    compare(lambda *t: [function(*t)], lambda a, b: [a * opening(a) * b], tensors, layout)


@given(
    name=st.sampled_from(list(GATES)),
    shape=st.lists(st.sampled_from([0, 1, 3, 8, 24]), max_size=3),
    dtype=st.sampled_from(DTYPES),
    layout=st.sampled_from(LAYOUTS),
)
def test_gates(device, name, shape, dtype, layout):
    check_gate(name, shape, dtype, device, layout)


@pytest.mark.parametrize("dtype", NARROW, ids=short)
@pytest.mark.parametrize("half", [1, 5, 264])
def test_a_gate_on_the_halves_of_one_tensor(device, dtype, half):
    def formula(x):
        return [x[..., :half] * x[..., :half].sigmoid() * x[..., half:]]

    x = random((3, 5, 2 * half), dtype, device).requires_grad_()
    compare(lambda x: [swiglu(*x.chunk(2, -1))], formula, [x])
    compare(lambda x: [gated.gated(x, None, 0)], formula, [x])
    y = gated.gated_backward(x.detach()[..., :half], x.detach(), None, 0, True)[-1]
    assert_close(y, formula(exact(x))[0])


@pytest.mark.parametrize("name", GATES)
def test_a_gate_far_from_zero_saves_only_its_inputs(device, name):
    gate = torch.tensor([-1e4, -100.0, 100.0, 1e4], device=device, requires_grad=True)
    y = GATES[name][0](gate, up := torch.ones_like(gate))
    assert [t.data_ptr() for t in y.grad_fn.saved_tensors] == [gate.data_ptr(), up.data_ptr()]
    assert_all_near([y, *torch.autograd.grad(y.sum(), gate)], [gate.relu(), gate > 0])


def rotated(q, k, cos, sin):
    def turn(x):
        a, b, kept = x[..., : width // 2], x[..., width // 2 : width], x[..., width:]
        turned = torch.cat([a, b], -1) * cos.unsqueeze(-3) + torch.cat([-b, a], -1) * sin.unsqueeze(
            -3
        )
        return torch.cat([turned, kept], -1)

    width = cos.shape[-1]
    return turn(q), turn(k)


@given(
    heads=st.sampled_from([(1, 1), (4, 2), (5, 0), (7, 2)]),
    widths=st.sampled_from([(2, 2), (7, 4), (16, 16), (64, 64), (80, 32), (24, 8)]),
    batch=st.sampled_from([(), (1,), (2,)]),
    dtype=st.sampled_from(DTYPES),
    wide_tables=st.booleans(),
    layout=st.sampled_from([*LAYOUTS, "by token", "by token"]),
)
def test_rope(device, heads, widths, batch, dtype, wide_tables, layout):
    def new_heads(count):
        if layout == "by token":
            return random((2, 5, count + 1, widths[0]), dtype, device)[:, :, 1:].transpose(1, 2)
        return random((2, count, 5, widths[0]), dtype, device, layout)

    of_tables = arithmetic_of(dtype) if wide_tables else dtype
    tables = [random((*batch, 5, widths[1]), of_tables, device, layout) for _ in range(2)]
    compare(rope, rotated, [*(new_heads(n).requires_grad_() for n in heads), *tables], layout)


def test_rope_with_learned_tables_or_a_frozen_k(device):
    compare(rope, rotated, drawn(device, *HEADS, *TABLES, trained=True))
    q, k, *tables = drawn(device, *HEADS, *TABLES)
    turned = rope(q.requires_grad_(), k, *tables)
    assert [y.requires_grad for y in turned] == [True, False]
    assert all(y.transpose(1, 2).is_contiguous() for y in turned)


def check_norm(device, shape, dtypes, rms, count=2, offset=0, layout="contiguous"):
    """The dtypes are those of x, the residual and the parameters, of which there are `count`."""
    shapes = [shape, shape, *[shape[-1:]] * min(count, 2 - rms)]
    tensors = [
        random(own, dtype, device, layout).requires_grad_()
        for own, dtype in zip(shapes, (*dtypes, dtypes[2]))
    ]
    offset = offset if count else 0
    function = fused_add_rms_norm if rms else fused_add_layer_norm
    y, total = function(*tensors, weight_offset=offset)
    assert y.dtype == dtypes[0] and torch.equal(total, tensors[0] + tensors[1])

    wide, *parameters = in_float64([total, *tensors[2:]])
    weight, bias, *_ = *parameters, None, None
    expected = reference.norm(wide, 1, weight + offset if count else None, bias, 1e-5, rms)
    assert_close(y, expected.detach(), arithmetic_of(total.dtype))
    dy, dsum = (random(shape, each.dtype, device, layout) for each in (y, total))
    dx, *rest = torch.autograd.grad(expected, [wide, *parameters], exact(dy))
    found = torch.autograd.grad([y, total], tensors, [dy, dsum])
    # Outside the kernel, the norm's gradient is rounded before the other is added.
    is_fused = device == "cuda" and shape[-1] <= 8192
    early = 0 if is_fused else torch.finfo(total.dtype).eps / torch.finfo(torch.float32).eps / 16
    for actual in found[:2]:
        assert_close(actual, dx + exact(dsum), scale=(dx.abs().max().item() + 8) * (1 + early))
    for actual, wanted in zip(found[2:], rest):
        assert_close(actual, wanted, scale=wanted.abs().max().item() + 4)


@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 9), st.sampled_from([5, 8, 40, 129, 1000])),
    dtype=st.sampled_from(DTYPES),
    widened=st.sampled_from([(), (), (1,), (2,), (1, 2), (0,)]),
    rms=st.booleans(),
    count=st.integers(0, 2),
    offset=st.sampled_from([0, 1]),
    layout=st.sampled_from(LAYOUTS),
)
def test_add_and_norm(device, shape, dtype, widened, rms, count, offset, layout):
    dtypes = [arithmetic_of(dtype) if at in widened else dtype for at in range(3)]
    check_norm(device, shape, dtypes, rms, count, offset, layout)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", NARROW, ids=short)
@pytest.mark.parametrize(
    "shape", [(9001, 64), (1201, 2048), (301, 3001), (301, 8192), (9, 8200)], ids=str
)
def test_add_and_norm_where_a_block_takes_many_rows(dtype, shape):
    for rms in (False, True):
        check_norm("cuda", shape, [dtype] * 3, rms, offset=int(rms))


def test_add_and_norm_with_one_result_unused_or_no_rows(device):
    x, residual, weight = tensors = drawn(device, X, X, 8, trained=True)
    compare(
        lambda *given: fused_add_rms_norm(*given)[:1],
        lambda x, residual, weight: [reference.norm(x + residual, 1, weight, None, 1e-5, True)],
        tensors,
    )
    fused_add_rms_norm(*tensors)[1].sum().backward()
    assert x.grad.eq(1).all() and residual.grad.eq(1).all() and weight.grad is None
    fused_add_rms_norm(x[:0], residual[:0], weight)[0].sum().backward()
    assert not weight.grad.any()


def block(x, residual, weight, bias, cos, sin):
    y, total = fused_add_layer_norm(x, residual, weight, bias, weight_offset=1)
    q, k = rope(swiglu(y, total), geglu(total, y, approximate="tanh")[:, :1], cos, sin)
    return q * k


def block_operands(device, dtype=torch.float32):
    shapes = *[(1, 2, 2, 4)] * 2, 4, 4, (2, 2), (2, 2)
    return [random(s, dtype, device).requires_grad_(at < 4) for at, s in enumerate(shapes)]


def test_second_derivatives_and_batches_of_gradients(device):
    tensors = block_operands(device, torch.float64)
    assert torch.autograd.gradcheck(block, tensors, fast_mode=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(block, tensors, fast_mode=True)


def test_one_compiled_graph(device):
    tensors, compiled = (
        block_operands(device),
        torch.compile(block, backend="aot_eager", fullgraph=True),
    )
    results = [function(*tensors) for function in (compiled, block)]
    assert_all_near(*[[y, *torch.autograd.grad(y.sin().sum(), tensors[:4])] for y in results])


@pytest.mark.gpu
def test_the_host_does_not_wait():
    tensors = block_operands("cuda", torch.bfloat16)
    with no_synchronisation():
        block(*tensors).sum().backward()
    assert tensors[0].grad.isfinite().all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: swiglu(x, None), "up is None"),
        (lambda x: swiglu(x, x[0]), "must have shape"),
        (lambda x: geglu(x, x.double()), "Cast them to one dtype"),
        (lambda x: geglu(x, x, approximate="fast"), "'none' or 'tanh'"),
        (lambda x: fused_add_rms_norm(x, x[0]), "residual has shape"),
        (lambda x: fused_add_rms_norm(x, x, weight_offset=1), "there is no weight"),
        (lambda x: fused_add_layer_norm(x, x, None, x), r"must have shape \[4\]"),
        (lambda x: fused_add_layer_norm(x, x.to("meta")), "Move both to one device"),
        (lambda x: rope(x[0], x[0], x[0], x[0]), r"\[batch, heads, positions, channels\]"),
        (lambda x: rope(x, x[:, :, 1:], x[0], x[0]), "k has shape"),
        (lambda x: rope(x, x, x[0, :, 1:], x[0, :, 1:]), "cos must be"),
        (lambda x: rope(x, x, x[0, ..., 1:], x[0, ..., 1:]), "rotated is even"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        call(torch.ones(2, 2, 3, 4))
