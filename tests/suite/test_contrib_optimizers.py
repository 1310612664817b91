"""The older optimizers of apex.contrib, against their formulas in float64."""

import copy
import importlib
import inspect
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import apex
from apex import optimizers
from apex.contrib.optimizers import FP16_Optimizer, FusedAdam, FusedLAMB, FusedSGD
from apex.contrib.optimizers._adam_step import legacy_adam

from .optimizing import give_gradients, new_params, saved_and_loaded, train, unit
from .support import (
    DTYPES,
    LAYOUTS,
    arithmetic_of,
    as_lists,
    assert_close,
    each_dtype,
    exact,
    no_synchronisation,
    random,
    require_gpu_memory,
    short,
)

OPERATOR_ARGUMENTS = {
    "legacy_adam": lambda device: (
        *([random(shape, device=device).abs() for shape in ((3,), (2, 5))] for _ in range(5)),
        *(0.1, 0.9, 0.99, 1e-8, 0.0, torch.full((1,), 2.0, device=device), 1, False, True, 0.1),
    )
}
SETTINGS = {"lr": 0.1, "betas": (0.8, 0.95), "eps": 1e-2, "weight_decay": 0.3}
each_half = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=short)


def formula(p, m, v, g, step, inside=False, corrects=True):
    """Return p, m and v after a step with SETTINGS on an unscaled gradient."""
    m, v = 0.8 * m + 0.2 * g, 0.95 * v + 0.05 * g * g
    root = (v + 1e-2).sqrt() if inside else v.sqrt() + 1e-2
    size = 0.1 * (1 - 0.95**step) ** 0.5 / (1 - 0.8**step) if corrects else 0.1
    return p - size * (m / root + 0.3 * p), m, v


def check_kernel(device, shapes, dtypes, layouts, scale, step=3, inside=False, corrects=True):
    """`dtypes` and `layouts` are those of p, m, v, g and perhaps the copy."""
    slots = [[random(s, d, device, how) for d, how in zip(dtypes, layouts)] for s in shapes]
    for slot in slots:
        slot[2].abs_()
    before = [[exact(tensor) for tensor in slot] for slot in slots]
    legacy_adam(as_lists(slots), 0.1, 0.8, 0.95, 1e-2, scale, step, 1 - inside, corrects, 0.3)
    for slot, (p, m, v, g, *_) in zip(slots, before):
        new = formula(p, m, v, g / float(scale), step, inside, corrects)
        for actual, expected in zip(slot[:3] + slot[4:], (*new, new[0])):
            size = max(expected.abs().max().item(), 4.0) if expected.numel() else 0.0
            assert_close(actual, expected, arithmetic_of(*dtypes), size)
        assert torch.equal(exact(slot[3]), g)


@each_dtype
@pytest.mark.parametrize("copies", [False, True])
def test_the_kernel_with_fp32_masters(device, dtype, copies):
    dtypes = [torch.float32] * 3 + [dtype] * (1 + copies)
    scale = torch.tensor(3.0, device=device) if copies else 3.0
    shapes = [(), (0,), (7, 5), (4099,), (0, 2)]
    check_kernel(device, shapes, dtypes, ["contiguous"] * 5, scale, inside=copies)


@settings(max_examples=15)
@given(
    shapes=st.lists(st.lists(st.integers(0, 17), max_size=3).map(tuple), min_size=1, max_size=3),
    dtypes=st.lists(st.sampled_from(DTYPES), min_size=4, max_size=5),
    layouts=st.lists(st.sampled_from(LAYOUTS), min_size=5, max_size=5),
    step=st.integers(1, 1000),
    inside=st.booleans(),
    corrects=st.booleans(),
)
def test_the_kernel_on_any_mix(device, shapes, dtypes, layouts, step, inside, corrects):
    check_kernel(device, shapes, dtypes, layouts, 2.0, step, inside, corrects)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grad_scale": 0}, "scale is 0"),
        ({"step": 0}, "Count steps from 1"),
        ({"beta1": 1.0}, "betas are"),
        ({"mode": 2}, "mode is 2"),
        ({"tensor_lists": [[torch.ones(2)]] * 3}, "takes 4 lists"),
        ({"tensor_lists": [[torch.ones(2)]] * 4 + [[torch.ones(3)]]}, "same sizes"),
    ],
)
def test_the_kernel_refuses_bad_arguments(change, message):
    lists = [[torch.ones(2)] for _ in range(4)]
    arguments = {"tensor_lists": lists, "lr": 0.1, "beta1": 0.9, "beta2": 0.9, "eps": 1e-8}
    arguments |= {"grad_scale": 1, "step": 1, "mode": 1, "bias_correction": 1, "weight_decay": 0}
    with pytest.raises(RuntimeError, match=message):
        legacy_adam(**arguments | change)
    assert all(tensor.eq(1).all() for (tensor,) in arguments["tensor_lists"] + lists)


