"""The launcher, through multi_tensor_scale and multi_tensor_l2norm."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import amp_C
from apex.multi_tensor_apply import MultiTensorApply, multi_tensor_applier

from .support import (
    DTYPES,
    LAYOUTS,
    arithmetic_of,
    assert_close,
    each_dtype,
    exact,
    new_flag,
    random,
    short,
)

# Around the sizes of a vector, a round and a chunk, with empty tensors first, inside and last.
SIZES = [0, 1, 7, 8, 2047, 2048, 4096, 4097, 0, 16384, 16385, 50001, 0]


def scale(flag, sources, targets, factor):
    return multi_tensor_applier(amp_C.multi_tensor_scale, flag, [sources, targets], factor)


def l2norm(flag, tensors, per_tensor=True):
    return multi_tensor_applier(amp_C.multi_tensor_l2norm, flag, [tensors], per_tensor)


def check_norms(tensors, device):
    flag = new_flag(device)
    total, each = l2norm(flag, tensors)
    expected = torch.stack([exact(tensor).square().sum().sqrt() for tensor in tensors])
    assert (total.dtype, each.dtype, flag.item()) == (torch.float32, torch.float32, 0)
    torch.testing.assert_close(exact(each), expected, rtol=1e-6, atol=0)
    torch.testing.assert_close(exact(total), expected.norm().reshape(1), rtol=1e-6, atol=0)


def test_applier_passes_everything_to_any_callable():
    assert multi_tensor_applier.available
    assert multi_tensor_applier.chunk_size == 65536
    assert MultiTensorApply(7)(lambda *args: args, "flag", "lists", 1) == (7, "flag", "lists", 1)


@each_dtype
@pytest.mark.parametrize("target_dtype", DTYPES, ids=short)
def test_scale(device, dtype, target_dtype):
    sources = [random(size, dtype, device) for size in SIZES]
    targets = [torch.full_like(source, math.nan, dtype=target_dtype) for source in sources]
    before, flag = [exact(source) for source in sources], new_flag(device)
    assert scale(flag, sources, targets, 0.3) is None
    assert flag.item() == 0
    for source, target, values in zip(sources, targets, before):
        assert_close(target, values * 0.3, arithmetic_of(dtype, target_dtype))
        assert torch.equal(exact(source), values)


@each_dtype
def test_l2norm(device, dtype):
    check_norms([random(size, dtype, device) for size in SIZES], device)


@pytest.mark.parametrize("per_tensor", [False, None])
def test_l2norm_total_alone(device, per_tensor):
    flag = torch.zeros(1, 1, dtype=torch.int32, device=device)
    total, each = l2norm(flag, [torch.tensor([3.0, 4.0], device=device)], per_tensor)
    assert (total.tolist(), each.shape) == ([5.0], (0,))


def test_more_tensors_than_one_launch_holds_with_dtypes_interleaved(device):
    tensors = [random(1 + i % 9, DTYPES[i % 7 % 4], device) for i in range(1100)]
    check_norms(tensors, device)
    expected = [exact(tensor) * 2 for tensor in tensors]
    scale(new_flag(device), tensors, tensors, 2)
    assert torch.equal(torch.cat([exact(tensor) for tensor in tensors]), torch.cat(expected))


def test_nothing_to_do(device):
    for tensors in ([], [torch.empty(0, device=device)]):
        flag = new_flag(device)
        scale(flag, tensors, tensors, 2)
        total, each = l2norm(flag, tensors)
        assert (total.item(), each.tolist(), flag.item()) == (0, [0] * len(tensors), 0)


slots = st.tuples(
    st.lists(st.integers(0, 20), max_size=3).map(tuple),
    *[st.sampled_from(DTYPES), st.sampled_from(LAYOUTS)] * 2,
)


@given(slots=st.lists(slots, min_size=1, max_size=5))
def test_elements_pair_by_index_in_any_layout(device, slots):
    sources = [random(shape, dtype, device, layout) for shape, dtype, layout, _, _ in slots]
    targets = [random(shape, dtype, device, layout) for shape, _, _, dtype, layout in slots]
    scale(new_flag(device), sources, targets, -1.5)
    for source, target in zip(sources, targets):
        assert_close(target, exact(source) * -1.5)
    check_norms(sources, device)


def test_channels_last_into_a_flat_buffer_and_back(device):
    image = random((2, 3, 4, 5), device=device).contiguous(memory_format=torch.channels_last)
    flat, back = image.new_zeros(120), torch.zeros_like(image)
    scale(new_flag(device), [image], [flat], 1)
    scale(new_flag(device), [flat], [back], 1)
    assert torch.equal(flat, image.reshape(-1))
    assert torch.equal(back, image)


@each_dtype
@pytest.mark.parametrize("start", [1, 8])
def test_neighbours_are_not_written(device, dtype, start):
    buffer = torch.ones(start + 4099 + 5000, dtype=dtype, device=device)
    view = buffer[start : start + 4099]
    scale(new_flag(device), [view], [view], 2)
    assert buffer.tolist() == [1] * start + [2] * 4099 + [1] * 5000


@each_dtype
@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("index", [0, 20000, -1])
def test_non_finite_input_sets_the_flag(device, dtype, bad, index):
    sources = [torch.ones(size, dtype=dtype, device=device) for size in (5, 20003, 5)]
    sources[1][index] = bad
    targets, flag = [torch.zeros_like(source) for source in sources], new_flag(device)
    scale(flag, sources, targets, 2)
    assert flag.item() == 1
    for source, target in zip(sources, targets):
        torch.testing.assert_close(target, source * 2, equal_nan=True)

    flag = new_flag(device)
    total, each = l2norm(flag, sources)
    assert (flag.item(), total.isfinite().item()) == (1, False)
    assert each.isfinite().tolist() == [True, False, True]


def test_scale_judges_its_input_and_l2norm_its_sum(device):
    large, flag = torch.full((5000,), 3e38, device=device), new_flag(device)
    scale(flag, [large], [torch.empty_like(large, dtype=torch.float16)], 2)
    assert flag.item() == 0
    assert l2norm(flag, [torch.full((5000,), 1e19, device=device)])[0].item() == math.inf
    assert flag.item() == 1


def test_a_set_flag_is_kept_and_stops_nothing(device):
    x, flag = torch.ones(4, device=device), new_flag(device) + 1
    scale(flag, [x], [x], 2)
    assert (l2norm(flag, [x])[0].item(), flag.item()) == (4, 1)


@each_dtype
def test_scale_given_as_a_tensor(device, dtype):
    x = torch.ones(3, device=device)
    for factor in (torch.tensor(2, dtype=dtype), torch.tensor([4], dtype=dtype, device=device)):
        scale(new_flag(device), [x], [x], factor)
    assert x.tolist() == [8, 8, 8]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_parameters_are_written_in_place(device, layout):
    param = random((3, 4), device=device, layout=layout).detach().requires_grad_()
    expected = exact(param) * 2
    scale(new_flag(device), [param], [param], 2)
    assert torch.equal(exact(param), expected)
    assert param.is_leaf


def test_a_moving_average_runs_over_a_state_dict_with_a_counter(device):
    average, model = (torch.nn.BatchNorm1d(3).to(device) for _ in range(2))
    for _ in range(7):
        model(random((4, 3), device=device))
    scale(new_flag(device), [model.num_batches_tracked], [average.num_batches_tracked], 1)
    old, new = (list(each.state_dict().values()) for each in (average, model))
    expected = [0.999 * exact(a) + 0.001 * exact(b) for a, b in zip(old, new)]
    amp_C.multi_tensor_axpby(1, new_flag(device), [old, new, old], 0.999, 0.001, -1)
    for actual, value in zip(old[:-1], expected):
        assert_close(actual, value)
    assert average.num_batches_tracked.item() == 7


def test_l2norm_is_the_same_every_time(device):
    tensors = [random(300_000, device=device) for _ in range(3)]
    assert len({l2norm(new_flag(device), tensors)[0].item() for _ in range(5)}) == 1


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: [], "list 1 has 1 tensors, but list 0 has 2"),
        (lambda x: [x[:3]], r"tensor 1 has shape \[3\] in list 1"),
        (lambda x: [x.cfloat()], "tensor 1 of list 1 is torch.complex64"),
        (lambda x: [x.to_sparse()], "sparse"),
        (lambda x: [x.to("meta")], "is on meta"),
        (lambda x: [x[:1].expand(4)], "share one address"),
    ],
)
def test_bad_lists_are_refused_before_anything_is_written(device, spoil, message):
    x, first = torch.ones(4, device=device), torch.zeros(4, device=device)
    with pytest.raises(RuntimeError, match=message):
        scale(new_flag(device), [x, x], [first, *spoil(x.clone())], 2)
    assert first.tolist() == [0] * 4


def test_bad_flag_and_list_count_are_refused(device):
    x = torch.ones(4, device=device)
    for flag in (torch.zeros(1, device=device), new_flag(device).repeat(2)):
        with pytest.raises(
            RuntimeError, match=r"noop_flag must be a one-element torch.int32 tensor"
        ):
            scale(flag, [x], [x], 2)
    with pytest.raises(RuntimeError, match=r"takes 2 lists of tensors \(in, out\)"):
        amp_C.multi_tensor_scale(1, new_flag(device), [[x]], 2)
    assert x.tolist() == [1] * 4
