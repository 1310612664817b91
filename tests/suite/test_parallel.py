"""What of apex.parallel needs no second rank."""

import copy
import importlib
import json
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import apex
from apex.parallel import (
    DistributedDataParallel,
    Reducer,
    SyncBatchNorm,
    convert_syncbn_model,
    multiproc,
)
from apex.parallel._plan import fill_buckets
from apex.parallel._transfer import Options

from .parallel_checks_batch_norm import (
    check_dtypes_axes_and_layouts,
    check_layer_options_and_empty_batches,
    compare_layer,
    new_layer,
)
from .support import random


def test_the_paths_that_clients_import_from():
    for name in ("sync_batchnorm", "optimized_sync_batchnorm"):
        assert getattr(apex.parallel, name).SyncBatchNorm is SyncBatchNorm
    assert apex.parallel.distributed.DistributedDataParallel is DistributedDataParallel
    larc = importlib.import_module("apex.parallel.LARC").LARC
    assert apex.parallel.LARC is apex.parallel.LARC.LARC is larc


@pytest.mark.parametrize(
    "check", [check_dtypes_axes_and_layouts, check_layer_options_and_empty_batches]
)
def test_batch_norm_without_a_process_group(device, check):
    check(device, 0, 1)


def test_batch_norm_compiles_exports_and_copies(device):
    if not torch._dynamo.is_dynamo_supported():
        pytest.skip("not run: this PyTorch cannot compile on this Python")
    layer = new_layer(device, torch.float32, momentum=None, channel_last=True, fuse_relu=True)
    x = random((4, 2, 3), device=device)
    compare_layer(layer, x, [4], 0, torch.compile(layer, backend="aot_eager", fullgraph=True))
    layer.eval()
    exported = torch.export.export(layer, (x, x + 1)).module()
    for other in (exported, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        torch.testing.assert_close(other(x * 2, x), layer(x * 2, x))


def test_batch_norm_under_autocast(device):
    layer = new_layer(device, torch.float32)
    x = random((4, 3), torch.bfloat16, device)
    compare_layer(layer, x, [4], 0, torch.autocast(device, torch.bfloat16)(layer))


@pytest.mark.gpu
@pytest.mark.graph
def test_batch_norm_in_a_graph():
    layer, plain = SyncBatchNorm(3, momentum=None).cuda(), nn.BatchNorm2d(3, momentum=None).cuda()
    x = random((4, 3, 2, 2), device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        torch.testing.assert_close(layer(x), plain(x))
        with torch.cuda.graph(graph):
            output = layer(x)
        for _ in range(2):
            x.normal_()
            graph.replay()
            torch.testing.assert_close(output, plain(x))
    torch.testing.assert_close(layer.state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([torch.ones(3)], "2 or more axes"),
        ([torch.ones(2, 4, 3)], "3 channels on axis 1"),
        ([torch.ones(2, 3), torch.ones(3)], "z must have"),
        ([torch.ones(2, 3, dtype=torch.int64)], "floating-point"),
        ([torch.ones(2, 3, device="meta")], "its input on meta"),
        ([torch.ones(1, 3)], "more than 1 value"),
    ],
)
def test_batch_norm_refuses_bad_input_untouched(inputs, message):
    layer = SyncBatchNorm(3)
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        layer(*inputs)
    torch.testing.assert_close(layer.state_dict(), nn.BatchNorm1d(3).state_dict())


def test_conversion_keeps_tensors_modes_and_sharing():
    shared = nn.BatchNorm2d(3, eps=0.1, momentum=None).eval()
    shared.bias.requires_grad_(False)
    bare = nn.BatchNorm2d(3, affine=False, track_running_stats=False)
    model = nn.Sequential(shared, nn.Sequential(bare, shared), nn.InstanceNorm2d(3, affine=True))
    x = random((2, 3, 2, 2))
    before, expected = model.state_dict(keep_vars=True), model(x)
    assert convert_syncbn_model(model) is model
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before)
    assert all(after[key] is before[key] for key in before)
    kinds = [type(layer) for layer in (model[0], model[1][0], model[2])]
    assert kinds == [SyncBatchNorm, SyncBatchNorm, nn.InstanceNorm2d]
    assert model[0] is model[1][1]
    assert (model[0].training, model[1][0].training, model[0].momentum) == (False, True, None)
    assert not model[0].bias.requires_grad
    torch.testing.assert_close(model(x), expected)
    assert convert_syncbn_model(bare, channel_last=True).channel_last


