"""Halo exchange and peer memory in one process. halo_checks.py has them on several."""

import pytest
import torch

import peer_memory_cuda
from apex.contrib.bottleneck import HaloExchangerNoComm, HaloExchangerPeer, HaloExchangerSendRecv
from apex.contrib.bottleneck.halo_exchangers import HaloPadder
from apex.contrib.peer_memory import PeerMemoryPool

from .support import random


def test_without_communication_a_rank_gets_its_own_halos(device):
    exchanger, halos = HaloExchangerNoComm([4, 7, 5], 2), random((2, 3), device=device)
    assert (exchanger.left_rank, exchanger.right_rank, exchanger.group_size) == (7, -1, 3)
    assert exchanger.right_zero and not exchanger.left_zero
    expected = halos.flip(0)
    assert torch.equal(torch.stack(exchanger.left_right_halo_exchange(*halos)), expected)
    exchanger.left_right_halo_exchange(*halos, *halos)
    assert torch.equal(halos, expected)


def test_bad_arguments_raise(monkeypatch):
    exchanger, y = HaloExchangerNoComm([0], 0), torch.zeros(1, 2, 3, 4)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for message, function, *arguments in [
        ("an index into", HaloExchangerNoComm, [0, 1], 2),
        ("needs a process group", HaloExchangerSendRecv, [0], 0),
        ("one shape, dtype and device", exchanger.left_right_halo_exchange, y, y.half()),
        ("one shape, dtype and device", exchanger.left_right_halo_exchange, y, y, y),
        ("4 or more along axis 2", HaloPadder(exchanger), y, 4, False, True),
        ("needs a GPU", PeerMemoryPool, 0, 0),
        ("needs a GPU", peer_memory_cuda.allocate_raw, 8),
    ]:
        with pytest.raises((RuntimeError, ValueError), match=message):
            function(*arguments)


@pytest.mark.gpu
def test_a_pool_hands_out_its_memory():
    pool = PeerMemoryPool(300, 256)
    assert (pool.static_size, pool.dynamic_size, pool.peer_ranks) == (512, 256, [0])
    (first,) = pool.allocate_peer_tensors([1, 3, 2, 2], torch.bfloat16, True, False)
    (second,) = pool.allocate_peer_tensors([64], torch.float32, False, False)
    (dynamic,) = pool.allocate_peer_tensors([64], torch.int32, False, True)
    assert [t.data_ptr() - pool.raw for t in (first, second, dynamic)] == [0, 256, 512]
    assert first.stride() == (12, 1, 6, 3) and not (first.any() or second.any() or dynamic.any())
    for is_dynamic in False, True:
        with pytest.raises(AssertionError, match="exhausted"):
            pool.allocate_peer_tensors([1], torch.int32, False, is_dynamic)
    dynamic.fill_(7)
    pool.reset()
    assert pool.allocate_peer_tensors([2], torch.int32, False, True)[0].tolist() == [7, 7]
    with pytest.raises(AssertionError, match="not on this machine"):
        PeerMemoryPool(0, 0, [0, 1])
    with pytest.raises(ValueError, match=r"without \[1\]"):
        HaloExchangerPeer([0, 1], 0, pool, False)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 8, 4099, 200_003])
def test_a_ring_of_one_rank_by_raw_addresses(count):
    raw = peer_memory_cuda.allocate_raw(2**20)
    buffers = peer_memory_cuda.blob_view_half(raw, [2, 2**18], False).normal_()
    outputs, inputs = random((2, 2, count), torch.float16, "cuda")

    def exchange(own):
        top = False, outputs[0], own, buffers[1], inputs[0]
        bottom = False, outputs[1], buffers[1], own, inputs[1]
        peer_memory_cuda.push_pull_halos_1d(False, True, 0, 0, *top, *bottom, timeout=10)

    exchange(buffers[0])
    assert torch.equal(inputs, outputs.flip(0))
    with pytest.raises(ValueError, match="transfer buffer"):
        exchange(buffers[0, :count])
    peer_memory_cuda.zero(raw, 2**20)
    assert not peer_memory_cuda.blob_view_float(raw, [2**18], False).any()
    peer_memory_cuda.free_raw(raw)
