"""Optimizers, clipping and amp_C on DTensors, against float64 on whole tensors."""

import math

import pytest
import torch

import amp_C
from apex import optimizers
from apex.contrib.clip_grad import clip_grad_norm_
from apex.fp16_utils import DynamicLossScaler

from . import reference
from .dtensor_support import (
    MAKERS,
    as_parameters,
    assert_same,
    cases,
    collectives,
    draw,
    launches,
    mesh_of,
    spread,
    whole,
)
from .optimizing import LEAN
from .support import new_flag


def give(chosen, device, plain, sharded, dtype=torch.float32):
    for params, grads in zip((plain, sharded), draw(chosen, device, dtype, of_gradients=True)):
        for param, grad in zip(params, grads):
            param.grad = grad.to(param.dtype)


def in_groups(params):
    return [{"params": params[:5]}, {"params": params[5:], "lr": 0.02}]


def joint_norm(tensors, order=2):
    return torch.cat([whole(tensor).flatten() for tensor in tensors]).norm(order)


def check_every_optimizer_follows_its_unsharded_run_in_float64(device, rank, size):
    for name, make in MAKERS.items():
        # All take the last cases in the same way, at a collective for each tensor.
        chosen = cases(device, size)[: None if name in ("LAMB", "LARC") else 7]
        values, shards = draw(chosen, device)
        plain, sharded = as_parameters(t.double() for t in values), as_parameters(shards)
        both = make(in_groups(plain)), make(in_groups(sharded))
        for step in range(2):
            give(chosen, device, plain, sharded)
            if step == 0:  # its count then differs from the others'
                plain[3].grad = sharded[3].grad = None
            for optimizer in both:
                optimizer.step()
        assert_same(sharded, plain, name)


def check_rows_round_as_the_whole_and_other_shards_unlike_each_other(device, rank, size):
    chosen = [cases(device, size)[index] for index in (0, 1, 2, 4, 5, 8)]
    for capturable in (False, True):
        plain, sharded = map(as_parameters, draw(chosen, device, torch.bfloat16))
        give(chosen, device, plain, sharded, torch.bfloat16)
        for params in (plain, sharded):
            optimizers.FusedAdam(params, capturable=capturable, **LEAN).step()
        assert_same(sharded, plain, tolerance=0)
    _, grid, placements, _ = cases(device, size)[7]
    ones = torch.ones(8, 64, device=device, dtype=torch.bfloat16)
    param = torch.nn.Parameter(spread(ones, grid, placements))
    param.grad = spread(ones, grid, placements)
    optimizers.FusedAdam([param], lr=2**-9, **LEAN).step()
    left, right = whole(param).chunk(2, 1)
    assert 0.35 < (left == right).double().mean() < 0.65


def check_adam_clips_by_the_norm_of_whole_gradients(device, rank, size):
    chosen = cases(device, size)[:7]
    plain, sharded = map(as_parameters, draw(chosen, device))
    give(chosen, device, plain, sharded)
    norm, adam = joint_norm(p.grad for p in plain), optimizers.FusedAdam(sharded, clip_grad_norm=1)
    adam.step()
    torch.testing.assert_close(whole(adam.grad_norm), norm, rtol=1e-6, atol=0)
    moments = [adam.state[param]["exp_avg"] for param in sharded]
    assert_same(moments, [0.1 * param.grad.double() / norm.item() for param in plain])


def check_adam_and_lamb_follow_their_formulas(device, rank, size):
    chosen = cases(device, size)
    for make in (optimizers.FusedAdam, optimizers.FusedLAMB):
        plain, sharded = map(as_parameters, draw(chosen, device))
        give(chosen, device, plain, sharded)
        make(sharded, lr=0.1, eps=0.1, weight_decay=0.2).step()
        norm, expected = joint_norm(p.grad for p in plain), []
        for p in plain:
            state = p.grad, p, torch.zeros_like(p), torch.zeros_like(p)
            if make is optimizers.FusedAdam:
                expected.append(reference.adam(*state, 0.1, 0.9, 0.999, 0.1, 1, 1, True, 0.2)[0])
            else:
                settings = 0.9, 0.999, 0.1, 1, True, 0.2, True, 1, norm, 1.0
                update = reference.lamb_update(*state, *settings)[0]
                expected.append(reference.lamb_step(p, update, 0.1, True))
        assert_same(sharded, expected)


