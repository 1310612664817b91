"""Optimizers under amp, and their master weights."""

import copy
import pickle
import warnings
from functools import partial

import pytest
import torch
from torch import nn, optim

import apex.optimizers
from apex import amp
from apex.parallel.LARC import LARC

from .amp_support import Weights, backward, firsts, fresh_amp, grads, start  # noqa: F401
from .old_torch import require_torch

INF = float("inf")
TINY = 2**-14  # lost when added to 1 in fp16
MAKERS = {
    "SGD": partial(optim.SGD, momentum=0.9),
    "AdamW": optim.AdamW,
    "Adagrad": optim.Adagrad,
    "LARC": lambda params, lr: LARC(optim.SGD(params, lr, momentum=0.9, weight_decay=0.1)),
    "capturable": partial(apex.optimizers.FusedAdam, capturable=True, master_weights=True),
    **{name: getattr(apex.optimizers, name) for name in apex.optimizers.__all__},
}


def step(model, optimizer, *factors):
    optimizer.zero_grad()
    backward(model(*factors), optimizer)
    optimizer.step()


def masters(optimizer):
    return firsts(amp.master_params(optimizer))


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("name", MAKERS)
def test_optimizer_steps_as_in_fp32_across_an_overflow_and_a_resume(device, level, name):
    passes = [(torch.randn(2, 2, device=device) / 8).half().float() for _ in range(4)]
    plain = Weights(device)
    optimizer = MAKERS[name](plain.parameters(), lr=0.01)
    for factors in passes:
        optimizer.zero_grad()
        plain(*factors).backward()
        optimizer.step()

    parts = start(level, Weights(device), MAKERS[name], lr=0.01)
    for factors in (passes[0], (INF, 1), passes[1]):
        step(*parts, *factors)
    saved = copy.deepcopy([part.state_dict() for part in (*parts, amp)])
    model, optimizer = parts = start(level, Weights(device), MAKERS[name], lr=0.01)
    for part, state in zip((*parts, amp), saved):
        part.load_state_dict(state)
    for factors in passes[2:]:
        step(*parts, *factors)
    for master, own, expected in zip(
        amp.master_params(optimizer), model.parameters(), plain.parameters()
    ):
        assert torch.equal(master, expected)
        assert torch.equal(own, expected.to(own.dtype))


def test_masters_gather_small_updates(device):
    model, optimizer = start("O2", Weights(device), lr=TINY, loss_scale=1)
    for _ in range(8):
        step(model, optimizer, 1)
    assert firsts(model.parameters()) == masters(optimizer) == [1 - 8 * TINY, 1]


@pytest.mark.parametrize("level", ["O2", "O3"])
@pytest.mark.filterwarnings("error::FutureWarning")
def test_state_from_before_is_carried_over(level):
    model = Weights()
    optimizer = optim.SGD(model.parameters(), 0.125, momentum=0.5)
    model(1).backward()
    optimizer.step()
    amp.initialize(model, optimizer, opt_level=level, loss_scale=4)
    step(model, optimizer, 1)
    assert model.a[0] == 1 - 0.125 - 0.1875
    ((stepped, state),) = optimizer.state.items()
    assert stepped is optimizer.param_groups[0]["params"][0]
    assert state["momentum_buffer"].dtype == stepped.dtype


@pytest.mark.parametrize("make", [optim.SGD, apex.optimizers.FusedAdam])
def test_group_added_later(make):
    model = Weights()
    model, optimizer = amp.initialize(model, make([model.a], TINY), opt_level="O2", loss_scale=4)
    optimizer.add_param_group({"params": iter([model.b]), "lr": 2 * TINY})
    with pytest.raises(ValueError, match="more than one parameter group"):
        optimizer.add_param_group({"params": model.a})
    step(model, optimizer, 1, 1)
    assert masters(optimizer) == [1 - TINY, 1 - 2 * TINY]


def test_optimizer_made_or_wrapped_after_initialize():
    model = amp.initialize(Weights(), opt_level="O2", loss_scale=4)
    optimizer = optim.SGD(model.parameters(), TINY)
    step(model, optimizer, 1)
    step(model, LARC(optimizer), 1)
    assert masters(optimizer) == [1 - 2 * TINY, 1]


