"""FusedAdam(clip_grad_norm=…)."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from apex.optimizers import FusedAdam, FusedAdamW

from . import reference
from .optimizing import give_gradients, new_params, saved_and_loaded, train
from .support import assert_close, exact, no_synchronisation

FP32, FP64 = torch.float32, torch.float64


def norm_of(grads):
    return torch.cat([exact(grad).flatten() for grad in grads]).norm()


def check_first_step(optimizer, step, scale=1.0):
    """Adam's step hardly depends on a common factor, so this looks at the moments too."""
    pairs = [(p, group) for group in optimizer.param_groups for p in group["params"]]
    before = [(exact(p), exact(p.grad) / scale) for p, _ in pairs]
    norm = norm_of([g for _, g in before])
    step()
    assert_close(optimizer.grad_norm, norm)
    for (param, group), (p, g) in zip(pairs, before):
        g = g * min(1, (group["clip_grad_norm"] or torch.inf) / (norm + 1e-6))
        settings = float(group["lr"]), 0.9, 0.999, 1e-8, 1, 1, True, 0.01
        state = optimizer.state[param]
        found = param, state["exp_avg"], state["exp_avg_sq"]
        for ours, expected in zip(found, reference.adam(g, p, p * 0, p * 0, *settings)):
            assert_close(ours, expected)


def clipping_adam(params, limit, **options):
    return FusedAdam(params, weight_decay=0.01, clip_grad_norm=limit, **options)


@given(
    limits=st.tuples(st.sampled_from([0.5, 30.0, 1e3]), st.sampled_from([None, 0, 2.0])),
    dtypes=st.tuples(*[st.sampled_from([FP32, FP64, torch.bfloat16, torch.float16])] * 2),
    capturable=st.booleans(),
)
def test_each_group_is_clipped_by_the_norm_of_all(device, limits, dtypes, capturable):
    first, second = (new_params(device, dtype) for dtype in dtypes)
    groups = [{"params": first}, {"params": second, "clip_grad_norm": limits[1]}]
    optimizer = clipping_adam(groups, limits[0], capturable=capturable)
    give_gradients(first + second, 1)
    grads = [param.grad.clone() for param in first]
    check_first_step(optimizer, optimizer.step)
    assert all(torch.equal(param.grad, grad) for param, grad in zip(first, grads))


@pytest.mark.gpu
@pytest.mark.parametrize("capturable", [False, True])
def test_the_limit_is_for_unscaled_gradients_and_an_overflow_skips_the_step(capturable):
    params = new_params("cuda")
    optimizer = clipping_adam(params, 0.5, capturable=capturable)
    scaler = torch.cuda.amp.GradScaler(init_scale=1024.0)
    scaler.scale(sum(param.square().sum() for param in params)).backward()
    check_first_step(optimizer, lambda: scaler.step(optimizer), scale=1024.0)
    scaler.update()
    before = [param.detach().clone() for param in params]
    params[1].grad[0, 0] = torch.inf
    scaler.step(optimizer)
    assert all(map(torch.equal, params, before))


@pytest.mark.gpu
def test_a_step_does_not_wait_for_the_gpu():
    optimizer = FusedAdamW(new_params("cuda"), clip_grad_norm=1.0)
    train(optimizer, [1])
    with no_synchronisation():
        optimizer.step()
    assert optimizer.grad_norm.is_cuda


def test_the_limit_is_in_a_checkpoint_and_outlasts_one_without_it(device):
    params = new_params(device)
    plain, clipping = FusedAdam(params), FusedAdam(params, clip_grad_norm=2.0)
    train(plain, [1])
    clipping.load_state_dict(saved_and_loaded(plain.state_dict()))
    assert plain.grad_norm is None
    plain.load_state_dict(saved_and_loaded(clipping.state_dict()))
    train(plain, [2])
    assert_close(plain.grad_norm, norm_of([param.grad for param in params]))


def test_a_negative_limit_and_flattened_shards_are_refused(device):
    params = new_params(device)
    with pytest.raises(ValueError, match="clip_grad_norm is -1"):
        FusedAdam(params, clip_grad_norm=-1)
    for param in params:
        param._is_flat_param = True
    before = [param.detach().clone() for param in params]
    with pytest.raises(ValueError, match="call that model's clip_grad_norm_"):
        train(FusedAdam(params, clip_grad_norm=1.0), [1])
    assert all(map(torch.equal, params, before))
