import copy
import io
import pickle

import pytest
import torch
from torch import nn

from apex.normalization import FusedLayerNorm
from apex.optimizers import FusedAdam

from .support import assert_close, each_dtype, exact, random

MODES = {
    "plain": {},
    "capturable": {"capturable": True},
    "master": {"capturable": True, "master_weights": True},
}
each_mode = pytest.mark.parametrize("mode", MODES.values(), ids=list(MODES))


def unit(device, size=1, dtype=torch.float32):
    """Return a parameter of ones whose gradient is ones."""
    param = nn.Parameter(torch.ones(size, dtype=dtype, device=device))
    param.grad = torch.ones_like(param)
    return param


def new_params(device, dtype=torch.float32):
    return [nn.Parameter(random(shape, dtype, device)) for shape in ((), (5, 7), (3000,))]


def train(optimizer, steps):
    """Step on gradients that depend on the step's number alone."""
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for group in optimizer.param_groups:
            for param in group["params"]:
                param.grad = torch.randn(param.shape, generator=generator).to(param)
        optimizer.step()


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)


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
def test_empty_tensors_groups_and_missing_gradients(device, mode):
    param, idle = unit(device, 4), nn.Parameter(torch.ones(2, device=device))
    optimizer = FusedAdam([{"params": [idle, param, unit(device, 0)]}, {"params": []}], 0.1, **mode)
    optimizer.step()
    assert param.tolist() == pytest.approx([0.9] * 4)
    assert idle.tolist() == [1, 1]
    assert idle not in optimizer.state


@each_mode
def test_a_group_added_later_is_updated(device, mode):
    optimizer, late = FusedAdam([unit(device)], lr=0.1, **mode), unit(device)
    optimizer.step()
    optimizer.add_param_group({"params": [late]})
    optimizer.step()
    assert late.item() == pytest.approx(0.9)
    assert [int(group["step"]) for group in optimizer.param_groups] == [2, 1]


def test_state_has_apex_layout(device):
    param = unit(device, 2, torch.bfloat16)
    optimizer = FusedAdam([param])
    group = optimizer.param_groups[0]
    assert set(group) == {"params", "lr", "bias_correction", "betas", "eps", "weight_decay"}
    optimizer.step()
    assert type(group["step"]) is int
    assert set(optimizer.state_dict()) == {"state", "param_groups"}
    dtypes = {key: value.dtype for key, value in optimizer.state[param].items()}
    assert dtypes == {"exp_avg": torch.float32, "exp_avg_sq": torch.float32}
    assert optimizer.param_groups_master == [{"params": [None]}]


def test_master_weights_gather_updates_too_small_for_the_parameter(device):
    param = unit(device, dtype=torch.bfloat16)
    optimizer = FusedAdam([param], lr=1e-4, **MODES["master"])
    for _ in range(100):
        optimizer.step()
    assert param.item() == 0.98828125
    assert optimizer.param_groups_master[0]["params"][0].item() == pytest.approx(0.99, abs=1e-5)


def test_masters_follow_weights_loaded_after_the_optimizer_was_made(device):
    param = unit(device, dtype=torch.float16)
    optimizer = FusedAdam([param], lr=0.5, **MODES["master"])
    param.data.fill_(4)
    optimizer.step()
    assert param.item() == 3.5


@each_dtype
@each_mode
def test_resumes_as_if_never_stopped(device, dtype, mode):
    params = new_params(device, dtype)
    optimizer = FusedAdam(params, lr=1e-3, **mode)
    train(optimizer, range(3))
    weights, checkpoint = saved_and_loaded((params, optimizer.state_dict()))
    train(optimizer, range(3, 6))

    resumed_params = new_params(device, dtype)
    resumed = FusedAdam(resumed_params, lr=9, **mode)
    resumed.load_state_dict(checkpoint)
    for param, weight in zip(resumed_params, weights):
        param.data.copy_(weight)
    train(resumed, range(3, 6))
    torch.testing.assert_close(resumed_params, params, rtol=0, atol=0)
    states = resumed.state_dict()["state"], optimizer.state_dict()["state"]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert "exp_avg" in checkpoint["state"][0]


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


def test_a_checkpoint_that_does_not_fit_changes_nothing(device):
    optimizer, other = FusedAdam([unit(device, 2)]), FusedAdam([unit(device, 3)], lr=9)
    other.step()
    with pytest.raises(ValueError, match=r"has shape \[3\], but its parameter has shape \[2\]"):
        optimizer.load_state_dict(other.state_dict())
    with pytest.raises(ValueError, match="amsgrad=True"):
        optimizer.load_state_dict(torch.optim.Adam([unit(device, 2)], amsgrad=True).state_dict())
    assert (optimizer.param_groups[0]["lr"], len(optimizer.state)) == (1e-3, 0)


@each_mode
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_carries_on(device, mode, duplicate):
    params = new_params(device, torch.bfloat16)
    optimizer = FusedAdam(params, adam_w_mode=False, weight_decay=0.1, **mode)
    train(optimizer, range(2))
    twins, twin_optimizer = duplicate((params, optimizer))
    train(optimizer, range(2, 5))
    train(twin_optimizer, range(2, 5))
    torch.testing.assert_close(twins, params, rtol=0, atol=0)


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


def test_closure_may_differentiate(device):
    param = nn.Parameter(torch.ones(1, device=device))

    def closure():
        (3 * param).backward()
        return "loss"

    with torch.no_grad():
        assert FusedAdam([param], lr=0.1).step(closure) == "loss"
    assert param.item() == pytest.approx(0.9)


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
    param, sparse = unit(device), unit(device)
    with pytest.raises(RuntimeError, match="AMSGrad"):
        FusedAdam([param], amsgrad=True)
    with pytest.raises(RuntimeError, match="capturable=True"):
        FusedAdam([param], master_weights=True)
    with pytest.raises(RuntimeError, match="does not take grads"):
        FusedAdam([param]).step(scale=1.0)
    sparse.grad = sparse.grad.to_sparse()
    with pytest.raises(RuntimeError, match="sparse gradients"):
        FusedAdam([{"params": [param]}, {"params": [sparse]}]).step()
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
