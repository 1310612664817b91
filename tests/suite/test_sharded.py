"""What the sharded optimizers do without other ranks."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from apex.contrib.optimizers._sharded import weights, wire
from apex.contrib.optimizers._sharded.layout import Dtypes, Layout
from apex.contrib.optimizers.distributed_fused_adam import DistributedFusedAdam, _multi_tensor_copy
from apex.contrib.optimizers.distributed_fused_lamb import DistributedFusedLAMB


def layout_of(params, index=0, count=1, capacity=1e9, sent=None):
    ranks = SimpleNamespace(shard_index=index, shard_count=count)
    layout = Layout(ranks, Dtypes(torch.float32, torch.float32, sent), lambda _: capacity)
    layout.place(params)
    return layout


@given(
    st.lists(st.tuples(st.integers(0, 200), st.booleans()), min_size=1, max_size=6),
    st.integers(1, 5),
    st.integers(1, 2000),
)
def test_the_ranks_own_each_element_once(kinds, count, capacity):
    params = [torch.arange(n).to(torch.float16 if half else torch.float32) for n, half in kinds]
    layouts = [layout_of(params, index, count, capacity) for index in range(count)]
    for param in params:
        slots = [layout.slots[param] for layout in layouts]
        assert torch.equal(torch.cat([slot.piece_of(param) for slot in slots]), param)
        shards = slots[0].bucket.zeros(param.dtype).view(count, -1)
        for shard, slot in zip(shards, slots):
            shard[slot.in_shard] = slot.piece_of(param)
        assert torch.equal(shards.view(-1)[slots[0].in_bucket], param)
    for bucket in layouts[0].buckets:
        assert len(bucket.slots) == 1 or 4 * sum(s.param.numel() for s in bucket.slots) <= capacity
        assert len({slot.param.dtype for slot in bucket.slots}) == 1


def test_bf16_and_its_remainder_hold_fp32_exactly(device):
    special = [0.0, -0.0, 1 + 2**-8, -1 - 2**-8, 2 - 2**-23, 1e-38, float("inf"), -float("inf")]
    nans = torch.tensor([0x7FFFFFFF, -1], dtype=torch.int32).view(torch.float32)
    values = torch.cat([torch.randn(1000), torch.tensor(special), nans]).to(device)
    param = torch.zeros_like(values, dtype=torch.bfloat16)
    slot = layout_of([param]).slots[param]
    store = weights.Store(masters=False, remainders=True)
    state = store.new_state(slot)
    store.write(slot, state, values)
    torch.testing.assert_close(store.read(slot, state), values, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(param.float(), values, rtol=2**-8, atol=1e-40, equal_nan=True)
    param.zero_()
    assert not store.read(slot, state).any()


@pytest.mark.parametrize(
    ("cls", "option", "value"),
    [
        (DistributedFusedAdam, "param_sync_dtype", torch.bool),
        (DistributedFusedAdam, "grad_sync_dtype", torch.int32),
        (DistributedFusedLAMB, "step_supports_amp_scaling", False),
        (DistributedFusedLAMB, "e5m2_allgather", True),
        (DistributedFusedLAMB, "verbose", True),
        (DistributedFusedLAMB, "skip_allgather", True),
        (DistributedFusedLAMB, "param_order", [0]),
        (DistributedFusedLAMB, "nccl_allgather_channels", 2),
    ],
)
def test_an_option_that_is_not_implemented_says_so(cls, option, value):
    with pytest.raises(NotImplementedError, match=f"{option}="):
        cls([torch.zeros(1)], **{option: value})


@pytest.mark.parametrize("cls", [DistributedFusedAdam, DistributedFusedLAMB])
def test_a_process_group_is_needed(cls):
    with pytest.raises(RuntimeError, match="init_process_group"):
        cls([torch.zeros(1)])


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": torch.float32},
        {"dtype": torch.float16, "store_params": False},
        {"dtype": torch.float16, "store_param_remainders": True},
    ],
)
def test_scaled_states_need_16_bit_masters(options):
    with pytest.raises(RuntimeError, match="with_scaled_states keeps"):
        DistributedFusedAdam([torch.zeros(1)], with_scaled_states=True, **options)


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        (torch.uint8, 0x41),
        (torch.int16, 0x4123),
        (torch.int32, 0x41234567),
        (torch.int64, 0x41234567 << 32),
    ],
)
def test_an_integer_carries_the_most_significant_bytes(device, sent, expected):
    param = torch.tensor([0x41234567], dtype=torch.int32, device=device).view(torch.float32)
    bucket = layout_of([param], sent=sent).buckets[0]
    assert wire.encode(param, bucket).tolist() == [expected]
    dropped = 8 * max(4 - sent.itemsize, 0)
    assert wire.as_received(param, bucket).view(torch.int32) == 0x41234567 >> dropped << dropped


def test_multi_tensor_copy(device):
    sources = [torch.arange(6.0, device=device), torch.arange(4, device=device).byte()]
    targets = [sources[0].new_zeros(3, 2).half().t(), torch.zeros_like(sources[1])]
    with pytest.raises(ValueError, match="same sizes"):
        _multi_tensor_copy(sources, targets[::-1])
    _multi_tensor_copy(sources, targets, dummy_overflow_buf=None)
    assert [target.tolist() for target in targets] == [[[0, 1, 2], [3, 4, 5]], [0, 1, 2, 3]]
