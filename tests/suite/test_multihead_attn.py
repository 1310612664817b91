import importlib

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from apex.contrib.multihead_attn import (
    EncdecMultiheadAttn,
    SelfMultiheadAttn,
    fast_mask_softmax_dropout_func,
)

from .support import exact, random

E, H, T, B = 24, 3, 5, 2
LAYERS = {
    "self": lambda **o: SelfMultiheadAttn(E, H, **o),
    "self-bias": lambda **o: SelfMultiheadAttn(E, H, bias=True, **o),
    "separate": lambda **o: SelfMultiheadAttn(E, H, bias=True, separate_qkv_params=True, **o),
    "encdec": lambda **o: EncdecMultiheadAttn(E, H, **o),
    "encdec-bias": lambda **o: EncdecMultiheadAttn(E, H, bias=True, impl="default", **o),
}
MASKS = ["none", "padding-bool", "padding-uint8", "time-bool", "time-uint8", "time-float"]


def make(kind, device, dtype=torch.float64, **options):
    layer = LAYERS[kind](**options).to(device, dtype)
    for param in layer.parameters():
        nn.init.normal_(param, std=0.3)
    x = random((T, B, E), dtype, device).requires_grad_()
    memory = random((7, B, E), dtype, device).requires_grad_() if "encdec" in kind else x
    return layer, x, memory


def masks(kind, keys, device):
    """Return our keyword arguments, and torch's."""
    if kind == "none":
        return {}, {}
    name, rows = ("attn_mask", T) if "time" in kind else ("key_padding_mask", B)
    hidden = torch.rand(rows, keys) < 0.4
    hidden[:, 0], hidden[0, 1] = False, True
    added = torch.zeros(rows, keys, dtype=torch.float64).masked_fill(hidden, -torch.inf)
    if kind == "additive":
        added += torch.randn(rows, keys)
    ours = {"bool": hidden, "uint8": hidden.byte() * 3}.get(kind.split("-")[-1], added)
    return {name: ours.to(device)}, {name: added}


def in_torchs_order(params, kind):
    def regroup(rows, parts):
        return rows.unflatten(0, (H, parts, -1)).transpose(0, 1).flatten(0, 2)

    if f"q_{kind}" in params:
        return torch.cat([params[f"{part}_{kind}"] for part in "qkv"])
    if f"in_proj_{kind}_q" in params:
        return torch.cat([params[f"in_proj_{kind}_q"], regroup(params[f"in_proj_{kind}_kv"], 2)])
    return regroup(params[f"in_proj_{kind}"], 3)


def check_against_torch(layer, x, memory, mask, tolerance=1e-11):
    ours, theirs = masks(mask, len(memory), x.device)
    y, weights = layer(x, memory, None, need_weights=True, **ours)
    assert weights is None and y.dtype == x.dtype

    params = {name: exact(p).requires_grad_() for name, p in layer.named_parameters()}
    x64, memory64 = exact(x).requires_grad_(), exact(memory).requires_grad_()
    state = {}
    for kind in ("weight", "bias") if layer.bias else ("weight",):
        state[f"in_proj_{kind}"] = in_torchs_order(params, kind)
        state[f"out_proj.{kind}"] = params[f"out_proj_{kind}"]
    norm = [p for name, p in params.items() if name.startswith("lyr_nrm")]
    query = F.layer_norm(x64, (E,), *norm) if layer.include_norm_add else x64
    key = query if memory is x else memory64
    reference = nn.MultiheadAttention(E, H, bias=layer.bias, dtype=torch.float64)
    expected = torch.func.functional_call(reference, state, (query, key, key), theirs)[0]
    expected = expected + x64 if layer.include_norm_add else expected

    dy, count = torch.randn_like(y), 1 if memory is x else 2
    grads = torch.autograd.grad(y, [*[x, memory][:count], *layer.parameters()], dy)
    wanted = torch.autograd.grad(expected, [*[x64, memory64][:count], *params.values()], exact(dy))
    for actual, value in zip([y, *grads], [expected, *wanted]):
        assert (exact(actual) - value).abs().max() <= tolerance * max(1, value.abs().max())


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("kind", LAYERS)
def test_layers_match_torch(device, kind, mask):
    check_against_torch(*make(kind, device), mask)
    check_against_torch(*make(kind, device, include_norm_add=True), mask)


