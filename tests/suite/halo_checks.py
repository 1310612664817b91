"""What each rank checks of halos, split bottlenecks and group batch norms."""

import copy
import pickle
from functools import cache

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import pad

import nccl_p2p_cuda
import peer_memory_cuda
from apex.contrib.bottleneck import (
    HaloExchangerAllGather,
    HaloExchangerPeer,
    HaloExchangerSendRecv,
    SpatialBottleneck,
)
from apex.contrib.bottleneck.halo_exchangers import HaloPadder
from apex.contrib.cudnn_gbn import GroupBatchNorm2d
from apex.contrib.groupbn import BatchNorm2d_NHWC
from apex.contrib.peer_memory import PeerHaloExchanger1d, PeerMemoryPool

from .convolution_support import (
    assert_near,
    compare_batch_norm,
    randomized,
    run_bottleneck,
    whole_bottleneck,
    with_random_parameters,
)
from .support import KEEPS_FRAMES, arithmetic_of, arranged, assert_close, exact, random


@cache
def shared_pool():
    return PeerMemoryPool(1024, 2**22, timeout=100)


@cache
def rows_of_ranks(device, rank, size):
    """Return (ranks, index, group, exchangers): all ranks in a row, and of four also two pairs."""
    rows = [(list(range(size)), rank, dist.group.WORLD)]
    if size == 4:  # Neither consecutive nor ascending.
        pairs = [2, 0], [1, 3]
        groups = [dist.new_group(sorted(pair)) for pair in pairs]
        rows.append((pairs[rank % 2], pairs[rank % 2].index(rank), groups[rank % 2]))
    result = []
    for ranks, index, group in rows:
        made = [HaloExchangerAllGather(ranks, index, group), HaloExchangerSendRecv(ranks, index)]
        if device == "cuda":
            made.append(HaloExchangerPeer(ranks, index, shared_pool(), False))
        result.append((ranks, index, group, made))
    return result


def from_neighbours(outputs, index):
    """Return the two inputs, given [ranks, 2, ...]."""
    zeros = torch.zeros_like(outputs[0, 0])
    left = outputs[index - 1, 1] if index else zeros
    return torch.stack([left, outputs[index + 1, 0] if index + 1 < len(outputs) else zeros])


def check_each_exchanger_brings_the_neighbours_halos(device, rank, size):
    for ranks, index, _, exchangers in rows_of_ranks(device, rank, size):
        for shape, dtype, layout in (
            ((2, 3, 1, 5), torch.bfloat16, "misaligned"),
            ((1, 8, 2, 3), torch.float64, "transposed" if index else "gaps"),
            ((1, 300, 1, 257), torch.float32, "contiguous"),
            ((0, 3, 1, 5), torch.float32, "contiguous"),
        ):
            outputs = random((len(ranks), 2, *shape), dtype, device)
            own = [arranged(halo, layout) for halo in outputs[index]]
            for exchanger in exchangers:
                returned = exchanger.left_right_halo_exchange(*own)
                filled = [arranged(halo, layout) for halo in own]
                assert exchanger.left_right_halo_exchange(*own, *filled) is None
                for inputs in returned, filled:
                    assert torch.equal(torch.stack(inputs), from_neighbours(outputs, index))
        if device == "cuda":
            shared_pool().reset()


