import copy
import enum
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import generic_scaled_masked_softmax_cuda as generic
import scaled_masked_softmax_cuda as masked
import scaled_softmax_cuda as plain
import scaled_upper_triang_masked_softmax_cuda as causal
from apex.transformer.enums import AttnMaskType
from apex.transformer.functional import FusedScaleMaskSoftmax
from apex.transformer.functional.fused_softmax import (
    GenericFusedScaleMaskSoftmax,
    scaled_masked_softmax,
    scaled_upper_triang_masked_softmax,
)

from .support import (
    DTYPES,
    LAYOUTS,
    arithmetic_of,
    arranged,
    assert_close,
    each_dtype,
    exact,
    no_synchronisation,
    random,
    require_gpu_memory,
    short,
)

each_size = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=short)

OPERATOR_ARGUMENTS = {
    "softmax_forward": lambda d: (random((2, 2, 3, 8), device=d), hide(2, 1, 3, 8, on=d), 2, False),
    "softmax_backward": lambda d: (*random((2, 2, 4, 4), device=d), 0.5, True),
}


def hide(*shape, on):
    return (torch.rand(shape) < 0.3).to(on)


def reference(x, mask, scale, is_causal=False):
    hidden = torch.zeros(x.shape, dtype=torch.bool) if mask is None else mask.cpu().bool()
    if is_causal:
        hidden = hidden | torch.ones(x.shape[-2:], dtype=torch.bool).triu(1)
    scores = torch.where(hidden, -torch.inf, exact(x) * scale)
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return torch.where(hidden, 0, weights / weights.sum(-1, keepdim=True))


def check(module, x, *mask, scale=0.7, layout="contiguous"):
    arithmetic = arithmetic_of(x.dtype)
    y = module.forward(x, *mask, scale)
    assert y.dtype == x.dtype
    assert_close(y, reference(x, mask[0] if mask else None, scale, module is causal), arithmetic)
    dy = random(x.shape, x.dtype, x.device, layout)
    terms = exact(dy) * exact(y)
    expected = scale * (terms - exact(y) * terms.sum(-1, keepdim=True))
    assert_close(module.backward(dy, y, scale), expected, arithmetic, terms.abs().max().item())


@each_dtype
def test_each_kind_at_widths_that_take_each_kernel(device, dtype):
    wide = (
        (77, 111, 223, 225, 2048, 8192, 16392, 32768, 40008, 50257, 262153)
        if device == "cuda"
        else ()
    )
    for keys in (1, 7, 64, 1001, *wide):
        x = random((2, 2, 3, keys), dtype, device)
        check(plain, x)
        check(masked, x, hide(2, 1, 3, keys, on=device))
    for keys in (1, 8, 45, 229, 520):
        check(causal, random((2, keys, keys), dtype, device))


@pytest.mark.gpu
@pytest.mark.parametrize("keys", [8200, 8201])
def test_a_causal_row_that_ends_before_its_clusters_last_block(keys):
    x, dy = torch.randn(2, 1, keys, keys, device="cuda")
    y = causal.forward(x, 0.7)
    dx = causal.backward(dy, y, 0.7)
    for row in (0, 1, 1279, 1280, 4100, keys - 1):
        covered = 0, row, slice(row + 1)
        assert_close(y[covered], reference(x[covered], None, 0.7))
        terms = exact(dy[covered]) * exact(y[covered])
        assert_close(dx[covered], 0.7 * (terms - exact(y[covered]) * terms.sum()))
    assert not y.triu(1).any()
    assert not dx.triu(1).any()


@pytest.mark.parametrize("keys", [5, 77, 229])
def test_rows_for_several_blocks(device, keys):
    check(plain, random((1, 3, 201, keys), torch.bfloat16, device))


@given(data=st.data())
def test_any_shape_mask_and_layout(device, data):
    shape = [data.draw(st.integers(1, most)) for most in (3, 3, 5, 80)]
    dtype, layout = data.draw(st.sampled_from(DTYPES)), data.draw(st.sampled_from(LAYOUTS))
    mask = hide(*(data.draw(st.sampled_from([1, n])) for n in shape[:3]), shape[3], on=device)
    mask = arranged(mask.to(data.draw(st.sampled_from([torch.bool, torch.uint8]))), layout)
    mask = mask.expand(shape) if data.draw(st.booleans()) else mask
    scale = data.draw(st.sampled_from([1.0, -0.5, 0.125]))
    check(generic, random(shape, dtype, device, layout), mask, scale=scale, layout=layout)


