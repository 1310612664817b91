"""conv_bias_relu, its extension module, and the bottleneck on one rank."""

import pytest
import torch
from torch.nn.functional import conv2d

import fused_conv_bias_relu as passes
from apex.contrib import conv_bias_relu as functions
from apex.contrib.bottleneck import Bottleneck, HaloExchangerNoComm, SpatialBottleneck
from apex.contrib.conv_bias_relu.conv_bias_relu import ConvBiasReLU_

from .convolution_support import (
    assert_near,
    full_precision,
    randomized,
    run_bottleneck,
    whole_bottleneck,
)
from .support import arithmetic_of, each_dtype, exact, random, short

# The function, its passes, and the arguments of each.
FORMS = {
    "ConvBias": ("forward_no_relu", "x w b", "backward_no_relu", "x w dy"),
    "ConvBiasReLU": ("forward", "x w b", "backward", "x w y dy"),
    "ConvBiasMaskReLU": ("forward_mask", "x w b mask", "backward", "x w y dy"),
    "ConvFrozenScaleBiasReLU": (
        *("forward_cscale_cbias_relu", "x w scale b"),
        *("backward_cscale_cbias_relu", "x w scale y dy"),
    ),
}


def last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


@each_dtype
@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize(("layout", "padding", "stride"), [(last, 1, 2), (torch.clone, 0, 1)])
def test_each_function_and_its_passes(device, dtype, name, layout, padding, stride):
    forward, inputs, backward, saved = FORMS[name]
    shapes = {"x": (2, 8, 7, 6), "w": (16, 8, 3, 3), "b": (1, 16, 1, 1), "scale": (1, 16, 1, 1)}
    t = {
        key: layout(random(shape, dtype, device)).requires_grad_() for key, shape in shapes.items()
    }
    x, w, b, scale = (exact(tensor).requires_grad_() for tensor in t.values())
    expected = conv2d(x, w, None, stride, padding)
    t["dy"] = layout(random(expected.shape, dtype, device))
    t["mask"] = layout((random(expected.shape, device=device) > 0).to(torch.int8))
    with full_precision():
        y = t["y"] = getattr(functions, name)(*map(t.get, inputs.split()), padding, stride)
        y.backward(t["dy"])
        direct = getattr(passes, forward)([t[key] for key in inputs.split()], padding, stride)
        gradients = getattr(passes, backward)([t[key] for key in saved.split()], padding, stride)

    # cuDNN's faster algorithms lose a few bits of their arithmetic.
    tolerance = 4 * torch.finfo(dtype).eps + 64 * torch.finfo(arithmetic_of(dtype)).eps
    frozen = "scale" in inputs
    expected = expected * (scale if frozen else 1) + b
    expected = expected * exact(t["mask"]) if "mask" in inputs else expected
    assert_near(y, expected.detach() if name == "ConvBias" else expected.detach().relu(), tolerance)
    # The layout is that of PyTorch's convolution, which on a GPU has no channels-last fp64.
    is_last = layout is last and (device, dtype) != ("cuda", torch.float64)
    assert y.dtype == dtype and (y.stride(1) == 1 or not is_last)
    assert torch.equal(direct if frozen else direct[0], y)
    # Rounding may put a value on the other side of zero, so the result says where the ReLU passed.
    expected.backward(exact(t["dy"]) * (1 if name == "ConvBias" else exact(y) > 0))
    assert len(gradients) == 3 - frozen and not any(g.requires_grad for g in gradients)
    for key, wanted, gradient in zip("xwb", (x, w, b), gradients):
        assert_near(t[key].grad, wanted.grad, tolerance)
        assert_near(gradient, wanted.grad, tolerance)
    assert t["b"].grad is t["scale"].grad is None if frozen else t["b"].grad.dtype == dtype
    assert frozen or gradients[2].dtype == arithmetic_of(dtype)


def test_second_derivatives_transforms_and_autocast(device):
    tensors = [random(shape, device=device) for shape in ((2, 3, 4, 4), (4, 3, 3, 3), (4,))]

    def ours(x, w, b):
        return ConvBiasReLU_.apply(x, w, b, 1, 1)

    def plain(x, w, b):
        return conv2d(x, w, b, 1, 1).relu()

    def derivatives(function, x, w, b):
        along_b = torch.func.grad(lambda b: function(x, w, b).square().sum())(b)
        x, w = x.clone().requires_grad_(), w.clone().requires_grad_()
        (dx,) = torch.autograd.grad(function(x, w, b).square().sum(), x, create_graph=True)
        return along_b, torch.autograd.grad(dx.square().sum(), w)[0]

    with full_precision():
        for pair in zip(derivatives(ours, *tensors), derivatives(plain, *map(exact, tensors))):
            assert_near(*pair, 1e-5)
    with torch.autocast(device, torch.bfloat16):
        assert ours(*tensors).dtype == torch.bfloat16
        assert passes.forward(tensors, 1, 1)[0].dtype == torch.float32


