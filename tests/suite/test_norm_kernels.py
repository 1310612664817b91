"""The arithmetic of the norms, through fused_layer_norm_cuda."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fused_layer_norm_cuda as ext

from . import reference
from .support import (
    DTYPES,
    LAYOUTS,
    arithmetic_of,
    arranged,
    assert_close,
    each_dtype,
    exact,
    random,
    short,
)

EPS = 1e-5
each_norm = pytest.mark.parametrize("rms", [False, True], ids=["layer", "rms"])

# A row takes part of a wave, a wave, several, a whole block, and then more than a block holds.
WIDTHS = [
    1,
    3,
    8,
    40,
    128,
    255,
    768,
    1001,
    1536,
    4096,
    5120,
    8193,
    12288,
    16384,
    40000,
    70001,
    70008,
]


def new_parameters(shape, dtype, device, rms, layout="contiguous"):
    """Return a weight of either sign that stays clear of zero, and for LayerNorm a bias."""
    weight = random(shape, dtype, device)
    weight = arranged(weight / 4 + weight.sign(), layout)
    return [weight] if rms else [weight, random(shape, dtype, device, layout)]


def run(x, shape, parameters, dy, rms, mixed=False, memory_efficient=False):
    """Return y, the statistics and the gradients."""
    prefix, suffix = "rms_" if rms else "", "_affine" if parameters else ""
    forward = getattr(ext, f"{prefix}forward{suffix}{'_mixed_dtypes' if mixed else ''}")
    y, *statistics = forward(x, shape, *parameters, EPS)
    arguments = [dy, *statistics, x, shape, *parameters, EPS]
    if memory_efficient:
        arguments = [dy, *([] if rms else [None]), statistics[-1], y, shape, *parameters, EPS, True]
    gradients = getattr(ext, f"{prefix}backward{suffix}")(*arguments)
    return y, statistics, gradients if parameters else [gradients]


def check(x, shape, parameters, rms, mixed=False, layout="contiguous"):
    dtype = parameters[0].dtype if mixed else x.dtype
    dy = random(x.shape, dtype, x.device, layout)
    inputs = [exact(tensor) for tensor in (x, dy, *parameters)]
    y, statistics, gradients = run(x, shape, parameters, dy, rms, mixed)
    assert all(map(torch.equal, map(exact, (x, dy, *parameters)), inputs))

    arithmetic = arithmetic_of(x.dtype, *(p.dtype for p in parameters))
    assert y.dtype == dtype
    assert [g.dtype for g in gradients] == [t.dtype for t in (x, *parameters)]
    assert {s.dtype for s in statistics} == {arithmetic}

    rows = inputs[0].flatten(-len(shape)).reshape(-1, math.prod(shape))
    mean = rows.mean(1) * (not rms)
    invvar = ((rows - mean[:, None]).square().mean(1) + EPS).rsqrt()
    assert_close(statistics[-1], invvar, arithmetic)
    if not rms:
        assert_close(statistics[0], mean, arithmetic, scale=4)

    weight, bias = (*parameters, None, None)[:2]
    expected, (dx, *others) = reference.norm_with_gradients(
        x, len(shape), weight, bias, EPS, rms, dy
    )
    # Rounding errors follow the size of the terms, which in a narrow row can nearly cancel.
    spread = max([1.0, *invvar.tolist()]) if rows.shape[1] > 1 else 1.0
    assert_close(y, expected, arithmetic, scale=4 * spread)
    assert_close(gradients[0], dx, arithmetic, scale=4 * max([1.0, *invvar.tolist()]))
    for actual, value in zip(gradients[1:], others):
        assert_close(actual, value, arithmetic, scale=4 * spread * math.sqrt(len(rows)))


@each_norm
@each_dtype
@pytest.mark.parametrize("width", WIDTHS)
def test_widths(device, dtype, rms, width):
    x = random((37 if width < 2000 else 3, width), dtype, device) + 0.5
    check(x, (width,), new_parameters(width, dtype, device, rms), rms)


@pytest.mark.gpu
@each_norm
@pytest.mark.parametrize(
    "shape", [(70001, 16), (200003, 9), (9001, 513), (5003, 768), (701, 4096), (301, 20000)]
)
def test_more_rows_than_the_gpu_holds_at_once(rms, shape):
    x = random(shape, torch.bfloat16, "cuda")
    check(x, shape[1:], new_parameters(shape[1], x.dtype, "cuda", rms), rms)


@pytest.mark.gpu
@each_norm
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=short)
@pytest.mark.parametrize("width", [32769, 32776])
def test_a_cluster_takes_row_after_row(rms, dtype, width):
    # The slope gives each block of the cluster another mean.
    x = random((301, width), dtype, "cuda") + torch.linspace(-2, 3, width, device="cuda").to(dtype)
    check(x, (width,), new_parameters(width, dtype, "cuda", rms), rms)


@pytest.mark.gpu
@each_dtype
@pytest.mark.parametrize("layout", ["contiguous", "misaligned"])
def test_short_rows_that_are_not_whole_vectors(dtype, layout):
    for width in (17, 36, 37, 65, 66, 100, 129, 254, 257, 577, 639, 831, 1025, 1279, 1855, 2303):
        x = random((67, width), dtype, "cuda", layout)
        check(x, (width,), new_parameters(width, dtype, "cuda", False), False, layout=layout)


@pytest.mark.gpu
@each_norm
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=short)
def test_short_rows_on_both_sides_of_each_launch_shape(rms, dtype):
    for vectors in (2, 4, 8, 16, 24, 32, 48, 64, 96, 128):
        for width in (16 // dtype.itemsize * n for n in (vectors, vectors + 1)):
            x = random((131, width), dtype, "cuda") + 0.5
            check(x, (width,), new_parameters(width, dtype, "cuda", rms), rms)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [24, 328, 768, 1000])
def test_a_constant_row_gives_its_bias(width):
    x = (1000 * random((200, 1), torch.bfloat16, "cuda")).repeat(1, width)
    weight, bias = new_parameters(width, x.dtype, "cuda", False)
    for each in (weight, None):
        y = torch.ops.apex.norm_forward(x, [width], each, bias, EPS, False, None)[0]
        assert torch.equal(y, bias.expand_as(y))


@pytest.mark.gpu
@each_norm
@pytest.mark.parametrize("rows", [1, 257, 1024, 1025])
def test_small_batches(rms, rows):
    for dtype, width in ((torch.bfloat16, 768), (torch.float16, 1280), (torch.float32, 24)):
        x = random((rows, width), dtype, "cuda")
        check(x, (width,), new_parameters(width, dtype, "cuda", rms), rms)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [300001, 300008])
def test_rows_that_fit_no_cluster(width):
    x = random((2, width), torch.bfloat16, "cuda")
    check(x, (width,), new_parameters(width, x.dtype, "cuda", False), False)


@given(
    width=st.integers(1, 80) | st.integers(1, 3000),
    dtype=st.sampled_from([torch.float16, torch.bfloat16]),
    layout=st.sampled_from(["contiguous", "misaligned"]),
)
def test_rows_that_start_anywhere_in_a_vector(device, width, dtype, layout):
    x = random((9, width), dtype, device, layout)
    check(x, (width,), new_parameters(width, dtype, device, False, layout), False, layout=layout)


@each_norm
@each_dtype
@pytest.mark.parametrize("width", [7, 64, 40000])
def test_without_parameters(device, dtype, rms, width):
    check(random((5, width), dtype, device), [width], [], rms)


@each_norm
@each_dtype
@pytest.mark.parametrize("width", [7, 64, 4096, 40000])
def test_a_forward_without_statistics_gives_the_same_output(device, dtype, rms, width):
    arguments = random((5, width), dtype, device), [width], None, None, EPS, rms, None
    (y,) = torch.ops.apex.norm_forward(*arguments, False)
    assert torch.equal(y, torch.ops.apex.norm_forward(*arguments)[0])


@each_norm
@each_dtype
@pytest.mark.parametrize("weight_dtype", DTYPES, ids=short)
@pytest.mark.parametrize("mixed", [False, True])
def test_mixed_dtypes(device, dtype, weight_dtype, rms, mixed):
    for width in (520, 65, 9000)[: 3 if device == "cuda" else 1]:
        parameters = new_parameters(width, weight_dtype, device, rms)
        check(random((9, width), dtype, device), (width,), parameters, rms, mixed)


@given(
    leading=st.lists(st.integers(0, 6), max_size=2),
    shape=st.lists(st.integers(2, 24), min_size=1, max_size=3).map(torch.Size),
    dtype=st.sampled_from(DTYPES),
    layouts=st.tuples(*[st.sampled_from(LAYOUTS)] * 3),
    rms=st.booleans(),
)
def test_any_shape_and_layout(device, leading, shape, dtype, layouts, rms):
    x = random((*leading, *shape), dtype, device, layouts[0])
    check(x, shape, new_parameters(shape, dtype, device, rms, layouts[1]), rms, layout=layouts[2])


@each_norm
@each_dtype
@pytest.mark.parametrize("width", [64, 1001, 20000])
@pytest.mark.parametrize("affine", [False, True])
def test_backward_from_the_output(device, dtype, rms, width, affine):
    x, dy = random((2, 11, width), dtype, device)
    parameters = new_parameters(width, dtype, device, rms) if affine else []
    _, _, gradients = run(x, (width,), parameters, dy, rms, memory_efficient=True)
    _, expected = reference.norm_with_gradients(x, 1, *(*parameters, None, None)[:2], EPS, rms, dy)
    for actual, value in zip(gradients, expected):
        # The output has been rounded once, and the gradient is again.
        assert (exact(actual) - value).norm() < 4 * torch.finfo(dtype).eps * value.norm()


@each_norm
def test_backward_from_the_output_survives_a_zero_weight(device, rms):
    x, dy = random((2, 4, 64), device=device)
    parameters = new_parameters(64, x.dtype, device, rms)
    parameters[0][5] = 0
    _, _, gradients = run(x, (64,), parameters, dy, rms, memory_efficient=True)
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("parameter_dtype", [torch.float32, torch.bfloat16])
def test_a_zero_weight_beside_a_bias_of_any_dtype_gives_finite_gradients(
    device, dtype, parameter_dtype
):
    x, dy = random((2, 4, 64), dtype, device)
    parameters = new_parameters(64, parameter_dtype, device, False)
    parameters[0][5:7] = torch.tensor([0, 1e-30])
    _, _, gradients = run(x, (64,), parameters, dy, False, memory_efficient=True)
    assert all(gradient.abs().max() < 1e5 for gradient in gradients)


@each_norm
def test_backward_from_the_output_takes_a_weight_below_eps_as_it_is(device, rms):
    x, dy = random((2, 16, 64), device=device)
    parameters = [1e-7 * each for each in new_parameters(64, x.dtype, device, rms)]
    parameters[0].abs_().add_(1e-7)
    _, _, gradients = run(x, (64,), parameters, dy, rms, memory_efficient=True)
    weight, bias = (*parameters, None)[:2]
    expected = reference.norm_with_gradients(x, 1, weight, bias, EPS, rms, dy)[1]
    assert_close(gradients[1], expected[1])


@pytest.mark.parametrize("width", [65, 1024, 1001, 50000, 70000])
def test_a_large_mean_does_not_swamp_the_variance(device, width):
    x = random((3, width), device=device) + 10_000
    y = ext.forward(x, (width,), EPS)[0]
    assert (exact(y) - reference.norm(exact(x), 1, None, None, EPS, False)).abs().max() < 0.01


@each_norm
def test_squares_past_the_range_of_fp16(device, rms):
    check(random((4, 256), torch.float16, device) * 8000, (256,), [], rms)


@each_norm
@pytest.mark.parametrize("bad", [math.inf, math.nan])
@pytest.mark.parametrize("width", [8, 33, 2048, 20000])
def test_a_non_finite_row_spoils_only_itself(device, rms, bad, width):
    x, dy = random((2, 9, width), device=device)
    x[4, 1] = bad
    y, _, (dx,) = run(x, (width,), [], dy, rms)
    for result in (y, dx):
        assert result.isfinite().all(1).tolist() == [row != 4 for row in range(9)]


@each_norm
def test_no_columns(device, rms):
    x = torch.empty(3, 0, device=device)
    y, _, gradients = run(x, (0,), new_parameters(0, x.dtype, device, rms), x, rms)
    assert (y.shape, gradients[0].shape, gradients[1].shape) == ((3, 0), (3, 0), (0,))


@pytest.mark.gpu
@each_norm
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=short)
@pytest.mark.parametrize("width", [65, 128, 513, 1001, 4096, 40000, 40001])
def test_results_depend_on_neither_the_run_nor_the_batch(rms, dtype, width):
    x, dy = torch.randn(2, 1500 if width < 5000 else 100, width, dtype=dtype, device="cuda")
    parameters = new_parameters(width, x.dtype, "cuda", rms)
    y, _, gradients = run(x, (width,), parameters, dy, rms)
    assert all(map(torch.equal, run(x, (width,), parameters, dy, rms)[2], gradients))
    alone, _, (dx, *_) = run(x[-1:], (width,), parameters, dy[-1:], rms)
    assert torch.equal(alone, y[-1:])
    assert torch.equal(dx, gradients[0][-1:])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("width", "dtype", "count"),
    [
        (72, torch.bfloat16, 2),
        (128, torch.float16, 1),
        (760, torch.float16, 2),
        (1024, torch.bfloat16, 0),
        (3072, torch.float16, 2),
        (5000, torch.bfloat16, 1),
        (12288, torch.bfloat16, 2),
        (16384, torch.bfloat16, 2),
    ],
    ids=str,
)
def test_a_large_batch_is_right_and_agrees_with_a_small_one(width, dtype, count):
    rms = count == 1
    x, dy = torch.randn(2, 2**23 // width + 3, width, dtype=dtype, device="cuda")
    parameters = new_parameters(width, dtype, "cuda", rms)[:count]
    check(x, (width,), parameters, rms)
    many, few = (run(x[:n], (width,), parameters, dy[:n], rms)[2][0] for n in (len(x), 99))
    assert torch.equal(many[:99], few)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: ext.forward(x, (3,), EPS), r"normalized_shape is \[3\].*shape \[3, 4\]"),
        (lambda x, w: ext.forward(x, (), EPS), "normalized_shape"),
        (lambda x, w: ext.forward(x, (1, 3, 4), EPS), "normalized_shape"),
        (lambda x, w: ext.forward(x.long(), (4,), EPS), "the input is torch.int64"),
        (lambda x, w: ext.forward_affine(x, (4,), w, w[:3], EPS), r"bias has shape \[3\]"),
        (lambda x, w: ext.rms_forward_affine(x, (4,), w.to("meta"), EPS), "weight is on meta"),
        (lambda x, w: ext.rms_backward(x[:2], w[:3], x, (4,), EPS), "gradient has shape"),
        (lambda x, w: ext.rms_backward(x, w, x, (4,), EPS), r"invvar has shape \[4\]"),
        (lambda x, w: ext.backward(x, None, w[:3], x, (4,), EPS), "mean is None"),
    ],
)
def test_bad_arguments_are_refused(device, call, message):
    with pytest.raises(RuntimeError, match=message):
        call(torch.ones(3, 4, device=device), torch.ones(4, device=device))
