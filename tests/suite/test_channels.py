"""The passes with a few numbers for each channel, in each of the ways that threads walk them."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from apex._ops import ops

from .support import (
    DTYPES,
    LAYOUTS,
    arithmetic_of,
    arranged,
    assert_close,
    each_dtype,
    exact,
    random,
    require_gpu_memory,
    short,
)


def _samples(device, whole, vectors):
    tensors = [random((2, 3, 4, 2), device=device) for _ in range(whole)]
    tensors[0] = tensors[0].contiguous(memory_format=torch.channels_last)
    return *tensors, *(random(3, device=device) for _ in range(vectors))


def _affine_samples(device):
    x, z, mean, scale, shift = _samples(device, 2, 3)
    return x, mean, scale, shift, z, None, z > 0, True


OPERATOR_ARGUMENTS = {
    "channel_moments": lambda device: _samples(device, 1, 0),
    "channel_affine": _affine_samples,
    "gated_sums": lambda device: (*_samples(device, 3, 2), None, 2),
}


def laid_out(tensor, layout):
    if layout == "last":
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
    return arranged(tensor, layout)


def check(device, dtype, shape, layout, other_layout, present=(True,) * 7):
    def chosen(*tensors):
        return [tensor if is_present else None for tensor, is_present in zip(tensors, present)]

    wide, axes = arithmetic_of(dtype), [0, *range(2, len(shape))]
    x = laid_out(random(shape, dtype, device), layout)
    z, dy = (laid_out(random(shape, dtype, device), other_layout) for _ in "zy")
    mask = laid_out((random(shape, device=device) > -1).to(torch.int8), other_layout)
    vectors = [random(shape[1], kind, device) for kind in (wide, dtype, torch.float64, dtype)]
    mean, scale, shift, z_scale, z, mask = chosen(*vectors, z, mask)
    m, s, b, zs = (
        otherwise if vector is None else exact(vector).view(-1, *[1] * (len(shape) - 2))
        for vector, otherwise in zip((mean, scale, shift, z_scale), (0, 1, 0, 1))
    )

    var, centre = torch.var_mean(exact(x), axes, correction=0)
    assert_close(ops.channel_moments(x), torch.stack((centre, var)), wide, 4)

    y = ops.channel_affine(x, mean, scale, shift, z, z_scale, mask, present[-1])
    expected = (exact(x) - m) * s + b + (0 if z is None else exact(z) * zs)
    expected *= 1 if mask is None else exact(mask)
    assert_close(y, expected.relu() if present[-1] else expected, wide, 10)
    assert y.dtype == dtype and (layout != "last" or y.movedim(1, -1).is_contiguous())

    gate, values = y if present[-1] else None, x if present[-2] else None
    sums, dx, dz = ops.gated_sums(dy, gate, values, mean, scale, z_scale, 2)
    g = exact(dy) * (1 if gate is None else exact(y) > 0)
    terms = torch.stack((g, g * (0 if values is None else exact(x) - m)))
    scale_of_sums = terms.square().sum([axis + 1 for axis in axes]).sqrt().max().item()
    assert_close(sums, terms.sum([axis + 1 for axis in axes]), wide, 2 * scale_of_sums)
    assert_close(dx, g * s, wide)
    assert_close(dz, g * zs, wide)


@each_dtype
@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((3, 5, 8, 9), "contiguous"),  # planes of vectors
        ((3, 5, 37), "contiguous"),  # planes of elements
        ((65, 8, 7, 7), "contiguous"),  # vectors that cross from plane to plane
        ((5, 16, 3), "contiguous"),  # several planes in a vector
        ((2, 136, 5, 7), "last"),
        ((2, 19, 5, 7), "last"),
        ((3, 8, 4, 8), "misaligned"),
    ],
    ids=str,
)
def test_each_walk(device, dtype, shape, layout):
    check(device, dtype, shape, layout, layout)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=short)
@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((7, 3, 10008), "contiguous"),
        ((7, 3, 10007), "contiguous"),
        ((700, 3, 40), "contiguous"),
        ((20, 8, 1001), "contiguous"),
        ((2, 2000, 32), "contiguous"),
        ((3, 8, 9001), "last"),
        ((3, 3, 9001), "last"),
        ((3, 200, 401), "last"),
    ],
    ids=str,
)
def test_several_blocks_share_a_channel(dtype, shape, layout):
    check("cuda", dtype, shape, layout, layout)


@settings(max_examples=25)
@given(
    dtype=st.sampled_from(DTYPES),
    shape=st.lists(st.sampled_from([1, 2, 3, 8, 12]), min_size=2, max_size=4),
    layouts=st.tuples(*[st.sampled_from(["last", *LAYOUTS])] * 2),
    present=st.tuples(*[st.booleans()] * 7),
)
def test_any_shape_layout_and_operands(device, dtype, shape, layouts, present):
    check(device, dtype, shape, *layouts, present)


@pytest.mark.parametrize("layout", ["contiguous", "last"])
def test_the_variance_survives_a_large_mean_and_a_first_outlier(device, layout):
    x = random((4, 8, 4096), device=device) + 1e4
    x[0, :4, 0] = 0
    var = exact(ops.channel_moments(laid_out(x, layout))[1])
    torch.testing.assert_close(var, exact(x).var((0, 2), correction=0), rtol=1e-5, atol=0)


def test_nan_passes_the_relu_and_stays_in_its_channel(device):
    x = random((4, 8), torch.bfloat16, device)
    x[2, 3] = torch.nan
    y = ops.channel_affine(x, None, None, None, None, None, None, True)
    assert torch.equal(y.isnan(), x.isnan())
    assert ops.channel_moments(x).isnan().nonzero().tolist() == [[0, 3], [1, 3]]


def test_an_empty_batch(device):
    x = random((0, 3, 2), device=device)
    sums, dx = ops.gated_sums(x, x, x, None, None, None, 1)
    assert sums.tolist() == ops.channel_moments(x).tolist() == [[0] * 3] * 2
    assert dx.shape == ops.channel_affine(x, *[None] * 6, True).shape == x.shape


@pytest.mark.gpu
@pytest.mark.huge
@pytest.mark.parametrize("shape", [(2**22 + 1, 512), (2**8 + 1, 8, 2**20)], ids=str)
def test_more_elements_than_32_bits_count(shape):
    require_gpu_memory(10)
    x = torch.zeros(shape, dtype=torch.bfloat16, device="cuda")
    x[-1] = 2
    y = ops.channel_affine(x, None, None, x.new_ones(shape[1]), None, None, None, True)
    assert (y[-1] == 3).all() and (y[0] == 1).all()
    each, ones = x[-1, 0].numel(), torch.ones(shape[1], dtype=torch.float64)
    assert_close(ops.channel_moments(x)[0], ones * 2 / len(x))
    assert_close(ops.gated_sums(x, y, y, None, None, None, 0)[0][1], ones * 6 * each)


def test_bad_arguments_raise(device):
    x = random((2, 3, 4), device=device)
    for message, op, *arguments in [
        ("2 or more axes", ops.channel_moments, x[0, 0]),
        (r"scale has shape \[4\]", ops.channel_affine, x, None, x[0, 0], *[None] * 4, True),
        ("mask has shape", ops.channel_affine, x, *[None] * 5, x[0] > 0, True),
        ("y has shape", ops.gated_sums, x, x[0], *[None] * 4, 0),
        ("copies is 3", ops.gated_sums, x, *[None] * 5, 3),
    ]:
        with pytest.raises(RuntimeError, match=message):
            op(*arguments)
