"""The arithmetic of the sharded optimizers. Every rank runs each `check_*`."""

import contextlib
import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from apex.optimizers import FusedAdam, FusedLAMB

from .sharded_support import (
    SETTINGS,
    Reference,
    adam,
    assert_equal,
    backward,
    each_group,
    gradients,
    groups_of,
    lamb,
    loss_of,
    new_params,
    norm_of,
    own_gradients,
    pair,
    scaler_may_warn,
    state_bytes,
    train,
)
from .support import assert_close, no_synchronisation


def check_both_match_float64_and_hold_their_share(device, rank, size):
    for group in each_group():
        for make, rule in ((adam, Reference.adam), (lamb, Reference.lamb)):
            # The first rank's values must reach the others.
            params = new_params(device, seed=dist.get_rank(group))
            expected = Reference(new_params(device))
            optimizer = make(groups_of(params), process_group=group)
            train(optimizer, params, range(3), group)
            for step in range(3):
                rule(expected, gradients(step))
            expected.assert_matches(params)
            assert all(param.grad is None for param in params)
            assert int(optimizer.state["step"]) == 3

            whole = 8 * sum(param.numel() for param in params)
            held = torch.tensor([state_bytes(optimizer)], device=device)
            assert held.item() * dist.get_world_size(group) / whole < 1.25
            dist.all_reduce(held, group=group)
            assert held.item() == whole


def check_a_model_trains_as_under_the_unsharded_optimizers(device, rank, size):
    options = {"weight_decay": 0.1, "dtype": torch.float64}
    for group in each_group():
        for make, plain, extra in (
            (adam, FusedAdam, {}),
            (lamb, FusedLAMB, {"max_grad_norm": 0.1}),
        ):
            model = nn.Sequential(nn.Linear(9, 33), nn.Tanh(), nn.Linear(33, 5)).to(device)
            twin = copy.deepcopy(model)
            ours = make(model.parameters(), process_group=group, **options, **extra)
            theirs = plain(twin.parameters(), **SETTINGS, weight_decay=0.1, **extra)
            schedules = [torch.optim.lr_scheduler.ExponentialLR(o, 0.5) for o in (ours, theirs)]
            for x in torch.randn(2, 8, 9).to(device):
                share = x[dist.get_rank(group) :: dist.get_world_size(group)]
                model(share).square().mean().backward()
                twin(x).square().mean().backward()
                for each in (ours, theirs, *schedules):
                    each.step()
                model.zero_grad()
                twin.zero_grad()
            torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=1e-6)


def check_adam_s_options(device, rank, size):
    bf16, fp16, fp32 = torch.bfloat16, torch.float16, torch.float32
    buffers = {"contiguous_grad_buffer": True, "contiguous_param_buffer": True}
    # The model's dtype, the options, the coarsest arithmetic, and an element's bytes of state.
    for dtype, options, arithmetic, width in [
        (bf16, {"grad_sync_dtype": bf16, "param_sync_dtype": fp32}, fp32, 12),
        (fp16, {"grad_sync_dtype": fp16, "pipeline_size": 1, **buffers}, fp32, 12),
        (bf16, {"store_params": False, "store_param_remainders": True}, fp32, 10),
        (fp16, {"store_params": False, "overlap_grad_sync": False}, fp16, 8),
        (fp32, {"dtype": fp16, "grad_sync_dtype": fp32}, fp16, 6),
        (fp32, {"adam_w_mode": False, "bias_correction": False, **buffers}, fp32, 8),
    ]:
        params = new_params(device, dtype)
        plain = "adam_w_mode" not in options
        expected = Reference(params, mode=int(plain), corrects=plain)
        optimizer = adam(groups_of(params), process_group=pair(), **options)
        train(optimizer, params, range(2), pair())
        for step in range(2):
            expected.adam(gradients(step))
        if arithmetic == fp32:
            expected.assert_matches(params)
        else:
            for param, value in zip(params, expected.params):
                torch.testing.assert_close(param.double().cpu(), value, rtol=0, atol=0.005)
        owned = sum(optimizer.state[param]["exp_avg"].numel() for param in params)
        assert state_bytes(optimizer) == width * owned
        assert not params[4].is_contiguous()


