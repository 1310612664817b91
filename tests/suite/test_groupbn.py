"""groupbn and cudnn_gbn on one rank. halo_checks.py has them on several."""

import copy
import pickle

import pytest
import torch
from torch import nn

from apex.contrib.cudnn_gbn import GroupBatchNorm2d
from apex.contrib.groupbn.batch_norm import BatchNorm2d_NHWC

from .convolution_support import compare_batch_norm, with_random_parameters
from .support import arithmetic_of, assert_close, each_dtype, exact, no_synchronisation, random


@each_dtype
@pytest.mark.parametrize("last", [False, True])
def test_training_and_evaluation_with_the_add_and_the_relu(device, dtype, last):
    for relu, with_z in (False, False), (False, True), (True, False), (True, True):
        layer = BatchNorm2d_NHWC(8, relu, torch_channels_last=last)
        with_random_parameters(layer, device, arithmetic_of(dtype))
        for training in True, False:
            x = random((3, 8, 4, 5), dtype, device)
            compare_batch_norm(layer.train(training), x, [3], with_z=with_z)


@pytest.mark.parametrize(
    "options",
    [{"momentum": None}, {"affine": False, "eps": 0.1}, {"track_running_stats": False}],
    ids=str,
)
def test_options_and_a_layer_in_16_bits(device, options):
    layer = with_random_parameters(GroupBatchNorm2d(3, 1, **options), device, torch.bfloat16)
    for training in True, True, False:
        x = random((4, 3, 2, 5), torch.bfloat16, device)
        compare_batch_norm(layer.train(training), x, [4])


def test_two_forwards_keep_their_own_statistics(device):
    layer, plain = GroupBatchNorm2d(3, 1).to(device), nn.BatchNorm2d(3).double()
    x, dy = random((2, 4, 3, 2, 2), device=device).requires_grad_(), random((2, 4, 3, 2, 2))
    x64 = exact(x).requires_grad_()
    torch.stack([layer(part) for part in x]).backward(dy.to(device))
    torch.stack([plain(part) for part in x64]).backward(exact(dy))
    assert_close(x.grad, x64.grad)


def test_state_copies_and_both_vendors_positions():
    layer = BatchNorm2d_NHWC(4, True, 1, 2, 12, True)
    layer(torch.randn(2, 3, 3, 4))
    assert not layer.torch_channels_last and BatchNorm2d_NHWC(4, True, 1, True).torch_channels_last
    nn.BatchNorm2d(4).load_state_dict(layer.state_dict())
    for other in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert torch.equal(other.running_var, layer.running_var) and other.fuse_relu


def test_autocast_and_the_compiler(device):
    x = random((4, 3, 2, 2), device=device)
    with torch.autocast(device, torch.bfloat16):
        assert GroupBatchNorm2d(3, 1).to(device)(x).dtype == torch.bfloat16
    layer = with_random_parameters(BatchNorm2d_NHWC(3, True), device, torch.float32)
    compare_batch_norm(layer, x, [4], with_z=True, run=torch.compile(layer, backend="aot_eager"))


@pytest.mark.gpu
@pytest.mark.graph
def test_a_graph_replays_both_passes():
    layer, graph = BatchNorm2d_NHWC(8, True).cuda(), torch.cuda.CUDAGraph()
    x, dy = random((2, 4, 5, 5, 8), torch.float16, "cuda")

    def step():
        leaf = x.detach().requires_grad_()
        return torch.autograd.grad(layer(leaf), leaf, dy)[0]

    with no_synchronisation():
        step()
    with torch.cuda.graph(graph):
        dx = step()
    x.normal_()
    graph.replay()
    assert torch.equal(dx, step())


def test_bad_arguments_raise(device):
    layer, x = BatchNorm2d_NHWC(3).to(device), random((2, 4, 4, 3), device=device)
    for message, call in [
        (r"\[N, H, W, C\] with C = 3", lambda: layer(x.movedim(3, 1))),
        ("z has shape", lambda: layer(x, x[0])),
        ("torch.int32", lambda: layer(x.int())),
        ("the layer is on", lambda: layer(x.to("meta"))),
        ("more than one value", lambda: layer(x[:1, :1, :1])),
        ("needs a process group", lambda: BatchNorm2d_NHWC(3, bn_group=2)),
        ("group_size must divide", lambda: GroupBatchNorm2d(3, 0)),
        ("no second", lambda: torch.autograd.grad(layer(x), layer.weight, x, create_graph=True)),
    ]:
        with pytest.raises((RuntimeError, ValueError), match=message):
            call()
