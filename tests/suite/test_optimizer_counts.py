"""Each parameter counts its own steps, and a group's `step` can still be read and written."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from apex import optimizers
from apex.contrib import optimizers as older

from .optimizing import give_gradients, new_params, saved_and_loaded, train, unit
from .support import assert_close, exact

COUNTING = {
    "Adam": optimizers.FusedAdam,
    "capturable": partial(optimizers.FusedAdam, capturable=True),
    "LAMB": partial(optimizers.FusedLAMB, weight_decay=0, max_grad_norm=0),
    "mixed LAMB": partial(optimizers.FusedMixedPrecisionLamb, weight_decay=0, max_grad_norm=0),
    "NovoGrad": optimizers.FusedNovoGrad,
    "older Adam": older.FusedAdam,
}
each_optimizer = pytest.mark.parametrize("make", COUNTING.values(), ids=list(COUNTING))
each_adam = pytest.mark.parametrize("capturable", [False, True])


def counts(optimizer):
    (group,) = optimizer.param_groups
    return int(group["step"]), [int(optimizer.state[p]["step"]) for p in group["params"]]


@each_optimizer
def test_a_first_gradient_at_step_2001_is_a_first_step(device, make):
    early, late, alone = (unit(device) for _ in range(3))
    optimizer, late.grad = make([early, late], lr=1e-3), None
    optimizer.param_groups[0]["step"] = 1998
    for _ in range(2):
        optimizer.step()
    late.grad = torch.ones_like(late)
    optimizer.step()
    make([alone], lr=1e-3).step()
    assert late.item() == alone.item() < 1
    assert counts(optimizer) == (2001, [2001, 1])


@each_adam
def test_parameters_that_take_turns_in_one_group_as_under_zero_3(device, capturable):
    params = [nn.Parameter(torch.randn(9, device=device)) for _ in range(4)]
    twins = [nn.Parameter(exact(param)) for param in params]
    optimizer = optimizers.FusedAdam([unit(device)], weight_decay=0.01, capturable=capturable)
    for step in range(6):
        give_gradients(params, step)
        for param in params:
            optimizer.param_groups[0]["params"] = [param]
            optimizer.step()
    train(torch.optim.AdamW(twins), range(6))
    for param, twin in zip(params, twins):
        assert_close(param, twin.detach())
    assert counts(optimizer) == (6, [6])


@each_optimizer
@pytest.mark.parametrize("way", ["assigned", "in place", "in a checkpoint", "before a checkpoint"])
def test_a_written_step_is_every_parameters(device, make, way):
    params = new_params(device)
    optimizer = make(params)
    train(optimizer, range(3))
    group = optimizer.param_groups[0]
    if way == "in a checkpoint":
        saved = saved_and_loaded(optimizer.state_dict())
        saved["param_groups"][0]["step"] = 40
        optimizer.load_state_dict(saved)
    elif way == "in place":
        group["step"] += 37
    else:
        group["step"] = 40
    if way == "before a checkpoint":
        optimizer.load_state_dict(saved_and_loaded(optimizer.state_dict()))
    params[1].grad = None
    optimizer.step()
    assert counts(optimizer) == (41, [41, 40, 41])


@each_optimizer
def test_a_step_without_gradients_counts_for_the_group_alone(device, make):
    optimizer = make([unit(device)])
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    assert counts(optimizer) == (3, [1])


@each_optimizer
def test_one_parameters_count_can_be_reset(device, make):
    params = new_params(device)
    optimizer = make(params)
    train(optimizer, range(2))
    optimizer.state[params[0]]["step"] *= 0
    del optimizer.state[params[2]]
    train(optimizer, [2])
    assert counts(optimizer) == (3, [1, 3, 1])


@pytest.mark.parametrize("steps_before", [0, 2, 9])
def test_megatron_loads_the_groups_first_and_the_moments_later(steps_before):
    params = new_params("cpu")
    source, resumed = optimizers.FusedAdam(params), optimizers.FusedAdam(copy.deepcopy(params))
    train(source, range(5))
    train(resumed, range(steps_before))
    own = resumed.state_dict()["state"] or {
        i: {"exp_avg": torch.empty_like(p), "exp_avg_sq": torch.empty_like(p)}
        for i, p in enumerate(params)
    }
    resumed.load_state_dict({"state": own, "param_groups": source.state_dict()["param_groups"]})
    train(resumed, [5])
    assert counts(resumed) == (6, [6, 6, 6])


@each_adam
def test_torch_resumes_from_our_counts(device, capturable):
    params = new_params(device)
    optimizer = optimizers.FusedAdam(params, weight_decay=0.1, capturable=capturable)
    for step in range(3):
        give_gradients(params[: step + 1], step)
        optimizer.step()
    twins = copy.deepcopy(params)
    theirs = torch.optim.AdamW(twins)
    theirs.load_state_dict(saved_and_loaded(optimizer.state_dict()))
    for each in (optimizer, theirs):
        train(each, range(3, 6))
    for param, twin in zip(params, twins):
        assert_close(param, exact(twin))


def capture(optimizer):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizer.step()
    return graph


@pytest.mark.gpu
@pytest.mark.graph
@pytest.mark.parametrize("name", ["capturable", "mixed LAMB"])
def test_a_graph_counts_from_a_checkpoint_and_sees_a_reset(name):
    params = new_params("cuda")
    optimizer = COUNTING[name](params)
    train(optimizer, range(2))
    optimizer.load_state_dict(saved_and_loaded(optimizer.state_dict()))
    params[1].grad = None
    graph = capture(optimizer)
    for _ in range(2):
        graph.replay()
    assert counts(optimizer) == (4, [4, 2, 4])
    optimizer.step()
    graph.replay()
    assert counts(optimizer) == (6, [6, 2, 6])
    optimizer.param_groups[0]["step"].zero_()
    graph.replay()
    assert counts(optimizer) == (1, [1, 0, 1])


@pytest.mark.gpu
@pytest.mark.graph
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_capture_that_would_replay_wrongly_is_refused():
    optimizer = optimizers.FusedAdam([unit("cuda")])
    with pytest.raises(RuntimeError, match="Take one step before the capture"):
        capture(optimizer)
    optimizer.step()
    with pytest.raises(RuntimeError, match="capturable=True"):
        capture(optimizer)
