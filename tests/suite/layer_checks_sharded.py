"""The layers on DTensors. Every rank draws the same whole tensors, and takes its shards of them."""

import copy
import functools
import itertools

import pytest
import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, parallel
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.placement_types import _StridedShard

import fused_layer_norm_cuda
import mlp_cuda
import scaled_upper_triang_masked_softmax_cuda
import xentropy_cuda
from apex import normalization
from apex.contrib.layer_norm import FastLayerNorm
from apex.transformer import layers
from apex.transformer.functional import fused_apply_rotary_pos_emb_2d

from .layer_cases import (
    CASES,
    DENSE_CASES,
    Case,
    assert_matches,
    expected_of,
    rms_norm,
    turned,
    wide,
)
from .old_torch import require_torch
from .support import random

FAMILIES = [
    *("FusedLayerNorm", "layer_norm_affine", "causal_softmax", "causal_masked_softmax", "rope"),
    *("rope_packed", "swiglu", "cross_entropy", "focal_loss", "index_mul_2d", "GroupNorm"),
    *("joint", "transducer_loss"),
]


@functools.cache
def mesh_of(device, *shape):
    return init_device_mesh(device, shape, mesh_dim_names=("data", "tensor")[-len(shape) :])


def piece_of(tensor, mesh, placements):
    for dimension, placement in enumerate(placements):
        count, at = mesh.size(dimension), mesh.get_local_rank(dimension)
        if placement.is_partial():
            tensor = tensor * (at + 1) * 2 / (count * (count + 1))
        elif placement.is_shard():
            pieces = tensor.chunk(count, placement.dim)
            tensor = pieces[at] if at < len(pieces) else tensor.narrow(placement.dim, 0, 0)
    return tensor.contiguous()


def spread(tensor, mesh, *placements):
    """Return the tensor as a DTensor, without communication. By default it is replicated."""
    local, layout = piece_of(tensor, mesh, placements), tensor.contiguous()
    placements = placements or [Replicate()] * mesh.ndim
    return DTensor.from_local(local, mesh, placements, shape=layout.shape, stride=layout.stride())


def assert_whole(actual, expected):
    assert actual.shape == expected.shape
    if any(type(p) not in (Shard, Replicate) for p in actual.placements):
        assert_matches(actual.full_tensor(), expected)
    else:
        assert_matches(actual.to_local(), piece_of(expected, actual.device_mesh, actual.placements))


def compare(case, device, mesh, placements, rest="replicated"):
    """The other arguments are replicated, plain, or sharded along their first axis."""
    wholes, count = case.arguments(device), len(case.shapes)
    expected, dy, gradients = expected_of(case, wholes)
    others = [Shard(0)] * mesh.ndim if rest == "sharded" else []
    arguments = [spread(wholes[0], mesh, *placements)]
    arguments += [t if rest == "plain" else spread(t, mesh, *others) for t in wholes[1:]]
    inputs = [each.requires_grad_(case.has_autograd) for each in arguments[:count]]
    y = case.ours(*arguments)
    assert_whole(y, expected)
    if case.has_autograd:
        like_y = [] if rest == "plain" or not y.dim() else y.placements
        dy = spread(dy, mesh, *like_y)
        for found, wanted in zip(torch.autograd.grad(y, inputs, dy), gradients):
            (assert_whole if isinstance(found, DTensor) else assert_matches)(found, wanted)


def check_every_placement(device, rank, size):
    """One mechanism serves all cases, so on four ranks they take turns with the pairs."""
    mesh = mesh_of(device, 2, 2) if size == 4 else mesh_of(device, size)
    rests = itertools.cycle(["replicated", "plain", "sharded"])
    for index, (name, case) in enumerate(CASES.items()):
        shards = [Shard(axis) for axis in range(len(case.shapes[0]))]
        if size == 4:
            pairs = list(itertools.product([*shards, Replicate(), Partial()], repeat=2))
            choices = [pairs[7 * index % len(pairs)]]
        else:
            choices = [[each] for each in (*shards, Partial() if index % 2 else Replicate())]
        for placements in choices:
            try:
                compare(case, device, mesh, placements, next(rests))
            except Exception as error:
                raise AssertionError(f"{name} on {placements}") from error


def check_empty_and_twice_cut_shards(device, rank, size):
    for name in FAMILIES if size == 4 else ():
        case = CASES[name]
        axis = Shard(max(case.rows, key=lambda at: (case.shapes[0][at], at)))
        compare(case, device, mesh_of(device, 4), [axis])
        if name.startswith(("causal", "rope")):
            compare(case, device, mesh_of(device, 2, 2), [axis, axis])


def check_a_flattened_sequence_shard(device, rank, size):
    """Rows [b, s] that were cut along s lie in strides once they are [b s]."""
    mesh, strided = mesh_of(device, size), [_StridedShard(0, split_factor=2)]
    wholes = random((2, 4, 6), device=device), torch.arange(8, device=device).view(2, 4) % 6
    x, labels = (piece_of(t, mesh, [Shard(1)]).flatten(0, 1) for t in wholes)
    loss = CASES["cross_entropy"].ours(*(DTensor.from_local(t, mesh, strided) for t in (x, labels)))
    assert loss.shape == (8,) and list(loss.placements) == strided
    assert_matches(loss.to_local(), CASES["cross_entropy"].formula(wide(x), wide(labels)))