@each_dtype
def test_adam_counts_the_steps_of_each_parameter(device, dtype):
    params = new_params(device, dtype)
    optimizer = FusedAdam(params, **SETTINGS, eps_inside_sqrt=True)
    for step in range(3):
        give_gradients(params, step)
        params[1].grad = None if step == 1 else params[1].grad
        expected = {}
        for param in (p for p in params if p.grad is not None):
            state, zeros = optimizer.state[param], torch.zeros(param.shape)
            moments = (exact(state.get(key, zeros)) for key in ("exp_avg", "exp_avg_sq"))
            count = state.get("step", 0) + 1
            expected[param] = formula(exact(param), *moments, exact(param.grad), count, True)[0]
        optimizer.step()
        for param, value in expected.items():
            assert_close(param, value, scale=4.0)
    assert [optimizer.state[param]["step"] for param in params] == [3, 2, 3]
    assert optimizer.state[params[0]]["exp_avg"].dtype == arithmetic_of(dtype)


@pytest.mark.parametrize("norm", [None, float, torch.tensor])
@pytest.mark.parametrize("limit", [2.0, 1e3])
def test_adam_unscales_clips_and_writes_outputs(device, norm, limit):
    params = new_params(device)
    grads = [random(p.shape, torch.bfloat16, device) * 8 for p in params]
    outputs = [torch.zeros_like(grads[0]), None, torch.zeros_like(grads[2])]
    total = torch.cat([exact(grad).flatten() for grad in grads]).norm().item()
    divisor = 8 * max(1, (total / 8 + 1e-6) / limit)
    expected = [formula(exact(p), 0, 0, exact(g) / divisor, 1)[0] for p, g in zip(params, grads)]
    optimizer = FusedAdam(params, **SETTINGS, max_grad_norm=limit)
    optimizer.step(None, iter(grads), [outputs], 8.0, norm and [norm(total)])
    for param, output, value in zip(params, outputs, expected):
        assert_close(param, value, scale=4.0)
        assert output is None or torch.equal(output, param.bfloat16())


@each_dtype
def test_sgd_unscales_and_writes_outputs(device, dtype):
    params = new_params(device)
    twins = [nn.Parameter(exact(param)) for param in params]
    options = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1, "nesterov": True}
    ours = FusedSGD([{"params": params[:1]}, {"params": params[1:]}], **options)
    theirs = torch.optim.SGD(twins, **options)
    outputs = [torch.zeros_like(param, dtype=dtype) for param in params]
    for scale in (4.0, torch.tensor(0.5, device=device)):
        grads = [random(param.shape, dtype, device) for param in params]
        for twin, grad in zip(twins, grads):
            twin.grad = exact(grad) / float(scale)
        ours.step(grads=grads, output_params=outputs, scale=scale)
        theirs.step()
    for param, output, twin in zip(params, outputs, twins):
        assert_close(param, exact(twin), scale=8.0)
        assert_close(output, exact(twin), scale=8.0)


def test_lamb_is_that_of_apex_optimizers(device):
    params = new_params(device, torch.bfloat16)
    twins = copy.deepcopy(params)
    options = 0.1, False, (0.8, 0.9), 1e-3, 0.2, False, False, False, False, 3.0
    train(FusedLAMB(params, *options), range(2))
    train(optimizers.FusedLAMB(twins, *options), range(2))
    assert all(map(torch.equal, params, twins))
    assert "use_nvlamb" not in inspect.signature(FusedLAMB).parameters


