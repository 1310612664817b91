"""What holds for every fused optimizer."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn

from apex import optimizers

from .optimizing import give_gradients, new_params, saved_and_loaded, train, unit
from .support import assert_close, each_dtype, exact, no_synchronisation

MOMENTS = {"exp_avg", "exp_avg_sq", "step"}
COUNTED_KEYS = {"bias_correction", "betas", "eps", "step", "counted_step"}
ADAM_KEYS = COUNTED_KEYS | {"adam_w_mode"}
LAMB_KEYS = ADAM_KEYS | {"grad_averaging", "max_grad_norm", "use_nvlamb"}
SGD_KEYS = {"momentum", "dampening", "nesterov", "wd_after_momentum"}
# Options, the keys of a parameter's state, and the keys that only this class has in a group.
KINDS = {
    "FusedAdam": ({}, MOMENTS, ADAM_KEYS),
    "FusedAdam-capturable": ({"capturable": True}, MOMENTS, ADAM_KEYS),
    "FusedAdam-master": (
        {"capturable": True, "master_weights": True},
        MOMENTS | {"master_param"},
        ADAM_KEYS,
    ),
    "FusedLAMB": ({"max_grad_norm": 0}, MOMENTS, LAMB_KEYS),
    "FusedMixedPrecisionLamb": (
        {"max_grad_norm": 0, "reduced_precision_dtype": torch.bfloat16},
        MOMENTS,
        LAMB_KEYS,
    ),
    "FusedSGD": ({"momentum": 0.9, "dampening": 0.5}, {"momentum_buffer"}, SGD_KEYS),
    "FusedLARS": (
        {"momentum": 0.9, "trust_coefficient": 1},
        {"momentum_buffer"},
        SGD_KEYS | {"trust_coefficient", "eps", "is_skipped"},
    ),
    "FusedAdagrad": ({}, {"sum"}, {"eps", "adagrad_w_mode"}),
    "FusedNovoGrad": (
        {"bias_correction": False, "grad_averaging": False},
        {"exp_avg", "running_norm", "step"},
        COUNTED_KEYS | {"grad_averaging", "norm_type", "init_zero", "reg_inside_moment"},
    ),
}


def maker(name):
    """With these options the first step of a `unit` of one element ends at 1 - lr."""
    return partial(getattr(optimizers, name.split("-")[0]), lr=0.125, **KINDS[name][0])


each_optimizer = pytest.mark.parametrize("make", [maker(name) for name in KINDS], ids=list(KINDS))
STEPPED = pytest.approx(0.875, abs=1e-3)


@pytest.mark.parametrize("name", KINDS)
def test_the_layout_of_state_and_groups(name):
    param = unit("cpu", 2, torch.float16)
    optimizer = maker(name)([param])
    group, on_device = optimizer.param_groups[0], name.endswith(("-master", "-capturable", "Lamb"))
    assert ("step" in group) == name.endswith("Lamb")
    optimizer.step()
    assert set(group) == {"params", "lr", "weight_decay", "maximize"} | KINDS[name][2]
    assert isinstance(group.get("step", 1), torch.Tensor if on_device else int)
    state = optimizer.state[param]
    assert set(state) == KINDS[name][1]
    assert isinstance(state.pop("step", 1), torch.Tensor if on_device else int)
    for key, value in state.items():
        assert value.dtype == (torch.float16 if key == "momentum_buffer" else torch.float32)


@each_optimizer
def test_every_dtype_empty_tensors_empty_groups_and_missing_gradients(device, make):
    params = [
        unit(device, 1, dtype)
        for dtype in (torch.bfloat16, torch.float32, torch.float16, torch.float64)
    ]
    idle = nn.Parameter(torch.ones(2, device=device))
    optimizer = make([{"params": [idle, *params, unit(device, 0)]}, {"params": []}])
    optimizer.step()
    assert [param.item() for param in params] == [STEPPED] * 4
    assert idle.tolist() == [1, 1]
    assert idle not in optimizer.state
    optimizer.zero_grad(set_to_none=True)
    optimizer.step()
    assert [param.item() for param in params] == [STEPPED] * 4


@each_optimizer
def test_a_group_added_later_is_updated(device, make):
    optimizer, late = make([unit(device)]), unit(device)
    optimizer.step()
    optimizer.add_param_group({"params": [late]})
    optimizer.step()
    assert late.item() == STEPPED


@each_optimizer
def test_parameters_that_come_and_go_do_not_disturb_the_others(device, make):
    params = new_params(device)
    twins = copy.deepcopy(params)
    together, apart = make(params), make([{"params": [twin]} for twin in twins])
    for step, absent in enumerate([(0, 2), (0,), (1,), ()]):
        for optimizer, each in ((together, params), (apart, twins)):
            give_gradients(each, step)
            for index in absent:
                each[index].grad = None
            optimizer.step()
    for param, twin in zip(params, twins):
        assert_close(param, exact(twin))


@each_optimizer
@each_dtype
def test_resumes_as_if_never_stopped(device, make, dtype):
    params = new_params(device, dtype)
    optimizer = make(params, lr=1e-2)
    train(optimizer, range(3))
    weights, checkpoint = saved_and_loaded((params, optimizer.state_dict()))
    original = copy.deepcopy(checkpoint)
    train(optimizer, range(3, 6))

    resumed_params = new_params(device, dtype)
    resumed = make(resumed_params, lr=9)
    resumed.load_state_dict(checkpoint)
    for param, weight in zip(resumed_params, weights):
        param.data.copy_(weight)
    train(resumed, range(3, 6))
    same = partial(torch.testing.assert_close, rtol=0, atol=0, equal_nan=dtype == torch.float16)
    same(resumed_params, params)
    same(resumed.state_dict(), optimizer.state_dict())
    same(checkpoint, original)


@each_optimizer
@pytest.mark.parametrize("name", ["lr", "weight_decay"])
def test_a_negative_setting_is_refused(make, name):
    with pytest.raises(ValueError, match=f"{name} is -1. It must not be negative"):
        make([unit("cpu", 2)], **{name: -1})
    optimizer = make([unit("cpu", 2)])
    with pytest.raises(ValueError, match=f"{name} is nan"):
        optimizer.add_param_group({"params": [unit("cpu", 2)], name: float("nan")})
    assert len(optimizer.param_groups) == 1


@each_optimizer
def test_a_checkpoint_that_does_not_fit_changes_nothing(device, make):
    optimizer, other = make([unit(device, 2)]), make([unit(device, 3)], lr=9)
    other.step()
    with pytest.raises(ValueError, match=r"has shape \[3\], but its parameter has shape \[2\]"):
        optimizer.load_state_dict(other.state_dict())
    with pytest.raises(ValueError, match="amsgrad=True"):
        optimizer.load_state_dict(torch.optim.Adam([unit(device, 2)], amsgrad=True).state_dict())
    assert (optimizer.param_groups[0]["lr"], len(optimizer.state)) == (0.125, 0)


@each_optimizer
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_carries_on(device, make, duplicate):
    params = new_params(device, torch.bfloat16)
    optimizer = make(params, weight_decay=0.1)
    train(optimizer, range(2))
    twins, twin_optimizer = duplicate((params, optimizer))
    train(optimizer, range(2, 5))
    train(twin_optimizer, range(2, 5))
    torch.testing.assert_close(twins, params, rtol=0, atol=0)


@each_optimizer
def test_zero_grad(make):
    param = unit("cpu")
    optimizer = make([param])
    optimizer.zero_grad(set_to_none=False)
    assert param.grad.item() == 0
    optimizer.zero_grad()
    assert (param.grad is None) == (make.func.__name__ not in ("FusedSGD", "FusedLARS"))


@each_optimizer
def test_closure_may_differentiate(device, make):
    param = nn.Parameter(torch.ones(1, device=device))

    def closure():
        param.sum().backward()
        return "loss"

    with torch.no_grad():
        assert make([param]).step(closure) == "loss"
    assert param.item() == STEPPED


@each_optimizer
@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.filterwarnings("ignore:GradScaler is going to stop")
def test_grad_scaler(device, make, unscale_first):
    param, twin = nn.Parameter(torch.ones(3, device=device)), unit(device, 3)
    optimizer, plain = make([param]), make([twin])
    scaler = torch.amp.GradScaler(device, init_scale=1024)
    for slope in (float("inf"), 1.0):
        optimizer.zero_grad()
        scaler.scale((param * slope).sum()).backward()
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    plain.step()
    torch.testing.assert_close((param, optimizer.state_dict()), (twin, plain.state_dict()))
    assert scaler.get_scale() == 512


@each_optimizer
@pytest.mark.parametrize("kind", ["sparse", "complex64"])
@pytest.mark.filterwarnings("ignore:Casting complex values")
def test_an_odd_gradient_is_refused_before_anything_changes(device, make, kind):
    param, odd = (
        unit(device),
        unit(device, dtype=getattr(torch, kind) if kind != "sparse" else None),
    )
    odd.grad = odd.grad.to_sparse() if kind == "sparse" else odd.grad
    optimizer = make([{"params": [param]}, {"params": [odd]}])
    with pytest.raises(RuntimeError, match=f"{kind} gradients"):
        optimizer.step()
    assert (param.item(), len(optimizer.state)) == (1, 0)


@pytest.mark.gpu
@each_optimizer
def test_no_step_waits_for_the_gpu(make):
    params = [unit("cuda", 1, dtype) for dtype in (torch.float32, torch.bfloat16, torch.float32)]
    optimizer, grad, params[0].grad = make(params), params[0].grad, None
    with no_synchronisation():
        optimizer.step()
        params[0].grad, params[2].grad = grad, None
        optimizer.step()
    assert params[2].item() == STEPPED
    assert params[0].item() < 1


@pytest.mark.gpu
@each_optimizer
def test_one_group_on_several_devices(make):
    params = [unit(device) for device in ("cuda", "cpu", "cuda")]
    make(params).step()
    assert [param.item() for param in params] == [STEPPED] * 3


@pytest.mark.gpu
@pytest.mark.graph
@pytest.mark.parametrize(
    "name", ["FusedMixedPrecisionLamb", "FusedSGD", "FusedLARS", "FusedAdagrad"]
)
def test_a_graph_replays_steps(name):
    params = new_params("cuda", torch.bfloat16)
    optimizer = maker(name)(params)
    train(optimizer, [0])
    twins, expected = copy.deepcopy((params, optimizer))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizer.step()
    for step in (1, 2):
        give_gradients(twins, step)
        for param, twin in zip(params, twins):
            param.grad.copy_(twin.grad)
        graph.replay()
        expected.step()
    torch.testing.assert_close(params, twins, rtol=0, atol=0)