@given(
    shape=st.tuples(*[st.integers(1, 7)] * 3),
    shared=st.tuples(*[st.booleans()] * 3),
    vectors=st.sampled_from([1, 8, 9, 32, 33, 64, 65, 128, 129, 385]),
    dtype=st.sampled_from([torch.float16, torch.bfloat16]),
)
def test_rows_of_whole_vectors_under_any_bytes(device, shape, shared, vectors, dtype):
    sizes = *(1 if one else n for n, one in zip(shape, shared)), 8 * vectors
    # Some rows show a few keys, and some none.
    hidden = torch.rand(sizes) < 2 * torch.rand(*sizes[:3], 1)
    mask = torch.randint(1, 256, sizes, dtype=torch.uint8) * hidden
    check(generic, random((*shape, 8 * vectors), dtype, device), mask.to(device), scale=-0.5)


@pytest.mark.gpu
def test_heads_that_share_a_large_mask():
    x = torch.randn(2, 3, 259, 16384, dtype=torch.bfloat16, device="cuda")
    mask = hide(2, 1, 259, 16384, on="cuda")
    y = masked.forward(x, mask, 0.7)
    assert_close(y[:, :, ::43], reference(x[:, :, ::43], mask[:, :, ::43], 0.7))
    for head in range(3):
        assert torch.equal(y[:, head], masked.forward(x[:, head, None], mask, 0.7)[:, 0])


@pytest.mark.gpu
def test_a_causal_row_of_several_stretches():
    x = random((1, 1064, 1064), torch.bfloat16, "cuda")
    junk = torch.full_like(x, torch.nan).triu(1)
    assert_close(causal.forward(x + junk, 0.7), reference(x, None, 0.7, True))


@each_size
@pytest.mark.parametrize("keys", [8, 2056])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_non_finite_score_spoils_its_row_unless_hidden(device, dtype, keys, bad):
    x = random((1, 1, 4, keys), dtype, device)
    mask = torch.zeros_like(x, dtype=torch.bool)
    x[0, 0, :2, -1], x[0, 0, 2], mask[0, 0, 1, -1] = bad, -torch.inf, True
    y = masked.forward(x, mask, 1.0)
    assert y[0, 0, ::2].isnan().all()
    assert_close(y[0, 0, 1::2], reference(x, mask, 1.0)[0, 0, 1::2])


@each_size
@pytest.mark.parametrize("keys", [8, 9, 229, 2056, 20000])
def test_extreme_scores(device, keys, dtype):
    x = random((1, 1, 3, keys), dtype, device)
    x[0, 0, 0] += 3e4
    x[0, 0, 1, 1:] = -torch.inf
    mask = torch.zeros_like(x, dtype=torch.bool)
    mask[0, 0, 2] = True
    y = masked.forward(x, mask, torch.tensor(1.0))
    assert_close(y, reference(x, mask, 1.0))
    assert not y[0, 0, 2].any()
    assert_close(plain.forward(x, 1.0), reference(x, None, 1.0))


@each_size
@pytest.mark.parametrize("keys", [8, 9, 229, 2056, 70001])
def test_the_largest_score_does_not_exceed_itself(device, keys, dtype):
    """The scale's product rounds by thousands here, which a fused subtraction would not see."""
    x = random((1, 1, 8, keys), dtype, device) * 1e12
    assert_close(plain.forward(x, 0.7), reference(x, None, 0.7))


@each_size
@pytest.mark.parametrize("keys", [8, 9, 229, 2056, 20000])
def test_a_hidden_key_gets_nothing_however_low_the_others_score(device, keys, dtype):
    x, mask = random((1, 1, 3, keys), dtype, device) - 20000, hide(1, 1, 3, keys, on=device)
    y = masked.forward(x, mask, 1.0)
    assert not y[mask].any()
    assert_close(y, reference(x, mask, 1.0))


@each_dtype
@pytest.mark.parametrize("keys", [1, 8, 45, 229, 520])
def test_a_causal_softmax_obeys_a_mask_too(device, dtype, keys):
    x, dy = random((2, 2, 2, keys, keys), dtype, device)
    for queries in (1, keys):
        mask = hide(2, 1, queries, keys, on=device)
        y = scaled_upper_triang_masked_softmax(x.requires_grad_(), mask, 0.7)
        assert_close(y, reference(x, mask, 0.7, True), arithmetic_of(dtype))
        terms = exact(dy) * exact(y)
        slope = 0.7 * (terms - exact(y) * terms.sum(-1, keepdim=True))
        (dx,) = torch.autograd.grad(y, x, dy)
        assert_close(dx, slope, arithmetic_of(dtype), terms.abs().max().item())


@pytest.mark.gpu
def test_fp16_autocast_takes_scores_past_its_range():
    x = random((1, 1, 3, 8), device="cuda") + 7e4
    with torch.autocast("cuda", torch.float16):
        y = scaled_masked_softmax(x, None, 1.0)
    assert y.dtype == torch.float16
    assert_close(y, reference(x, None, 1.0))