def check_masters_are_sharded_like_their_parameters(device, rank, size):
    chosen = cases(device, size)[:6]
    for name in ("Adam with masters", "mixed LAMB"):
        plain, sharded = map(as_parameters, draw(chosen, device, torch.bfloat16))
        both = MAKERS[name](plain), MAKERS[name](sharded)
        for _ in range(2):
            give(chosen, device, plain, sharded, torch.bfloat16)
            for optimizer in both:
                optimizer.step()
            masters = [optimizer.param_groups_master[0]["params"] for optimizer in both]
        assert_same(masters[1], masters[0], name)
        assert_same(sharded, plain, name, 0.01)
        assert masters[1][0].placements == sharded[0].placements


def check_a_norm_costs_one_collective_for_each_mesh(device, rank, size):
    line, grid = cases(device, size)[0], cases(device, size)[3]
    chosen = [line, grid, ((6,), None, None, None)] * 3
    norms = {"LAMB": 2, "LARS": 1, "NovoGrad": 1, "LARC": 1, "contrib Adam": 1, "Adam": 0}
    for name, count in norms.items():
        plain, sharded = map(as_parameters, draw(chosen, device))
        give(chosen, device, plain, sharded)
        optimizer = MAKERS[name]([{"params": [param]} for param in sharded])
        with collectives() as found:
            optimizer.step()
        assert len(found) == 2 * count, (name, found)
    with collectives() as found:
        clip_grad_norm_(sharded, 1.0)
        amp_C.multi_tensor_l2norm(0, new_flag(device), [sharded], True)
    assert len(found) == 2 * 2


def check_partial_gradients_are_summed_together_before_one_launch(device, rank, size):
    chosen = [cases(device, size)[index] for index in (0, 1, 5)] * 4
    plain, sharded = map(as_parameters, draw(chosen, device))
    give(chosen, device, plain, sharded)
    with collectives() as found, launches() as kernels:
        optimizers.FusedAdam(sharded).step()
    assert (len(found), kernels) == (1, ["apex_adam"])
    assert_same([p.grad for p in sharded], [p.grad for p in plain])


def check_clipping_spans_the_shards(device, rank, size):
    chosen = cases(device, size)[:7]
    for order, dtype in (
        (2, torch.float32),
        (2, torch.float64),
        (1, torch.float32),
        (math.inf, torch.float32),
    ):
        plain, sharded = map(as_parameters, draw(chosen, device, dtype))
        give(chosen, device, plain, sharded, dtype)
        norm = clip_grad_norm_(sharded, 0.5, order)
        expected = joint_norm((p.grad for p in plain), order)
        assert (type(norm), norm.dtype, norm.shape) == (torch.Tensor, dtype, ())
        clipped = [whole(p.grad) * 0.5 / (expected + 1e-6) for p in plain]
        tolerance = 100 * torch.finfo(dtype).eps
        assert_same([norm, *(p.grad for p in sharded)], [expected, *clipped], order, tolerance)


