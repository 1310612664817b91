import copy
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from apex.contrib import openfold_triton
from apex.contrib.openfold_triton import (
    AttnBiasJIT,
    AttnNoBiasJIT,
    AttnTri,
    CanSchTriMHA,
    LayerNormSmallShapeOptImpl,
    mha,
)
from apex.contrib.openfold_triton._layer_norm_config_ampere import _auto_tuned_config_ampere
from apex.contrib.openfold_triton._layer_norm_config_hopper import _auto_tuned_config_hopper
from apex.contrib.openfold_triton.fused_adam_swa import AdamMathType, FusedAdamSWA

from . import reference
from .support import arithmetic_of, assert_close, each_dtype, exact, no_synchronisation, random


def leaves(tensors):
    return [None if t is None else t.detach().requires_grad_() for t in tensors]


def both_passes(function, tensors, dy):
    tensors = leaves(tensors)
    y = function(*tensors)
    return [y.detach(), *torch.autograd.grad(y, [t for t in tensors if t is not None], dy)]


@each_dtype
def test_layer_norm(device, dtype):
    x, dy = random((2, 1, 6, 5, 64), dtype, device)
    x, dy = x.transpose(1, 2), dy.transpose(1, 2)
    tensors = [x, *random((2, 64), arithmetic_of(dtype), device)]
    found = both_passes(lambda x, *p: LayerNormSmallShapeOptImpl.apply(x, (64,), *p), tensors, dy)
    expected = both_passes(
        lambda x, *p: torch.layer_norm(x, (64,), *p, 1e-5), map(exact, tensors), exact(dy)
    )
    assert found[0].is_contiguous() and found[0].dtype == dtype
    for actual, value in zip(found, expected):
        assert_close(actual, value, arithmetic_of(dtype))


def attention(mask, q, k, v, bias):
    """A row that is all hidden is shifted as a whole, which changes nothing."""
    scores = q @ k.mT / q.size(-1) ** 0.5 + (0 if bias is None else bias)
    if mask is not None:
        scores = scores.masked_fill((mask == 0) & (mask != 0).any(-1, keepdim=True), -math.inf)
    return scores.softmax(-1) @ v


def check_attention(function, batch, n, d, dtype, device, has_mask, has_bias, tolerance):
    # OpenFold's heads and bias are transposed views.
    q, k, v, dy = random((4, *batch, n, 2, d), dtype, device).transpose(-2, -3)
    bias = random((n, n, 2), dtype, device).movedim(-1, 0)[(None,) * len(batch)]
    mask = (torch.rand(*batch, 1, 1, n) < 0.7).to(device, dtype)
    mask.view(-1, n)[0] = 0
    mask, tensors = mask if has_mask else None, [q, k, v, bias if has_bias else None]
    found = both_passes(lambda q, k, v, bias: function(q, k, v, mask, bias), tensors, dy)
    expected = both_passes(lambda *t: attention(exact(mask), *t), map(exact, tensors), exact(dy))
    for actual, value in zip(found, expected):
        assert actual.dtype == dtype
        assert (exact(actual) - value).abs().max() <= tolerance * max(1, value.abs().max())


@settings(max_examples=15)
@given(st.lists(st.integers(1, 3), max_size=2), st.integers(1, 9), st.booleans(), st.booleans())
def test_attention_of_any_shape(device, batch, n, has_mask, has_bias):
    assert CanSchTriMHA([*batch, 2, n, 5], has_bias)
    check_attention(AttnTri, batch, n, 5, torch.float64, device, has_mask, has_bias, 1e-12)


@pytest.mark.parametrize("n", [13, 32])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 3e-3), (torch.bfloat16, 0.03)]
)
def test_attention_with_a_row_of_padding(device, dtype, tolerance, n):
    for function, has_mask, has_bias in (
        (lambda *t: AttnTri(*t, 1e9, True), True, True),
        (AttnTri, False, True),
        (lambda *t: AttnBiasJIT(*t, math.inf), True, True),
        (lambda *t: AttnNoBiasJIT(*t[:4], 1e9), True, False),
    ):
        check_attention(function, (1, 3), n, 16, dtype, device, has_mask, has_bias, tolerance)


def test_a_small_inf_and_a_bias_that_is_trained_alone(device):
    q, k, v, dy = random((4, 3, 2, 8, 16), device=device)
    mask, bias = torch.rand(3, 1, 1, 8, device=device) < 0.5, random((2, 8, 8), device=device)
    found = both_passes(lambda bias: AttnTri(q, k, v, mask, bias, 2.0), [bias], dy)
    expected = both_passes(
        lambda bias: attention(None, *map(exact, (q, k, v)), bias + (exact(mask) - 1) * 2),
        [exact(bias)],
        exact(dy),
    )
    torch.testing.assert_close(list(map(exact, found)), expected, atol=1e-5, rtol=1e-5)


def test_attention_refuses_shapes_that_do_not_fit():
    q = random((3, 2, 5, 8))
    for message, arguments in {
        "q, k and v are": (q, q[:, :, :4], q),
        "The mask is": (q, q, q, q[:, 0, :, 0]),
        "The bias is": (q, q, q, None, q.new_zeros(1, 1, 2, 5, 5)),
    }.items():
        with pytest.raises(ValueError, match=message):
            AttnTri(*arguments)
    assert not CanSchTriMHA([5, 8])


