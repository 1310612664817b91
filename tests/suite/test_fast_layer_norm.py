"""apex.contrib.layer_norm, fast_layer_norm, and apex.transformer's layers and enums."""

import copy
import inspect
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fast_layer_norm
from apex import transformer
from apex.contrib.layer_norm import FastLayerNorm
from apex.contrib.layer_norm.layer_norm import FastLayerNormFN, _fast_layer_norm
from apex.transformer.layers import layer_norm as layers

from . import reference
from .support import (
    DTYPES,
    LAYOUTS,
    arithmetic_of,
    assert_close,
    each_dtype,
    exact,
    random,
    torchscript,
)

EPS = 1e-3
MARKING = [layers.FusedLayerNorm, layers.MixedFusedLayerNorm, layers.FastLayerNorm]


def operands(shape, dtype, device, weight_dtype=None, layout="contiguous"):
    """Return x, a weight that is not near zero, a bias, and the output's gradient."""
    weight, bias = (random(shape[-1:], weight_dtype or dtype, device) for _ in range(2))
    leaves = random(shape, dtype, device, layout), weight.abs() + 1, bias
    return *(t.requires_grad_() for t in leaves), random(shape, weight.dtype, device, layout)


def as_module(x, weight, bias, eps, memory_efficient=False):
    module = FastLayerNorm(len(weight), eps, memory_efficient)
    return torch.func.functional_call(module, {"weight": weight, "bias": bias}, x)


def check(function, x, weight, bias, dy, *options, arithmetic=None):
    arithmetic = arithmetic or arithmetic_of(x.dtype)
    expected, gradients = reference.norm_with_gradients(x, 1, weight, bias, EPS, False, dy)
    y = function(x, weight, bias, EPS, *options)
    assert y.dtype == weight.dtype
    assert_close(y, expected, arithmetic)
    for actual, wanted in zip(torch.autograd.grad(y, (x, weight, bias), dy), gradients):
        assert_close(actual, wanted, arithmetic, max([10, *wanted.abs().flatten().tolist()]))


@each_dtype
def test_each_form_matches_the_formula(device, dtype):
    for function in (FastLayerNormFN.apply, _fast_layer_norm):
        check(function, *operands((2, 3, 100), dtype, device))
    # On the CPU the module is torch's, which may sum in 16 bits.
    coarse = dtype if device == "cpu" else None
    check(as_module, *operands((2, 3, 100), dtype, device), arithmetic=coarse)


@given(
    shape=st.tuples(st.integers(0, 4), st.integers(8, 70)),
    dtype=st.sampled_from(DTYPES[:3]),
    layout=st.sampled_from(LAYOUTS),
)
def test_the_output_has_the_weights_dtype_at_any_width(device, shape, dtype, layout):
    check(FastLayerNormFN.apply, *operands(shape, torch.float32, device, dtype, layout))


def test_memory_efficient_is_named_and_keeps_the_output(device):
    assert "memory_efficient" in inspect.getfullargspec(FastLayerNormFN.forward).args
    x, weight, bias, dy = operands((5, 64), torch.float32, device)
    for function in (FastLayerNormFN.apply, _fast_layer_norm, as_module):
        check(function, x, weight, bias, dy, True)
    y = FastLayerNormFN.apply(x, weight, bias, EPS, True)
    assert x.data_ptr() not in [t.data_ptr() for t in y.grad_fn.saved_tensors if t is not None]


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
def test_the_extension_takes_five_or_seven_arguments(device, dtype):
    x, weight, bias, dy = (t.detach() for t in operands((6, 40), dtype, device))
    expected, gradients = reference.norm_with_gradients(x, 1, weight, bias, EPS, False, dy)
    y, mean, invvar = fast_layer_norm.ln_fwd(x, weight, bias, EPS)
    assert_close(y, expected)
    assert_close(mean, exact(x).mean(1), scale=1)
    assert_close(invvar, (exact(x).var(1, correction=0) + EPS).rsqrt())
    for arithmetic, *arguments in [
        (torch.float32, x, mean, invvar, weight),
        (torch.float32, x, mean, invvar, weight, None, False),
        (dtype, y, None, invvar, weight, bias, True),
    ]:
        dx, dw, db, *parts = fast_layer_norm.ln_bwd(dy, *arguments)
        for actual, wanted in zip((dx, dw, db), gradients):
            assert actual.dtype == dtype
            assert_close(actual, wanted, arithmetic)
        torch.testing.assert_close([part.sum(0) for part in parts], [dw.float(), db.float()])


def test_a_wrong_width_raises(device):
    x, weight, bias, _ = operands((2, 8), torch.float32, device)
    for function in (FastLayerNormFN.apply, _fast_layer_norm, as_module, fast_layer_norm.ln_fwd):
        with pytest.raises(RuntimeError, match="normalized_shape"):
            function(x[:, :7], weight, bias, EPS)


def test_the_module_has_apexs_state_and_can_be_captured(device):
    module, x = layers.FastLayerNorm(8, eps=EPS).to(device), random((3, 8), device=device)
    assert isinstance(module, FastLayerNorm) and module.epsilon == EPS
    assert list(module.state_dict()) == ["weight", "bias"]
    expected = reference.norm(exact(x), 1, None, None, EPS, False)
    assert_close(torch.compile(module, backend="aot_eager", fullgraph=True)(x), expected)
    assert_close(torch.export.export(module, (x,)).module()(x), expected)
    assert_close(torchscript("script")(module)(x), expected)


@pytest.mark.gpu
def test_autocast_gives_16_bits():
    module, x = FastLayerNorm(8).cuda(), random((3, 8), device="cuda")
    with torch.autocast("cuda", torch.float16):
        assert module(x).dtype == torch.float16
        assert _fast_layer_norm(x, module.weight, module.bias, EPS, False).dtype == torch.float16


@pytest.mark.parametrize("kind", MARKING)
def test_parameters_are_marked_for_sequence_parallelism(device, kind):
    assert [p.sequence_parallel_enabled for p in kind(8).parameters()] == [False, False]
    module, x = kind(8, EPS, sequence_parallel_enabled=True).to(device), random((3, 8))
    for each in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert each.sequence_parallel_enabled
        assert [p.sequence_parallel_enabled for p in each.parameters()] == [True, True]
        assert_close(each(x.to(device)), reference.norm(exact(x), 1, None, None, EPS, False))


def test_a_norm_without_parameters_takes_the_mark_unless_it_is_mixed():
    assert layers.FusedLayerNorm(8, EPS, False, sequence_parallel_enabled=True).weight is None
    with pytest.raises(RuntimeError, match="elementwise_affine=False"):
        layers.MixedFusedLayerNorm(8, elementwise_affine=False)


def test_the_enums_keep_their_names_and_values():
    for name, members in {
        "LayerType": ["encoder", "decoder"],
        "AttnType": ["self_attn", "cross_attn"],
        "AttnMaskType": ["padding", "causal"],
        "ModelType": ["encoder_or_decoder", "encoder_and_decoder"],
    }.items():
        kind = getattr(transformer.enums, name)
        assert [(member.value, member.name) for member in kind] == list(enumerate(members, 1))
        assert name == "ModelType" or getattr(transformer, name) is kind
    assert transformer.layers.FastLayerNorm is layers.FastLayerNorm
    assert not hasattr(transformer, "other")
