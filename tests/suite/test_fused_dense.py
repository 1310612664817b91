"""apex.fused_dense, and how its layers and the MLP work with the rest of PyTorch."""

import copy
import math
import pickle
from operator import attrgetter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fused_dense_cuda
from apex import fused_dense
from apex._compat import get_autocast_dtype
from apex.fused_dense import FusedDense, FusedDenseGeluDense
from apex.mlp import MLP, MlpFunction

from .old_torch import require_torch
from .support import DTYPES, LAYOUTS, each_dtype, exact, random, torchscript
from .test_mlp import assert_all_close, with_gradients


def dense(x, w, b=0):
    return x @ w.T + b


def gelu(x):
    return x / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def dense_gelu_dense(x, w1, b1, w2, b2):
    return dense(gelu(dense(x, w1, b1)), w2, b2)


def dense_by_extension(x, w, b, dy):
    y = fused_dense_cuda.linear_bias_forward(x, w, b)
    return [y, *fused_dense_cuda.linear_bias_backward(x, w, dy)]


def dense_gelu_dense_by_extension(x, w1, b1, w2, b2, dy):
    gelu_out, y, gelu_in = fused_dense_cuda.linear_gelu_linear_forward(x, w1, b1, w2, b2)
    return [y, *fused_dense_cuda.linear_gelu_linear_backward(x, gelu_in, gelu_out, w1, w2, dy)]


# By the number of tensors taken: the formula, the function, the class and the extension's calls.
FORMS = {
    2: (dense, fused_dense.dense_no_bias_function, fused_dense.DenseNoBiasFunc, None),
    3: (dense, fused_dense.fused_dense_function, fused_dense.FusedDenseFunc, dense_by_extension),
    5: (
        dense_gelu_dense,
        fused_dense.fused_dense_gelu_dense_function,
        fused_dense.FusedDenseGeluDenseFunc,
        dense_gelu_dense_by_extension,
    ),
}


def new_inputs(count, leading=(2, 3), sizes=(4, 5, 6), **kind):
    """Return that many inputs, and a gradient for their result."""
    a, b, c = sizes
    shapes = [*[(*leading, a), (b, a), b, (c, b), c][:count], (*leading, c if count == 5 else b)]
    *inputs, dy = (random(shape, **kind) for shape in shapes)
    return inputs, dy


def assert_every_form_is_right(inputs, dy):
    formula, function, cls, extension = FORMS[len(inputs)]
    expected = with_gradients(formula, [exact(t) for t in inputs], exact(dy))
    for form in (function, cls.apply):
        assert_all_close(with_gradients(form, inputs, dy), expected, dy.dtype)
    if extension:
        assert_all_close(extension(*inputs, dy), expected, dy.dtype)
    with torch.no_grad():
        assert_all_close([function(*inputs)], expected[:1], dy.dtype)


@each_dtype
@pytest.mark.parametrize("count", FORMS)
def test_widths_that_a_gpu_fuses(device, dtype, count):
    assert_every_form_is_right(*new_inputs(count, (2, 8), (16, 24, 8), dtype=dtype, device=device))


@given(
    count=st.sampled_from(sorted(FORMS)),
    leading=st.lists(st.integers(0, 3), max_size=3),
    sizes=st.tuples(*[st.integers(0, 5)] * 3),
    dtype=st.sampled_from([DTYPES[0], DTYPES[3]]),
    layout=st.sampled_from(LAYOUTS),
)
def test_any_shape_and_layout(device, count, leading, sizes, dtype, layout):
    torch.manual_seed(0)
    kind = {"dtype": dtype, "device": device, "layout": layout}
    assert_every_form_is_right(*new_inputs(count, leading, sizes, **kind))


@pytest.mark.parametrize("bias", [False, True])
def test_modules_start_and_run_as_linear_layers_do(device, bias):
    ours = nn.Sequential(FusedDense(4, 16, bias), FusedDenseGeluDense(16, 22, 8, bias)).to(device)
    torch.manual_seed(0)
    layers = [nn.Linear(a, b, bias) for a, b in [(4, 16), (16, 22), (22, 8)]]
    theirs = nn.Sequential(*layers[:2], nn.GELU("tanh"), layers[2]).to(device)
    keys = ["0.weight", "0.bias", "1.weight1", "1.bias1", "1.weight2", "1.bias2"]
    assert list(ours.state_dict()) == keys[:: 1 if bias else 2]
    torch.testing.assert_close(list(ours.parameters()), list(theirs.parameters()))
    x = random((2, 5, 4), device=device)
    torch.testing.assert_close(trained(ours, ours, x), trained(theirs, theirs, x))


@pytest.mark.parametrize("wanted", range(5))
def test_one_gradient_alone(device, wanted):
    inputs, dy = new_inputs(5, device=device)
    expected = dense_gelu_dense_by_extension(*inputs, dy)[1 + wanted]
    inputs[wanted].requires_grad_()
    fused_dense.FusedDenseGeluDenseFunc.apply(*inputs).backward(dy)
    torch.testing.assert_close(inputs[wanted].grad, expected)


