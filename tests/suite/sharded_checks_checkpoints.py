"""Saving and resuming the sharded optimizers."""

import io
import tempfile

import pytest
import torch
import torch.distributed as dist
from torch import nn

from apex.optimizers import FusedAdam

from . import test_released
from .old_torch import require_torch
from .sharded_support import (
    SETTINGS,
    Reference,
    adam,
    assert_equal,
    gradients,
    groups_of,
    lamb,
    loss_of,
    new_params,
    own_gradients,
    pair,
    train,
)
from .support import assert_close


def through_a_file(checkpoint):
    file = io.BytesIO()
    torch.save(checkpoint, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def check_adam_resumes_exactly_at_another_world_and_bucket_size(device, rank, size):
    remainders = {"store_params": False, "store_param_remainders": True}
    for options, before, after in (({}, None, pair()), (remainders, pair(), None)):
        params = new_params(device, torch.bfloat16)
        expected = Reference(params)
        optimizer = adam(groups_of(params), process_group=before, **options)
        train(optimizer, params, range(2), before)
        saved = through_a_file(optimizer.state_dict())
        train(optimizer, params, [2], before)

        for step in range(2):
            expected.adam(gradients(step))
        assert (saved["format"], saved["version"]) == ("apex.sharded", 2)
        assert [group["step"] for group in saved["param_groups"]] == [2, 2]
        for index, moments in enumerate(expected.moments):
            for key, value in zip(("exp_avg", "exp_avg_sq"), moments):
                assert_close(saved["state"][index][key], value, scale=4.0)
        expected.assert_matches([saved["state"][index]["param"] for index in range(len(params))])

        others = new_params(device, torch.bfloat16, seed=1)
        resumed = adam(groups_of(others), lr=9.0, process_group=after, bucket_cap_mb=1, **options)
        resumed.load_state_dict(saved)
        train(resumed, others, [2], after)
        assert_equal(others, params)
        assert_equal(resumed.state_dict()["state"], optimizer.state_dict()["state"])


def check_lamb_resumes(device, rank, size):
    params = new_params(device)
    expected = Reference(params)
    optimizer = lamb(groups_of(params), overlap_param_sync=True)
    train(optimizer, params, [0])
    saved = through_a_file(optimizer.state_dict())
    train(optimizer, params, [1])
    for step in range(2):
        expected.lamb(gradients(step))
    for group, blocks in ((pair(), 1), (None, 2)):
        others = new_params(device, seed=1)
        resumed = lamb(groups_of(others), process_group=group, dwu_num_blocks=blocks)
        resumed.load_state_dict(saved)
        train(resumed, others, [1], group)
        expected.assert_matches(others)
    # With the same ranks and buckets, sums are taken in the same order.
    assert_equal(others, params)
    assert resumed.state_dict()["layout"] == saved["layout"]


def through_distributed_checkpoint(pairs, group, flat):
    """Save the first pair of parameters and optimizer on `group`, and resume in the second."""
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint import state_dict

    options = state_dict.StateDictOptions(flatten_optimizer_state_dict=flat)
    pairs = [(nn.ParameterList(params), optimizer) for params, optimizer in pairs]
    keys = "model_state_dict", "optim_state_dict"
    saved, loaded = (dict(zip(keys, state_dict.get_state_dict(*p, options=options))) for p in pairs)
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folder := [own], 0)
        # Of several groups that have the same state, the first saves it.
        if 0 in dist.get_process_group_ranks(group):
            writer = checkpoint.FileSystemWriter(folder[0], sync_files=False)
            checkpoint.save(saved, storage_writer=writer, process_group=group)
        dist.barrier()
        checkpoint.load(loaded, checkpoint_id=folder[0])
        dist.barrier()
    state_dict.set_state_dict(*pairs[1], **loaded, options=options)


def check_a_distributed_checkpoint_resumes_at_another_world_size(device, rank, size):
    require_torch((2, 4), "flattened distributed checkpoints")
    remainders = {"store_params": False, "store_param_remainders": True}
    everyone = dist.group.WORLD
    for make, dtype, options, groups, flat in (
        (adam, torch.bfloat16, remainders, (pair(), everyone), True),
        (lamb, torch.float16, {}, (everyone, pair()), False),
    ):
        params, others = new_params(device, dtype), new_params(device, dtype, seed=1)
        expected = Reference(params)
        first = make(groups_of(params), process_group=groups[0], **options)
        # Not the default order of the buckets, and the last parameter misses a step.
        first.init_params(params)
        loss_of(params[:5], own_gradients(0, params, groups[0])).backward()
        first.step()
        train(first, params, [1], groups[0])
        resumed = make(groups_of(others), lr=9.0, process_group=groups[1], **options)
        through_distributed_checkpoint([(params, first), (others, resumed)], groups[0], flat)
        assert_equal(resumed.state_dict()["state"], first.state_dict()["state"])
        train(resumed, others, [2], groups[1])
        for grads in ([*gradients(0)[:5], None], gradients(1), gradients(2)):
            getattr(expected, make.__name__)(grads)
        expected.assert_matches(others)


