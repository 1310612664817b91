import copy

import pytest
import torch
from torch import nn

from apex.normalization import FusedLayerNorm
from apex.optimizers import FusedAdam

from .optimizing import give_gradients, new_params, train, unit
from .support import assert_close, exact, random

MODES = {
    "plain": {},
    "capturable": {"capturable": True},
    "master": {"capturable": True, "master_weights": True},
}
each_mode = pytest.mark.parametrize("mode", MODES.values(), ids=list(MODES))


@each_mode
@pytest.mark.parametrize("adam_w_mode", [True, False])
def test_follows_torch_in_float64_with_groups_and_a_scheduler(device, mode, adam_w_mode):
    params = new_params(device)
    twins = [nn.Parameter(exact(param)) for param in params]

    def run(make, params, **options):
        groups = [{"params": params[:2]}, {"params": params[2:], "lr": 0.02, "betas": (0.8, 0.9)}]
        optimizer = make(groups, lr=0.01, weight_decay=0.1, **options)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        for step in range(8):
            train(optimizer, [step])
            scheduler.step()

    run(FusedAdam, params, adam_w_mode=adam_w_mode, **mode)
    run(torch.optim.AdamW if adam_w_mode else torch.optim.Adam, twins)
    for param, twin in zip(params, twins):
        assert_close(param, twin.detach())


@each_mode
def test_a_group_added_later_is_updated(device, mode):
    optimizer, late = FusedAdam([unit(device)], lr=0.1, **mode), unit(device)
    optimizer.step()
    optimizer.add_param_group({"params": [late]})
    optimizer.step()
    assert late.item() == pytest.approx(0.9)
    assert [int(group["step"]) for group in optimizer.param_groups] == [2, 1]


def test_master_weights_gather_updates_too_small_for_the_parameter(device):
    param = unit(device, dtype=torch.bfloat16)
    optimizer = FusedAdam([param], lr=1e-4, **MODES["master"])
    for _ in range(100):
        optimizer.step()
    assert param.item() == 0.98828125
    assert optimizer.param_groups_master[0]["params"][0].item() == pytest.approx(0.99, abs=1e-5)


@each_mode
@pytest.mark.parametrize("source", ["torch", *MODES])
def test_resumes_from_other_modes_and_from_torch(device, mode, source):
    params = new_params(device)
    if source == "torch":
        optimizer = torch.optim.AdamW(params, lr=0.01)
    else:
        optimizer = FusedAdam(params, lr=0.01, **MODES[source])
    train(optimizer, range(3))
    twins = copy.deepcopy(params)
    resumed = FusedAdam(twins, **mode)
    resumed.load_state_dict(optimizer.state_dict())
    train(optimizer, range(3, 6))
    train(resumed, range(3, 6))
    for twin, param in zip(twins, params):
        assert_close(twin, exact(param))


@each_mode
def test_resumes_from_torch_with_a_parameter_that_joined_late(device, mode):
    params = new_params(device)
    optimizer = torch.optim.AdamW(params, lr=0.01)
    for step in range(3):
        give_gradients(params[: step + 1], step)
        optimizer.step()
    twins = copy.deepcopy(params)
    resumed = FusedAdam(twins, **mode)
    resumed.load_state_dict(optimizer.state_dict())
    resumed.load_state_dict(resumed.state_dict())
    train(optimizer, range(3, 6))
    train(resumed, range(3, 6))
    for twin, param in zip(twins, params):
        assert_close(twin, exact(param))


@each_mode
def test_a_checkpoint_as_stored_loads_whole(device, mode):
    group = {"lr": 0.5, "bias_correction": False, "betas": (0.5, 0.5), "eps": 0, "weight_decay": 0}
    checkpoint = {
        "state": {0: {"exp_avg": torch.tensor([3.0]), "exp_avg_sq": torch.tensor([31.0])}},
        "param_groups": [{**group, "step": 7, "params": [0]}],
        "master_params": [torch.tensor([1 + 2**-12])],
    }
    param = unit(device, dtype=torch.bfloat16)
    optimizer = FusedAdam([param], **mode)
    optimizer.load_state_dict(checkpoint)
    optimizer.step()
    assert (param.item(), int(optimizer.param_groups[0]["step"])) == (0.75, 8)
    (master,) = optimizer.param_groups_master[0]["params"]
    assert (master and master.item()) == (0.75 + 2**-12 if "master_weights" in mode else None)
    assert ("master_param" in optimizer.state_dict()["state"][0]) == ("master_weights" in mode)


@pytest.mark.parametrize(
    ("options", "arguments", "expected"),
    [
        ({}, {}, None),
        ({}, {"set_to_none": False}, 0),
        ({"set_grad_none": False}, {}, 0),
        ({"set_grad_none": False}, {"set_to_none": True}, None),
    ],
)
def test_zero_grad(options, arguments, expected):
    param = unit("cpu")
    FusedAdam([param], **options).zero_grad(**arguments)
    assert (param.grad if param.grad is None else param.grad.item()) == expected


def test_replaced_tensors_are_noticed(device):
    param = unit(device)
    optimizer = FusedAdam([param], lr=0.1, betas=(0.5, 0.5), bias_correction=False)
    optimizer.step()
    param.data, param.grad = torch.full_like(param, 5), torch.zeros_like(param)
    optimizer.state[param] = {
        "exp_avg": param.new_full([1], 2),
        "exp_avg_sq": param.new_full([1], 8),
    }
    optimizer.step()
    assert param.item() == pytest.approx(5 - 0.1 * 1 / 2)


@each_mode
@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize("by_attributes", [False, True])
@pytest.mark.filterwarnings("ignore:GradScaler is going to stop")
def test_grad_scaler(device, mode, unscale_first, by_attributes):
    class WithoutScalerArgument(FusedAdam):
        def step(self, closure=None):
            return super().step(closure)

    param = nn.Parameter(torch.ones(3, device=device))
    optimizer = (WithoutScalerArgument if by_attributes else FusedAdam)([param], lr=0.1, **mode)
    scaler = torch.amp.GradScaler(device, init_scale=1024)
    for slope in (float("inf"), 2.0):
        optimizer.zero_grad()
        scaler.scale((param * slope).sum()).backward()
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    assert param.tolist() == pytest.approx([0.9] * 3)
    assert optimizer.state[param]["exp_avg"].tolist() == pytest.approx([0.2] * 3)
    assert (int(optimizer.param_groups[0]["step"]), scaler.get_scale()) == (1, 512)


def test_unsupported_requests_are_refused(device):
    param = unit(device)
    with pytest.raises(ValueError, match="amsgrad=True"):
        FusedAdam([param]).load_state_dict(torch.optim.Adam([param], amsgrad=True).state_dict())
    with pytest.raises(RuntimeError, match="capturable=True"):
        FusedAdam([param], master_weights=True)
    with pytest.raises(RuntimeError, match="does not take grads"):
        FusedAdam([param]).step(scale=1.0)
    assert param.item() == 1


def test_a_model_learns(device):
    model = nn.Sequential(nn.Linear(8, 32), FusedLayerNorm(32), nn.GELU(), nn.Linear(32, 1))
    optimizer = FusedAdam(model.to(device).parameters(), lr=0.02)
    x = random((128, 8), device=device)
    losses = []
    for _ in range(100):
        optimizer.zero_grad()
        losses.append(nn.functional.mse_loss(model(x), x[:, :1] * x[:, 1:2]))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 20
