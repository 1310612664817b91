"""Every setting is a key of the group, is obeyed there, and is carried by a checkpoint."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from apex import optimizers
from apex.contrib import optimizers as older

from .optimizing import new_params, saved_and_loaded, train, unit
from .support import assert_close, exact
from .test_optimizers import each_optimizer

SGD = partial(optimizers.FusedSGD, momentum=0.9)
# A class, an argument with a value that is not its default, and the attribute that then holds what.
SWITCHES = [
    (optimizers.FusedAdam, "adam_w_mode", False, "adam_w_mode", 0),
    (optimizers.FusedLAMB, "adam_w_mode", False, "adam_w_mode", 0),
    (optimizers.FusedLAMB, "use_nvlamb", True, "use_nvlamb", 1),
    (optimizers.FusedMixedPrecisionLamb, "use_nvlamb", True, "use_nvlamb", 1),
    (optimizers.FusedAdagrad, "adagrad_w_mode", True, "adagrad_w_mode", 1),
    (optimizers.FusedNovoGrad, "reg_inside_moment", True, "moment_mode", 0),
    (SGD, "wd_after_momentum", True, "wd_after_momentum", 1),
    (
        partial(optimizers.FusedLARS, momentum=0.9),
        "wd_after_momentum",
        True,
        "wd_after_momentum",
        1,
    ),
    (partial(older.FusedAdam, eps=0.1), "eps_inside_sqrt", True, "eps_mode", 0),
]


@pytest.mark.parametrize(("make", "argument", "value", "attribute", "shown"), SWITCHES)
def test_a_switch_is_loaded_and_can_be_written(device, make, argument, value, attribute, shown):
    start = new_params(device)

    def new(**options):
        params = copy.deepcopy(start)
        groups = [{"params": params[:2], "weight_decay": 0.5}, {"params": params[2:]}]
        return params, make(groups, lr=0.1, weight_decay=0, **options)

    given, loaded, written, default = new(**{argument: value}), new(), new(), new()
    loaded[1].load_state_dict(saved_and_loaded(given[1].state_dict()))
    setattr(written[1], attribute, shown)
    for _, optimizer in (given, loaded, written, default):
        train(optimizer, range(3))
    for params, optimizer in (given, loaded, written):
        assert getattr(optimizer, attribute) == shown != getattr(default[1], attribute)
        torch.testing.assert_close(params, given[0], rtol=0, atol=0)
    assert not all(map(torch.equal, given[0], default[0]))


def test_torchs_kind_of_decay_is_taken_from_its_checkpoint():
    checkpoint = torch.optim.Adam([unit("cpu")], weight_decay=0.1).state_dict()
    checkpoint["param_groups"][0]["decoupled_weight_decay"] = False  # saved from PyTorch 2.6 on
    optimizer = optimizers.FusedAdam([unit("cpu")])
    optimizer.load_state_dict(checkpoint)
    assert optimizer.adam_w_mode == 0


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(optimizers.FusedAdam, torch.optim.AdamW), (SGD, partial(torch.optim.SGD, momentum=0.9))],
)
def test_maximize_is_torchs(device, ours, theirs):
    params = new_params(device)
    twins = [nn.Parameter(exact(param)) for param in params]
    for make, each in ((ours, params), (theirs, twins)):
        groups = [{"params": each[:2], "maximize": True}, {"params": each[2:]}]
        train(make(groups, lr=0.1, weight_decay=0.1), range(3))
    for param, twin in zip(params, twins):
        assert_close(param, twin.detach())


@each_optimizer
@pytest.mark.parametrize("beside", [False, True])
def test_a_tensor_stays_the_learning_rate_across_a_load(device, make, beside):
    lr, param = torch.tensor(0.5, device=device if beside else "cpu"), unit(device)
    optimizer = make([param], lr=lr)
    for _ in range(2):
        lr.fill_(0.0)
        optimizer.step()
        assert param.item() == 1
        lr.fill_(0.25)
        saved = saved_and_loaded(optimizer.state_dict())
        lr.fill_(9)
        optimizer.load_state_dict(saved)
        assert lr.item() == 0.25
    optimizer.step()
    assert param.item() < 1


@each_optimizer
@pytest.mark.parametrize("setting", [{"amsgrad": True}, {"lr_decay": 0.1}])
def test_a_setting_that_only_torch_has_is_refused_in_a_group(make, setting):
    with pytest.raises(ValueError, match=r"Give its parameters to an optimizer of torch\.optim"):
        make([{"params": [unit("cpu")], **setting}])


@pytest.mark.parametrize("betas", [(1.0, 0.9), (0.9, -0.1), (0.9, 1.5)])
def test_bad_betas_are_refused_at_once(betas):
    with pytest.raises(ValueError, match=r"Both must be in \[0, 1\)"):
        optimizers.FusedAdam([unit("cpu")], betas=betas)


@pytest.mark.parametrize("make", [optimizers.FusedLAMB, optimizers.FusedMixedPrecisionLamb])
def test_lambs_limit_is_the_groups_and_follows_the_defaults(device, make):
    params = unit(device, 8), unit(device, 8)
    groups = [{"params": params[0]}, {"params": params[1], "max_grad_norm": 2}]
    optimizer = make(groups, betas=(0, 0.9))
    for expected in ([0.25, 0.5], [0.125, 0.125]):
        optimizer.step()
        moments = [optimizer.state[p]["exp_avg"][0].item() for p in params]
        assert moments == pytest.approx(expected)
        optimizer.defaults["max_grad_norm"] = 0.5


@pytest.mark.parametrize(
    "make", [optimizers.FusedLAMB, optimizers.FusedAdagrad, optimizers.FusedNovoGrad]
)
def test_small_gradients_move_an_fp16_parameter_as_far_as_an_fp32_one(device, make):
    params = [unit(device, 4, dtype) for dtype in (torch.float16, torch.float32)]
    for param in params:
        optimizer = make([param], lr=0.02, weight_decay=0)
        for _ in range(10):
            param.grad = torch.full_like(param, 2**-22)
            optimizer.step()
    assert params[1][0] < 0.995
    torch.testing.assert_close(params[0].float(), params[1].detach(), rtol=0, atol=3e-3)


def test_sgd_in_fp16_stays_near_torchs(device):
    for _ in range(5):
        param = nn.Parameter(torch.rand(4096, device=device).half())
        twin, options = copy.deepcopy(param), {"lr": 0.25, "momentum": 0.125}
        ours, theirs = optimizers.FusedSGD([param], **options), torch.optim.SGD([twin], **options)
        for _ in range(7):
            param.grad = torch.rand(4096, device=device).half()
            twin.grad = param.grad.clone()
            ours.step()
            theirs.step()
        assert (param - twin).abs().max() <= 1e-3
