"""What each rank checks of DistributedDataParallel, Reducer and flat_dist_call.

Every rank computes every rank's gradients on a plain copy of the model, as the reference.
"""

import copy
import gc
import pickle
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from apex.parallel import DistributedDataParallel as DDP
from apex.parallel import Reducer
from apex.parallel.distributed import flat_dist_call

from .support import KEEPS_FRAMES


class Layers(nn.ModuleList):
    """Runs the layers that `path` names, in its order. A negative one is checkpointed."""

    def __init__(self, device):
        super().__init__(nn.Linear(3, 3, device=device) for _ in range(4))

    def forward(self, x, path=(0, 1, 2, 3), reentrant=True):
        for index in path:
            layer = self[abs(index)]
            x = x.to(layer.weight.dtype)
            x = (checkpoint(layer, x, use_reentrant=reentrant) if index < 0 else layer(x)).tanh()
        return x.double().square().sum()


def batch(device, rank, number=0):
    generator = torch.Generator().manual_seed(100 * number + rank)
    return torch.randn(5, 3, generator=generator).to(device)


def compare(model, size, loss, weight=None, run=None, tolerance=1e-12):
    """After backward on `loss(model, rank)`, the gradients must be the weighted sum of all."""
    model.module.zero_grad()
    plain, expected = copy.deepcopy(model.module), {}
    for rank in range(size):
        plain.zero_grad()
        loss(plain, rank).backward()
        for name, param in plain.named_parameters():
            if param.grad is not None:
                share = param.grad.to_dense().double() * (weight or 1 / size)
                expected[name] = expected.get(name, 0) + share
    run() if run else loss(model, dist.get_rank()).backward()
    named = model.module.named_parameters()
    actual = {name: p.grad.to_dense().double() for name, p in named if p.grad is not None}
    assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def follow(model, device, size, *paths, **options):
    """Compare one step for each item of `paths`, which gives every rank's path."""
    for number, path in enumerate(paths):
        compare(model, size, lambda m, r, n=number, p=path: m(batch(device, r, n), p[r]), **options)


FULL = [(0, 1, 2, 3)] * 2


def check_parameters_come_from_rank_0_and_buffers_do_not(device, rank, size):
    layer = nn.BatchNorm1d(3, device=device)
    for tensor in (layer.weight.data, layer.bias.requires_grad_(False), layer.running_mean):
        tensor.fill_(rank + 5)
    state = DDP(layer).state_dict()
    assert state["module.weight"].tolist() == state["module.bias"].tolist() == [5] * 3
    assert state["module.running_mean"].tolist() == [rank + 5] * 3
    assert not layer.bias.requires_grad


def check_options(device, rank, size):
    streams = [torch.cuda.Stream() if device == "cuda" else None for _ in range(2)]
    given = {"allreduce_communicators": ([dist.group.WORLD, dist.new_group()], streams)}
    for options, weight in [
        ({}, None),
        ({"delay_allreduce": True, "prof": True}, None),
        ({"gradient_predivide_factor": 4.0}, None),
        ({"gradient_average": False}, 1),
        ({"gradient_average": False, "gradient_predivide_factor": 4.0}, 0.25),
        ({"num_allreduce_streams": 2, "retain_allreduce_buffers": True}, None),
        ({"num_allreduce_streams": 2, **given}, None),
    ]:
        model = DDP(Layers(device), message_size=10, **options)
        follow(model, device, size, FULL, FULL, weight=weight)
        follow(copy.deepcopy(model), device, size, FULL, weight=weight)
    with pytest.warns(FutureWarning) if rank == 0 else nullcontext():
        assert DDP(Layers(device), gradient_average_split_factor=3).gradient_predivide_factor == 3


def check_buckets_leave_during_backward(device, rank, size):
    def sent_before_the_first_layer(module, path=FULL[0], **options):
        model, sent = DDP(module, **options), []
        model(batch(device, rank), path).backward()
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
            for param in module[0].parameters():
                param.register_hook(lambda _: sent.append(list(spy.call_args_list)))
            model(batch(device, rank), path).backward()
        return [call.args[0].numel() for call in sent[0]]

    assert sent_before_the_first_layer(Layers(device), message_size=12) == [12, 12, 12]
    assert sent_before_the_first_layer(Layers(device), (0, -1, -2, -1), message_size=24) == [24]
    assert sent_before_the_first_layer(Layers(device), message_size=1, delay_allreduce=True) == []
    module = Layers(device)
    triggers = module[2].parameters()
    assert sum(sent_before_the_first_layer(module, allreduce_trigger_params=triggers)) == 24


