"""The arithmetic and the options of each optimizer other than FusedAdam."""

import pytest
import torch
from torch import nn

import apex
from apex.optimizers import (
    FusedAdagrad,
    FusedAdam,
    FusedLAMB,
    FusedLARS,
    FusedMixedPrecisionLamb,
    FusedNovoGrad,
    FusedSGD,
)

from . import reference
from .optimizing import give_gradients, new_params, saved_and_loaded, train, unit
from .support import assert_close, exact

TORCH_TWINS = [
    (FusedSGD, torch.optim.SGD, {}),
    (FusedSGD, torch.optim.SGD, {"momentum": 0.9, "dampening": 0.3}),
    (FusedSGD, torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
    (FusedAdagrad, torch.optim.Adagrad, {"eps": 1e-3}),
]


@pytest.mark.parametrize(("ours", "theirs", "options"), TORCH_TWINS)
@pytest.mark.parametrize("done", [0, 3])
def test_resumes_from_torch_and_follows_it_in_float64(device, ours, theirs, options, done):
    twins = new_params("cpu", torch.float64)
    expected = theirs(twins, lr=0.1, weight_decay=0.1, **options)
    train(expected, range(done))
    params = [nn.Parameter(twin.detach().to(device, torch.float32)) for twin in twins]
    optimizer = ours(params, lr=9)
    optimizer.load_state_dict(saved_and_loaded(expected.state_dict()))
    train(expected, range(done, 6))
    train(optimizer, range(done, 6))
    for param, twin in zip(params, twins):
        assert_close(param, twin.detach())


def test_adagrad_refuses_a_checkpoint_with_lr_decay():
    checkpoint = torch.optim.Adagrad([unit("cpu")], lr_decay=0.1).state_dict()
    with pytest.raises(ValueError, match=r"lr_decay=0\.1"):
        FusedAdagrad([unit("cpu")]).load_state_dict(checkpoint)


def follow(optimizer, state_count, formula):
    """Compare three steps with `formula(step, all gradients, g, p, *state) -> (p, *state)`."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    expected = [[exact(p), *[torch.zeros_like(exact(p))] * state_count] for p in params]
    for step in (1, 2, 3):
        give_gradients(params, step)
        grads = [exact(param.grad) for param in params]
        expected = [formula(step, grads, g, *values) for g, values in zip(grads, expected)]
        optimizer.step()
    for param, values in zip(params, expected):
        assert_close(param, values[0], scale=4)


def two_groups(device):
    params = new_params(device)
    return [{"params": params[:2]}, {"params": params[2:]}]


def test_sgd_with_decay_after_momentum(device):
    optimizer = FusedSGD(two_groups(device), 0.1, 0.9, 0.2, 0.3, wd_after_momentum=True)
    follow(
        optimizer, 1, lambda n, _, *x: reference.sgd(*x, 0.3, 0.9, 0.2, 0.1, False, n == 1, True, 1)
    )


def test_adagrad_w_mode(device):
    optimizer = FusedAdagrad(two_groups(device), 0.1, 1e-3, 0.3, adagrad_w_mode=True)
    follow(optimizer, 1, lambda n, _, *x: reference.adagrad(*x, 0.1, 1e-3, 1, 0.3))


@pytest.mark.parametrize("flip", [False, True])
def test_lars(device, flip):
    groups = [{**group, "is_skipped": flip} for group in two_groups(device)]
    optimizer = FusedLARS(groups, 0.1, 0.9, 0, 0.3, 0.5, 0.01, nesterov=flip)
    follow(
        optimizer,
        1,
        lambda n, _, *x: reference.lars(*x, 0.1, 0.5, 0.01, 0.3, 0.9, flip, flip, 0, False),
    )


def test_lars_carries_on_after_a_gradient_that_is_not_finite(device):
    spoilt, param = unit(device), unit(device)
    spoilt.grad.fill_(float("inf"))
    FusedLARS([spoilt, param], lr=0.5, trust_coefficient=1).step()
    assert param.item() == 0.5


@pytest.mark.parametrize("make", [FusedLAMB, FusedMixedPrecisionLamb])
@pytest.mark.parametrize(("flip", "decay"), [(False, 0), (False, 0.3), (True, 0), (True, 0.3)])
def test_lamb_clips_all_groups_together(device, make, flip, decay):
    def formula(step, grads, g, p, m, v):
        norm, on = torch.cat([grad.flatten() for grad in grads]).norm(), int(not flip)
        u, m, v = reference.lamb_update(
            g, p, m, v, 0.9, 0.999, 0.01, step, on, decay, on, on, norm, 20
        )
        return reference.lamb_step(p, u, 0.1, flip or decay), m, v

    switches = dict.fromkeys(("bias_correction", "adam_w_mode", "grad_averaging"), not flip)
    options = {"eps": 0.01, "weight_decay": decay, "max_grad_norm": 20, "use_nvlamb": flip}
    follow(make(two_groups(device), 0.1, **switches, **options), 2, formula)


def test_mixed_lamb_keeps_masters_for_the_reduced_dtype(device):
    params = [unit(device), unit(device)]
    optimizer = FusedMixedPrecisionLamb(
        params, 1e-3, step=5, reduced_precision_dtype=torch.bfloat16
    )
    params[0].grad, params[0].data = None, params[0].data.bfloat16()
    for _ in range(10):
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer.step()
    master, none = optimizer.param_groups_full_precision[0]["params"]
    assert (master.item(), none) == (pytest.approx(0.999**10, abs=1e-4), None)
    assert params[0].item() == 0.98828125
    assert optimizer.state[params[0]]["exp_avg"].dtype == torch.float32
    assert optimizer.param_groups[0]["step"].tolist() == [15]


@pytest.mark.filterwarnings("ignore:GradScaler is going to stop")
def test_mixed_lamb_clips_unscaled_gradients_and_skips_an_overflow(device):
    param = nn.Parameter(torch.ones(4, dtype=torch.float16, device=device))
    optimizer = FusedMixedPrecisionLamb([param], 0.5, reduced_precision_dtype=torch.float16)
    scaler = torch.amp.GradScaler(device, init_scale=2.0**16)
    for _ in range(2):
        optimizer.zero_grad()
        scaler.scale(param.float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert optimizer.state[param]["exp_avg"].tolist() == pytest.approx([0.05] * 4)
    param.grad.fill_(float("nan"))
    optimizer.step()
    assert (param.tolist(), optimizer.param_groups[0]["step"].item()) == ([0.5] * 4, 1)


@pytest.mark.parametrize("norm_type", [0, 2])
@pytest.mark.parametrize("flip", [False, True])
def test_novograd(device, norm_type, flip):
    def formula(step, _, g, p, m, n):
        if step == 1:
            n = g.norm(norm_type or torch.inf) * (not flip)
        options = 0.1, 0.9, 0.8, 0.01, step, 1, 0.3, 1, int(not flip), norm_type
        return reference.novograd(g, p, m, n, *options)

    options = {"reg_inside_moment": flip, "init_zero": flip, "norm_type": norm_type}
    follow(
        FusedNovoGrad(two_groups(device), 0.1, True, (0.9, 0.8), 0.01, 0.3, **options), 2, formula
    )


def test_novograd_loads_apexs_two_vectors_of_norms(device):
    dtypes = torch.float32, torch.float16, torch.float32, torch.bfloat16
    params = [unit(device) for _ in dtypes]
    optimizer = FusedNovoGrad(params)
    checkpoint = optimizer.state_dict()
    checkpoint["state"] = {i: {"exp_avg": torch.ones(1, dtype=d)} for i, d in enumerate(dtypes)}
    checkpoint["param_groups"][0].update(step=5, exp_avg_sq=[*torch.tensor([[2.0, 4], [1, 3]])])
    optimizer.load_state_dict(checkpoint)
    assert [optimizer.state[param]["running_norm"].item() for param in params] == [1, 2, 3, 4]
    del checkpoint["state"][0]
    with pytest.raises(ValueError, match=r"must hold \[2, 1\] norms .* but holds \[2, 2\]"):
        optimizer.load_state_dict(checkpoint)


@pytest.mark.parametrize("make", [FusedSGD, FusedLARS])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "required .* lr"),
        ({"lr": -1}, "lr is -1"),
        ({"lr": 1, "momentum": -1}, "momentum is -1"),
        ({"lr": 1, "weight_decay": -1}, "weight_decay is -1"),
        ({"lr": 1, "nesterov": True}, "nesterov"),
        ({"lr": 1, "nesterov": True, "momentum": 0.9, "dampening": 0.1}, "nesterov"),
    ],
)
def test_bad_momentum_options(make, options, message):
    with pytest.raises(ValueError, match=message):
        make([unit("cpu")], **options)


@pytest.mark.parametrize("make", [FusedAdam, FusedLAMB, FusedMixedPrecisionLamb, FusedNovoGrad])
def test_amsgrad_is_refused(make):
    with pytest.raises(RuntimeError, match="AMSGrad"):
        make([unit("cpu")], amsgrad=True)


def test_novograd_refuses_another_norm():
    with pytest.raises(RuntimeError, match="norm_type is 1"):
        FusedNovoGrad([unit("cpu")], norm_type=1).step()


@pytest.mark.parametrize(
    "name", ["FusedLAMB", "FusedMixedPrecisionLamb", "FusedLARS", "FusedNovoGrad", "LARC"]
)
def test_a_layerwise_optimizer_refuses_fsdps_flat_parameter(name):
    from torch.distributed.fsdp import FlatParameter

    flat = FlatParameter(torch.ones(4))
    with pytest.raises(ValueError, match=f"{name} needs the norm of each layer"):
        if name == "LARC":
            apex.parallel.LARC(apex.optimizers.FusedSGD([flat], lr=0.1))
        else:
            getattr(apex.optimizers, name)([flat], lr=0.1)