@pytest.mark.parametrize("kind", ["self-bias", "separate"])
def test_additive_masks_match_torch(device, kind):
    check_against_torch(*make(kind, device, mask_additive=True), "additive")


def test_an_additive_mask_that_is_trained_alone(device):
    layer, x, _ = make("self-bias", device, torch.float32, mask_additive=True)
    mask, grads = random((B, T), device=device), []
    for to in ({"device": device}, {"device": "cpu", "dtype": torch.float64}):
        own, query = mask.to(**to).detach().requires_grad_(), x.detach().to(**to)
        y, _ = layer.requires_grad_(False).to(**to)(query, query, query, own)
        grads += torch.autograd.grad(y.square().sum(), own)
    assert (exact(grads[0]) - grads[1]).abs().max() <= 1e-4 * grads[1].abs().max()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.06)])
def test_narrower_dtypes(device, dtype, tolerance):
    layer = make("self-bias", device, dtype, mask_additive=True)
    check_against_torch(*layer, "additive", tolerance)
    # A GPU's fused kernels serve only these dtypes, and each kind of mask may choose another.
    for mask in ("none", "padding-bool", "time-bool"):
        check_against_torch(*make("encdec", device, dtype), mask, tolerance)


@pytest.mark.parametrize("norm", [False, True])
def test_dropout_follows_the_argument_and_not_the_mode(device, norm):
    layer, x, _ = make("self", device, dropout=0.5, include_norm_add=norm)
    plain = layer(x, x, x, is_training=False)[0]
    dropped = layer.eval()(x, x, x)[0]
    assert not torch.allclose(dropped, plain)
    assert 0.3 < (dropped == x).double().mean() < 0.7 if norm else not (dropped == x).any()
    layer.dropout = 0.0
    assert torch.equal(layer(x, x, x)[0], plain)


def test_names_and_initial_values():
    layers = []
    for impl in ("fast", "default"):
        torch.manual_seed(1)
        layers.append(SelfMultiheadAttn(E, H, bias=True, include_norm_add=True, impl=impl))
    fast, default = (layer.state_dict() for layer in layers)
    shared = ["in_proj_weight", "out_proj_weight", "in_proj_bias", "out_proj_bias"]
    assert list(fast) == [*shared, "lyr_nrm_gamma_weights", "lyr_nrm_beta_weights"]
    assert list(default) == [*shared, "lyr_nrm.weight", "lyr_nrm.bias"]
    assert all(map(torch.equal, fast.values(), default.values()))
    assert not fast["in_proj_bias"].any() and fast["lyr_nrm_gamma_weights"].eq(1).all()
    encdec = EncdecMultiheadAttn(E, H)
    assert encdec.in_proj_bias_kv is None
    for weight in (fast["in_proj_weight"], *encdec.parameters()):
        assert 0.95 < weight.abs().max() / (3 / E) ** 0.5 < 1.0001