def test_the_start_of_mlperf_s_openfold():
    for results in (_auto_tuned_config_ampere, _auto_tuned_config_hopper):
        assert list(results) == [0, 1, 2, 4, 8]
        for by_kernel in results.values():
            assert by_kernel.keys() == openfold_triton._tuneable_triton_kernels.keys()
    assert openfold_triton.sync_triton_auto_tune_cache_across_gpus() is None
    assert not mha.is_enabled()
    mha.enable()
    assert mha.is_enabled()
    mha.disable()
    assert not mha.is_enabled()


def three_lists(device, dtype=torch.bfloat16):
    params = leaves([random((37, 5), device=device, layout="transposed"), random(9, device=device)])
    copies = params if dtype is None else leaves(p.to(dtype) for p in params)
    return params, copies, [torch.full_like(p, math.nan) for p in params]


def give_gradients(copies, step):
    generator = torch.Generator().manual_seed(step)
    for each in copies:
        each.grad = torch.empty_like(each).copy_(torch.randn(each.shape, generator=generator))


@pytest.mark.parametrize("dtype", [torch.bfloat16, None], ids=["copies", "same"])
@pytest.mark.parametrize("mode", AdamMathType)
def test_adam_with_averages(device, mode, dtype):
    params, copies, averages = lists = three_lists(device, dtype)
    optimizer = FusedAdamSWA(*lists, 0.75, 0.125, True, (0.8, 0.9), 0.25, mode, 0.5)
    states = [(exact(p), 0 * exact(p), 0 * exact(p)) for p in params]
    counts, means = [0, 0], [None, None]
    for step, factor in enumerate((None, 0.3, torch.tensor(0.7, device=device), 1.0)):
        give_gradients(copies, step)
        if step == 2:
            copies[1].grad = None
        for i, grad in enumerate(exact(each.grad) for each in copies):
            if grad is not None:
                counts[i] += 1
                options = 0.125, 0.8, 0.9, 0.25, counts[i], int(mode == 1), True, 0.5
                scaled = grad * (1 if factor is None else float(factor))
                states[i] = reference.adam(scaled, *states[i], *options)
            means[i] = 0.75 * means[i] + 0.25 * states[i][0] if step else states[i][0]
        optimizer.step(grad_clip_scale=factor)
        for i, param in enumerate(params):
            assert_close(param, states[i][0])
            assert_close(averages[i], means[i])
            assert torch.equal(copies[i], param.to(copies[i].dtype))
    assert optimizer.param_groups[0]["step"] == optimizer.swa_param_groups[0]["n_averaged"] == 4
    optimizer.zero_grad(set_to_none=False)
    assert not copies[0].grad.any()
    optimizer.zero_grad()
    assert copies[0].grad is None


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_from_optim_continues_torch_s_adam(device, kind, steps):
    params, copies, averages = three_lists(device)
    twins = leaves(map(exact, params))
    options = {"lr": 0.1, "betas": (0.7, 0.8), "eps": 0.01, "weight_decay": 0.3}
    optimizer, expected = kind(params[::-1], **options), kind(twins, **options)
    for step in range(steps + 2):
        if step == steps:
            optimizer = FusedAdamSWA.from_optim(optimizer, params, copies, averages, 0.9)
        give_gradients(copies, step)
        for param, twin, each in zip(params, twins, copies):
            param.grad, twin.grad = each.grad.float() if step < steps else None, exact(each.grad)
        optimizer.step()
        expected.step()
    for param, twin in zip(params, twins):
        assert_close(param, twin.detach())


def test_a_resumed_run_keeps_its_averages(device):
    lists = three_lists(device)
    optimizer = FusedAdamSWA(*lists, 0.9, lr=0.1)
    give_gradients(lists[1], 0)
    optimizer.step()
    again = copy.deepcopy(lists)
    resumed = FusedAdamSWA(*again, 0.5)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for each in (optimizer, resumed):
        give_gradients(each.compute_param_groups[0]["params"], 1)
        each.step()
    torch.testing.assert_close(again, lists, rtol=0, atol=0)


@pytest.mark.gpu
def test_a_step_does_not_wait_for_the_gpu():
    lists = three_lists("cuda")
    optimizer, factor = FusedAdamSWA(*lists, 0.9), torch.tensor(0.5, device="cuda")
    give_gradients(lists[1], 0)
    with no_synchronisation():
        optimizer.step(grad_clip_scale=factor)
        optimizer.step(grad_clip_scale=0.5)
    assert lists[2][0].isfinite().all()


def test_bad_settings():
    params, copies, averages = lists = three_lists("cpu")
    for message, wrong in {
        "empty": ([], [], [], 0.9),
        "hold 2, 1 and 2": (params, copies[:1], averages, 0.9),
        "Entry 0 .* one shape": (params, copies[::-1], averages, 0.9),
        "Entry 0 .* one dtype": (params, copies, copies, 0.9),
        "from 0 to 1": (*lists, 1.5),
    }.items():
        with pytest.raises(ValueError, match=message):
            FusedAdamSWA(*wrong)
    for option in ("amsgrad", "capturable", "master_weights"):
        with pytest.raises(NotImplementedError, match=option):
            FusedAdamSWA(*lists, 0.9, **{option: True})
    groups = [{"params": [param]} for param in params]
    with pytest.raises(RuntimeError, match="one group"):
        FusedAdamSWA(groups, copies, averages, 0.9)
    with pytest.raises(RuntimeError, match="one group"):
        FusedAdamSWA.from_optim(torch.optim.Adam(groups), *lists, 0.9)
    with pytest.raises(ValueError, match="amsgrad"):
        FusedAdamSWA.from_optim(torch.optim.Adam(params, amsgrad=True), *lists, 0.9)