def test_tied_weights_have_one_master():
    model = Weights()
    model.b = model.a
    model, optimizer = start("O2", model, loss_scale=4)
    step(model, optimizer, 1, 2)
    assert model.b is model.a
    assert firsts([model.a]) == masters(optimizer) == [0.625]


@pytest.mark.parametrize("level", ["O2", "O5"])
@pytest.mark.parametrize("way", ["at once", "optimizer later", "group later", "weights later"])
def test_masters_start_from_the_fp32_weights(device, level, way):
    model, values = Weights(device), {key: torch.randn(2) for key in "ab"}
    if way != "weights later":
        model.load_state_dict(values)
    optimizer = optim.SGD([model.a] if way == "group later" else model.parameters(), 0)
    given = None if way == "optimizer later" else optimizer
    amp.initialize(model, given, opt_level=level, loss_scale=1)
    if way == "weights later":
        model.load_state_dict(values)
    if way == "group later":
        optimizer.add_param_group({"params": model.b})
    step(model, optimizer, 1, 1)
    assert [p.tolist() for p in amp.master_params(optimizer)] == [
        *torch.stack([*values.values()]).tolist()
    ]


def test_masters_follow_the_model():
    model, optimizer = start("O2", Weights(), lr=TINY, loss_scale=4)
    model.a.data.fill_(2)  # as a broadcast does
    step(model, optimizer, 1, 1)
    assert masters(optimizer) == [2 - TINY, 1 - TINY]
    model.load_state_dict({"a": torch.full((2,), 4.0)}, strict=False)
    step(model, optimizer, 1, 1)
    assert masters(optimizer) == [4 - TINY, 1 - 2 * TINY]


def test_checkpoint_in_either_order_and_without_masters():
    model, optimizer = start("O2", Weights(), loss_scale=4)
    step(model, optimizer, 1 + 2**-10)
    weights, state, exact = model.state_dict(), optimizer.state_dict(), masters(optimizer)
    assert exact != firsts(model.parameters())
    as_apex_saves = {key: state[key] for key in ("state", "param_groups")}
    for saved, expected in ((state, exact), (as_apex_saves, [0.875, 1])):
        model, optimizer = start("O2", Weights())
        optimizer.load_state_dict(saved)
        model.load_state_dict(weights)
        assert masters(optimizer) == expected
    optim.SGD(Weights().parameters(), 1).load_state_dict(state)
    _, other = start("O2", nn.Linear(3, 3), lr=1)
    with pytest.raises(ValueError, match=r"shape \[2\] where the optimizer has \[3, 3\]"):
        other.load_state_dict(state)
    assert other.param_groups[0]["lr"] == 1


def test_zeroing_the_model_clears_gradients_too_small_for_it():
    model, optimizer = start("O2", Weights())
    backward(model(2**-30), optimizer)
    assert grads(optimizer) == [2**-30, None]
    model.zero_grad(set_to_none=False)
    assert grads(optimizer) == [0, None]


def test_a_step_uses_up_the_masters_gradients():
    model, optimizer = start("O2", Weights(), loss_scale=4)
    for _ in range(2):
        backward(model(1), optimizer)
        optimizer.step()
        model.a.grad.data.zero_()
    assert model.a[0] == 0.75


@pytest.mark.parametrize("of_model", [False, True])
def test_clipping(device, of_model):
    model, optimizer = start("O2", Weights(device), loss_scale=1024)
    backward(model(2, 2), optimizer)
    params = model.parameters() if of_model else amp.master_params(optimizer)
    assert nn.utils.clip_grad_norm_(params, 2).item() == pytest.approx(4, rel=1e-3)
    optimizer.step()
    assert masters(optimizer) == pytest.approx([0.875, 0.875], rel=1e-3)