def check_shards_of_rows_need_no_communication(device, rank, size):
    mesh = mesh_of(device, 2, 2) if size == 4 else mesh_of(device, size)
    calls = []
    for case in CASES.values() if size != 4 else map(CASES.get, FAMILIES):
        x, *rest = case.arguments(device)
        for axis in case.rows[-1:] if size == 4 else case.rows:
            placements = (Shard(case.rows[0]), Shard(axis))[-mesh.ndim :]
            calls.append((case, [spread(x, mesh, *placements), *(spread(t, mesh) for t in rest)]))
    with CommDebugMode() as mode:
        results = [case.ours(*arguments) for case, arguments in calls]
        assert mode.get_total_counts() == 0
        results[0].full_tensor()
        assert mode.get_total_counts() > 0 or size == 1
    for y, (_, (x, *_)) in zip(results, calls):
        assert not any(p.is_replicate() for p in y.placements)
        assert y.shape != x.shape or y.placements == x.placements


def check_dense_layers(device, rank, size):
    for case in DENSE_CASES.values():
        compare(case, device, mesh_of(device, size), [Shard(1)])
    x, *parameters = DENSE_CASES["MlpFunction"].arguments(device)
    with pytest.raises(RuntimeError, match="Use the functions or modules"):
        mlp_cuda.forward(1, 2, [spread(x, mesh_of(device, size), Shard(0)), *parameters])
    if size == 2:
        compare(DENSE_CASES["MlpFunction"], device, mesh_of(device, 2), [Replicate()], "sharded")


def check_backward_passes(device, rank, size):
    mesh = mesh_of(device, size)

    def start(name, axis):
        wholes = CASES[name].arguments(device)
        _, dy, gradients = expected_of(CASES[name], wholes)
        return spread(wholes[0], mesh, Shard(axis)), wholes[1:], spread(dy, mesh), gradients

    x, parameters, dy, gradients = start("FusedLayerNorm", 1)
    _, *statistics = fused_layer_norm_cuda.forward_affine(x, (6,), *parameters, 1e-5)
    found = fused_layer_norm_cuda.backward_affine(dy, *statistics, x, (6,), *parameters, 1e-5)
    assert_matches([each.full_tensor() for each in found], gradients)

    x, _, dy, (dx,) = start("softmax_pass", 1)
    y = scaled_upper_triang_masked_softmax_cuda.forward(x, 0.7)
    assert_whole(scaled_upper_triang_masked_softmax_cuda.backward(dy, y, 0.7), dx)

    x, (labels,), dy, (dx,) = start("cross_entropy_pass", 0)
    _, lse = xentropy_cuda.forward(x, labels, 0.1, True)
    assert_whole(xentropy_cuda.backward(dy, x, lse, labels, 0.1), dx)


def check_image_rope(device, rank, size):
    x, angles = random((2, 9, 2, 8), device=device), random((2, 3, 1, 1, 4), device=device)
    tables = [part.transpose(0, 1) for a in angles for part in (a.cos(), a.sin())]
    y = fused_apply_rotary_pos_emb_2d(spread(x, mesh_of(device, size), Shard(1)), 3, 3, *tables)
    halves, pixels = wide(x).transpose(0, 1).chunk(2, -1), torch.arange(9)
    expected = list(map(turned, halves, wide(angles), (pixels // 3, pixels % 3)))
    assert_whole(y, torch.cat(expected, -1).transpose(0, 1))


def check_shapes_are_those_of_the_wholes(device, rank, size):
    mesh, case = mesh_of(device, size), CASES["cross_entropy"]
    x, labels = case.arguments(device)
    with pytest.raises(RuntimeError, match="a plain tensor is the whole"):
        case.ours(spread(x, mesh, Shard(0)), labels[:3])
    x, angles = CASES["rope"].arguments(device)
    with pytest.raises(RuntimeError, match="Use a longer table"):
        CASES["rope"].ours(spread(x, mesh, Shard(0)), angles[:4])


def check_compiled(device, rank, size):
    """It needs no communication, so one rank whose shard does not start at 0 can run it alone."""
    mesh, causal = mesh_of(device, size), CASES["causal_softmax"]
    if size == 2 and rank == 1:

        def both(x):
            return causal.ours(CASES["rms_norm"].ours(x))

        compiled = torch.compile(both, backend="eager", fullgraph=True)
        case = Case(compiled, lambda x: causal.formula(rms_norm(x)), [(3, 6, 6)])
        compare(case, device, mesh, [Shard(1)])


def check_fully_shard_with_sequence_parallel(device, rank, size):
    require_torch((2, 10), "an FSDP2 that runs on gloo")
    norms = [
        normalization.FusedLayerNorm(5, bias=False),
        normalization.FusedRMSNorm(5),
        normalization.MixedFusedRMSNorm(5, memory_efficient=True),
        layers.MixedFusedLayerNorm(5),
        FastLayerNorm(5),
    ]
    model = nn.Sequential(*norms).to(device, torch.float32)
    for parameter in model.parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    x, dy = random((4, 3, 5), device=device), random((4, 3, 5), device=device)
    twin, y = copy.deepcopy(model).to("cpu", torch.float64), wide(x)
    for norm in twin:
        formula = CASES[
            "FusedRMSNorm" if "RMS" in type(norm).__name__ else "FusedLayerNorm"
        ].formula
        y = formula(y, *norm.parameters())
    y.backward(wide(dy))

    mesh = mesh_of(device, 2, 2) if size == 4 else mesh_of(device, size, 1)
    x, dy = (t.chunk(mesh.size(0))[mesh.get_local_rank(0)] for t in (x, dy * mesh.size(0)))
    if size == 4:
        plan = {str(at): parallel.SequenceParallel() for at in range(len(model))}
        parallel.parallelize_module(model, mesh["tensor"], plan)
        x, dy = (spread(t, mesh["tensor"], Shard(1)) for t in (x, dy))
    fsdp.fully_shard(model, mesh=mesh["data"])
    model(x).backward(dy)
    for parameter, expected in zip(model.parameters(), twin.parameters()):
        assert_whole(parameter.grad, expected.grad)
