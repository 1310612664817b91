"""A subclass of DistributedFusedAdam that uses its private members as NeMo's does."""

import itertools
from collections import Counter

import pytest
import torch
import torch.distributed as dist

from apex.contrib.optimizers.distributed_fused_adam import (
    DistributedFusedAdam,
    _disable_pre_forward_hook,
    _multi_tensor_copy,
)

from .sharded_checks_overlap import recorded
from .sharded_support import (
    SETTINGS,
    Reference,
    assert_equal,
    backward,
    gradients,
    groups_of,
    new_params,
    norm_of,
    own_gradients,
    pair,
    train,
)
from .support import assert_close


class Extended(DistributedFusedAdam):
    """A parameter with `is_held` keeps its `.grad`, and one with `is_wide` has fp32 gradients."""

    def __init__(self, params, **options):
        self.calls = Counter()
        super().__init__(groups_of(params), **{**SETTINGS, "bucket_cap_mb": 0.005, **options})

    def _broadcast_params(self):
        self.calls["broadcast"] += 1

    def _make_post_backward_hook(self, param, param_group_id, param_id):
        assert self.parameter(param_group_id, param_id) is param

        def hook(*_):
            assert not getattr(param, "_pre_forward_hook_is_enabled", False)
            with self._lock:
                if is_new := "fragments" not in self.state[param]:
                    self._init_param_state(param, param_group_id, param_id)
                    assert "fragments" in self.state[param]
                if self.greedy_grad_copy and not hasattr(param, "is_held"):
                    self._grad_copy(param)
                    if self.overlap_grad_sync:
                        self._try_start_bucket_grad_sync([param], ignore_last_bucket=is_new)

        return hook

    def _init_param_state(self, param, param_group_id, param_id, **dtypes):
        if hasattr(param, "is_wide"):
            dtypes["grad_sync_dtype"] = torch.float32
        super()._init_param_state(param, param_group_id, param_id, **dtypes)

    def init_params_bucket(self, params, **dtypes):
        """Let each of the new buckets wait for all of the parameters."""
        before = len(self.state["buckets"])
        super().init_params_bucket(params, **dtypes)
        for bucket, param in itertools.product(self.state["buckets"][before:], params):
            home, index = self.state[param]["fragments"][0], bucket.fragments[0].bucket_id
            nowhere = (param.numel(),) * 2, (bucket.bucket_size,) * 2, False, None, None, None
            empty = self.ParameterFragment(home.param_group_id, home.param_id, index, *nowhere)
            bucket.fragments.append(empty)
            self.state[param]["fragments"].append(empty)

    @torch.no_grad()
    def init_param_buffer(self):
        self.contiguous_param_buffer = True
        self.init_params()
        for bucket in self.state["buckets"]:
            end = bucket.contiguous_buffer_offset + bucket.bucket_size
            flat = torch.zeros(end, dtype=bucket.param_sync_dtype, device=self.device)
            self._param_buffers[bucket.dtypes()] = flat
        for param in self.parameters():
            fragment = self.state[param]["fragments"][0]
            bucket = self.state["buckets"][fragment.bucket_id]
            flat = self._param_buffers[bucket.dtypes()][bucket.contiguous_buffer_offset :]
            view = flat[slice(*fragment.bucket_range)].view(param.shape)
            _multi_tensor_copy([param], [view], dummy_overflow_buf=self._dummy_overflow_buf)
            param.data = view

    def zero_grad(self, set_to_none=True):
        super().zero_grad(set_to_none)
        for param in self.parameters() if self.contiguous_grad_buffer else ():
            with _disable_pre_forward_hook(param):
                param.main_grad = self.grad_buffer_view(param)

    def grad_norm(self, parameters=None, norm_type=2.0, force=False):
        """The norm over the whole world, which may hold several parts of a model."""
        if force or self._grad_norm is None:
            squares = self._local_grad_norm(parameters, norm_type) / self.redundant_size
            dist.all_reduce(squares)
            self._grad_norm = squares.sqrt()
        return super().grad_norm()

    def _check_params_shard_dtypes(self, params_buckets):
        super()._check_params_shard_dtypes(params_buckets)
        for index, transit in params_buckets.items():
            bucket, shard = self.state["buckets"][index], transit.params_shard
            assert (shard.dtype, len(shard)) == (bucket.param_sync_dtype, bucket.shard_size)
            self.calls["cast"] += 1

    @torch.no_grad()
    def _param_copy_fragments(self, fragments):
        for fragment in fragments:
            if fragment.param_range[0] < fragment.param_range[1]:
                transit = self._params_buckets[fragment.bucket_id]
                values = transit.params_bucket[slice(*fragment.bucket_range)]
                self.parameter(fragment).view(-1)[slice(*fragment.param_range)] = values
                self.calls["copy"] += 1


def dense_params(device, dtype=torch.float32, seed=0):
    values = new_params(device, dtype, seed)
    return [torch.nn.Parameter(value.detach().contiguous()) for value in values]


def check_a_subclass_trains_with_nothing_set_up(device, rank, size):
    params = dense_params(device)
    expected = Reference(params)
    optimizer = Extended(params)
    train(optimizer, params, range(2))
    # Two passes without no_sync, of which the second finds some buckets sent.
    for is_held in (False, True):
        if is_held:
            params[1].is_held = True
        backward(params, 2)
        train(optimizer, params, [3])
    both = [a + b for a, b in zip(gradients(2), gradients(3))]
    for grads in (gradients(0), gradients(1), both, both):
        expected.adam(grads)
    expected.assert_matches(params)
    assert optimizer.calls == {
        "broadcast": 1,
        "cast": 4 * len(optimizer.state["buckets"]),
        "copy": 20,
    }

    for param in params:
        (fragment,) = optimizer.state[param]["fragments"]
        ranges = fragment.shard_range, fragment.shard_bucket_range, fragment.shard_param_range
        owned = optimizer.state[param]["exp_avg"].numel()
        assert [r and r[1] - r[0] for r in ranges] == [owned or None] * 3
        if fragment.in_local_shard:
            first = rank * optimizer.state["buckets"][fragment.bucket_id].shard_size
            assert first + ranges[0][0] == ranges[1][0] == fragment.bucket_range[0] + ranges[2][0]