@pytest.mark.parametrize("keys", [8, 9, 229])
def test_nothing_past_the_diagonal_matters(device, keys):
    x, dy = random((2, 3, keys, keys), device=device)
    junk = torch.full_like(x, torch.nan).triu(1)
    y = causal.forward(x, 1.0)
    assert torch.equal(causal.forward(x + junk, 1.0), y)
    assert torch.equal(causal.backward(dy + junk, y, 1.0), causal.backward(dy, y, 1.0))


def test_empty_input(device):
    for shape in ((0, 2, 3, 4), (1, 2, 3, 0)):
        x = random(shape, device=device)
        assert plain.backward(x, plain.forward(x, 1.0), 1.0).shape == shape


def test_bad_arguments(device):
    x, mask = random((2, 2, 3, 8), device=device), hide(2, 1, 3, 8, on=device)
    for call, message in [
        (lambda: causal.forward(x, 1.0), "last two sizes must be equal"),
        (lambda: masked.forward(x, mask[..., :7], 1.0), r"\[batch, heads, queries, keys\]"),
        (lambda: masked.forward(x, mask.float(), 1.0), "Use bool or uint8"),
        (lambda: masked.forward(x, mask.to("meta"), 1.0), "one device"),
        (lambda: plain.forward(x.int(), 1.0), "Use float32"),
        (lambda: plain.backward(x[0], x, 1.0), "must have shape"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()


def fill(scores, mask):
    return scores.masked_fill(mask, -10000.0)


def layer(kind, fused=True):
    return FusedScaleMaskSoftmax(False, True, kind, fused, fill, True, 0.5)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("kind", ["causal", "padding"])
def test_the_layer_with_a_clients_own_enum(device, kind, fused):
    theirs = enum.Enum("AttnMaskType", "padding causal")
    x = random((2, 2, 16, 16), torch.bfloat16, device).requires_grad_()
    mask = hide(2, 1, 16, 16, on=device)
    mask[..., 0] = False  # The plain path leaves a wholly hidden row to mask_func.
    softmax = layer(theirs[kind], fused)
    assert softmax.is_kernel_available(mask, *x.shape) == fused
    y, dy = softmax(x, mask), torch.randn_like(x)
    expected = reference(x, mask, 0.5, kind == "causal")
    assert_close(y, expected)
    slope = 0.5 * expected * (exact(dy) - (exact(dy) * expected).sum(-1, keepdim=True))
    assert_close(torch.autograd.grad(y, x, dy)[0], slope, torch.bfloat16, 0.05)


def test_a_causal_layer_decodes_with_a_cache(device):
    x, softmax = random((1, 2, 8, 8), torch.bfloat16, device), layer(AttnMaskType.causal)
    assert_close(softmax(x[:, :, -3:], None), reference(x, None, 0.5, True)[:, :, -3:])


def test_the_layer_copies_compiles_and_exports(device):
    softmax = GenericFusedScaleMaskSoftmax(False, True, True, fill, True, 0.5)
    x, mask = random((2, 2, 3, 8), torch.bfloat16, device), hide(2, 1, 3, 8, on=device)
    exported = torch.export.export(softmax, (x, mask))
    assert "ops.apex" not in exported.graph_module.code
    compiled = torch.compile(softmax, backend="aot_eager", fullgraph=True)
    for other in (copy.deepcopy(softmax), pickle.loads(pickle.dumps(softmax)), exported.module()):
        assert_close(other(x, mask), reference(x, mask, 0.5))
    x.requires_grad_()
    torch.testing.assert_close(
        *(torch.autograd.grad(f(x, mask), x, x) for f in (softmax, compiled))
    )


@pytest.mark.gpu
@pytest.mark.graph
def test_autocast_in_a_graph():
    x, softmax = random((1, 2, 8, 8), device="cuda"), layer(AttnMaskType.causal)
    graph = torch.cuda.CUDAGraph()
    with torch.autocast("cuda", torch.bfloat16):
        with no_synchronisation():
            softmax(x, None)
        with torch.cuda.graph(graph):
            y = softmax(x, None)
    x.normal_()
    graph.replay()
    assert y.dtype == torch.bfloat16
    assert_close(y, reference(x.bfloat16(), None, 0.5, True))


@pytest.mark.gpu
@pytest.mark.huge
@pytest.mark.parametrize("keys", [2048, 2049])
def test_more_than_two_billion_elements(keys):
    require_gpu_memory(14)
    x = torch.randn(2**20 + 2, keys, dtype=torch.bfloat16, device="cuda")
    y = plain.forward(x, 1.0)
    assert_close(y[-2:], reference(x[-2:], None, 1.0))
    torch.testing.assert_close(plain.backward(x, y, 1.0)[-2:], plain.backward(x[-2:], y[-2:], 1.0))
