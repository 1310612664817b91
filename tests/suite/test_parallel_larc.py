import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from apex.optimizers import FusedAdam
from apex.parallel.LARC import LARC

from .old_torch import require_torch
from .support import assert_close, each_dtype, exact, random


def adapted(p, g, lr, decay, clip, trust=0.02):
    if p.norm() == 0 or g.norm() == 0:
        return g
    rate = trust * p.norm() / (g.norm() + decay * p.norm() + 1e-8)
    return (min(rate / lr, 1) if clip else rate) * (g + decay * p)


def with_grad(param, grad):
    param.requires_grad_().grad = grad
    return param


@settings(max_examples=15)
@given(lr=st.sampled_from([0.0, 1e-3, 0.5]), decay=st.sampled_from([0.0, 0.3]), clip=st.booleans())
def test_step_follows_the_formula(device, lr, decay, clip):
    shapes = (3, 4), (), (0,), (5,), (2,)
    params = [random(shape, device=device, layout="transposed") for shape in shapes]
    params[3].zero_()
    params = [with_grad(p, random(p.shape, device=device)) for p in params]
    params[4].grad.zero_()
    grads = [adapted(exact(p), exact(p.grad), lr, decay, clip) for p in params]
    expected = [exact(p) - lr * g for p, g in zip(params, grads)]
    idle = torch.ones(1, device=device, requires_grad=True)
    optimizer = LARC(torch.optim.SGD([*params, idle], lr, weight_decay=decay), clip=clip)
    optimizer.step()
    for param, grad, value in zip(params, grads, expected):
        assert_close(param.grad, grad)
        assert_close(param, value)
    assert (idle.item(), optimizer.param_groups[0]["weight_decay"]) == (1, decay)


@each_dtype
def test_a_rate_below_the_range_of_fp16(device, dtype):
    param = with_grad(random(8, dtype, device) / 100, random(8, dtype, device) * 1e4)
    expected = adapted(exact(param), exact(param.grad), 1, 0, False)
    LARC(torch.optim.SGD([param], 1), clip=False).step()
    assert_close(param.grad, expected)


def test_closure_scheduler_hooks_and_copies(device):
    require_torch((2, 3), "step hooks once anything has been compiled")
    param = random(4, device=device).requires_grad_()
    optimizer = LARC(torch.optim.SGD([param], 0.5, momentum=0.9, weight_decay=0.1))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    calls = []
    optimizer.register_step_post_hook(lambda *_: calls.append("step"))

    def closure():
        optimizer.zero_grad()
        (loss := param.square().sum()).backward()
        return loss

    start = exact(param)
    assert_close(optimizer.step(closure), start.square().sum())
    scheduler.step()
    assert_close(param, start - 0.5 * adapted(start, 2 * start, 0.5, 0.1, True))
    assert (calls, optimizer.optim.param_groups[0]["lr"]) == (["step"], 0.25)

    for clone in (copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        (twin,) = clone.param_groups[0]["params"]
        clone.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        assert torch.equal(
            clone.state[twin]["momentum_buffer"], optimizer.state[param]["momentum_buffer"]
        )
        twin.grad = torch.ones_like(twin)
        clone.step()
        assert not torch.equal(twin, param)
    optimizer.add_param_group({"params": [torch.ones(1, requires_grad=True)]})
    assert len(optimizer.optim.param_groups) == 2


def test_grad_scaler_unscales_first(device):
    params = [torch.arange(3.0, device=device).requires_grad_() for _ in range(2)]
    for param, enabled in zip(params, (True, False)):
        optimizer = LARC(FusedAdam([param], weight_decay=0.5, eps=1.0, capturable=True), clip=False)
        scaler = torch.amp.GradScaler(device, enabled=enabled)
        scaler.scale(param.sum()).backward()
        scaler.step(optimizer)
    torch.testing.assert_close(params[0].grad, params[1].grad)
    torch.testing.assert_close(*params)


def test_sparse_gradients(device):
    table = torch.nn.Embedding(5, 2, sparse=True, device=device)
    table(torch.tensor([1, 3, 1], device=device)).sum().backward()
    start, grad = exact(table.weight), exact(table.weight.grad.to_dense())
    optimizer = LARC(torch.optim.SGD(table.parameters(), 0.5, weight_decay=0.1))
    with pytest.raises(RuntimeError, match="weight_decay=0"):
        optimizer.step()
    assert optimizer.param_groups[0]["weight_decay"] == 0.1
    optimizer.param_groups[0]["weight_decay"] = 0
    optimizer.step()
    assert_close(table.weight, start - 0.5 * adapted(start, grad, 0.5, 0, True))


def test_bad_arguments():
    param = torch.ones(1, requires_grad=True)
    with pytest.raises(TypeError, match="wraps an optimizer"):
        LARC([param])
    with pytest.raises(ValueError, match="trust_coefficient > 0"):
        LARC(torch.optim.SGD([param], 1), trust_coefficient=0)


@pytest.mark.gpu
def test_the_host_does_not_wait():
    param = with_grad(random(4, device="cuda"), random(4, device="cuda"))
    optimizer = LARC(torch.optim.SGD([param], 0.5, weight_decay=0.1))
    start = exact(param)
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not torch.equal(exact(param), start)


def test_maximize_negates_the_gradient_and_not_the_decay(device):
    params = [torch.full((3,), 2.0, device=device) for _ in range(2)]
    for param, sign in zip(params, (1, -1)):
        param.grad = torch.tensor([1.0, -2.0, 0.5], device=device) * sign
        LARC(torch.optim.SGD([param], 0.1, weight_decay=0.5, maximize=sign < 0)).step()
    torch.testing.assert_close(*params)
    assert params[0][0] < 2
