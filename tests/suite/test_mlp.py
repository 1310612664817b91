import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import mlp_cuda
from apex.mlp import MLP, MlpFunction, mlp_function

from .support import DTYPES, LAYOUTS, each_dtype, exact, random

NAMES = ["none", "relu", "sigmoid"]
FORMULAS = [lambda x: x, lambda x: x * (x > 0), lambda x: 1 / (1 + (-x).exp())]

each_form = pytest.mark.parametrize(
    "form", [mlp_function, MlpFunction.apply], ids=["function", "class"]
)


def formula(bias, activation, x, *parameters):
    layers = len(parameters) // (2 if bias else 1)
    for i in range(layers):
        x = FORMULAS[activation](x @ parameters[i].T + (parameters[layers + i] if bias else 0))
    return x


def new_inputs(sizes, bias=True, leading=(3,), **kind):
    shapes = [(*leading, sizes[0]), *zip(sizes[1:], sizes), *(sizes[1:] if bias else ())]
    return [random(shape, **kind) for shape in shapes]


def with_gradients(function, inputs, dy):
    """Return the result, and each input's gradient."""
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    y = function(*inputs)
    return [y, *torch.autograd.grad(y, inputs, dy)]


def assert_all_close(actual, expected, dtype):
    """Each layer rounds to the dtype, so the error follows the largest value of any result."""
    scale = max([1.0, *(t.abs().max().item() for t in expected if t.numel())])
    assert [t.dtype for t in actual] == [dtype] * len(expected)
    tolerance = 8 * torch.finfo(dtype).eps * scale
    torch.testing.assert_close([exact(t) for t in actual], expected, rtol=0, atol=tolerance)


def through_extension(bias, activation, inputs, dy):
    outputs = mlp_cuda.forward(bias, activation, inputs)
    return [outputs[0], *mlp_cuda.backward(bias, activation, dy, outputs, inputs)]


def assert_every_form_is_right(bias, activation, inputs, dy):
    expected = with_gradients(
        lambda *a: formula(bias, activation, *a), [exact(t) for t in inputs], exact(dy)
    )
    for form in (mlp_function, MlpFunction.apply):
        actual = with_gradients(lambda *a, f=form: f(bias, activation, *a), inputs, dy)
        assert_all_close(actual, expected, dy.dtype)
    assert_all_close(through_extension(bias, activation, inputs, dy), expected, dy.dtype)
    assert_all_close([mlp_function(bias, activation, *inputs)], expected[:1], dy.dtype)


@each_dtype
@pytest.mark.parametrize("activation", range(3), ids=NAMES)
def test_each_dtype_and_activation(device, dtype, activation):
    # Sums of these few values are exact, so rounding cannot put a ReLU on the other side of zero.
    inputs = new_inputs([16, 24, 8, 1], leading=(2, 8), dtype=dtype, device=device)
    inputs = [(t * 0.6).round().clamp(-1, 1) / 2 for t in inputs]
    assert_every_form_is_right(True, activation, inputs, random((2, 8, 1), dtype, device))


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
@pytest.mark.parametrize("rows", [700, 2049])
def test_a_bias_gradient_over_many_rows(device, dtype, rows):
    inputs = new_inputs([3, 43], leading=(rows,), dtype=dtype, device=device)
    dy = random((rows, 43), dtype, device)
    actual = with_gradients(lambda *a: mlp_function(True, 2, *a), inputs, dy)
    expected = with_gradients(lambda *a: formula(True, 2, *a), map(exact, inputs), exact(dy))
    assert_all_close(actual[3:], expected[3:], dtype)


@given(
    sizes=st.lists(st.integers(0, 5), min_size=2, max_size=4),
    leading=st.lists(st.integers(0, 3), max_size=3),
    bias=st.booleans(),
    activation=st.integers(0, 2),
    dtype=st.sampled_from([DTYPES[0], DTYPES[3]]),
    layout=st.sampled_from(LAYOUTS),
)
def test_any_shape_and_layout(device, sizes, leading, bias, activation, dtype, layout):
    torch.manual_seed(0)
    kind = {"dtype": dtype, "device": device, "layout": layout}
    inputs = new_inputs(sizes, bias, leading, **kind)
    assert_every_form_is_right(bias, activation, inputs, random((*leading, sizes[-1]), **kind))


@each_form
@pytest.mark.parametrize(
    ("wanted", "products"), [([0], 3), ([1], 3), ([3], 1), ([5], 1), ([6], 0), (range(1, 7), 5)]
)
def test_only_wanted_gradients_are_computed(device, form, wanted, products):
    inputs, dy = new_inputs([4] * 4, device=device), random((3, 4), device=device)
    expected = through_extension(True, 2, inputs, dy)[1:]
    chosen = [inputs[i].requires_grad_() for i in wanted]
    y = form(True, 2, *inputs)
    torch.testing.assert_close(torch.autograd.grad(y, chosen, dy), [expected[i] for i in wanted])
    if form is mlp_function:
        y = form(True, 2, *inputs)
        with FlopCounterMode(display=False) as counter:
            torch.autograd.grad(y, chosen, dy)
        assert counter.get_total_flops() == products * 2 * 3 * 4 * 4