def check_lamb_s_options(device, rank, size):
    params = new_params(device, torch.float16)
    expected = Reference(params, mode=0, corrects=False)
    optimizer = lamb(
        groups_of(params),
        lr=torch.tensor(SETTINGS["lr"], device=device),
        **{"bias_correction": False, "grad_averaging": False, "adam_w_mode": False},
        **{"max_grad_norm": 2.0, "use_nvlamb": True, "grad_sync_dtype": torch.float16},
        **{"dwu_group_size": min(size, 2), "full_ar": True, "set_param_views_to_flat_buffer": True},
    )
    optimizer.set_global_scale(8.0)
    for step in (0, 2):
        for part in (0, 1):
            optimizer.set_is_accumulation_step(part == 0)
            optimizer._lazy_init_stage1()
            (8 * loss_of(params, own_gradients(step + part, params))).backward()
            optimizer._lazy_init_stage2()
        optimizer.complete_reductions()
        grads = [a + b for a, b in zip(gradients(step), gradients(step + 1))]
        assert_close(optimizer.L2_grad_norm, 8 * norm_of(grads))
        optimizer.step()
        expected.lamb(grads, limit=2.0, averages=False, nvlamb=True)
    expected.assert_matches(params)


def check_replicas_hold_the_same_shard(device, rank, size):
    columns = [list(range(first, size, 2)) for first in range(min(size, 2))]
    replicas = dist.new_subgroups_by_enumeration(columns)[0] if size > 1 else dist.group.WORLD
    params = new_params(device)
    expected = Reference(params)
    grid = {"distributed_process_group": pair(), "redundant_process_group": replicas}
    optimizer = adam(groups_of(params), average_grad_sync=False, pipeline_size=1, **grid)
    for step in range(2):
        backward(params, step)
        grads = [size * grad for grad in gradients(step)]
        assert_close(optimizer.grad_norm(), norm_of(grads))
        optimizer.step()
        expected.adam(grads)
    expected.assert_matches(params)
    share = state_bytes(optimizer) / (8 * sum(param.numel() for param in params))
    assert 0.75 < share * min(size, 2) < 1.25


def check_gradients_accumulate(device, rank, size):
    params = new_params(device)
    expected = Reference(params)
    optimizer = adam(groups_of(params), process_group=pair())
    backward(params, 9, pair())
    optimizer.zero_grad()
    for context in (contextlib.nullcontext(), optimizer.no_sync(), optimizer.no_sync(True)):
        with context:
            backward(params, 0, pair())
        backward(params, 1, pair())
        optimizer.step()
        expected.adam([a + b for a, b in zip(gradients(0), gradients(1))])
    for param, grad in zip(params, own_gradients(2, params, pair())):
        param.grad = grad.to_sparse() if param is params[0] else grad
    optimizer.step()
    expected.adam(gradients(2))
    expected.assert_matches(params)


def check_the_buckets_accumulate_in_their_own_dtype(device, rank, size):
    param = nn.Parameter(torch.ones(1, dtype=torch.bfloat16, device=device))
    optimizer = adam([param], contiguous_grad_buffer=True, process_group=pair())
    view = optimizer.grad_buffer_view(param)
    view += 0.5  # as Megatron's layers do with `main_grad`
    with optimizer.no_sync(greedy_grad_copy=True):
        for factor in (256, 1):
            (param * factor).sum().backward()
    assert view.item() == optimizer.grad_norm().item() == 257.5
    optimizer.step()
    assert optimizer.grad_buffer_view(param).data_ptr() == view.data_ptr() and view.item() == 0


def check_ranks_may_use_different_parameters(device, rank, size):
    params = new_params(device)
    params[1].requires_grad_(False)
    expected = Reference(params)
    optimizer = adam(groups_of(params))

    def uses(step, user, index):
        return index != 1 and (index == 3 or (index != 4 and (step + user + index) % 3 != 0))

    for step in range(3):
        used = [i for i in range(len(params)) if uses(step, rank, i)]
        grads = own_gradients(step, params)
        loss_of([params[i] for i in used], [grads[i] for i in used]).backward()
        optimizer.step()
        means = [
            sum(gradients(step, user, size)[i] * uses(step, user, i) for user in range(size)) / size
            for i in range(len(params))
        ]
        expected.adam(
            [
                mean if any(uses(step, user, i) for user in range(size)) else None
                for i, mean in enumerate(means)
            ]
        )
    expected.assert_matches(params)
    assert not optimizer.state[params[1]]


def check_a_parameter_shared_by_reentrant_checkpoints(device, rank, size):
    layer = nn.Linear(3, 3).to(device)
    twin = copy.deepcopy(layer)
    optimizer = adam(layer.parameters(), process_group=pair(), dtype=torch.float64)
    optimizer.init_params()
    x = torch.randn(2, 3).to(device).requires_grad_()
    hidden = checkpoint(layer, x, use_reentrant=True)
    checkpoint(layer, hidden, use_reentrant=True).sum().backward()
    twin(twin(x)).sum().backward()
    assert_close(optimizer.grad_norm(), norm_of(param.grad for param in twin.parameters()))