def test_conversion_refuses_to_lose_the_forward_of_a_subclass():
    class WithActivation(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x).tanh()

    model = nn.Sequential(nn.BatchNorm1d(3), WithActivation(3))
    with pytest.raises(ValueError, match="'1' is a WithActivation, whose own forward"):
        convert_syncbn_model(model)
    assert type(model[0]) is nn.BatchNorm1d


def test_conversion_refuses_a_lazy_layer_untouched():
    model = nn.Sequential(nn.BatchNorm1d(3), nn.LazyBatchNorm1d())
    with pytest.raises(ValueError, match="'1' is lazy"):
        convert_syncbn_model(model)
    assert type(model[0]) is nn.BatchNorm1d


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "init_process_group"),
        ({"gradient_predivide_factor": 0}, "must be positive"),
        ({"num_allreduce_streams": 0}, "at least 1"),
        ({"allreduce_communicators": ([], [])}, "each of num_allreduce_streams"),
        ({"allreduce_trigger_params": [], "delay_allreduce": True}, "only one of them"),
        ({"allreduce_trigger_params": [torch.ones(1)]}, "parameters of the module"),
    ],
)
def test_wrapper_refuses_bad_arguments(options, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        DistributedDataParallel(nn.Linear(1, 1), **options)


def test_reducer_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        Reducer([])


@given(st.lists(st.tuples(st.integers(0, 9), st.booleans()), max_size=9), st.integers(1, 20))
def test_buckets_hold_each_parameter_once_and_close_when_full(kinds, size):
    params = [torch.empty(n, dtype=torch.half if half else torch.float) for n, half in kinds]
    buckets = fill_buckets(params, list(range(len(params))), Options(size, False))
    for dtype in (torch.half, torch.float):
        own = [bucket for bucket in buckets if params[bucket[0]].dtype == dtype]
        members = [index for bucket in own for index in bucket]
        assert members == [index for index, p in enumerate(params) if p.dtype == dtype]
        sizes = [[params[index].numel() for index in bucket] for bucket in own]
        assert all(sum(bucket) >= size for bucket in sizes[:-1])
        assert all(sum(bucket[:-1]) < size for bucket in sizes)


def test_launcher_gives_each_process_its_rank(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    code = "import json, os, sys; print(json.dumps([os.environ['LOCAL_RANK'], *sys.argv[1:]]))"
    assert multiproc.main(["-Sc", code, "--rank", "7", "a b; $c", "--world-size=2"]) == 0
    for rank, text in ("0", capfd.readouterr().out), ("1", (tmp_path / "GPU_1.log").read_text()):
        assert json.loads(text) == [rank, "a b; $c", "--world-size", "2", "--rank", rank]


def test_launcher_ends_the_others_when_one_fails(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    code = "import sys, time; sys.exit(3) if sys.argv[-1] == '1' else time.sleep(60); print('on')"
    assert multiproc.main(["-Sc", code, "--world-size", "2"]) == 3
    assert capfd.readouterr() == ("", "Rank 1 exited with status 3.\n")


@pytest.mark.parametrize("arguments", [[], ["x.py", "--world-size", "0"], ["x.py", "--world-size"]])
def test_launcher_refuses_bad_arguments(arguments, capsys):
    assert multiproc.main(arguments) == 2
    assert "--world-size" in capsys.readouterr().err
