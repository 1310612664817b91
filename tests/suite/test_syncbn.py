"""The steps of syncbn, put together over parts of a batch that stand for ranks."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import syncbn

from .support import (
    DTYPES,
    LAYOUTS,
    arithmetic_of,
    arranged,
    assert_close,
    each_dtype,
    exact,
    no_synchronisation,
    random,
)

EPS = 1e-2


def step(name, last):
    return getattr(syncbn, name + "_c_last" * last)


def both_passes(inputs, grads, weight, bias, count, last):
    """Return the mean, the unbiased variance, y, dx, dweight and dbias of the whole batch."""
    means, variances = map(torch.stack, zip(*map(step("welford_mean_var", last), inputs)))
    mean, var, inv_std = syncbn.welford_parallel(means, variances, count, EPS)
    shared = mean, inv_std, weight
    if last:
        ys = [syncbn.batchnorm_forward_c_last(x, None, *shared, bias, False) for x in inputs]
    else:
        ys = [syncbn.batchnorm_forward(x, *shared, bias) for x in inputs]
    reduced = [step("reduce_bn", last)(dy, x, *shared) for dy, x in zip(grads, inputs)]
    *sums, dweight, dbias = (torch.stack(parts).sum(0) for parts in zip(*reduced))
    backward = step("batchnorm_backward", last)
    dxs = [backward(dy, x, *shared, *sums, count) for dy, x in zip(grads, inputs)]
    return mean, var, torch.cat(ys), torch.cat(dxs), dweight, dbias


def batch(device, dtype, batches, shape, last, layout="contiguous", affine=True):
    """Return the arguments of `both_passes`."""
    channels = shape[-1 if last else 0]
    inputs, grads = ([random((n, *shape), dtype, device, layout) for n in batches] for _ in "xy")
    weight, bias = (random(channels, arithmetic_of(dtype), device) for _ in "wb")
    count = torch.tensor([x.numel() // channels for x in inputs], dtype=torch.int32, device=device)
    return inputs, grads, *((weight, bias) if affine else (None, None)), count, last


def check(inputs, grads, weight, bias, count, last, function=both_passes):
    actual = function(inputs, grads, weight, bias, count, last)
    axis, dtype = -1 if last else 1, inputs[0].dtype
    x = exact(torch.cat(inputs)).requires_grad_()
    weight = x.new_ones(x.shape[axis]) if weight is None else exact(weight)
    bias = x.new_zeros(x.shape[axis]) if bias is None else exact(bias)
    moved = x.movedim(axis, -1)
    rows = moved.flatten(0, -2)
    y = (moved - rows.mean(0)) / (rows.var(0, correction=0) + EPS).sqrt()
    y = (y * weight.requires_grad_() + bias.requires_grad_()).movedim(-1, axis)
    gradients = torch.autograd.grad(y, (x, weight, bias), exact(torch.cat(grads)))
    wide = arithmetic_of(dtype)
    assert [t.dtype for t in actual] == [wide, wide, dtype, dtype, wide, wide]
    for result, expected in zip(actual, (rows.mean(0), rows.var(0), y, *gradients)):
        assert_close(result, expected.detach(), wide, max(20, expected.abs().max().item()))


@each_dtype
@pytest.mark.parametrize("last", [False, True])
def test_ranks_of_unequal_sizes_match_the_whole_batch(device, dtype, last):
    check(*batch(device, dtype, (3, 0, 1), (6, 4, 5), last))


@settings(max_examples=15)
@given(
    dtype=st.sampled_from(DTYPES),
    batches=st.lists(st.integers(0, 3), max_size=2),
    shape=st.lists(st.integers(1, 5), min_size=1, max_size=4),
    last=st.booleans(),
    layout=st.sampled_from(LAYOUTS),
    affine=st.booleans(),
)
def test_any_shape_and_layout(device, dtype, batches, shape, last, layout, affine):
    check(*batch(device, dtype, (6, *batches), shape, last, layout, affine))


def test_a_gradient_in_another_memory_format(device):
    inputs, *rest = batch(device, torch.bfloat16, (2, 3), (8, 3, 3), False)
    check([x.contiguous(memory_format=torch.channels_last) for x in inputs], *rest)


@each_dtype
@pytest.mark.parametrize("size", [1, 49, 9001])
def test_the_sums_of_a_channel_keep_products_past_the_range_of_fp16(device, dtype, size):
    dy, x = random((2, 3, 5, size), dtype, device) * 1000
    mean = random(5, arithmetic_of(dtype), device)
    terms = torch.stack([exact(dy), exact(dy) * (exact(x) - exact(mean)[:, None])])
    for actual, expected in zip(syncbn.reduce_bn(dy, x, mean, torch.ones_like(mean), None), terms):
        assert_close(actual, expected.sum((0, 2)), mean.dtype, expected.norm().item())


def test_the_variance_survives_a_large_mean(device):
    x = random((64, 3), device=device) + 1000
    mean, var = syncbn.welford_mean_var(x)
    assert_close(mean, exact(x).mean(0))
    assert_close(var, exact(x).var(0, correction=0), scale=1000)


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
def test_the_residual_and_the_relu(device, dtype):
    x, z, dy = (random((2, 9, 4), dtype, device) for _ in range(3))
    vectors = [arranged(random(4, dtype, device), "gaps") for _ in range(4)]
    mean, inv_std, weight, bias = map(exact, vectors)
    for residual in (None, z):
        expected = (exact(x) - mean) * inv_std * weight + bias
        expected += 0 if residual is None else exact(z)
        for relu in (False, True):
            y = syncbn.batchnorm_forward_c_last(x, residual, *vectors, relu)
            scale = expected.abs().max().item() / 4
            assert_close(y, expected.relu() if relu else expected, dtype, scale)
        assert torch.equal(syncbn.relu_bw_c_last(dy, x, residual, *vectors), dy * (y > 0))


def test_results_are_plain_tensors_of_their_own(device):
    x, weight = random((4, 3), device=device).requires_grad_(), random(3, device=device)
    mean, var = syncbn.welford_mean_var(x)
    results = syncbn.reduce_bn(x, x, mean, var, weight.requires_grad_())
    assert len({t.data_ptr() for t in results}) == 4
    assert not any(t.requires_grad for t in (mean, var, *results))
    assert syncbn.reduce_bn(x, x, mean, var, weight.half())[2].dtype == torch.float16


def test_the_steps_compile_into_one_graph(device):
    compiled = torch.compile(both_passes, backend="aot_eager", fullgraph=True)
    check(*batch(device, torch.float32, (4,), (3, 2), True), compiled)


@pytest.mark.gpu
@pytest.mark.graph
def test_a_graph_replays_the_steps():
    arguments, graph = batch("cuda", torch.float16, (2, 3), (8, 5), False), torch.cuda.CUDAGraph()
    with no_synchronisation():
        both_passes(*arguments)
    with torch.cuda.graph(graph):
        results = both_passes(*arguments)
    arguments[0][0].mul_(2)
    graph.replay()
    check(*arguments, lambda *_: results)


def test_bad_arguments_raise(device):
    x, v = random((2, 3, 4), device=device), random(3, device=device)
    w, count = random(4, device=device), torch.ones(2, dtype=torch.int32, device=device)
    for message, function, *arguments in [
        ("2 or more axes", syncbn.welford_mean_var, v),
        ("2 or more axes", syncbn.welford_mean_var_c_last, v),
        ("the input is torch.int32", syncbn.welford_mean_var, x.int()),
        (r"must have shape \[2, 3\]", syncbn.welford_parallel, v[None], v[None], count, EPS),
        ("count is int", syncbn.welford_parallel, v[None], v[None], 2, EPS),
        (r"bias has shape \[4\]", syncbn.batchnorm_forward, x, v, v, v, w),
        ("mean is NoneType", syncbn.batchnorm_forward, x, None, v, v, v),
        ("weight is on meta", syncbn.reduce_bn, x, x, v, v, v.to("meta")),
        ("dy has shape", syncbn.reduce_bn_c_last, x.transpose(0, 1), x, w, w, w),
        ("z has shape", syncbn.batchnorm_forward_c_last, x, w, w, w, w, w, True),
        ("sum_dy has shape", syncbn.batchnorm_backward, x, x, v, v, v, w, v, count),
        ("count is on meta", syncbn.batchnorm_backward, x, x, v, v, v, v, v, count.to("meta")),
    ]:
        with pytest.raises((RuntimeError, TypeError), match=message):
            function(*arguments)