@pytest.mark.parametrize("kind", [FusedAdam, FusedSGD])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"grads": [torch.ones(1)]}, r"lengths are \[1, 1\]"),
        ({"output_params": [[torch.ones(1)], []]}, "output_params does not fit"),
        ({"grads": [torch.ones(1), torch.ones(2)]}, r"has shape \[2\]"),
        ({"grads": [None, torch.ones(1).to_sparse()]}, "sparse gradients"),
        ({"output_params": [None, torch.ones(1).int()]}, "int32 outputs"),
        ({"grads": [[None], [1.0]]}, "must be a tensor"),
        ({"scale": 0}, "one positive number"),
    ],
)
def test_a_refused_step_changes_nothing(kind, arguments, message):
    params = [unit("cpu"), unit("cpu")]
    optimizer = kind([{"params": [param]} for param in params], lr=0.1)
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        optimizer.step(**arguments)
    assert [param.item() for param in params] == [1, 1] and not optimizer.state


@pytest.mark.parametrize("kind", [FusedAdam, FusedSGD])
def test_later_groups_empty_tensors_closures_and_copies(device, kind):
    optimizer = kind([unit(device, 4), unit(device, 0)], lr=0.5)
    optimizer.add_param_group({"params": [late := unit(device, dtype=torch.bfloat16)]})
    assert optimizer.step(lambda: 7) == 7
    assert late.item() == 0.5
    assert optimizer.param_groups[0]["params"][0].tolist() == pytest.approx([0.5] * 4, abs=1e-6)
    twin = copy.deepcopy(optimizer)
    for one in (optimizer, twin):
        train(one, [0])
    assert torch.equal(twin.param_groups[1]["params"][0], late)
    optimizer.zero_grad(set_to_none=False)
    assert late.grad.item() == 0


def test_adam_resumes_exactly_with_fp32_moments(device):
    params = new_params(device, torch.bfloat16)
    train(optimizer := FusedAdam(params, **SETTINGS), range(2))
    twins = copy.deepcopy(params)
    (resumed := FusedAdam(twins)).load_state_dict(saved_and_loaded(optimizer.state_dict()))
    for one in (optimizer, resumed):
        train(one, range(2, 4))
    assert all(map(torch.equal, params, twins))
    assert resumed.state[twins[0]].keys() == {"step", "exp_avg", "exp_avg_sq"}
    assert resumed.state[twins[0]]["exp_avg"].dtype == torch.float32


@pytest.mark.parametrize("other", [torch.optim.Adam, optimizers.FusedAdam])
def test_adam_takes_the_counts_of_other_adams(other):
    params = new_params("cpu")
    train(earlier := other(params), range(2))
    (optimizer := FusedAdam(params)).load_state_dict(earlier.state_dict())
    train(optimizer, [2])
    assert [repr(optimizer.state[param]["step"]) for param in params] == ["3"] * 3


def backward(optimizer, params, step):
    """The unscaled gradients are small whole numbers, which every dtype holds exactly."""
    generator = torch.Generator().manual_seed(step)
    grads = [torch.randint(-4, 5, p.shape, generator=generator).to(p) for p in params]
    optimizer.zero_grad()
    optimizer.backward(sum((param * grad).sum() for param, grad in zip(params, grads)))
    return grads


@each_half
def test_fp16_optimizer_follows_the_formula_in_its_masters(device, dtype):
    params = [*new_params(device, dtype), unit(device, 3)]
    groups = [{"params": params[:2]}, {"params": [unused := unit(device)]}]
    optimizer = FP16_Optimizer(FusedAdam(groups, **SETTINGS), static_loss_scale=128.0)
    optimizer.add_param_group({"params": params[2:]})
    states = [(exact(param), 0, 0) for param in params]
    for step in (1, 2, 3):
        grads = backward(optimizer, params, step)
        optimizer.step()
        states = [formula(*state, exact(grad), step) for state, grad in zip(states, grads)]
    masters = optimizer.fp32_groups[0] + optimizer.fp32_groups[2]
    for param, master, (value, _, _) in zip(params, masters, states):
        assert_close(master, value, scale=4.0)
        assert master.dtype == torch.float32 and torch.equal(param, master.to(param.dtype))
    assert unused.item() == 1 and optimizer.cur_iter == 3


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_overflow_skips_the_step(device, dynamic, capsys):
    param = unit(device, dtype=torch.float16)
    optimizer = FP16_Optimizer(FusedSGD([param], lr=0.25), 2.0**16, dynamic)
    for _ in range(2):
        optimizer.zero_grad()
        optimizer.backward(param.sum())
        optimizer.step()
    assert optimizer.overflow != dynamic and "step skipped" in capsys.readouterr().out
    assert (param.item(), optimizer.cur_scale) == ((0.75, 2**15) if dynamic else (1, 2**16))