def test_bad_arguments_of_a_convolution_raise(device):
    x, w, b = (random(shape, device=device) for shape in ((2, 3, 4, 4), (4, 3, 1, 1), (1, 4, 1, 1)))
    for message, function, *arguments in [
        (r"must have shape \[1, 4, 1, 1\]", functions.ConvBias, x, w, b.view(1, 1, 1, 4)),
        (r"\[N, K, H, W\]", functions.ConvBias, x[0], w, b),
        ("mask has shape", functions.ConvBiasMaskReLU, x, w, b, x > 0),
        (r"the list \[x, w, b\]", passes.forward, [x, w]),
        ("y is None", passes.backward, [x, w, None, x]),
        ("dy has shape", passes.backward_no_relu, [x, w, x]),
    ]:
        with pytest.raises((RuntimeError, TypeError), match=message):
            function(*arguments, 0, 1)


def compare(block, x, tolerance, run=None):
    y, dy, dx, dweights = whole_bottleneck(block, x)
    actual = run_bottleneck(block, x, dy, run)
    assert actual[0].dtype == x.dtype
    for pair in zip((*actual[:2], *actual[2].values()), (y, dx, *dweights.values())):
        assert_near(*pair, tolerance)


@pytest.mark.parametrize(("fused", "nhwc"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize(("width", "stride"), [(16, 1), (8, 1), (16, 2)])
def test_a_bottleneck(device, fused, nhwc, width, stride):
    block = SpatialBottleneck(width, 8, 16, stride, use_cudnn=fused, explicit_nhwc=nhwc)
    assert (block.downsample is None) == (width == 16 and stride == 1)
    compare(randomized(block).to(device), last(random((2, width, 7, 6), device=device)), 1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=short)
def test_a_bottleneck_in_16_bits(device, dtype):
    block = randomized(Bottleneck(8, 8, 16, 2, use_cudnn=True, explicit_nhwc=True)).to(
        device, dtype
    )
    # One value in 1 / eps rounds across zero, and then all of its gradient differs.
    compare(block, random((2, 8, 12, 12), dtype, device), 2 * torch.finfo(dtype).eps ** 0.5)


def test_a_bottleneck_under_autocast_and_the_compiler(device):
    block = randomized(Bottleneck(8, 4, 8, use_cudnn=True)).to(device)
    x = random((1, 8, 4, 4), device=device)
    with torch.autocast(device, torch.bfloat16):
        assert block(x).dtype == torch.bfloat16
    compare(block, x, 1e-5, torch.compile(block, backend="aot_eager", fullgraph=True))


def test_a_bottlenecks_keys_and_layout():
    state = Bottleneck(4, 2, 6, explicit_nhwc=True).state_dict()
    buffers = {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}
    for norm in "bn1", "bn2", "bn3", "downsample.1":
        assert {key: state.pop(f"{norm}.{key}").unique().item() for key in buffers} == buffers
    assert {key: value.shape for key, value in state.items()} == {
        "conv1.weight": (2, 1, 1, 4),
        "conv2.weight": (2, 3, 3, 2),
        "conv3.weight": (6, 1, 1, 2),
        "downsample.0.weight": (6, 1, 1, 4),
    }


def test_the_fused_forward_reads_the_lists_once_they_exist(device):
    block = Bottleneck(8, 4, 16, use_cudnn=True).to(device)
    x = random((1, 8, 4, 4), device=device)
    assert block.w_scale is None
    before, fill = block(x), block.get_scale_bias_callable()
    assert torch.equal(randomized(block)(x), before)
    fill()
    compare(block, x, 1e-5)


def test_bad_arguments_of_a_bottleneck_raise():
    for option in {"groups": 2}, {"dilation": 2}, {"norm_func": torch.nn.BatchNorm2d}:
        with pytest.raises(RuntimeError, match="takes only groups=1"):
            Bottleneck(4, 4, 4, **option)
    exchanger, x = HaloExchangerNoComm([0, 1], 0), torch.randn(1, 4, 3, 3)
    block = SpatialBottleneck(4, 4, 4, 2, spatial_parallel_args=(2, 0, None, exchanger, 0, False))
    with pytest.raises(AssertionError, match="method 1, 2 or 3"):
        block(x)
    block.spatial_parallel_args = 2, 0, None, exchanger, 1, False
    with pytest.raises(ValueError, match="multiple of 2 rows"):
        block(x)
