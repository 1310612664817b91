import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from apex._ops import ops
from fused_weight_gradient_mlp_cuda import wgrad_gemm_accum_fp16, wgrad_gemm_accum_fp32

from .support import (
    DTYPES,
    LAYOUTS,
    arithmetic_of,
    assert_close,
    exact,
    no_synchronisation,
    random,
    require_gpu_memory,
    short,
)

SIXTEEN_BIT = [torch.float16, torch.bfloat16]
# The dtypes of the operands and of main_grad.
PAIRS = [*zip(DTYPES, DTYPES), *((dtype, torch.float32) for dtype in SIXTEEN_BIT)]
ROUTES = ["aten", "cublas", "widening"]


def operands(device, dtype, wide=torch.float32, sizes=((2, 20), 24, 16), layouts=None):
    rows, width_in, width_out = sizes
    shapes = (*rows, width_in), (*rows, width_out), (width_out, width_in)
    described = zip(shapes, (dtype, dtype, wide), layouts or ["contiguous"] * 3)
    return tuple(random(shape, kind, device, layout) for shape, kind, layout in described)


OPERATOR_ARGUMENTS = {"weight_gradient": lambda device: operands(device, torch.bfloat16)}


def accumulate(x, dy, main_grad):
    function = wgrad_gemm_accum_fp16 if main_grad.dtype in SIXTEEN_BIT else wgrad_gemm_accum_fp32
    return function(x, dy, main_grad)


def expected_of(x, dy, main_grad):
    products = exact(dy).unsqueeze(-1) * exact(x).unsqueeze(-2)
    return exact(main_grad) + products.unsqueeze(0).sum(tuple(range(x.dim())))


def check(x, dy, main_grad, function=accumulate):
    expected, inputs = expected_of(x, dy, main_grad), (x.clone(), dy.clone())
    assert function(x, dy, main_grad) is None
    scale = max([1.0, *expected.abs().flatten().tolist()])
    if main_grad.is_cuda and main_grad.dtype in SIXTEEN_BIT:
        # torch lets cuBLAS round partial sums to main_grad's dtype.
        assert_close(main_grad, expected, main_grad.dtype, scale / 8)
    else:
        assert_close(main_grad, expected, arithmetic_of(x.dtype), scale)
    assert torch.equal(x, inputs[0]) and torch.equal(dy, inputs[1])


def by_route(route):
    if route != "widening" and torch.version.hip:
        pytest.skip("not run: needs cuBLAS")
    if route == "aten" and torch.__version__ < (2, 10):
        pytest.skip("not run: needs PyTorch 2.10")
    if route != "widening" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("not run: needs a GPU with bf16")
    return lambda *tensors: ops.weight_gradient(*tensors, route)


@pytest.mark.parametrize("dtypes", PAIRS, ids=short)
def test_the_product_is_added(device, dtypes):
    for layout in LAYOUTS:
        check(*operands(device, *dtypes, layouts=[layout] * 3))


@given(
    dtypes=st.sampled_from(PAIRS),
    sizes=st.tuples(st.lists(st.integers(0, 5), max_size=3), *[st.integers(0, 9)] * 2),
    layouts=st.tuples(*[st.sampled_from(LAYOUTS)] * 3),
)
def test_any_shape_and_layout(device, dtypes, sizes, layouts):
    check(*operands(device, *dtypes, sizes, layouts))


def test_single_rows_and_columns_and_many_tokens(device):
    for sizes in (((5,), 1, 8), ((5,), 8, 1), ((1,), 8, 8), ((0,), 8, 8)):
        check(*operands(device, torch.bfloat16, sizes=sizes))
    # The widening route takes these in two steps, and the last token is in the second.
    x, dy = (torch.zeros(2050, width, dtype=torch.bfloat16, device=device) for width in (8191, 1))
    x[0], x[-1], dy[0], dy[-1] = 256, 1, 1, 1
    main_grad = torch.ones(1, 8191, device=device)
    ops.weight_gradient(x, dy, main_grad, "widening")
    assert main_grad.unique().tolist() == [258]


@pytest.mark.gpu
@pytest.mark.parametrize("route", ROUTES)
def test_each_route_on_a_gpu(route):
    for dtype in SIXTEEN_BIT:
        for layout in LAYOUTS:
            check(*operands("cuda", dtype, layouts=[layout] * 3), by_route(route))
        check(*operands("cuda", dtype, sizes=((37,), 13, 7)), by_route(route))


@pytest.mark.gpu
@pytest.mark.graph
@pytest.mark.parametrize("route", ROUTES)
def test_a_graph_replays_each_route(route):
    """A call on another stream than the current one would be missing from the graph."""
    function, graph = by_route(route), torch.cuda.CUDAGraph()
    x, dy, main_grad = operands("cuda", torch.bfloat16)
    with no_synchronisation():
        function(x, dy, main_grad)
    with torch.cuda.graph(graph):
        function(x, dy, main_grad)
    x.mul_(2)
    check(x, dy, main_grad, lambda *_: graph.replay())


@pytest.mark.gpu
@pytest.mark.huge
def test_inputs_past_32_bits():
    require_gpu_memory(12)
    x = torch.zeros(2**20 + 8, 4096, dtype=torch.bfloat16, device="cuda")
    dy = x.new_zeros(len(x), 8)
    x[-1], dy[-1] = 3, 5
    main_grad = torch.ones(8, 4096, device="cuda")
    wgrad_gemm_accum_fp32(x, dy, main_grad)
    assert main_grad.unique().tolist() == [16]


def test_autocast_and_autograd_play_no_part(device):
    for dtype in (torch.float32, torch.float16):
        x, dy, main_grad = operands(device, dtype)
        with torch.autocast(device, torch.bfloat16):
            check(x.requires_grad_(), dy, main_grad)
        assert not main_grad.requires_grad


def test_a_compiled_call_writes_into_a_view_of_a_buffer(device):
    x, dy, _ = operands(device, torch.bfloat16)
    buffer = torch.ones(16 * 24 + 8, device=device)
    compiled = torch.compile(accumulate, backend="aot_eager", fullgraph=True)
    check(x, dy, buffer[4:-4].view(16, 24), compiled)
    assert buffer[:4].tolist() == buffer[-4:].tolist() == [1] * 4


def test_bad_arguments_raise_before_anything_is_written(device):
    x, dy, main_grad = operands(device, torch.bfloat16)
    before, fp32, fp16 = main_grad.clone(), wgrad_gemm_accum_fp32, wgrad_gemm_accum_fp16
    for message, function, *arguments in [
        ("Call wgrad_gemm_accum_fp16", fp32, x, dy, main_grad.bfloat16()),
        ("Call wgrad_gemm_accum_fp32", fp16, x, dy, main_grad),
        ("must have the input's dtype", fp16, x, dy, main_grad.half()),
        ("Cast both", fp32, x, dy.half(), main_grad),
        ("Cast both", fp32, x.int(), dy.int(), main_grad),
        ("equally many rows", fp32, x, dy[:1], main_grad),
        (r"must have the weight's, \[16, 24\]", fp32, x, dy, main_grad.t()),
        ("one device", fp32, x.to("meta"), dy, main_grad),
        ("is None", fp32, x, dy, None),
        ("share one address", fp32, x, dy, main_grad[:1].expand(16, 24)),
        ("shares memory", fp32, main_grad, main_grad[:, :16].clone(), main_grad),
        ("Leave out the route", ops.weight_gradient, x, dy, main_grad, "other"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            function(*arguments)
    assert torch.equal(main_grad, before)