def check_retained_buffer_holds_the_gradients_in_order(device, rank, size):
    model = DDP(Layers(device), delay_allreduce=True, retain_allreduce_buffers=True)
    follow(model, device, size, FULL, FULL)
    (flat,) = model.allreduce_buffers
    assert torch.equal(flat, torch.cat([p.grad.flatten() for p in model.parameters()]))
    assert flat.data_ptr() == model.module[0].weight.grad.data_ptr()


def check_fp32_reduction_does_not_overflow(device, rank, size):
    model = DDP(nn.Linear(1, 1, bias=False).to(device).half(), allreduce_always_fp32=True)
    model(torch.full((1, 1), 60000, dtype=torch.float16, device=device)).backward()
    assert model.module.weight.grad.item() == 60000


def check_accumulation(device, rank, size):
    model = DDP(Layers(device), message_size=10)

    def parts(module, rank):
        yield module(batch(device, rank, 0), (0, 1, 2))
        yield module(batch(device, rank, 1), (3, 0))

    def loss(module, rank):
        return sum(parts(module, rank))

    def one_by_one(quiet):
        for number, part in enumerate(parts(model, rank)):
            model.disable_allreduce() if quiet and number == 0 else model.enable_allreduce()
            with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
                part.backward()
            assert spy.called == (number == 1 or not quiet)

    compare(model, size, loss)
    compare(model, size, loss, run=lambda: one_by_one(False))
    compare(model, size, loss, run=lambda: one_by_one(True))


def check_unused_shared_and_reordered_parameters(device, rank, size):
    paths = [(0, 1), (2, 1)], FULL, [(3, 2, 1, 0), (0, 1)], [(1, 1, 2, 1), (2,)], [(0,), (0,)]
    for options in ({"message_size": 1}, {"shared_param": True}):
        module = Layers(device)
        module[3].weight = module[0].weight
        follow(DDP(module, **options), device, size, *paths)


def check_checkpoints(device, rank, size):
    model = DDP(Layers(device), message_size=1)
    # From the second path on, gradients grow after the earlier plan has sent them.
    paths = (0, 1, 2, 3), (0, -3, -2, -1, 3), (0, -1, -1, -1), (0, -2, -3), (0, 1, 2, 3)
    follow(model, device, size, *([path] * 2 for path in paths))

    def nested(module, rank):
        x = batch(device, rank).requires_grad_()
        return checkpoint(lambda x: module(x, (-1, -2)), x, use_reentrant=True)

    for _ in range(2):
        compare(model, size, nested)
        compare(model, size, lambda m, r: m(batch(device, r), (0, -1, -1, -3), reentrant=False))


def check_casts_freezing_and_new_parameters_after_wrapping(device, rank, size):
    module = Layers(device)
    module[0].requires_grad_(False)
    model = DDP(module, message_size=10)
    follow(model, device, size, FULL, FULL)
    module[0].requires_grad_(True)
    module[1].requires_grad_(False)
    follow(model, device, size, FULL)
    module[3] = nn.Linear(3, 3, device=device)
    follow(model, device, size, FULL)
    for layer, dtype in zip(module, (torch.float16, torch.float32, torch.bfloat16)):
        layer.to(dtype)
    follow(model, device, size, FULL, FULL, tolerance=1e-2)


def check_channels_last(device, rank, size):
    conv = nn.Conv2d(2, 3, 2, device=device).to(memory_format=torch.channels_last)
    images = torch.randn(size, 1, 2, 3, 3).to(device)
    for retain in (False, True):
        model = DDP(conv, retain_allreduce_buffers=retain)
        compare(model, size, lambda m, r: m(images[r]).square().sum())
        assert conv.weight.grad.stride() == conv.weight.stride()
        del model
    gc.collect()