def check_a_subclass_trains_as_in_nemo_s_loop(device, rank, size):
    params = dense_params(device, torch.bfloat16)
    params[0].is_wide = params[1].is_held = True
    expected = Reference(params)
    options = {"grad_sync_dtype": torch.bfloat16, "contiguous_grad_buffer": True}
    # Each pair of ranks stands for one part of a model.
    optimizer = Extended(params, process_group=pair(), overlap_param_sync=True, **options)
    parts = size / dist.get_world_size(pair())
    optimizer.init_params_bucket([params[5], params[0]])
    optimizer.init_params(reversed(params))
    optimizer.init_param_buffer()
    buckets = optimizer.state["buckets"]
    assert [bucket.grad_sync_dtype for bucket in buckets[:2]] == [torch.bfloat16, torch.float32]
    for step in (0, 2):
        optimizer.zero_grad()
        optimizer._try_start_bucket_param_sync(params)
        assert getattr(params[0], "_pre_forward_hook_is_enabled", False) == bool(step)
        with optimizer.no_sync(greedy_grad_copy=True):
            backward(params, step, pair())
        backward(params, step + 1, pair())
        # Held gradients are changed after backward, as by a sum over tensor-parallel ranks.
        params[1].grad *= 2
        params[1].main_grad += 1
        optimizer._finish_bucket_grad_sync()
        grads = [a + b for a, b in zip(gradients(step), gradients(step + 1))]
        grads[1] = 2 * grads[1] + 1
        optimizer.unscale_grads(0.5)
        norm = norm_of(grads[:5]) / 2 * parts**0.5
        assert_close(optimizer.grad_norm(params[:5]), norm)
        assert_close(optimizer.clip_grad_norm(3.0), norm)
        optimizer.step()
        expected.adam([grad / 2 * 3 / norm for grad in grads])
    expected.assert_matches(params)
    storages = {flat.data_ptr() for flat in optimizer._param_buffers.values()}
    assert {param.untyped_storage().data_ptr() for param in params} == storages

    # An overflow in one part of the model stops all of them.
    backward(params, 9, pair())
    params[1].grad.fill_(float("inf") if rank == 0 else 0)
    optimizer.unscale_grads(1.0)
    optimizer.step()
    expected.assert_matches(params)


def check_a_subclass_decides_when_buckets_leave(device, rank, size):
    params, events = dense_params(device), []
    params[0].is_wide = True
    options = {"grad_sync_dtype": torch.float16, "contiguous_grad_buffer": True}
    optimizer = Extended(params, process_group=pair(), **options)
    optimizer.init_params_bucket([params[5], params[0]])
    optimizer.init_params_bucket(params[1:5])
    grads = own_gradients(0, params, pair())
    with recorded(events):
        (params[5] * grads[5]).sum().backward()
        assert events == []
        (params[5] * 0 + (params[0] * grads[0]).sum() / 900).sum().backward()
        assert events == ["scatter"] * 2 + ["await scatter"] * 2
        with optimizer.no_sync():
            sum((p * grad).sum() for p, grad in zip(params[1:5], grads[1:5])).backward()
        for param in params[1:5]:
            optimizer._grad_copy(param)
        optimizer._try_start_bucket_grad_sync(params[1:5])
        assert events[4:] == ["scatter"]
        optimizer._finish_bucket_grad_sync()
        assert events[5:] == ["await scatter"]
        optimizer.grad_sync()
        assert len(events) == 6
    assert_close(super(Extended, optimizer).grad_norm(), norm_of(gradients(0)))


def check_a_subclass_saves_in_apex_s_format(device, rank, size):
    params, others = dense_params(device, torch.float16), dense_params(device, torch.float16, 1)
    optimizer, resumed = Extended(params), Extended(others, process_group=pair())
    train(optimizer, params, [0])
    saved = optimizer.state_dict()
    assert (saved["format"], saved["state"]["step"]) == (2, 1)
    for state in (saved["state"], resumed.state_dict()["state"]):
        shapes = [[tensor.shape for tensor in state[index].values()] for index in range(6)]
        assert shapes == [[param.shape] * 3 for param in params]
    resumed.load_state_dict(saved)
    train(optimizer, params, [1])
    train(resumed, others, [1], pair())
    assert_equal(others, params)
    params[0].sum().backward()
    optimizer.step()
    with pytest.warns(UserWarning, match="no count for each parameter"):
        optimizer.state_dict()
    with pytest.raises(NotImplementedError, match="not contiguous"):
        Extended(new_params(device))


def check_a_subclass_may_call_what_it_replaces(device, rank, size):
    class Wrapping(DistributedFusedAdam):
        def _make_post_backward_hook(self, *arguments):
            return super()._make_post_backward_hook(*arguments)

    params = dense_params(device, seed=dist.get_rank(pair()))
    expected = Reference(dense_params(device))
    options = {"process_group": pair(), "param_sync_dtype": torch.int64, **SETTINGS}
    train(Wrapping(groups_of(params), **options), params, range(2), pair())
    for step in range(2):
        expected.adam(gradients(step))
    expected.assert_matches(params)
