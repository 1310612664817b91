"""NCCL's memory pools, and nccl_ub. Ranks on gloo have stand-ins for the pool and for NCCL."""

import contextlib
import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from apex._compat import torch_is_before

from .sharded_support import (
    Reference,
    adam,
    each_group,
    gradients,
    groups_of,
    new_params,
    train,
)

REGISTERED = {"nccl_ub": True, "contiguous_grad_buffer": True}


def holds(pool, tensor):
    starts = [(each["address"], each["total_size"]) for each in pool.snapshot()]
    return any(start <= tensor.data_ptr() < start + size for start, size in starts)


@contextlib.contextmanager
def registration_succeeds():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "NCCL did not register")
        yield


@contextlib.contextmanager
def stand_ins():
    from apex.contrib.nccl_allocator import _pools

    backend, use = mock.Mock(), mock.MagicMock()
    use.return_value.__exit__.return_value = False
    with (
        mock.patch.object(_pools, "backend_of", lambda _: backend),
        mock.patch.object(_pools, "shared_pool", lambda *_: use),
        mock.patch.object(torch.cuda, "use_mem_pool", use),
    ):
        yield backend, use


def check_nccl_ub_says_what_it_needs(device, rank, size):
    with pytest.raises(RuntimeError, match="Pass contiguous_grad_buffer=True"):
        adam(new_params(device), nccl_ub=True)
    if torch_is_before(2, 7) or dist.get_backend() == "gloo":
        cause = r"needs PyTorch 2\.7" if torch_is_before(2, 7) else 'this one is on "gloo"'
        with pytest.raises(RuntimeError, match=cause):
            adam(new_params(device), **REGISTERED)


def check_nccl_ub_changes_no_result(device, rank, size):
    if torch_is_before(2, 7):
        return
    from apex.contrib.nccl_allocator import _pools

    for group in each_group():
        params = new_params(device)
        expected = Reference(params)
        with stand_ins() if dist.get_backend() == "gloo" else registration_succeeds() as fakes:
            optimizer = adam(groups_of(params), process_group=group, **REGISTERED)
            train(optimizer, params, range(3), group)
        for step in range(3):
            expected.adam(gradients(step))
        expected.assert_matches(params)
        assert optimizer.nccl_ub and len(buckets := optimizer._layout.buckets) > 1
        if fakes:
            assert fakes[0].register_mem_pool.call_count == fakes[1].call_count == len(buckets)
        else:
            pool = _pools._shared[params[0].device]
            assert all(holds(pool, optimizer.grad_buffer_view(p)) for p in params if p.numel())


def check_collectives_run_on_a_pool_s_tensors(device, rank, size):
    if torch_is_before(2, 7) or dist.get_backend() == "gloo":
        return
    from apex.contrib import nccl_allocator

    dist.all_reduce(torch.zeros(1, device=device))
    pool = nccl_allocator.create_nccl_mem_pool()
    for gpu in (None, 0, "cuda", "cuda:0", torch.device("cuda", 0)):
        with registration_succeeds(), nccl_allocator.nccl_mem(pool, device=gpu):
            inside = torch.ones(1 << 18, device=device)
        with nccl_allocator.nccl_mem(pool, enabled=False):
            outside = torch.ones(1 << 18, device=device)
        dist.all_reduce(inside)
        assert holds(pool, inside) and not holds(pool, outside) and inside.eq(size).all()
    with registration_succeeds(), nccl_allocator.nccl_mem():
        inside = torch.ones(8, device=device)
    assert holds(nccl_allocator._pools._shared[inside.device], inside)


def check_the_allocator_s_arguments(device, rank, size):
    if torch_is_before(2, 7):
        return
    from apex.contrib import nccl_allocator

    with mock.patch.dict(os.environ, NCCL_NVLS_ENABLE="0"):
        nccl_allocator.init()
        assert os.environ["NCCL_NVLS_ENABLE"] == "1"
        assert os.environ["TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"] == "0"
    with pytest.raises(ValueError, match="Pass a GPU"), nccl_allocator.nccl_mem(device="cpu"):
        pass
    with stand_ins() as (backend, use), mock.patch.object(torch.cuda, "MemPool") as make:
        with nccl_allocator.nccl_mem(False):
            use.assert_not_called()
        if torch_is_before(2, 9):
            return
        pool = nccl_allocator.create_nccl_mem_pool(symmetric=True)
        make.assert_called_once_with(backend.mem_allocator)
        backend.register_mem_pool.side_effect = RuntimeError("no communicator")
        warns = pytest.warns(UserWarning, match="pass device_id")
        with warns, nccl_allocator.nccl_mem(pool, device=3):
            use.assert_called_once_with(pool, torch.device("cuda", 3))
            backend.register_mem_pool.assert_not_called()
        backend.register_mem_pool.assert_called_once_with(pool, symm=True)