def check_a_flattened_state_loads_into_a_new_optimizer(device, rank, size):
    require_torch((2, 4), "flattened distributed checkpoints")
    from torch.distributed.checkpoint import state_dict

    options = {"options": state_dict.StateDictOptions(flatten_optimizer_state_dict=True)}
    params, others = new_params(device, torch.bfloat16), new_params(device, torch.bfloat16, seed=1)
    first, resumed = (adam(groups_of(each), process_group=pair()) for each in (params, others))
    train(first, params, [0], pair())
    saved = state_dict.get_optimizer_state_dict(nn.ParameterList(params), first, **options)
    model = nn.ParameterList(others)
    state_dict.set_optimizer_state_dict(model, resumed, optim_state_dict=saved, **options)
    assert_equal(resumed.state_dict()["state"], first.state_dict()["state"])


def check_unsharded_checkpoints_load(device, rank, size):
    for plain in (FusedAdam, torch.optim.AdamW):
        params = new_params(device)
        expected = Reference(params)
        unsharded = plain(groups_of(params), **SETTINGS)
        for param, grad in zip(params, gradients(0)):
            param.grad = torch.empty_like(param).copy_(grad)
        unsharded.step()
        unsharded.zero_grad()
        optimizer = adam(groups_of(params), process_group=pair())
        optimizer.load_state_dict(unsharded.state_dict())
        train(optimizer, params, [1], pair())
        for step in range(2):
            expected.adam(gradients(step))
        expected.assert_matches(params)


def check_nvidias_checkpoints_resume_at_their_step(device, rank, size):
    for mark in ({}, {"format": 2}):
        params = new_params(device)
        expected = Reference(params)
        first = adam(groups_of(params), process_group=pair())
        train(first, params, range(2), pair())
        saved = first.state_dict(state_dict_format=2)
        groups = [
            {k: v for k, v in group.items() if "step" not in k} for group in saved["param_groups"]
        ]
        optimizer = adam(groups_of(params), process_group=pair())
        optimizer.load_state_dict({"state": saved["state"], "param_groups": groups, **mark})
        assert [int(group["step"]) for group in optimizer.param_groups] == [2, 2]
        train(optimizer, params, [2], pair())
        for step in range(3):
            expected.adam(gradients(step))
        expected.assert_matches(params)


def check_the_releases_checkpoints_resume(device, rank, size):
    for file in test_released.FILES:
        for name in ("DistributedFusedAdam", "DistributedFusedLAMB"):
            run = test_released.runs_in(file)[name]
            test_released.check(test_released.resume(name, run, device), run)


def check_a_negative_setting_is_refused(device, rank, size):
    with pytest.raises(ValueError, match="lr is -1"):
        adam(new_params(device), lr=-1)


def check_masters_follow_a_loaded_model(device, rank, size):
    params = new_params(device, torch.bfloat16)
    optimizer = adam(params, process_group=pair())
    train(optimizer, params, [0], pair())
    before = optimizer.state_dict()["state"]
    with torch.no_grad():
        params[0].copy_(params[0].clone())
    params[5].data.fill_(7)
    after = optimizer.state_dict()["state"]
    assert_equal(after[0], before[0])
    assert (after[5]["param"] == 7).all()


def check_a_wrong_checkpoint_changes_nothing(device, rank, size):
    params = new_params(device)
    optimizer = adam(groups_of(params), process_group=pair())
    train(optimizer, params, [0], pair())
    saved = optimizer.state_dict()
    state, groups = saved["state"], saved["param_groups"]
    for message, change in [
        ("version 3", {"version": 3}),
        ("same groups", {"param_groups": groups[:1]}),
        ("amsgrad", {"param_groups": [groups[0], {**groups[1], "amsgrad": True}]}),
        (r"param has shape \[1\]", {"state": {**state, 5: {**state[5], "param": torch.ones(1)}}}),
        ("exp_avg is missing", {"state": {**state, 5: {"sum": torch.ones(900)}}}),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict({**saved, **change})
    assert_equal(optimizer.state_dict()["state"], state)
