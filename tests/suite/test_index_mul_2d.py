import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from apex.contrib.index_mul_2d import index_mul_2d

from .support import (
    DTYPES,
    LAYOUTS,
    arithmetic_of,
    assert_close,
    each_dtype,
    exact,
    no_synchronisation,
    random,
)


def operands(device, first_rows=3, dtype=torch.float32):
    a, b = (random((rows, 4), dtype, device).requires_grad_() for rows in (first_rows, 5))
    return a, b, torch.tensor([2, 0, -1, 2, 0], device=device)


OPERATOR_ARGUMENTS = {
    "index_mul_gather": operands,
    "index_mul_scatter": lambda device: (*operands(device, first_rows=5), 3),
    "index_mul_backward": lambda device: (
        random((5, 4), device=device),
        *(t.detach() for t in operands(device)),
    ),
}


def check(in1, in2, index, function=index_mul_2d):
    wide = [exact(t).requires_grad_() for t in (in1, in2)]
    out = function(in1.requires_grad_(), in2.requires_grad_(), index)
    expected = wide[0][index.cpu().long()] * wide[1]
    grad = random(out.shape, out.dtype, out.device)
    assert out.dtype == torch.result_type(in1, in2)
    results = out, *torch.autograd.grad(out, [in1, in2], grad)
    references = expected.detach(), *torch.autograd.grad(expected, wide, exact(grad))
    for result, reference in zip(results, references):
        assert_close(result, reference, arithmetic_of(out.dtype))


# Indices that repeat rarely, often, and more often than a wave has lanes.
@each_dtype
@pytest.mark.parametrize(("table", "rows", "cols"), [(50, 40, 64), (7, 500, 13), (2, 2100, 8)])
def test_matches_indexing(device, dtype, table, rows, cols):
    index = torch.randint(-table, table, (rows,), device=device)
    check(random((table, cols), dtype, device), random((rows, cols), dtype, device), index)


@settings(max_examples=20)
@given(data=st.data())
def test_any_sizes_dtypes_and_strides(device, data):
    table, rows, cols = (data.draw(st.integers(*ends)) for ends in ((1, 9), (0, 90), (0, 40)))
    in1, in2 = (
        random((n, cols), data.draw(st.sampled_from(DTYPES)), device, layout)
        for n, layout in ((n, data.draw(st.sampled_from(LAYOUTS))) for n in (table, rows))
    )
    check(in1, in2, torch.randint(table, (rows, 2), dtype=torch.int32, device=device)[:, 0])


# The sorted keys of the larger table do not fit 16 bits.
@pytest.mark.parametrize("table", [2**15 - 1, 2**15])
def test_each_gradient_alone_matches_both_at_once(device, table):
    in1, in2 = (random((rows, 4), device=device) for rows in (table, 6))
    index = torch.tensor([table - 1, 0, -1, 300, -table, table - 2], device=device)
    check(in1, in2, index)
    both = torch.autograd.grad(index_mul_2d(in1, in2, index).sum(), [in1, in2])
    alone = (
        *torch.autograd.grad(index_mul_2d(in1, in2.detach(), index).sum(), in1),
        *torch.autograd.grad(index_mul_2d(in1.detach(), in2, index).sum(), in2),
    )
    torch.testing.assert_close(alone, both, rtol=0, atol=0)


def test_second_derivatives(device):
    assert torch.autograd.gradgradcheck(index_mul_2d, operands(device, dtype=torch.float64))


def test_compiles(device):
    check(*operands(device), torch.compile(index_mul_2d, backend="aot_eager", fullgraph=True))


def test_bad_arguments_are_named():
    in1, in2, index = operands("cpu")
    for bad in (3, -4):
        with pytest.raises(IndexError, match=f"idx1 holds {bad}, but in1 has 3 rows"):
            index_mul_2d(in1, in2, torch.full_like(index, bad))
    with pytest.raises(RuntimeError, match=r"in2 has shape \[4, 4\]"):
        index_mul_2d(in1, in2[1:], index)
    with pytest.raises(RuntimeError, match="Use int64"):
        index_mul_2d(in1, in2, index.float())


@pytest.mark.gpu
def test_an_index_out_of_range_gives_nan_on_the_gpu():
    in1, in2, _ = operands("cuda")
    out = index_mul_2d(in1, in2, torch.tensor([1, 3, -4, 2**62, -(2**63)], device="cuda"))
    out.sum().backward()
    assert out.isnan().all(1).tolist() == [False, True, True, True, True]
    assert in2.grad[0].tolist() == in1[1].tolist() and in2.grad[1:].isnan().all()
    assert in1.grad.tolist() == [[0] * 4, in2[0].tolist(), [0] * 4]


@pytest.mark.gpu
@pytest.mark.graph
def test_a_graph_replays_both_passes_to_the_bit():
    in1, in2 = (random((rows, 16), device="cuda").requires_grad_() for rows in (9, 5000))
    index = torch.randint(9, (5000,), device="cuda")

    def step():
        out = index_mul_2d(in1, in2, index)
        return out.detach(), *torch.autograd.grad(out, [in1, in2], in2.detach())

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    index.random_(9)
    graph.replay()
    with no_synchronisation():
        expected = step()
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
