"""The rest of amp_C's scaling and norms, apex_C, and clip_grad_norm_."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import amp_C
import apex_C
from apex.contrib.clip_grad import clip_grad_norm_

from .optimizing import give_gradients, new_params, unit
from .support import (
    arithmetic_of,
    assert_close,
    each_dtype,
    exact,
    new_flag,
    no_synchronisation,
    random,
)

SIZES = [0, 3, 4096, 20001]


@each_dtype
@pytest.mark.parametrize("wide", [False, True])
def test_axpby_in_place(device, dtype, wide):
    xs = [random(size, dtype, device) for size in SIZES]
    ys = [random(size, torch.float32 if wide else dtype, device) for size in SIZES]
    expected, flag = [0.25 * exact(x) - 3 * exact(y) for x, y in zip(xs, ys)], new_flag(device)
    amp_C.multi_tensor_axpby(1, flag, [xs, ys, ys], torch.tensor(0.25, device=device), -3, -1)
    assert flag.item() == 0
    for y, values in zip(ys, expected):
        assert_close(y, values, arithmetic_of(dtype))


@pytest.mark.parametrize("checked", [-1, 0, 1])
@pytest.mark.parametrize("spoilt", [0, 1])
def test_axpby_checks_what_it_is_asked_to(device, checked, spoilt):
    lists, flag = [[torch.ones(9, device=device)] for _ in range(3)], new_flag(device)
    lists[spoilt][0][4] = math.inf
    amp_C.multi_tensor_axpby(1, flag, lists, 1, 1, checked)
    assert flag.item() == (checked in (-1, spoilt))
    assert lists[2][0][3:5].tolist() == [2, math.inf]
    with pytest.raises(RuntimeError, match="arg_to_check is 2"):
        amp_C.multi_tensor_axpby(1, flag, lists, 1, 1, 2)


@each_dtype
def test_forms_of_l2norm(device, dtype):
    xs, flag = [random(size, dtype, device) for size in SIZES], new_flag(device)
    before, quarter = [exact(x) for x in xs], torch.tensor([0.25], device=device)
    each = torch.stack([x.norm() for x in before])
    for factor, (total, norms) in [
        (1, amp_C.multi_tensor_l2norm_mp(1, flag, [xs], True)),
        (0.25, amp_C.multi_tensor_unscale_l2norm(1, flag, [xs], quarter, True)),
        (1, amp_C.multi_tensor_l2norm_scale(1, flag, [xs, xs], 3, True)),
    ]:
        assert_close(norms, each * factor)
        assert_close(total, each.norm().reshape(1) * factor)
    for x, values in zip(xs, before):
        assert_close(x, values * 3, arithmetic_of(dtype))
    assert flag.item() == 0


def test_unscaling_comes_before_squaring(device):
    x, flag = torch.tensor([3.0, 4.0], device=device) * 2.0**100, new_flag(device)
    total, each = amp_C.multi_tensor_unscale_l2norm(
        1, flag, [[x]], x.new_full([1], 2.0**-100), None
    )
    assert (total.item(), each.shape, flag.item()) == (5, (0,), 0)
    amp_C.multi_tensor_l2norm_scale(1, flag, [[x], [x]], 2.0**-100, False)
    assert (x.tolist(), flag.item()) == ([3, 4], 1)


@given(overflows=st.lists(st.booleans(), max_size=12), hysteresis=st.integers(1, 3))
def test_update_scale_hysteresis(device, overflows, hysteresis):
    scale, growth, left = 2.0**126, 0, hysteresis
    state = torch.tensor([scale], device=device), new_flag(device), new_flag(device) + left
    for overflow in overflows:
        growth, left = (0, left - 1) if overflow else (growth + 1, hysteresis)
        scale *= 0.25 if left <= 0 else 2 if growth == 2 and scale < 2.0**127 else 1
        growth %= 2
        found = state[0].new_tensor([overflow])
        assert amp_C.update_scale_hysteresis(*state, found, 2, 0.25, 2, hysteresis) is state[0]
        assert [tensor.item() for tensor in state] == [scale, growth, left]


def test_update_scale_hysteresis_checks_its_tensors(device):
    scale = torch.ones(1, device=device)
    with pytest.raises(RuntimeError, match=r"hysteresis_tracker must be a one-element torch.int32"):
        amp_C.update_scale_hysteresis(scale, new_flag(device), scale, scale, 2, 0.5, 1, 1)


def test_flatten_and_back(device):
    tensors = [
        random(shape, device=device, layout="transposed") for shape in ((2, 3), (), (0, 2), (4,))
    ]
    flat = apex_C.flatten(tensors)
    assert flat.tolist() == [value for tensor in tensors for value in tensor.reshape(-1).tolist()]
    views = apex_C.unflatten(flat, tensors)
    flat.mul_(2)
    torch.testing.assert_close(views, [tensor * 2 for tensor in tensors])
    with pytest.raises(RuntimeError, match="at least 11 elements"):
        apex_C.unflatten(flat[1:], tensors)
    with pytest.raises(RuntimeError, match="no tensors"):
        apex_C.flatten([])


@each_dtype
@pytest.mark.parametrize("max_norm", [2, 1000])
@pytest.mark.parametrize("norm_type", [2, math.inf])
def test_clip_grad_norm(device, dtype, max_norm, norm_type):
    params = [*new_params(device, dtype), unit(device, 0, dtype)][: 4 if norm_type == 2 else 3]
    give_gradients(params, 0)
    before = [exact(param.grad) for param in params]
    norm = torch.cat([grad.flatten() for grad in before]).norm(norm_type)
    total = clip_grad_norm_(iter([*params, torch.ones(1, device=device)]), max_norm, norm_type)
    assert total.shape == ()
    assert_close(total, norm, arithmetic_of(dtype))
    for param, grad in zip(params, before):
        # torch's own, which takes the other norms, rounds the factor to the gradients' dtype.
        arithmetic = arithmetic_of(dtype) if norm_type == 2 else dtype
        assert_close(param.grad, grad * min(1, max_norm / (norm + 1e-6)), arithmetic)


def test_clipping_odd_cases(device):
    param = unit(device, 4)
    assert clip_grad_norm_([], 1).item() == 0
    assert clip_grad_norm_(param, 1).item() == 2
    param.grad[0] = math.inf
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(param, 1, error_if_nonfinite=True)
    assert param.grad[1].item() == pytest.approx(0.5)
    assert clip_grad_norm_(param, 1).item() == math.inf


@pytest.mark.gpu
def test_clipping_does_not_wait_and_spans_devices():
    params = [unit("cuda", 9), unit("cuda", 16, torch.bfloat16), unit("cpu", 144)]
    with no_synchronisation():
        total = clip_grad_norm_(params[:2], 100)
    assert (total.item(), clip_grad_norm_(params, 1.3).item()) == (5, 13)
    assert [param.grad[0].item() for param in params] == pytest.approx([0.1] * 3, rel=1e-2)