@pytest.mark.parametrize("kind", [FusedAdam, FusedSGD])
def test_fp16_optimizer_resumes_exactly(device, kind):
    def wrapped(params):
        scaling = {"init_scale": 4, "scale_window": 3}
        return FP16_Optimizer(kind(params, lr=0.01), 0, True, scaling)

    params = new_params(device, torch.float16)
    optimizer = wrapped(params)
    for step in range(2):
        backward(optimizer, params, step)
        optimizer.step()
    checkpoint = saved_and_loaded(optimizer.state_dict())
    assert checkpoint.keys() == {
        *("dynamic_loss_scale", "cur_scale", "cur_iter", "optimizer_state_dict", "fp32_groups"),
        *("last_overflow_iter", "scale_factor", "scale_window"),
    }
    twins = copy.deepcopy(params)
    (resumed := wrapped(twins)).load_state_dict(checkpoint)
    for one, each in ((optimizer, params), (resumed, twins)):
        backward(one, each, 2)
        one.step()
    assert all(map(torch.equal, optimizer.fp32_groups[0] + params, resumed.fp32_groups[0] + twins))
    assert resumed.loss_scale == optimizer.loss_scale == 8
    with pytest.raises(ValueError, match="do not have the shapes"):
        wrapped(twins[:2]).load_state_dict(checkpoint)
    with pytest.raises(KeyError, match="lacks"):
        resumed.load_state_dict(checkpoint["optimizer_state_dict"])


def test_fp16_optimizer_serves_schedulers_and_clients_that_probe_it():
    param = unit("cpu", dtype=torch.float16)
    optimizer = FP16_Optimizer(FusedSGD([param], lr=0.5))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for _ in range(2):
        optimizer.step()
        scheduler.step()
    assert param.item() == 0.25
    assert not hasattr(optimizer, "update_master_grads")
    assert not hasattr(optimizer, "clip_master_grads")
    for other in (torch.optim.Adam, optimizers.FusedAdam, FusedLAMB):
        with pytest.raises(TypeError, match=r"apex\.fp16_utils\.FP16_Optimizer"):
            FP16_Optimizer(other([param]))


def test_the_package_is_an_attribute_and_needs_neither_add_on_nor_sharding(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("apex.contrib.optimizers")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr(importlib.import_module("apex.contrib"), "optimizers")
    monkeypatch.setitem(sys.modules, "fused_adam_cuda", None)
    apex.contrib.optimizers.FusedAdam([param := unit("cpu")], lr=0.1).step()
    assert param.item() == pytest.approx(0.9)
    assert not [name for name in sys.modules if "contrib.optimizers.distributed" in name]
    assert "optimizers" in dir(apex.contrib) and not hasattr(apex.contrib, "torchsched")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [FusedAdam, FusedSGD])
def test_a_step_does_not_wait_for_the_gpu(kind):
    param, scale = unit("cuda", 5), torch.full((1,), 2.0, device="cuda")
    optimizer = kind([{"params": [param], "max_grad_norm": 0.1}], lr=0.1)
    with no_synchronisation():
        optimizer.step(scale=scale)
    assert param.tolist() == pytest.approx([0.9 if kind is FusedAdam else 0.95] * 5, abs=1e-5)


@pytest.mark.gpu
@pytest.mark.huge
def test_past_2_31_elements():
    require_gpu_memory(18)
    p, m, v, g = (torch.zeros(2**31 + 8, dtype=torch.bfloat16, device="cuda") for _ in range(4))
    g[-1] = 1
    legacy_adam([[p], [m], [v], [g]], 0.5, 0.9, 0.999, 1e-8, 1.0, 1, 1, 1, 0.0)
    assert p[-2:].tolist() == [0, -0.5] and p[:16].eq(0).all()