def check_groups_and_parameters_join_and_leave(device, rank, size):
    params = new_params(device)
    expected = Reference(params)
    first, second = groups_of(params)
    discarded = adam(params, process_group=pair())
    optimizer = adam([first], process_group=pair())
    train(optimizer, params[:4], [0], pair())
    expected.adam([*gradients(0)[:4], None, None])
    optimizer.add_param_group(second)
    train(optimizer, params, [1], pair())
    expected.adam(gradients(1))
    params[0].requires_grad_(False)
    train(optimizer, params, [2], pair())
    expected.adam([None, *gradients(2)[1:]])
    expected.assert_matches(params)
    assert state_bytes(discarded) == 0


def check_clipping(device, rank, size):
    params = new_params(device)
    expected = Reference(params)
    optimizer = adam(groups_of(params), process_group=pair())
    backward(params, 0, pair())
    whole, part = norm_of(gradients(0)), norm_of(gradients(0)[:2])
    assert_close(optimizer.clip_grad_norm(1e6), whole)
    assert_close(optimizer.grad_norm(params[:2]), part)
    assert_close(optimizer.clip_grad_norm(3.0), part)
    assert_close(optimizer.grad_norm(force=True), whole * 3 / part)
    # What comes later is not clipped.
    backward(params, 1, pair())
    optimizer.step()
    expected.adam([a * 3 / part + b for a, b in zip(gradients(0), gradients(1))])
    expected.assert_matches(params)


def check_loss_scaling_skips_on_all_ranks_and_never_waits(device, rank, size):
    # gloo itself waits for the GPU.
    quiet = no_synchronisation if dist.get_backend() == "nccl" else contextlib.nullcontext
    for make in (adam, lamb):
        params = new_params(device, torch.float16)
        expected = Reference(params)
        optimizer = make(groups_of(params), overlap_param_sync=True)
        optimizer.init_params()
        scaler = torch.amp.GradScaler(device, init_scale=64.0)
        for step in range(3):
            grads = own_gradients(step, params)
            if step == 1 and rank == size - 1:
                grads[1] = grads[1] * float("inf")
            # The first step sets the backend up.
            with scaler_may_warn(), quiet() if step else contextlib.nullcontext():
                scaler.scale(loss_of(params, grads)).backward()
                if step == 2:
                    optimizer.unscale_grads(grad_scaler=scaler)
                    norm = optimizer.clip_grad_norm(1.0)
                scaler.step(optimizer)
                scaler.update()
        assert_close(norm, norm_of(gradients(2)))
        for grads in (gradients(0), [grad / norm_of(gradients(2)) for grad in gradients(2)]):
            getattr(expected, make.__name__)(grads)
        expected.assert_matches(params)
        assert (scaler.get_scale(), int(optimizer.state["step"])) == (32.0, 2)


def check_misuse_raises_and_changes_nothing(device, rank, size):
    params = new_params(device)
    optimizer = adam(params, process_group=pair())
    scaler = torch.amp.GradScaler(device)
    scaler.scale(loss_of(params, own_gradients(0, params, pair()))).backward()
    with pytest.raises(RuntimeError, match=r"optimizer\.unscale_grads"):
        scaler.unscale_(optimizer)
    optimizer.unscale_grads(grad_scaler=scaler)
    assert_equal(params, new_params(device))
    stranger = torch.zeros(2, device=device)
    for error, message, call in [
        (RuntimeError, "already been", lambda: optimizer.unscale_grads(grad_scaler=scaler)),
        (NotImplementedError, "norm_type=1", lambda: optimizer.grad_norm(norm_type=1)),
        (ValueError, "does not hold", lambda: optimizer.init_params(stranger)),
        (RuntimeError, "contiguous_grad_buffer", lambda: optimizer.grad_buffer_view(params[0])),
        (ValueError, "floating", lambda: optimizer.add_param_group({"params": stranger.int()})),
        (TypeError, "state_dict", lambda: pickle.dumps(optimizer)),
        (NotImplementedError, "state on meta", lambda: adam(params, device="meta")),
        (ValueError, "dwu_group_size", lambda: lamb(params, dwu_group_size=3)),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert len(optimizer.param_groups) == 1
    if size > 1:
        with pytest.raises(ValueError, match="differ in number, shape"):
            adam([torch.zeros(rank, device=device)])
    if size > 2:
        with pytest.raises(ValueError, match="multiply"):
            adam(params, distributed_process_group=pair())
