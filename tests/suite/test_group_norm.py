import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from apex._ops import ops
from apex.contrib.group_norm import GroupNorm

from .support import (
    DTYPES,
    arithmetic_of,
    arranged,
    assert_close,
    each_dtype,
    exact,
    no_synchronisation,
    random,
    require_gpu_memory,
)


def image(shape, dtype=torch.float32, device="cpu", layout="contiguous"):
    """Return random data whose channels come last in the given layout."""
    return random((shape[0], *shape[2:], shape[1]), dtype, device, layout).movedim(-1, 1)


def operands(device, grad=False):
    tensors = image((2, 6, 3, 2), device=device), *random((2, 6), device=device)
    x, weight, bias = (t.clone().requires_grad_(grad) for t in tensors)
    return x, 3, weight, bias, 1e-5, True


def backward_operands(device):
    arguments = operands(device)
    return *ops.group_norm_forward(*arguments), *arguments


OPERATOR_ARGUMENTS = {
    "group_norm": lambda device: operands(device, grad=True),
    "group_norm_forward": operands,
    "group_norm_backward": backward_operands,
}


def formula(x, groups, weight, bias, eps, silu):
    rows = x.reshape(len(x), groups, -1)
    rows = rows - rows.mean(2, keepdim=True)
    y = (rows / (rows.square().mean(2, keepdim=True) + eps).sqrt()).reshape(x.shape).movedim(1, -1)
    y = y if weight is None else y * weight
    y = y if bias is None else y + bias
    return (y / (1 + (-y).exp()) if silu else y).movedim(-1, 1)


def check(x, groups, weight, bias, silu, dy=None, slack=4):
    dy = torch.randn_like(x) if dy is None else dy
    ours = [t if t is None else t.detach().requires_grad_() for t in (x, weight, bias)]
    wide = [t if t is None else exact(t).requires_grad_() for t in ours]
    y = ops.group_norm(ours[0], groups, *ours[1:], 1e-2, silu)
    expected = formula(wide[0], groups, *wide[1:], 1e-2, silu)
    assert y.dtype == x.dtype and y.movedim(1, -1).is_contiguous()
    ours, wide = ([t for t in tensors if t is not None] for tensors in (ours, wide))
    results = y, *torch.autograd.grad(y, ours, dy)
    references = expected.detach(), *torch.autograd.grad(expected, wide, exact(dy))
    for result, reference in zip(results, references):
        # In a tiny group the gradient is a small difference of terms as large as 1 / sqrt(eps).
        scale = slack * max(reference.abs().max().item(), 10)
        assert_close(result, reference, arithmetic_of(*(t.dtype for t in ours)), scale)


# Groups that straddle vectors and tiles, odd widths, one channel a group, one group, other ranks.
SHAPES = [((2, 80, 13, 11), 8), ((1, 21, 300), 3), ((3, 8, 2, 3, 4), 8), ((5, 136), 1)]


@each_dtype
@pytest.mark.parametrize(("shape", "groups"), SHAPES)
def test_matches_the_formula(device, dtype, shape, groups):
    weight, bias = random((2, shape[1]), dtype, device)
    check(image(shape, dtype, device), groups, weight, bias, silu=len(shape) % 2 == 0)


@settings(max_examples=20)
@given(data=st.data())
def test_any_sizes_dtypes_and_strides(device, data):
    batch, groups, size, positions = (data.draw(st.integers(1, n)) for n in (3, 5, 24, 150))
    dtype = data.draw(st.sampled_from(DTYPES))
    layouts = st.sampled_from(["contiguous", "misaligned", "transposed", "gaps"])
    x, dy = (
        image((batch, groups * size, positions), dtype, device, data.draw(layouts)) for _ in "xy"
    )
    dtypes = [data.draw(st.sampled_from([None, *DTYPES])) for _ in "wb"]
    weight, bias = (d and random((groups * size,), d, device, "gaps") for d in dtypes)
    check(x, groups, weight, bias, data.draw(st.booleans()), dy)


@pytest.mark.parametrize("channels", [16, 272])
def test_statistics_survive_a_large_mean(device, channels):
    x = image((1, channels, 40, 40), device=device) + 3000
    _, statistics = ops.group_norm_forward(x, 2, None, None, 0.0, False)
    variance, mean = torch.var_mean(exact(x).reshape(1, 2, -1), 2, correction=0)
    assert_close(statistics[..., 0], mean)
    torch.testing.assert_close(exact(statistics[..., 1]), variance.rsqrt(), rtol=1e-4, atol=0)