def check_every_function_of_amp_c_gives_its_unsharded_result(device, rank, size):
    chosen = cases(device, size)[:6]
    half = torch.full((1,), 0.5, dtype=torch.float32, device=device)
    each, count = half.repeat(len(chosen)), new_flag(device) + 2
    moments, layerwise = (0.9, 0.99, 0.1), (1, 0.1, 1, 1)
    calls = [
        ("scale", 2, 0.5),
        ("axpby", 3, 0.5, 2.0, -1),
        ("l2norm", 1, True),
        ("l2norm", 1, False),
        ("l2norm_scale", 2, 0.5, True),
        ("unscale_l2norm", 1, half, True),
        ("adam", 4, 0.1, *moments, 2, 1, 1, 0.1),
        ("adam_capturable", 4, half, *moments, count, 1, 1, 0.1, half),
        ("adam_capturable_master", 5, half, *moments, count, 1, 1, 0.1, half),
        ("sgd", 3, 0.1, 0.9, 0.0, 0.1, False, False, False, 1.0),
        ("lars", 3, each, each, 0.1, 0.1, 0.0, 0.1, 0.9, 0.0, False, False, False, 1.0, False),
        ("adagrad", 3, 0.1, 0.1, 0, 0.1),
        ("novograd", 3, each, 0.1, *moments, 2, *layerwise, 2),
        ("novograd", 3, each, 0.1, *moments, 2, *layerwise, 0),
        ("lamb", 4, 0.1, *moments, 2, *layerwise, 2.0, 1.0),
        ("lamb_mp", 4, half, *moments, count, *layerwise, half, half, False, half, half),
        ("lamb_stage1_cuda", 5, each, 1, *moments, 2.0, 1.0),
        ("lamb_stage2_cuda", 2, each, each, 0.1, 0.1),
    ]
    for name, lists, *settings in calls:
        plain = [[t.abs() for t in draw(chosen, device)[0]] for _ in range(lists)]
        sharded = [
            [spread(t, case[1], case[2 if index else 3]) for t, case in zip(tensors, chosen)]
            for index, tensors in enumerate(plain)
        ]
        found = []
        for given in (sharded, [[t.double() for t in tensors] for tensors in plain]):
            own = [value.clone() if torch.is_tensor(value) else value for value in settings]
            flag = new_flag(device)
            result = getattr(amp_C, f"multi_tensor_{name}")(0, flag, given, *own) or ()
            written = [t for tensors in given for t in tensors]
            found.append([flag, *result, *filter(torch.is_tensor, own), *written])
        assert_same(*found, name)


def check_an_overflow_on_one_rank_is_seen_on_all(device, rank, size):
    chosen = cases(device, size)[:4]
    for slot in (0, 1, 3):
        plain, sharded = map(as_parameters, draw(chosen, device))
        give(chosen, device, plain, sharded)
        grads = [param.grad for param in sharded]
        if rank == 1:
            getattr(grads[slot], "_local_tensor", grads[slot]).view(-1)[0] = math.inf
        flags = [new_flag(device) for _ in range(3)]
        amp_C.multi_tensor_l2norm(0, flags[0], [grads], False)
        amp_C.multi_tensor_scale(0, flags[1], [grads, grads], 1.0)
        amp_C.multi_tensor_axpby(0, flags[2], [grads] * 3, 0.5, 0.5, -1)
        assert [flag.item() for flag in flags] == [1] * 3
        assert DynamicLossScaler().has_overflow(sharded)
        optimizer = optimizers.FusedMixedPrecisionLamb(sharded)
        optimizer.step()
        assert optimizer.param_groups[0]["step"].item() == 0
        assert_same(sharded, plain, tolerance=0)
        if slot != 1:
            with pytest.raises(RuntimeError, match="non-finite"):
                clip_grad_norm_(sharded, 1.0, error_if_nonfinite=True)


def a_compiled_step_takes_dtensors(device, rank, size):
    chosen = cases(device, size)[:3]
    plain, sharded = map(as_parameters, draw(chosen, device))
    steps = MAKERS["LAMB"](plain).step, torch.compile(MAKERS["LAMB"](sharded).step, backend="eager")
    for _ in range(2):
        give(chosen, device, plain, sharded)
        for step in steps:
            step()
    assert_same(sharded, plain)


def check_tensors_that_cannot_pair_up_are_refused(device, rank, size):
    chosen = cases(device, size)
    _, (first, *_) = draw(chosen, device)
    elsewhere = spread(torch.ones(5, 7, device=device), mesh_of(device, size // 2, 2), chosen[3][2])
    for other, text in ((first.to_local(), "no local shard"), (elsewhere, "another mesh")):
        with pytest.raises(RuntimeError, match=text):
            amp_C.multi_tensor_scale(0, new_flag(device), [[other], [first]], 1.0)