def test_the_result_may_be_changed_in_place(device):
    inputs, dy = new_inputs(3, device=device)
    expected = with_gradients(lambda *a: dense(*a).relu(), inputs, dy)
    for form in (fused_dense.fused_dense_function, fused_dense.FusedDenseFunc.apply):
        actual = with_gradients(lambda *a, f=form: f(*a).relu_(), inputs, dy)
        torch.testing.assert_close(actual, expected)


def test_bad_tensors_are_refused(device):
    (x, w1, b1, w2, b2), dy = new_inputs(5, device=device)
    with pytest.raises(RuntimeError, match=r"receives 4 features.* has \[6, 5\]"):
        FusedDense(5, 6, device=device)(x)
    with (
        torch.no_grad(),
        pytest.raises(RuntimeError, match=r"has dtype torch.float32, but the input has"),
    ):
        FusedDenseGeluDense(4, 5, 6, device=device)(x.half())
    gelu_out, _, gelu_in = fused_dense_cuda.linear_gelu_linear_forward(x, w1, b1, w2, b2)
    with pytest.raises(RuntimeError, match=r"gelu_in is torch.float32 \[1, 3, 5\]"):
        fused_dense_cuda.linear_gelu_linear_backward(x, gelu_in[:1], gelu_out, w1, w2, dy)


def every_layer(device):
    layers = FusedDense(8, 16), FusedDenseGeluDense(16, 24, 8), MLP([8, 16, 8], activation="relu")
    return nn.Sequential(*layers).to(device)


def trained(function, model, x, order=None):
    """Return the result, and each parameter's gradient, in the order of the model `order`."""
    parameters = [attrgetter(name)(model) for name, _ in (order or model).named_parameters()]
    y = function(x)
    return [y, *torch.autograd.grad(y.square().sum(), parameters)]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
@pytest.mark.parametrize("count", FORMS)
def test_autocast_casts_as_for_a_linear(device, dtype, count):
    inputs, dy = new_inputs(count, device=device)
    _, function, cls, _ = FORMS[count]
    y, *gradients = with_gradients(function, [t.to(dtype) for t in inputs], dy.to(dtype))
    with torch.autocast(device, dtype):
        for form in (function, cls.apply):
            actual = with_gradients(form, inputs, dy.to(dtype))
            torch.testing.assert_close(actual, [y, *(t.float() for t in gradients)])
        with torch.inference_mode():
            assert_all_close([function(*inputs)], [exact(y)], dtype)
        assert function(*(t.double() for t in inputs)).dtype == torch.float64


def test_autocast_leaves_the_backward_of_an_fp32_forward_alone(device):
    model, x = MLP([8, 16, 8], device=device), random((3, 8), device=device)
    expected, y = trained(model, model, x), model(x)
    with torch.autocast(device):
        torch.testing.assert_close(trained(lambda _: y, model, x), expected)
        assert model(x).dtype == get_autocast_dtype(device)


@pytest.mark.filterwarnings("ignore:`torch.jit.trace")
@pytest.mark.parametrize(
    "convert",
    [
        lambda model, x: copy.deepcopy(model),
        lambda model, x: pickle.loads(pickle.dumps(model)),
        lambda model, x: torchscript("trace")(model, x),
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.compile(model, backend="aot_eager", fullgraph=True),
    ],
    ids=["deepcopy", "pickle", "trace", "export", "compile"],
)
def test_a_converted_model_trains_alike(device, convert):
    require_torch((2, 3), "an export that keeps the names of parameters")
    model, x = every_layer(device), random((2, 3, 8), device=device)
    converted = convert(model, x)
    torch.testing.assert_close(trained(converted, converted, x, model), trained(model, model, x))
    assert "apex::" not in str(getattr(converted, "inlined_graph", ""))
    assert "ops.apex" not in getattr(converted, "code", "")


def test_the_autograd_classes_compile_into_one_graph(device):
    def function(x, w1, b1, w2, b2):
        y = fused_dense.FusedDenseGeluDenseFunc.apply(x, w1, b1, w2, b2)
        return y + MlpFunction.apply(False, 1, fused_dense.DenseNoBiasFunc.apply(x, w1), w2)

    inputs, dy = new_inputs(5, device=device)
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(
        with_gradients(compiled, inputs, dy), with_gradients(function, inputs, dy)
    )


@pytest.mark.gpu
@pytest.mark.graph
def test_a_graph_replays_both_passes():
    model, x = every_layer("cuda"), random((16, 8), device="cuda")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        trained(model, model, x)
    with torch.cuda.graph(graph, stream=stream):
        results = [tensor.detach() for tensor in trained(model, model, x)]
    x.normal_()
    graph.replay()
    torch.testing.assert_close(results, trained(model, model, x))
