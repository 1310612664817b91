"""Meshes, DTensors of every placement, and the optimizers that must take them."""

import contextlib
import functools
import importlib
from functools import partial
from unittest import mock

import torch
from torch import nn

from apex import optimizers
from apex._compat import torch_is_before
from apex.contrib import optimizers as contrib
from apex.parallel import LARC

from .old_torch import require_torch

DECAY = {"weight_decay": 0.1}
MOMENTUM = {"lr": 0.1, "momentum": 0.9, **DECAY}
MAKERS = {
    "Adam": partial(optimizers.FusedAdam, lr=0.01, **DECAY),
    "AdamW": partial(optimizers.FusedAdamW, lr=0.01, maximize=True),
    "Adam with masters": partial(
        optimizers.FusedAdam, lr=0.01, capturable=True, master_weights=True, **DECAY
    ),
    "SGD": partial(optimizers.FusedSGD, **MOMENTUM),
    "Adagrad": partial(optimizers.FusedAdagrad, **DECAY),
    "LAMB": partial(optimizers.FusedLAMB, lr=0.01),
    "mixed LAMB": partial(
        optimizers.FusedMixedPrecisionLamb, lr=0.01, reduced_precision_dtype=torch.bfloat16
    ),
    "LARS": partial(optimizers.FusedLARS, trust_coefficient=0.1, **MOMENTUM),
    "NovoGrad": partial(optimizers.FusedNovoGrad, lr=0.01, **DECAY),
    "NovoGrad by maximum": partial(optimizers.FusedNovoGrad, lr=0.01, norm_type=0, init_zero=True),
    "contrib Adam": partial(contrib.FusedAdam, lr=0.01, max_grad_norm=1.0, eps=0.01),
    "contrib LAMB": partial(contrib.FusedLAMB, lr=0.01),
    "contrib SGD": partial(contrib.FusedSGD, **MOMENTUM),
    "LARC": lambda params: LARC(optimizers.FusedSGD(params, **MOMENTUM)),
}


@functools.cache
def mesh_of(device, *shape):
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh(device, shape, mesh_dim_names=("dp", "tp")[: len(shape)])


def fully_shard(module, **options):
    require_torch((2, 10), "an FSDP2 that runs on gloo")
    return importlib.import_module("torch.distributed.fsdp").fully_shard(module, **options)


def cases(device, size):
    """Return shapes, each with a mesh, its parameter's placements, and its gradient's."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    line, grid = mesh_of(device, size), mesh_of(device, size // 2, 2)
    rows, columns, whole, terms = Shard(0), Shard(1), Replicate(), Partial()
    # The gloo of older releases cannot average.
    mean = terms if torch_is_before(2, 14) else Partial("avg")
    return [
        ((5, 7), line, [rows], [rows]),
        ((6,), None, None, None),
        ((1, 3), line, [rows], [rows]),  # empty on all ranks but the first
        ((3, 5), grid, [rows, columns], [rows, columns]),
        ((7, 2), grid, [rows, rows], [rows, rows]),
        ((4,), line, [whole], [terms]),
        ((), line, [whole], [mean]),
        ((3, 3), grid, [whole, columns], [whole, columns]),
        ((5,), grid, [rows, whole], [rows, terms]),
        ((5, 4), line, [columns], [terms]),
        ((4, 3), line, [rows], [columns]),
        ((3,), line, [terms], [terms]),
        ((5,), grid["tp"], [rows], [rows]),
    ]


def part_of(tensor, mesh, placements):
    """Return this rank's part of a tensor that all have. Partial terms differ between ranks."""
    local = tensor.detach()
    for dim, placement in enumerate(placements or ()):
        count, place = mesh.size(dim), mesh.get_coordinate()[dim]
        if placement.is_shard():
            parts = local.chunk(count, placement.dim)
            local = parts[place] if place < len(parts) else local.narrow(placement.dim, 0, 0)
        elif placement.is_partial() and count > 1:
            # The sum is exact.
            weight = (2, -1, 0, 0)[place]
            local = local * weight * (count if placement.reduce_op == "avg" else 1)
    return local.clone(memory_format=torch.contiguous_format)


def spread(tensor, mesh, placements):
    from torch.distributed.tensor import DTensor

    local = part_of(tensor, mesh, placements)
    if mesh is None:
        return local
    return DTensor.from_local(local, mesh, placements, shape=tensor.shape, stride=tensor.stride())


def whole(tensor):
    """Return all of a tensor's value in float64, on the CPU."""
    tensor = tensor.detach()
    tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return tensor.to("cpu", torch.float64, copy=True)


def draw(chosen, device, dtype=torch.float32, of_gradients=False):
    """Return random tensors, and the same as the cases spread them."""
    plain = [torch.randn(case[0]).to(device, dtype) for case in chosen]
    return plain, [spread(t, c[1], c[3 if of_gradients else 2]) for t, c in zip(plain, chosen)]


def as_parameters(tensors):
    return [nn.Parameter(tensor) for tensor in tensors]


def assert_same(actual, expected, note="", tolerance=1e-5):
    """Each rank compares its own shards where it can, since a collective costs far more."""
    actual, expected = list(actual), list(expected)
    assert [tensor.shape for tensor in actual] == [tensor.shape for tensor in expected], note
    for index, (ours, right) in enumerate(zip(actual, expected)):
        kinds = {type(placement).__name__ for placement in getattr(ours, "placements", ())}
        if kinds and kinds <= {"Shard", "Replicate"}:
            ours, right = ours._local_tensor, part_of(right, ours.device_mesh, ours.placements)
        ours, right = whole(ours), whole(right)
        is_close = ours.shape == right.shape and ours.allclose(right, tolerance, tolerance)
        assert is_close, f"{note}: tensor {index} is {ours}, and not {right}"


@contextlib.contextmanager
def collectives():
    """Yield a list that receives the name of each collective that this rank starts."""
    from torch.utils._python_dispatch import TorchDispatchMode

    names = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if any(hasattr(kind, "full_tensor") for kind in types):
                return NotImplemented  # a DTensor first turns it into calls on its shard
            name = func.name()
            if "c10d" in name and "wait" not in name and "wrap" not in name:
                names.append(name)
            return func(*args, **(kwargs or {}))

    with Recorder():
        yield names


@contextlib.contextmanager
def launches():
    """Yield a list that receives the name of each entry point that is called."""
    from apex._ops._call import Call

    names, run = [], Call.run

    def recording(call, name, *arguments):
        names.append(name)
        run(call, name, *arguments)

    with mock.patch.object(Call, "run", recording):
        yield names