@pytest.mark.parametrize("mask", ["padding-uint8", "time-bool"])
@pytest.mark.parametrize(
    ("name", "kind", "arguments"),
    [
        ("self_attn_func", "self-bias", "scale x params mask additive"),
        ("fast_self_attn_func", "self-bias", "x params mask additive"),
        ("fast_self_attn_norm_add_func", "self", "x norm params mask"),
        ("encdec_attn_func", "encdec-bias", "scale x memory params mask"),
        ("fast_encdec_attn_func", "encdec", "x memory params mask"),
        ("fast_encdec_attn_norm_add_func", "encdec", "x memory norm params mask"),
    ],
)
def test_functions_match_the_layers(device, name, kind, arguments, mask):
    module = "apex.contrib.multihead_attn." + name.replace("attn", "multihead_attn")
    function = getattr(importlib.import_module(module), name)
    layer, x, memory = make(kind, device, dropout=0.25, include_norm_add="norm" in name)
    if "scale" in arguments:
        layer.scaling = 0.7
    given, _ = masks(mask, len(memory), device)
    values = {
        "scale": [0.7],
        "x": [x],
        "memory": [memory],
        "norm": [p for key, p in layer.named_parameters() if "nrm" in key],
        "params": [p for key, p in layer.named_parameters() if "nrm" not in key],
        "mask": given.values(),
        "additive": [False],
    }
    flat = [value for key in arguments.split() for value in values[key]]
    for is_training in (False, True):
        torch.manual_seed(1)
        y = function("time" in mask, is_training, H, *flat, 0.25)
        torch.manual_seed(1)
        torch.testing.assert_close(y, layer(x, memory, memory, is_training=is_training, **given)[0])


@pytest.mark.parametrize("mask", ["none", "padding-uint8", "additive"])
def test_mask_softmax_dropout(device, mask):
    scores = random((B * H, T, T), torch.float64, device).requires_grad_()
    ours, theirs = (each.get("key_padding_mask") for each in masks(mask, T, device))
    scores64 = exact(scores).requires_grad_()
    powers = (scores64 + (0 if theirs is None else theirs.repeat_interleave(H, 0)[:, None])).exp()
    expected = powers / powers.sum(-1, keepdim=True)
    plain = fast_mask_softmax_dropout_func(False, H, scores, ours, mask == "additive", 0.5)
    torch.testing.assert_close(exact(plain), expected)
    y = fast_mask_softmax_dropout_func(True, H, scores, ours, mask == "additive", 0.5)
    expected, dy = expected * 2 * (exact(y) != 0), torch.randn_like(y)
    assert 0.25 < y.count_nonzero() / plain.count_nonzero() < 0.75
    torch.testing.assert_close(exact(y), expected)
    y.backward(dy)
    expected.backward(exact(dy))
    torch.testing.assert_close(exact(scores.grad), scores64.grad)


def test_bad_settings():
    for message, build in {
        "multiple of num_heads": lambda: SelfMultiheadAttn(10, 3),
        "impl must be": lambda: SelfMultiheadAttn(E, H, impl="other"),
        "needs bias=True": lambda: SelfMultiheadAttn(E, H, mask_additive=True),
        "include_norm_add": lambda: LAYERS["separate"](mask_additive=True, include_norm_add=True),
        "needs impl": lambda: EncdecMultiheadAttn(E, H, bias=True),
    }.items():
        with pytest.raises(AssertionError, match=message):
            build()


def test_bad_input():
    layer, x, memory = make("encdec", "cpu")
    additive = make("self-bias", "cpu", mask_additive=True)[0]
    padding, time = torch.zeros(B, T, dtype=torch.bool), torch.zeros(T, T)
    with pytest.raises(AssertionError, match="not both"):
        layer(x, x, x, padding, attn_mask=time)
    with pytest.raises(AssertionError, match="Turn it off"):
        additive(x, x, x, attn_mask=time)
    for message, call in {
        "floating-point mask": lambda: additive(x, x, x, padding),
        r"\[batch, keys\] = \[2, 7\]": lambda: layer(x, memory, memory, padding),
        r"\[queries, keys\] = \[5, 7\]": lambda: layer(x, memory, memory, attn_mask=time),
        r"\[time, batch, 24\]": lambda: layer(x[0], x, x),
        "a batch of 2": lambda: layer(x, x[:, :1], x),
    }.items():
        with pytest.raises(RuntimeError, match=message):
            call()