def test_gradients_may_be_changed_through_data_on_either_side(device):
    model, optimizer = start("O2", Weights(device), loss_scale=1024)
    for _ in range(2):
        backward(model(1 + 2**-8, 2), optimizer)
        model.a.grad.data.div_(2)  # as after an all-reduce by hand
    optimizer.param_groups[0]["params"][1].grad.data.clamp_(max=3)
    assert grads(optimizer) == [pytest.approx(0.753, abs=1e-3), 3]
    optimizer.param_groups[0]["params"][1].grad.data.clamp_(max=1)
    model.a.grad = None
    optimizer.step()
    assert masters(optimizer) == [1, 0.875]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda parts: pickle.loads(pickle.dumps(parts))])
@pytest.mark.parametrize("make", [optim.SGD, apex.optimizers.FusedSGD])
def test_a_copy_of_the_optimizer_trains_the_copy_of_the_model(clone, make):
    first = start("O2", Weights(), make, lr=TINY, loss_scale=4)
    step(*first, 1)
    model, optimizer = clone(first)
    step(model, optimizer, 2**13)
    assert (model.a[0], masters(optimizer)[0]) == (0.5, 0.5 - TINY)
    assert (first[0].a[0], masters(first[1])[0]) == (1, 1 - TINY)


def test_backward_without_scale_loss():
    model, optimizer = start("O5", Weights())
    for factor in (1, 2):
        model(factor).backward()
    optimizer.step()
    assert firsts(model.parameters()) == [0.625, 1]


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_closure(level):
    model, optimizer = start(level, Weights(), max_loss_scale=8)

    def closure(factor):
        optimizer.zero_grad()
        backward(loss := model(factor), optimizer)
        return loss

    assert optimizer.step(partial(closure, INF)) == INF
    assert optimizer.step(closure=partial(closure, 1)) == 2
    assert model.a[0] == 0.875


def test_lbfgs_evaluates_again_after_an_overflow():
    model, optimizer = start("O2", Weights(), optim.LBFGS, lr=1, max_loss_scale=8)
    losses = []

    def closure():
        optimizer.zero_grad()
        losses.append((model(1) - 6).square())
        backward(losses[-1] * (INF if len(losses) == 2 else 1), optimizer)
        return losses[-1]

    assert optimizer.step(closure) == 16
    assert losses[1] == losses[2] < 16
    assert model.a[0].item() == pytest.approx(3, abs=0.01)


@pytest.mark.parametrize("name", ["SGD", "LARC"])
@pytest.mark.parametrize("before", [False, True])
def test_scheduler_does_not_warn_when_the_first_step_is_skipped(name, before):
    model = Weights()
    optimizer = MAKERS[name](model.parameters(), lr=1)
    schedule = partial(optim.lr_scheduler.ExponentialLR, optimizer, 0.5)
    scheduler = schedule() if before else None
    amp.initialize(model, optimizer, opt_level="O2")
    scheduler = scheduler or schedule()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        step(model, optimizer, INF)
        scheduler.step()
    assert (model.a[0], optimizer.param_groups[0]["lr"]) == (1, 0.5)


def test_a_hook_before_the_step_may_change_the_model():
    require_torch((2, 3), "step hooks once anything has been compiled")

    def before(*_):
        model.a.data.fill_(2)

    model, optimizer = start("O2", Weights(), loss_scale=4)
    optimizer.register_step_pre_hook(before)
    step(model, optimizer, 1)
    assert firsts(model.parameters()) == masters(optimizer) == [1.875, 1]


def test_step_hooks_see_the_model_and_may_change_it():
    require_torch((2, 3), "step hooks once anything has been compiled")

    def after(*_):
        seen.append(model.a[0].item())
        nn.init.zeros_(model.b)

    model, seen = Weights(), []
    optimizer = optim.SGD(model.parameters(), 0.125)
    optimizer.register_step_post_hook(after)
    amp.initialize(model, optimizer, opt_level="O2", max_loss_scale=8)
    optimizer.register_step_pre_hook(lambda *_: seen.append(model.a[0].item()))
    for factor in (INF, 1):
        step(model, optimizer, factor)
    assert seen == [1, 0.875]
    assert firsts(model.parameters()) == masters(optimizer) == [0.875, 0]