def check_a_split_bottleneck_equals_the_whole(device, rank, size):
    for ranks, index, group, exchangers in rows_of_ranks(device, rank, size):
        for method, stride, fused, nhwc in (1, 1, 1, 0), (2, 2, 1, 1), (3, 1, 0, 0):
            block = SpatialBottleneck(16, 8, 16, stride, use_cudnn=fused, explicit_nhwc=nhwc)
            block = randomized(block).to(device, torch.float32)
            heights = [*[1, 3, 2][: len(ranks) - 1], 2]
            # The last slab need not be whole strides.
            x = random((2, 16, sum(heights) * stride - stride + 1, 5), device=device)
            x = x.contiguous(memory_format=torch.channels_last) if fused else x
            y, dy, dx, dweights = whole_bottleneck(block, x)
            start, stop = sum(heights[:index]), sum(heights[: index + 1])
            taken, given = slice(start * stride, stop * stride), slice(start, stop)
            for exchanger in exchangers:
                block.spatial_parallel_args = len(ranks), index, None, exchanger, method, False
                actual = run_bottleneck(copy.deepcopy(block), x[:, :, taken], dy[:, :, given])
                assert_near(actual[0], y[:, :, given], 1e-5)
                assert_near(actual[1], dx[:, :, taken], 1e-5)
                total = torch.cat([gradient.flatten() for gradient in actual[2].values()])
                dist.all_reduce(total, group=group)
                assert_near(total, torch.cat([each.flatten() for each in dweights.values()]), 1e-5)


def slabs(whole, axis, size):
    """Return each rank's 3 rows between halos of 2."""
    padded = pad(whole, [0, 0] * (3 - axis) + [2, 2])
    return [padded.narrow(axis, 3 * rank, 7) for rank in range(size)]


def check_padding_along_either_axis(device, rank, size):
    ((ranks, _, _, exchangers), *_) = rows_of_ranks(device, rank, size)
    padder = HaloPadder(exchangers[-1])
    for nhwc, along_h, axis in (
        (True, True, 1),
        (True, False, 2),
        (False, True, 2),
        (False, False, 3),
    ):
        whole = random([3 * size if at == axis else 2 for at in range(4)], device=device)
        expected = torch.stack(slabs(whole.requires_grad_(), axis, size))
        grads = random(expected.shape, device=device)
        expected.backward(grads)
        y = whole.detach().chunk(size, axis)[rank].requires_grad_()
        padded = padder(y, 2, nhwc, along_h)
        padder.wait()
        padded.backward(grads[rank])
        assert torch.equal(padded, expected[rank])
        assert_close(y.grad, exact(whole.grad.chunk(size, axis)[rank]))
        if device == "cuda":
            padded = pad(y.detach(), [0, 0] * (3 - axis) + [2, 2], value=9)
            PeerHaloExchanger1d(ranks, rank, shared_pool(), 2)(padded, along_h, nhwc)
            assert torch.equal(padded, expected[rank])


def check_nccl_p2p_in_a_row_and_a_ring(device, rank, size):
    identity = nccl_p2p_cuda.get_unique_nccl_id(1)
    assert identity.shape == (1, 128) and identity.dtype == torch.uint8
    with pytest.raises(ValueError, match="spans the default group"):
        nccl_p2p_cuda.init_nccl_comm(identity, rank, size + 1)
    handle, outputs = nccl_p2p_cuda.init_nccl_comm(identity, rank, size), random((size, 2, 5))
    own = outputs[rank].to(device)
    right = rank + 1 if rank + 1 < size else -1
    inputs = nccl_p2p_cuda.left_right_halo_exchange(handle, rank - 1, right, *own)
    assert torch.equal(torch.stack(inputs).cpu(), from_neighbours(outputs, rank))
    with pytest.raises(ValueError, match="another rank"):
        nccl_p2p_cuda.left_right_halo_exchange(handle, rank, -1, *own)
    if size > 1:
        left, right = (rank - 1) % size, (rank + 1) % size
        nccl_p2p_cuda.left_right_halo_exchange_inplace(handle, left, right, *own, *inputs)
        assert torch.equal(torch.stack(inputs).cpu(), outputs[[left, right], [1, 0]])
        with pytest.raises(AssertionError, match="must be this rank"):
            HaloExchangerSendRecv(list(range(size)), left)
    if device == "cuda":
        nccl_p2p_cuda.add_delay(1000)


