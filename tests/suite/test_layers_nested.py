"""The layers on a nested batch, against their formulas on each of its sequences."""

import pytest
import torch

from .layer_cases import ALL_CASES, ANGLES, CASES, assert_matches, wide
from .old_torch import require_torch
from .support import random

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
LENGTHS = [3, 0, 2, 1]
each_layout = pytest.mark.parametrize("layout", ["jagged", "strided"])


def nesting(layout, device):
    """Return what divides the rows of a tensor into sequences."""
    if layout == "strided":
        return lambda rows: torch.nested.as_nested_tensor(list(rows.split(LENGTHS)))
    require_torch((2, 5), "jagged tensors")
    offsets = torch.tensor([0, *LENGTHS], device=device).cumsum(0)
    return lambda rows: torch.nested.nested_tensor_from_jagged(rows, offsets)


def rows_of(nested):
    return torch.cat(nested.unbind()) if nested.layout == torch.strided else nested.values()


def compare(y, inputs, expected, exact_inputs):
    assert_matches(y, expected)
    if y.requires_grad:
        found = torch.autograd.grad(y.sin().sum(), inputs)
        assert_matches(found, torch.autograd.grad(expected.sin().sum(), exact_inputs))


@each_layout
@pytest.mark.parametrize(
    "name",
    [
        *("FusedLayerNorm", "FusedRMSNorm", "FastLayerNorm", "layer_norm_affine"),
        *("RMSNormFunction", "softmax", "swiglu", "GeluDenseFunc"),
    ],
)
def test_rows(device, layout, name):
    case = ALL_CASES[name]
    inputs = [random(shape, device=device).requires_grad_() for shape in ((6, 6), *case.shapes[1:])]
    x = nesting(layout, device)(inputs[0])
    y = case.ours(x, *inputs[1:])
    assert y.layout == x.layout and y.requires_grad == case.has_autograd
    assert layout == "strided" or y.shape[1] == x.shape[1]
    exact = [wide(each).requires_grad_() for each in inputs]
    compare(rows_of(y), inputs, case.formula(*exact), exact)


@each_layout
@pytest.mark.parametrize("name", ["cross_entropy", "focal_loss"])
def test_losses(device, layout, name):
    nest, case = nesting(layout, device), CASES[name]
    x, labels = random((6, 6), device=device).requires_grad_(), torch.arange(6, device=device) % 5
    y, exact = case.ours(nest(x), nest(labels)), wide(x).requires_grad_()
    compare(rows_of(y) if y.is_nested else y, [x], case.formula(exact, wide(labels)), [exact])


@each_layout
def test_rope_restarts_with_each_sequence(device, layout):
    x, case = random((6, 2, 6), device=device).requires_grad_(), CASES["rope"]
    y, exact = case.ours(nesting(layout, device)(x), ANGLES.to(device)), wide(x).requires_grad_()
    parts = [case.formula(part[:, None], wide(ANGLES))[:, 0] for part in exact.split(LENGTHS)]
    compare(rows_of(y), [x], torch.cat(parts), [exact])


def test_what_cannot_be_done_by_rows_is_an_error(device):
    nest = nesting("jagged", device)
    x, labels = nest(random((6, 6), device=device)), torch.ones(6, dtype=torch.int64, device=device)
    with pytest.raises(RuntimeError, match="ragged axis must be one of independent rows"):
        CASES["softmax"].ours(x.transpose(1, 2))
    with pytest.raises(RuntimeError, match="must be nested too"):
        CASES["cross_entropy"].ours(x, labels)
    with pytest.raises(RuntimeError, match="divided differently"):
        CASES["cross_entropy"].ours(x, nesting("jagged", device)(labels))
    with pytest.raises(RuntimeError, match="nested tensor is not supported"):
        CASES["joint"].ours(x, x, labels, labels)
    gaps = torch.nested.nested_tensor_from_jagged(x.values(), x.offsets(), x.offsets().diff() // 2)
    with pytest.raises(RuntimeError, match="gaps between its sequences"):
        CASES["softmax"].ours(gaps)
