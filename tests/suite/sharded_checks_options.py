"""Scaled states, integers on the wire, CUDA graphs, clipping first, and unusual parameters."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from .old_torch import require_torch
from .sharded_support import (
    LR,
    Reference,
    adam,
    assert_equal,
    backward,
    gradients,
    groups_of,
    lamb,
    loss_of,
    new_params,
    norm_of,
    own_gradients,
    pair,
    state_bytes,
    train,
)
from .support import exact

SCALED = {"with_scaled_states": True, "grad_sync_dtype": torch.float32}


def assert_near(tensors, expected, atol):
    torch.testing.assert_close(list(map(exact, tensors)), list(expected), rtol=0, atol=atol)


def check_scaled_states_hold_what_fp16_cannot(device, rank, size):
    # The squares of these gradients are below the smallest fp16 number.
    small = 2.0**-16
    for dtype in (torch.float16, torch.bfloat16):
        params = new_params(device)
        expected = Reference(params)
        optimizer = adam(groups_of(params), process_group=pair(), dtype=dtype, **SCALED)
        for step in range(3):
            (small * loss_of(params, own_gradients(step, params, pair()))).backward()
            optimizer.step()
            expected.adam([small * grad for grad in gradients(step)])
        eps, saved = torch.finfo(dtype).eps, optimizer.state_dict()["state"]
        assert_near(params, expected.params, 8 * eps)
        for index, (_, squares) in enumerate(expected.moments):
            assert saved[index]["exp_avg_sq"].dtype == torch.float32
            found = exact(saved[index]["exp_avg_sq"])
            torch.testing.assert_close(found, squares, rtol=2 * eps, atol=0)
        owned = sum(optimizer.state[param]["exp_avg"].numel() for param in params)
        assert state_bytes(optimizer) == 6 * owned


def check_scaled_states_skip_resume_and_follow_the_model(device, rank, size):
    options = {"dtype": torch.float16, **SCALED}
    params = new_params(device, torch.bfloat16)
    optimizer = adam(groups_of(params), process_group=pair(), **options)
    train(optimizer, params, [0], pair())
    saved, others = optimizer.state_dict(), [nn.Parameter(param.clone()) for param in params]
    backward(params, 9, pair())
    optimizer.unscale_grads(1.0, found_inf=torch.ones((), device=device))
    optimizer.step()
    assert_equal(params, others)
    assert_equal(optimizer.state_dict()["state"], saved["state"])

    resumed = adam(groups_of(others), **options)
    resumed.load_state_dict(saved)
    assert_equal(others, params)
    train(optimizer, params, [1], pair())
    train(resumed, others, [1])
    assert_equal(others, params)
    params[5].data.fill_(7)
    assert (optimizer.state_dict()["state"][5]["param"] == 7).all()


def check_an_integer_dtype_sends_the_leading_bytes(device, rank, size):
    # The last number is how many bits of the significand arrive.
    for dtype, sent, bits in (
        (torch.float32, torch.int16, 8),
        (torch.float16, torch.uint8, 3),
        (torch.bfloat16, torch.int32, 8),
    ):
        params = new_params(device, dtype)
        expected = Reference(params)
        optimizer = adam(groups_of(params), process_group=pair(), param_sync_dtype=sent)
        train(optimizer, params, range(2), pair())
        for step in range(2):
            expected.adam(gradients(step))
        masters = [state["param"] for state in optimizer.state_dict()["state"].values()]
        expected.assert_matches(masters)
        for param, master in zip(params, masters):
            values = exact(master.to(dtype))
            lowest = torch.finfo(dtype).tiny
            unit = 2.0 ** (torch.frexp(values.abs().clamp(min=lowest)).exponent - bits).double()
            assert_equal(exact(param), (values / unit).trunc() * unit)


def check_a_capturable_step_is_replayed(device, rank, size):
    params = new_params(device)
    expected = Reference(params)
    buffers = {"contiguous_grad_buffer": True, "contiguous_param_buffer": True}
    optimizer = adam(groups_of(params), capturable=True, overlap_param_sync=True, **buffers)
    rates, count = [group["lr"] for group in optimizer.param_groups], optimizer.state["step"]
    assert [(lr.dtype, lr.dim(), lr.device.type) for lr in rates] == [
        (torch.float32, 0, device)
    ] * 2
    assert (count.dtype, count.shape) == (torch.int32, (1,))
    grads, one = own_gradients(0, params), torch.ones((), device=device)

    def step():
        optimizer.zero_grad()
        loss_of(params, grads).backward()
        optimizer.unscale_grads(one)
        optimizer.step()

    replay = warmed_up(step)
    saved = optimizer.state_dict()
    replay()
    optimizer.load_state_dict(saved)
    grads[1].fill_(float("inf") if rank == 0 else 0)
    replay()
    for grad, new in zip(grads, own_gradients(1, params)):
        grad.copy_(new)
    replay()
    for each in (0, 0, 1):
        expected.adam(gradients(each))
    expected.assert_matches(params)
    assert count.item() == 3 and [lr.item() for lr in rates] == [LR] * 2
    for lr in rates:
        lr.zero_()
    replay()
    expected.assert_matches(params)


def warmed_up(step):
    """Take two steps, and return what takes another: with NCCL, a graph."""
    # gloo passes through the host.
    if dist.get_backend() != "nccl":
        step()
        step()
        return step
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
        step()
    torch.cuda.synchronize()
    # NCCL's watchdog queries events from a thread of its own.
    with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
        step()
    return graph.replay


def check_lamb_clips_each_rank_s_gradients_before_the_average(device, rank, size):
    # The first rank's gradients are below the limit if there are others.
    weights = [2.0 ** (user - size) for user in range(size)]
    limit = 0.5**0.5 * weights[-1] * norm_of(gradients(0, size - 1, size)).item()
    params = new_params(device)
    expected = Reference(params)
    optimizer = lamb(groups_of(params), clip_after_ar=False, max_grad_norm=limit)

    def scaled_backward(step, scale):
        for _ in range(2):
            (scale / 2 * weights[rank] * loss_of(params, own_gradients(step, params))).backward()

    scaled_backward(0, 8)
    optimizer.grad_sync()
    with pytest.raises(RuntimeError, match="before their loss scale was known"):
        optimizer.unscale_grads(1 / 8)
    optimizer.zero_grad()
    scaled_backward(0, 8)
    optimizer.unscale_grads(1 / 8)
    optimizer.step()
    optimizer.set_global_scale(4.0)
    for step, scale in ((9, float("inf") if rank == 0 else 4), (1, 4)):
        scaled_backward(step, scale)
        optimizer.complete_reductions()
        optimizer.step()
    for step in range(2):
        own = [[w * grad for grad in gradients(step, user, size)] for user, w in enumerate(weights)]
        clipped = [[grad * min(1, limit / norm_of(grads)) for grad in grads] for grads in own]
        expected.lamb([sum(grads) / size for grads in zip(*clipped)])
    assert_near(params, expected.params, 1e-4)
    saved = optimizer.state_dict()["state"].values()
    assert_near([state["exp_avg"] for state in saved], [m for m, _ in expected.moments], 1e-6)


def check_an_optimizer_made_on_meta_trains_once_the_weights_exist(device, rank, size):
    def made(make, seed):
        optimizer = make(groups_of(new_params("meta", torch.float16)), process_group=pair())
        with pytest.raises(RuntimeError, match="still on the meta device"):
            optimizer.step()
        params = new_params(device, torch.float16, seed)
        for group, real in zip(optimizer.param_groups, groups_of(params)):
            group["params"] = real["params"]
        optimizer.zero_grad()
        return optimizer, params

    for make, seed in ((adam, 0), (lamb, dist.get_rank(pair()))):
        optimizer, params = made(make, seed)
        expected = Reference(new_params(device, torch.float16))
        if make is lamb:
            optimizer.init_params()
        train(optimizer, params, range(2), pair())
        for step in range(2):
            getattr(expected, make.__name__)(gradients(step))
        expected.assert_matches(params)
    if size > 1:
        optimizer, params = made(adam, rank)
        with pytest.raises(RuntimeError, match=r"different weights\. Call its init_params"):
            train(optimizer, params, [0], pair())


def check_weights_may_be_swapped_in_for_those_on_meta(device, rank, size):
    require_torch((2, 3), "swap_tensors")
    params, real = new_params("meta"), new_params(device)
    expected = Reference(real)
    optimizer = adam(groups_of(params), process_group=pair())
    for param, values in zip(params, real):
        torch.utils.swap_tensors(param, values)
    train(optimizer, params, [0], pair())
    expected.adam(gradients(0))
    expected.assert_matches(params)


def check_a_dtensor_is_refused(device, rank, size):
    require_torch((2, 5), "a public DTensor")
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Shard

    mesh = DeviceMesh.from_group(dist.group.WORLD, device)
    param = nn.Parameter(DTensor.from_local(torch.ones(2, device=device), mesh, [Shard(0)]))
    for make in (adam, lamb):
        with pytest.raises(ValueError, match=r"DTensor.*Use FusedAdam or FusedLAMB"):
            make([*new_params(device), param])