def check_group_batch_norms_equal_the_joined_batch(device, rank, size):
    for members in sorted({min(size, 2), size}):
        counts, (group, index) = [3, 2, 0, 1][:members], divmod(rank, members)
        for dtype in torch.float16, torch.float32:
            nhwc, gbn = BatchNorm2d_NHWC(8, True, members), GroupBatchNorm2d(8, members)
            assert (gbn.group_id, gbn.group_rank) == (group, index)
            for layer in nhwc, pickle.loads(pickle.dumps(gbn)):
                with_random_parameters(layer, device, arithmetic_of(dtype))
                whole = random((2, sum(counts), 8, 3, 4), dtype, device)[group]
                compare_batch_norm(layer, whole, counts, index, with_z=layer is nhwc)
    with pytest.raises(ValueError, match="bn_group must divide"):
        BatchNorm2d_NHWC(8, bn_group=3)


def check_peers_write_to_each_others_memory(device, rank, size):
    if device != "cuda":
        return
    pool = shared_pool()
    assert pool.peer_ranks == list(range(size))
    tensors = pool.allocate_peer_tensors([size], torch.int32, False, False)
    for peer, tensor in enumerate(tensors):
        tensor[rank] += 10 * peer + rank
    pool.synchronize()
    dist.barrier()
    assert torch.stack(tensors).tolist() == [[10 * p + r for r in range(size)] for p in range(size)]


def check_exchanges_need_no_clean_buffers_and_replay_in_a_graph(device, rank, size):
    if device != "cuda":
        return
    pool, exchanger = shared_pool(), rows_of_ranks(device, rank, size)[0][3][-1]
    rounds = [random((size, 2, 1, 4, 1, width), device=device) for width in (9, 3000, 2, 2, 700)]
    results = []
    for outputs in rounds:  # Nothing here makes one rank wait for another on the host.
        pool.reset()
        results.append(exchanger.left_right_halo_exchange(*outputs[rank]))
    for outputs, inputs in zip(rounds, results):
        assert torch.equal(torch.stack(inputs), from_neighbours(outputs, rank))
    if KEEPS_FRAMES or dist.get_backend() == "nccl":
        return
    graph, outputs = torch.cuda.CUDAGraph(), rounds[0]
    with torch.cuda.graph(graph):
        inputs = exchanger.left_right_halo_exchange(*outputs[rank])
    for _ in range(2):
        outputs.mul_(2)
        graph.replay()
        assert torch.equal(torch.stack(inputs), from_neighbours(outputs, rank))


def check_an_exchange_by_raw_addresses(device, rank, size):
    if device != "cuda":
        return
    raw = peer_memory_cuda.allocate_raw(8192)
    own = peer_memory_cuda.get_raw_ipc_address(raw).to(device)
    handles = [torch.empty_like(own) for _ in range(size)]
    dist.all_gather(handles, own)
    addresses = peer_memory_cuda.get_raw_peers(torch.stack(handles).cpu(), rank, raw)
    buffers = [peer_memory_cuda.blob_view_int(at, [2, 1024], False) for at in addresses]
    outputs = random((size, 2, 1, 1, 7, 8), torch.float16, device)
    inputs = torch.ones_like(outputs[rank])
    peer_memory_cuda.push_pull_halos_1d(
        *(False, True, 0, rank),
        *(rank == 0, outputs[rank, 0], buffers[rank][0], buffers[rank - 1][1], inputs[0]),
        *(rank == size - 1, outputs[rank, 1], buffers[rank][1], buffers[rank + 1 - size][0]),
        inputs[1],
        timeout=100,
    )
    assert torch.equal(inputs, from_neighbours(outputs, rank))


def check_a_silent_neighbour_is_a_timeout(device, rank, size):
    if device != "cuda" or size == 1:
        return
    pool = PeerMemoryPool(0, 4096, timeout=0.1)
    exchanger = HaloExchangerPeer(list(range(size)), rank, pool, True)
    if rank == 0:
        halo = random((1, 1, 3, 5), device=device)
        left, right = exchanger.left_right_halo_exchange(halo, halo)
        assert not left.any() and right.isnan().all()
        for call in pool.synchronize, lambda: exchanger.left_right_halo_exchange(halo, halo):
            with pytest.raises(RuntimeError, match="timed out"):
                call()