def test_the_whole_mlp_is_one_autograd_node(device):
    y = MLP([4, 5, 6, 2], device=device)(random((2, 3, 4), device=device))
    parents = [node for node, _ in y.grad_fn.next_functions if node]
    assert [type(node).__name__ for node in parents] == ["AccumulateGrad"] * 6


@pytest.mark.parametrize("activation", range(3), ids=NAMES)
def test_second_derivatives(device, activation):
    inputs = new_inputs([3, 4, 2], leading=(2, 2), dtype=torch.float64, device=device)
    inputs = [t.requires_grad_() for t in inputs]
    assert torch.autograd.gradgradcheck(
        lambda *a: mlp_function(True, activation, *a), inputs, fast_mode=True
    )


@pytest.mark.filterwarnings("ignore:`torch.jit.script")
def test_function_transforms_and_forward_mode(device):
    x, *parameters = new_inputs([3, 4, 2], device=device)
    results = []
    for form in (mlp_function, formula):

        def function(x, form=form):
            return form(True, 2, x, *parameters)

        with torch.autograd.forward_ad.dual_level():
            dual = function(torch.autograd.forward_ad.make_dual(x, x.cos()))
            tangent = torch.autograd.forward_ad.unpack_dual(dual).tangent
        results.append([torch.vmap(torch.func.jacrev(function))(x), tangent])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("activation", NAMES)
def test_nan_reaches_its_own_row_alone(device, activation):
    x = random((16, 16), torch.float16, device)
    x[3, 5] = torch.nan
    y = MLP([16, 16, 8], activation=activation).to(x)(x)
    assert y.isnan().sum(1).tolist() == [8 * (row == 3) for row in range(16)]


def test_parameters_and_their_distribution():
    model = MLP([100, 300, 400])
    assert list(model.state_dict()) == ["weight_0", "bias_0", "weight_1", "bias_1"]
    assert [p.var().item() for p in model.parameters()] == pytest.approx(
        [2 / 400, 1 / 300, 2 / 700, 1 / 400], rel=0.25
    )
    assert list(MLP((2, 3, 4), bias=False).state_dict()) == ["weight_0", "weight_1"]
    assert repr(model) == "MLP([100, 300, 400], bias=True, activation='relu')"


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("activation", range(3), ids=NAMES)
def test_module_uses_the_parameters_that_it_has_now(device, bias, activation):
    model = MLP([3, 4, 2], bias, NAMES[activation])
    x, *parameters = new_inputs([3, 4, 2], bias, device=device)
    keys = ["weight_0", "weight_1", "bias_0", "bias_1"]
    model.load_state_dict(dict(zip(keys, parameters)), assign=True)
    torch.testing.assert_close(model(x), formula(bias, activation, x, *parameters))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([4],), "mlp_sizes"),
        (([4, 0],), "positive"),
        (([4, 2.5],), "integers"),
        (([4, 2], True, "tanh"), "not 'tanh'"),
    ],
)
def test_bad_settings_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        MLP(*arguments)


@each_form
@pytest.mark.parametrize(
    ("index", "change", "message"),
    [
        (0, lambda t: t[:, :2], r"Layer 0 receives 2 features.* has \[4, 3\]"),
        (0, lambda t: t[0, 0], "scalar"),
        (0, lambda t: t.long(), "floating point"),
        (2, lambda t: t.T, "Layer 1 receives 4 features"),
        (2, lambda t: t[0], "Layer 1 receives 4 features"),
        (
            2,
            lambda t: t.half(),
            "weight of layer 1 has dtype torch.float16, but the input has torch.float32",
        ),
        (3, lambda t: t[:1], r"bias of layer 0 must have shape \[4\], but has \[1\]"),
        (4, lambda t: t.to("meta"), "bias of layer 1 is on meta"),
    ],
)
def test_bad_tensors_are_refused(device, form, index, change, message):
    inputs = new_inputs([3, 4, 2], device=device)
    inputs[index] = change(inputs[index])
    with pytest.raises(RuntimeError, match=message):
        form(True, 1, *inputs)


def test_bad_lists_are_refused(device):
    inputs, dy = new_inputs([3, 4, 2], device=device), random((3, 2), device=device)
    outputs = mlp_cuda.forward(1, 1, inputs)
    for count in (0, 1, 4):
        with pytest.raises(ValueError, match=f"as many biases, but got {count} tensors"):
            mlp_cuda.forward(1, 1, inputs[:count])
    with pytest.raises(ValueError, match=r"2 \(sigmoid\), but is 3"):
        mlp_function(1, 3, *inputs)
    with pytest.raises(RuntimeError, match="each of the 2 layers, but got 1"):
        mlp_cuda.backward(1, 1, dy, outputs[:1], inputs)
    with pytest.raises(RuntimeError, match="output of layer 0 must have shape"):
        mlp_cuda.backward(1, 1, dy, outputs[::-1], inputs)
    with pytest.raises(RuntimeError, match=r"gradient of layer 1 must have shape \[3, 2\]"):
        mlp_cuda.backward(1, 1, dy[:1], outputs, inputs)
