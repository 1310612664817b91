"""The modules, functions and autograd classes of apex.normalization."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn

from apex.normalization import (
    FusedLayerNorm,
    FusedRMSNorm,
    MixedFusedLayerNorm,
    MixedFusedRMSNorm,
)
from apex.normalization import fused_layer_norm as api

from . import reference
from .support import assert_close, each_dtype, exact, random, short, torchscript

SHAPE = (4, 6)
F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
each_module = pytest.mark.parametrize(
    "make", [FusedLayerNorm, FusedRMSNorm, MixedFusedLayerNorm, MixedFusedRMSNorm]
)

# A function, its autograd class, how many parameters they take, and whether they are RMSNorm.
FORMS = [
    (api.fused_layer_norm, api.FusedLayerNormFunction, 0, False),
    (api.fused_layer_norm_affine, api.FusedLayerNormAffineFunction, 2, False),
    (
        api.mixed_dtype_fused_layer_norm_affine,
        api.FusedLayerNormAffineMixedDtypesFunction,
        2,
        False,
    ),
    (api.fused_rms_norm, api.FusedRMSNormFunction, 0, True),
    (api.fused_rms_norm_affine, api.FusedRMSNormAffineFunction, 1, True),
    (api.mixed_dtype_fused_rms_norm_affine, api.FusedRMSNormAffineMixedDtypesFunction, 1, True),
]
each_form = pytest.mark.parametrize(
    ("function", "autograd_class", "count", "rms"), FORMS, ids=[form[0].__name__ for form in FORMS]
)


def leaves(count, device, dtype=F32):
    """Return an input and `count` parameters."""
    parameters = [random(SHAPE, dtype, device).abs() + 0.5 for _ in range(count)]
    return [t.requires_grad_() for t in (random((3, *SHAPE), dtype, device), *parameters)]


def new_module(make, device, **options):
    module = make(SHAPE, **options).to(device)
    for parameter in module.parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    return module


def check(y, x, weight, bias, eps, rms):
    dy = random(y.shape, y.dtype, y.device)
    expected, gradients = reference.norm_with_gradients(x, 2, weight, bias, eps, rms, dy)
    assert_close(y, expected)
    given = [t for t in (x, weight, bias) if t is not None]
    for actual, value in zip(torch.autograd.grad(y, given, dy), gradients):
        assert_close(actual, value)


def check_module(run, module, device):
    (x,) = leaves(0, device)
    bias, rms = getattr(module, "bias", None), isinstance(module, FusedRMSNorm)
    check(run(x), x, module.weight, bias, module.eps, rms)


@each_form
@pytest.mark.parametrize("extra", [(), (False,), (True,)])
@pytest.mark.parametrize("compiled", [False, True])
def test_functions_and_classes(device, function, autograd_class, count, rms, extra, compiled):
    tensors = leaves(count, device)
    for call in (function, autograd_class.apply):

        def run(*tensors, call=call):
            return call(*tensors, SHAPE, 1e-3, *extra)

        if compiled:
            torch.compiler.reset()
            run = torch.compile(run, backend="aot_eager", fullgraph=True)
        check(run(*tensors), *(*tensors, None, None)[:3], 1e-3, rms)


@each_form
def test_signatures_and_dtypes(device, function, autograd_class, count, rms):
    assert "memory_efficient" in inspect.getfullargspec(autograd_class.forward).args
    assert inspect.signature(function).parameters["eps"].default == 1e-6
    x, parameters = leaves(0, device)[0], leaves(count, device, BF16)[1:]
    for call in (function, autograd_class.apply):
        y = call(x, *parameters, SHAPE, 1e-5, True)
        assert y.dtype == (BF16 if function.__name__.startswith("mixed") else F32)
        gradients = torch.autograd.grad(y.sum(), [x, *parameters])
        assert [g.dtype for g in gradients] == [F32] + [BF16] * count


@pytest.mark.parametrize("absent", [1, 2])
def test_weight_or_bias_may_be_none(device, absent):
    tensors = leaves(2, device)
    tensors[absent] = None
    for call in (api.fused_layer_norm_affine, api.FusedLayerNormAffineFunction.apply):
        check(call(*tensors, SHAPE, 1e-5), *tensors, 1e-5, False)


@pytest.mark.parametrize("trained", [0, 1, 2])
def test_frozen_tensors(device, trained):
    tensors = [t.requires_grad_(i == trained) for i, t in enumerate(leaves(2, device))]
    dy = random(tensors[0].shape, device=device)
    api.fused_layer_norm_affine(*tensors, SHAPE).backward(dy)
    _, expected = reference.norm_with_gradients(tensors[0], 2, *tensors[1:], 1e-6, False, dy)
    assert_close(tensors[trained].grad, expected[trained])


@each_form
def test_second_derivatives(device, function, autograd_class, count, rms):
    tensors = leaves(count, device, torch.float64)
    assert torch.autograd.gradgradcheck(lambda *t: function(*t, SHAPE), tensors, fast_mode=True)
    with pytest.raises(RuntimeError, match="Pass memory_efficient=False"):
        torch.autograd.grad(function(*tensors, SHAPE, 1e-5, True).sum(), tensors, create_graph=True)


@pytest.mark.parametrize("memory_efficient", [False, True])
def test_only_one_of_input_and_output_is_kept(device, memory_efficient):
    x, weight, bias = leaves(2, device)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.data_ptr()), id):
        y = api.fused_layer_norm_affine(x, weight, bias, SHAPE, 1e-5, memory_efficient)
    assert (x.data_ptr() in kept, y.data_ptr() in kept) == (not memory_efficient, memory_efficient)


@each_module
@pytest.mark.parametrize("memory_efficient", [False, True])
def test_modules(device, make, memory_efficient):
    module = new_module(make, device, eps=1e-3, memory_efficient=memory_efficient)
    check_module(module, module, device)
    for duplicate in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        check_module(duplicate, duplicate, device)
    x = random(SHAPE, device=device)
    with torch.inference_mode():
        inferred = module(x)
    assert torch.equal(inferred, module(x))


@each_module
@pytest.mark.parametrize("how", ["script", "trace", "compile", "export"])
@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_modules_under_tracers(device, make, how):
    module, example = new_module(make, device), random((3, *SHAPE), device=device)
    torch.compiler.reset()
    run = {
        "script": lambda: torchscript("script")(module),
        "trace": lambda: torchscript("trace")(module, example),
        "compile": lambda: torch.compile(module, backend="aot_eager", fullgraph=True),
        "export": lambda: torch.export.export(module, (example,)).module(),
    }[how]()
    check_module(run, module, device)


def test_attributes_and_state():
    layer, rms = FusedLayerNorm(3), FusedRMSNorm([2, 3])
    assert (layer.normalized_shape, rms.normalized_shape) == (torch.Size([3]), torch.Size([2, 3]))
    assert (layer.eps, layer.elementwise_affine, layer.memory_efficient) == (1e-5, True, False)
    assert {k: v.tolist() for k, v in layer.state_dict().items()} == {
        "weight": [1, 1, 1],
        "bias": [0, 0, 0],
    }
    assert list(rms.state_dict()) == ["weight"]
    assert not hasattr(rms, "bias")
    assert not isinstance(layer, nn.LayerNorm)


@pytest.mark.parametrize("make", [FusedLayerNorm, FusedRMSNorm])
def test_modules_without_parameters(device, make):
    module = make(SHAPE, elementwise_affine=False)
    assert (module.weight, module.state_dict()) == (None, {})
    check_module(module, module, device)
    assert module(random(SHAPE, F16, device)).dtype == F16
    with pytest.raises(RuntimeError, match="normalized_shape"):
        module(random((4, 5), device=device))


@pytest.mark.parametrize("make", [MixedFusedLayerNorm, MixedFusedRMSNorm])
def test_mixed_modules_need_a_weight(make):
    assert make(4, elementwise_affine=True).weight.shape == (4,)
    with pytest.raises(RuntimeError, match="elementwise_affine=False"):
        make(4, elementwise_affine=False)


@each_module
@pytest.mark.parametrize(
    ("input_dtype", "dtype"), [(F32, F16), (F16, BF16), (BF16, F32)], ids=short
)
def test_modules_with_mixed_dtypes(device, make, input_dtype, dtype):
    module, x = new_module(make, device).to(dtype), random((3, *SHAPE), input_dtype, device)
    y = module(x)
    assert y.dtype == (input_dtype if (make, dtype) == (FusedLayerNorm, F32) else dtype)
    parameters = exact(module.weight), exact(getattr(module, "bias", None))
    expected = reference.norm(exact(x), 2, *parameters, 1e-5, isinstance(module, FusedRMSNorm))
    torch.testing.assert_close(exact(y), expected, rtol=torch.finfo(y.dtype).eps, atol=1e-5)


def test_half_rms_norm_of_a_float_input(device):
    y = FusedRMSNorm(2, eps=1e-6).to(device).half()(torch.tensor([[3.0, 4.0]], device=device))
    assert torch.equal(y.cpu(), torch.tensor([[0.8485, 1.1314]], dtype=F16))


@each_dtype
def test_rms_norm_on_the_cpu_rounds_as_t5_does(dtype):
    module, x = FusedRMSNorm(75, eps=1e-6).to(dtype), random((50, 75), dtype)
    nn.init.normal_(module.weight)
    wide = x.requires_grad_().to(torch.promote_types(dtype, F32))
    expected = module.weight * (x * (wide.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).to(dtype)
    assert torch.equal(module(x), expected)
    # The residual's gradient is accumulated with the norm's two, in T5's order.
    for graph in (False, True):
        ours, theirs = (
            torch.autograd.grad(y + x, [x, module.weight], x.detach(), True, graph)
            for y in (module(x), expected)
        )
        assert all(map(torch.equal, ours, theirs))
    second = (torch.autograd.grad(first[0].square().sum(), x)[0] for first in (ours, theirs))
    assert_close(next(second).float(), exact(next(second)), dtype)
    with torch.no_grad():
        assert torch.equal(module(x), expected)
        assert torch.equal(torch.vmap(module)(x), expected)
    assert torch.equal(api.manual_rms_norm(x, (75,), module.weight, 1e-6), expected)


@pytest.mark.gpu
@each_module
@pytest.mark.parametrize("dtype", [F16, BF16], ids=short)
def test_autocast_gives_its_dtype(make, dtype):
    module, (x,) = new_module(make, "cuda"), leaves(0, "cuda")
    torch.compiler.reset()
    with torch.autocast("cuda", dtype=dtype):
        y, compiled = module(x), torch.compile(module, backend="aot_eager", fullgraph=True)(x)
        assert api.fused_rms_norm(x, SHAPE).dtype == dtype
    narrowed = copy.deepcopy(module).to(dtype)(x.to(dtype))
    assert torch.equal(y, module(x).half() if dtype == torch.float16 else narrowed)
    torch.testing.assert_close(compiled, y, rtol=2 * torch.finfo(dtype).eps, atol=1e-3)
    y.sum().backward()
    assert (y.dtype, x.grad.dtype, module.weight.grad.dtype) == (dtype, F32, F32)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("rms", [False, True])
def test_fp16_autocast_takes_an_input_past_its_range(dtype, rms):
    x = (7e4 * random((3, 8), device="cuda")).to(dtype).requires_grad_()
    module = (FusedRMSNorm if rms else FusedLayerNorm)(8).cuda()
    function = api.fused_rms_norm if rms else api.fused_layer_norm
    with torch.autocast("cuda", torch.float16):
        results = module(x), function(x, 8, module.eps)
    for y in results:
        assert y.dtype == torch.float16
        assert_close(y, reference.norm(exact(x), 1, None, None, module.eps, rms))
        assert torch.autograd.grad(y, x, torch.randn_like(y))[0].isfinite().all()