def check_sparse_gradients(device, rank, size):
    class Table(nn.Sequential):
        def forward(self, rows):
            looked_up = self[0](torch.tensor(rows, device=device)) if rows else batch(device, 0)
            return self[1](looked_up).square().sum()

    table = Table(nn.Embedding(9, 3, sparse=True), nn.Linear(3, 2)).to(device)
    model = DDP(table, message_size=1)
    for rows in ([], []), ([1, 7, 1], [7, 2]), ([4], []):
        compare(model, size, lambda m, r, rows=rows: m(rows[r]))
    assert table[0].weight.grad.coalesce().indices().tolist() == [[4]]


def check_backward_that_raised(device, rank, size):
    model = DDP(Layers(device), message_size=1)

    def fail(at):
        handle = model.module[at].weight.register_hook(lambda _: 1 / 0)
        loss = model(batch(device, rank, 9))
        with pytest.raises(ZeroDivisionError):
            loss.backward(retain_graph=True)
        handle.remove()
        return loss

    for _ in range(2):
        fail(at=rank)
        follow(model, device, size, FULL)
    again = fail(at=1)
    compare(model, size, lambda m, r: m(batch(device, r, 9)), run=again.backward)
    if size == 1:
        return
    if rank == 0:
        model(batch(device, rank)).backward()
    else:
        fail(at=1)
        with pytest.raises(RuntimeError, match="raised on this rank but not on all"):
            model(batch(device, rank))


def check_ranks_that_differ_raise(device, rank, size):
    if size == 1:
        return
    with pytest.raises(RuntimeError, match="same model on every rank"):
        DDP(nn.Linear(2, 2 + rank, device=device))
    model = DDP(Layers(device))
    model.module[rank].requires_grad_(False)
    with pytest.raises(RuntimeError, match="differ in their trainable parameters"):
        model(batch(device, rank)).backward()

    model = DDP(Layers(device), message_size=1)
    follow(model, device, size, FULL)
    if rank == 0:
        model(batch(device, rank)).backward()
    else:
        with pytest.raises(RuntimeError, match="Pass delay_allreduce=True"):
            model(batch(device, rank), (0, -3, 3)).backward()


def check_copies_are_independent_and_a_dropped_wrapper_lets_go(device, rank, size):
    module = Layers(device)
    model = DDP(module, allreduce_trigger_params=[module[2].weight])
    follow(model, device, size, FULL)
    model.zero_grad()
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        follow(clone, device, size, FULL, FULL)
    assert module[0].weight.grad is None
    if KEEPS_FRAMES:
        return
    del model
    gc.collect()
    with mock.patch.object(dist, "all_reduce") as spy:
        module(batch(device, rank)).backward()
    assert not spy.called


def check_reducer(device, rank, size):
    torch.manual_seed(rank)
    reducer = Reducer(Layers(device))

    def loss(module, rank):
        return module(batch(device, rank), (rank, 2))

    def run():
        loss(reducer.module, rank).backward()
        reducer.reduce()

    compare(reducer, size, loss, run=run)
    grads = [torch.full((2,), 2.0 * rank, device=device) for _ in range(2)]
    Reducer([grads[0], grads[1:]]).reduce()
    assert torch.cat(grads).tolist() == [size - 1] * 4


def check_flat_dist_call(device, rank, size):
    dtypes = torch.float16, torch.float32, torch.int64, torch.float32
    bases = [torch.arange(6, device=device).to(dtype).view(2, 3).t() for dtype in dtypes]
    for call, extra, added in (dist.all_reduce, None, size - 1), (dist.broadcast, (0,), 0):
        tensors = [base + 2 * rank for base in bases]
        flat_dist_call([*tensors, torch.empty(0, 2, device=device).float()], call, extra)
        assert_close(tensors, [base + added for base in bases])
    spy = mock.Mock()
    flat_dist_call(bases, spy)
    assert spy.call_count == 3


def check_side_streams(device, rank, size):
    if device != "cuda":
        return
    side = torch.cuda.Stream()

    def loss(module, rank):
        x = batch(device, rank)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            first = module(x, (0, 1))
        second = module(x, (2, 3))
        torch.cuda.current_stream().wait_stream(side)
        return first + second

    model = DDP(Layers(device), message_size=30)
    for _ in range(3):
        compare(model, size, loss)
