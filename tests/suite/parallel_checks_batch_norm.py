"""What each rank checks of SyncBatchNorm, against one process on the whole batch in float64."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from apex._compat import torch_is_before
from apex.parallel import (
    DistributedDataParallel,
    SyncBatchNorm,
    convert_syncbn_model,
    create_syncbn_process_group,
)

from .support import DTYPES, arithmetic_of, arranged, exact, random


def compare_layer(layer, whole, counts, rank, run=None, layout="contiguous"):
    """Give each rank `counts[rank]` rows of `whole`, and check all that the layer computes."""
    plain = nn.BatchNorm1d(3, layer.eps, layer.momentum, layer.affine, layer.track_running_stats)
    plain.double().train(layer.training).load_state_dict(layer.state_dict())
    rows = slice(sum(counts[:rank]), sum(counts[: rank + 1]))
    z, grad = (random(whole.shape, whole.dtype, whole.device) for _ in range(2))

    x64, z64 = exact(whole).requires_grad_(), exact(z).requires_grad_()
    moved = x64.movedim(-1 if layer.channel_last else 1, 1)
    expected = plain(moved.reshape(len(moved), 3, -1)).view(moved.shape)
    expected = expected.movedim(1, -1 if layer.channel_last else 1)
    expected = (expected + z64).relu() if layer.fuse_relu else expected
    own = torch.autograd.grad(expected[rows], [x64, *plain.parameters()], exact(grad)[rows], True)
    expected.backward(exact(grad))

    x, z = (arranged(tensor[rows], layout).requires_grad_() for tensor in (whole, z))
    layer.zero_grad()
    run = layer if run is None else run
    output = run(x, z) if layer.fuse_relu else run(x)
    output.backward(arranged(grad[rows], layout))
    assert output.dtype == whole.dtype
    pairs = [(output, expected.detach()[rows]), (x.grad, x64.grad[rows])]
    pairs += [(z.grad, z64.grad[rows])] if layer.fuse_relu else []
    pairs += zip([param.grad for param in layer.parameters()], own[1:])
    pairs += [pair for pair in zip(layer.buffers(), plain.buffers()) if pair[0].dim()]
    for actual, wanted in pairs:
        # A sum with `z` is rounded twice, and a small batch's invstd magnifies any error.
        unit = max(torch.finfo(actual.dtype).eps, 128 * torch.finfo(arithmetic_of(x.dtype)).eps)
        # ATen's GPU kernels round each term of the parameters' gradients to the input's dtype.
        unit = max(unit, torch.finfo(x.dtype).eps) if x.is_cuda else unit
        atol = 2 * unit * max([1, *wanted.abs().flatten().tolist()])
        torch.testing.assert_close(exact(actual), wanted, rtol=0, atol=atol)
    assert layer.num_batches_tracked == plain.num_batches_tracked


def new_layer(device, dtype=torch.float64, **options):
    layer = SyncBatchNorm(3, **options).to(device, dtype)
    for param in layer.parameters():
        nn.init.normal_(param)
    return layer


def check_dtypes_axes_and_layouts(device, rank, size):
    counts = [5, 2][:size]
    layouts = "contiguous", "transposed", "gaps", "misaligned"
    for dtype in DTYPES:
        for held in dict.fromkeys([dtype, arithmetic_of(dtype)]):
            for rest, layout in zip([(), (4,), (2, 3), (2, 1, 2)], layouts):
                whole = random((sum(counts), 3, *rest), dtype, device)
                compare_layer(new_layer(device, held), whole, counts, rank, layout=layout)
    layer, whole = new_layer(device), random((sum(counts), 3, 2, 2), torch.float64, device)
    compare_layer(
        layer, whole, counts, rank, lambda x: layer(x.contiguous(memory_format=torch.channels_last))
    )


def check_layer_options_and_empty_batches(device, rank, size):
    for options in (
        {"momentum": None},
        {"affine": False, "eps": 0.1},
        {"track_running_stats": False},
        {"fuse_relu": True},
        {"fuse_relu": True, "channel_last": True},
    ):
        layer = new_layer(device, **options)
        for counts, training in ([3, 0], True), ([1, 3], True), ([2, 2], False):
            whole = random((sum(counts[:size]), 3, 2, 3), torch.float64, device)
            compare_layer(layer.train(training), whole, counts, rank)


def check_too_few_values_leave_the_estimates(device, rank, size):
    if size == 1:
        return
    layer = SyncBatchNorm(3).to(device)
    layer(torch.ones(0, 3, device=device, requires_grad=True)).sum().backward()
    assert layer.running_mean.tolist() == layer.weight.grad.tolist() == [0] * 3
    assert layer(torch.ones(rank, 3, device=device)).tolist() == [[0] * 3] * rank
    assert layer.running_mean.tolist() == pytest.approx([0.1] * 3)
    assert layer.running_var.tolist() == [1] * 3


def check_large_mean(device, rank, size):
    if size == 1:
        return
    # From sums of squares in fp32, nothing of this variance would be left.
    whole = random((16, 3, 4), torch.float32, device) + 1e4
    layer = SyncBatchNorm(3, momentum=1.0).to(device, torch.float32)
    layer(whole.chunk(size)[rank])
    torch.testing.assert_close(
        exact(layer.running_var), exact(whole).var((0, 2)), rtol=0, atol=1e-2
    )


def check_training_matches_one_process(device, rank, size):
    plain = nn.Sequential(
        *(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Tanh(), nn.Flatten()),
        *(nn.Linear(12, 4), nn.BatchNorm1d(4, momentum=None), nn.Tanh(), nn.Linear(4, 1)),
    )
    synced = convert_syncbn_model(copy.deepcopy(plain)).to(device)
    model = DistributedDataParallel(synced, message_size=5)
    rows = [slice(0, 5), slice(5, 8)][rank] if size == 2 else slice(0, 8)
    for _ in range(4):
        x, y = torch.randn(8, 2, 3, 3), torch.randn(8, 1)
        expected, output = plain(x), model(x[rows].to(device))
        ((expected - y).square().sum() / 8).backward()
        ((output - y[rows].to(device)).square().sum() * size / 8).backward()
        pairs = [(output, expected[rows])]
        pairs += [(a.grad, b.grad) for a, b in zip(synced.parameters(), plain.parameters())]
        for param in (*synced.parameters(), *plain.parameters()):
            param.data -= 0.1 * param.grad
            param.grad = None
        for pair in [*pairs, (synced.state_dict(), plain.state_dict())]:
            torch.testing.assert_close(*pair, rtol=1e-9, atol=1e-9, check_device=False)


def check_buckets_and_statistics_do_not_meet(device, rank, size):
    class Heads(nn.ModuleList):
        def forward(self, x):
            return self[2 + rank](self[1](self[0](x))).square().sum()

    layers = nn.Linear(3, 3), SyncBatchNorm(3), nn.Linear(3, 1), nn.Linear(3, 1)
    heads = Heads(layers).to(device)
    model = DistributedDataParallel(heads, message_size=1)
    # With this plan, rank 0 sends its head before the statistics' gradients, and rank 1 after.
    hidden = heads[1](heads[0](torch.randn(4, 3).to(device)))
    heads[2](heads[3](hidden).expand(4, 3)).sum().backward()
    model.zero_grad()
    model(torch.randn(size, 4, 3)[rank].to(device)).backward()
    grads = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
    highest = grads.clone()
    dist.all_reduce(highest, dist.ReduceOp.MAX)
    assert torch.equal(grads, highest)


def check_groups_and_copies(device, rank, size):
    assert create_syncbn_process_group(0) is None
    with pytest.raises(ValueError, match="must divide"):
        create_syncbn_process_group(3)
    alone, everyone = create_syncbn_process_group(1), create_syncbn_process_group(size)
    assert dist.get_process_group_ranks(alone) == [rank]
    whole = random((4 * size, 3), torch.float64, device)
    layer = new_layer(device, process_group=alone)
    compare_layer(copy.deepcopy(layer), whole + rank, [4 * size], 0)
    if size > 1:
        with pytest.raises(RuntimeError, match="Set its `process_group` again"):
            pickle.loads(pickle.dumps(layer))(whole)
    layer = new_layer(device, process_group=everyone)
    assert copy.deepcopy(layer).process_group is everyone
    compare_layer(pickle.loads(pickle.dumps(layer)), whole, [4] * size, rank)


def check_compiled_and_autocast(device, rank, size):
    layer, counts = new_layer(device, torch.float32, momentum=None), [2, 3][:size]
    compiled = layer
    if rank == 0 and torch._dynamo.is_dynamo_supported():  # the other rank stays eager
        compiled = torch.compile(layer, backend="aot_eager", fullgraph=not torch_is_before(2, 5))
    compare_layer(layer, random((sum(counts), 3), torch.float32, device), counts, rank, compiled)
    whole = random((sum(counts), 3), torch.bfloat16, device)
    compare_layer(layer, whole, counts, rank, torch.autocast(device, torch.bfloat16)(layer))


def check_the_host_does_not_wait_for_nccl(device, rank, size):
    if dist.get_backend() != "nccl":
        return
    layers = nn.Linear(3, 3), SyncBatchNorm(3, momentum=None), nn.Linear(3, 1)
    model = DistributedDataParallel(nn.Sequential(*layers).to(device), message_size=1)
    x = torch.randn(4, 3, device=device)
    # One rank alone would not communicate.
    with mock.patch.object(SyncBatchNorm, "_peers", return_value=dist.group.WORLD):
        compare_layer(new_layer(device), x, [4], 0)
        model(x).sum().backward()
        torch.cuda.set_sync_debug_mode("error")
        try:
            model(x).sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