@each_dtype
def test_statistics_survive_an_outlier_in_the_first_place(device, dtype):
    x = image((1, 32, 64, 64), dtype, device)
    x[0, 0, 0, 0] = 300
    _, statistics = ops.group_norm_forward(x, 2, None, None, 0.0, False)
    variance = exact(x).reshape(1, 2, -1).var(2, correction=0)
    torch.testing.assert_close(exact(statistics[..., 1]), variance.rsqrt(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("shape", [(0, 4, 3, 3), (2, 4, 0, 3)])
def test_empty_input_gives_zero_gradients(device, shape):
    weight = torch.ones(4, device=device, requires_grad=True)
    y = ops.group_norm(image(shape, device=device), 2, weight, None, 1e-5, True)
    y.sum().backward()
    assert y.shape == shape and weight.grad.tolist() == [0] * 4


def test_second_derivatives(device):
    x, weight, bias = (
        random(shape, torch.float64, device).requires_grad_() for shape in ((2, 4, 3), (4,), (4,))
    )

    def norm(x, weight, bias):
        return ops.group_norm(x, 2, weight, bias, 1e-5, True)

    assert torch.autograd.gradgradcheck(norm, (x, weight, bias), fast_mode=True)


def new_module(device, act="Swish", channels=24):
    module = GroupNorm(4, channels, act=act, device=device)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter)
    return module


def expected_of(module, x):
    return formula(exact(x), 4, exact(module.weight), exact(module.bias), 1e-5, bool(module.act))


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize("act", [None, "", "silu", "Swish"])
def test_module_keeps_the_dtype_and_layout_of_its_input(device, layout, act):
    module = new_module(device, act)
    x = random((2, 24, 5, 3), torch.bfloat16, device).contiguous(memory_format=layout)
    with torch.autocast(device, torch.bfloat16, enabled=act == "silu"):
        y = module(x)
    assert y.dtype == x.dtype and y.stride() == x.stride()
    assert_close(y, expected_of(module, x))
    y.backward(arranged(y.detach(), "transposed"))
    assert module.weight.grad.dtype == torch.float32 and module.weight.grad.any()


def test_module_copies_compiles_and_exports(device):
    module, x = new_module(device), image((2, 24, 5, 3), device=device)
    torch.nn.GroupNorm(4, 24).load_state_dict(module.state_dict())
    assert not GroupNorm(4, 24, affine=False).state_dict()
    for same in (
        copy.deepcopy(module),
        pickle.loads(pickle.dumps(module)),
        torch.compile(module, backend="aot_eager", fullgraph=True),
        torch.export.export(module, (x,)).module(),
    ):
        assert_close(same(x), expected_of(module, x))


def test_bad_arguments_are_named(device):
    with pytest.raises(ValueError, match="divisor of num_channels"):
        GroupNorm(5, 24)
    with pytest.raises(ValueError, match="not 'gelu'"):
        GroupNorm(4, 24, act="gelu")
    x = image((2, 8, 3, 3), device=device)
    with pytest.raises(RuntimeError, match=r"\[batch, 24, ...\]"):
        new_module(device)(x)
    with pytest.raises(RuntimeError, match="Use float32"):
        new_module(device, channels=8)(x.long())
    with pytest.raises(RuntimeError, match="multiple of the 3 groups"):
        ops.group_norm(x, 3, None, None, 1e-5, False)
    with pytest.raises(RuntimeError, match=r"bias has shape \[7\]"):
        ops.group_norm(x, 2, None, x.new_ones(7), 1e-5, False)


@pytest.mark.gpu
def test_threads_that_take_many_rows():
    weight, bias = random((2, 320), device="cuda")
    check(image((32, 320, 33, 33), torch.float16, "cuda"), 2, weight, bias, True)


# Samples for one block, for clusters whose last slab is short, and for neither.
@pytest.mark.gpu
@each_dtype
@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((9, 1280, 7, 9), 32),
        ((2, 240, 601), 8),
        ((1, 64, 47, 45), 64),
        ((2, 128, 1001), 1),
        ((1, 32, 40001), 8),
        ((3, 72, 30011), 4),
    ],
)
def test_samples_of_any_size(dtype, shape, groups):
    weight, bias = random((2, shape[1]), dtype, "cuda")
    check(image(shape, dtype, "cuda") + 2, groups, weight, bias, True)


@pytest.mark.gpu
@pytest.mark.graph
def test_a_graph_replays_both_passes_to_the_bit():
    module, x = new_module("cuda"), image((2, 24, 40, 40), torch.float16, "cuda").requires_grad_()

    def step():
        y = module(x)
        return y.detach(), *torch.autograd.grad(y, [x, *module.parameters()], x.detach())

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    x.detach().normal_()
    graph.replay()
    with no_synchronisation():
        expected = step()
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.huge
def test_a_sample_past_32_bits():
    require_gpu_memory(20)
    module, part = new_module("cuda", channels=64), image((1, 64, 1, 1024), torch.float16, "cuda")
    x = part.expand(1, 64, 2**15 + 1, 1024).contiguous(memory_format=torch.channels_last)
    results = []
    for input in (x.requires_grad_(), part.requires_grad_()):
        y = module(input)
        (dx,) = torch.autograd.grad(y, input, input.detach())
        results.append([y[:, :, -1].detach().clone(), dx[:, :, -1].clone()])
    torch.testing.assert_close(*results, rtol=2e-3, atol=2e-3)
