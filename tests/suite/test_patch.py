"""`apex.patch` on torch's own modules, and the deferred logits. The client tests have the rest."""

import copy
import io
import pickle
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrize

import apex
from apex._patch._deferred import defer

from .head_cases import assert_all_near, in_float64, operands, relative_error, with_gradients
from .support import KEEPS_FRAMES, random


def network(device):
    norms = [nn.LayerNorm(6), nn.LayerNorm((5, 6), elementwise_affine=False)]
    norms += [nn.RMSNorm(6)] if hasattr(nn, "RMSNorm") else []
    model = nn.Sequential(*[part for norm in norms for part in (nn.Linear(6, 6), norm)])
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    return model.to(device)


def is_fused(y):
    return type(y.grad_fn).__name__ in ("FusedNormBackward", "FusedNormOnFastPathBackward")


def test_norms_compute_the_same(device):
    model, x = network(device), random((3, 5, 6), device=device)
    exact, dy = copy.deepcopy(model).to("cpu", torch.float64), random(x.shape)
    parameters, keys = list(model.parameters()), list(model.state_dict())
    report = apex.patch(model)
    assert len(report.replaced) == len(model) // 2 and not report.left
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert list(model.state_dict()) == keys and repr(model) == repr(exact)
    assert all(is_fused(norm(x.clone().requires_grad_())) for norm in model[1::2])
    assert not is_fused(exact[1](x.cpu().double()))
    expected = with_gradients(exact(x.cpu().double()), list(exact.parameters()), dy)
    assert_all_near(with_gradients(model(x), parameters, dy), expected, 2e-4)


@pytest.mark.parametrize("of_model", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("of_input", [torch.float32, torch.bfloat16])
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_autocast_gives_the_same_dtypes(device, of_model, of_input):
    x = random((3, 5, 6), of_input, device)
    for norm in network(device).to(of_model)[1::2]:
        if device == "cpu" and (of_model, of_input) == (torch.bfloat16, torch.float32):
            x = x.bfloat16()  # PyTorch's CPU refuses the mix.
        with torch.autocast(device, torch.bfloat16):
            expected = norm(x)
            assert apex.patch(norm).replaced
            found = norm(x)
        assert found.dtype == expected.dtype and relative_error(found, expected) < 0.01


def test_copies_and_undoing(device):
    model, x = network(device)[:2], random((5, 6), device=device)
    assert apex.patch(model).replaced == apex.patch(model).replaced == {"1": "fused LayerNorm"}
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert is_fused(other(x)) and torch.equal(other(x), model(x))
        other[1].weight.data.zero_()
        assert not torch.equal(other(x), model(x))
        apex.unpatch(other)
        assert type(other[1]) is nn.LayerNorm and vars(other[1]).keys() < vars(model[1]).keys()
    assert is_fused(model(x))


def test_undoing_beneath_a_later_subclass(device):
    norm, x = nn.LayerNorm(6, device=device), random((5, 6), device=device)
    apex.patch(norm)
    parametrize.register_parametrization(norm, "weight", nn.Tanh())
    fused = norm(x)
    apex.unpatch(norm)
    assert is_fused(fused) and not is_fused(norm(x))
    assert_all_near([fused], [norm(x)])


def test_what_has_been_changed_is_left_and_reported():
    class DoubledNorm(nn.LayerNorm):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.Sequential(*[nn.LayerNorm(6) for _ in range(5)], DoubledNorm(6), nn.GroupNorm(2, 6))
    model[2].register_forward_hook(lambda *_: None)
    model[3].forward = torch.sin
    parametrize.register_parametrization(model[4], "weight", nn.Tanh())
    classes = [type(each) for each in model[2:]]
    assert str(apex.patch(model)).splitlines() == [
        "Replaced: 2",
        "  * (2): fused LayerNorm",
        "Left: 5",
        "  2: it has a hook",
        "  3: its forward has been replaced on the instance",
        "  4: an adapter or a parametrization has changed it",
        "  5: its forward is not that of LayerNorm",
        "  6: no rule serves torch.nn.modules.normalization.GroupNorm here",
    ]
    assert [type(each) for each in model[2:]] == classes
    with pytest.raises(TypeError, match="Pass an instance"):
        apex.patch(nn.LayerNorm)


def test_a_class_that_another_library_has_changed(monkeypatch):
    early, late, x = nn.LayerNorm(6), nn.LayerNorm(6), random(6)
    apex.patch(early)
    monkeypatch.setattr(nn.LayerNorm, "forward", lambda self, x: x)
    assert not apex.patch(late).replaced and early(x) is x


def test_a_release_with_another_formula(monkeypatch):
    monkeypatch.setattr(functional, "layer_norm", lambda x, *_: x)
    assert "is not known" in apex.patch(nn.LayerNorm(6)).left[""]


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, dy):
        return -dy


def hooked(logits):
    logits.register_hook(lambda dy: 3 * dy)
    return logits


def written_through_a_view(logits):
    logits = logits * 1
    logits[0].mul_(2)
    return logits


def written_after_a_use(logits):
    logits = logits * 1
    halved = logits / 2
    logits.zero_()
    return halved


FUSED_STEPS = {
    "shift": lambda t: t[..., :-1, :].contiguous(),
    "flatten": lambda t: t.reshape(-1, 11),
    "stride": lambda t: t[::2],
}
STEPS = {
    **FUSED_STEPS,
    "cap": lambda t: torch.tanh(t / 2.0) * 2.0,
    "unequal cap": lambda t: torch.tanh(t / 2.0) * 3.0,
    "temperature": lambda t: t / 0.7,
    "fewer classes": lambda t: functional.pad(t[..., 1:], (0, 1)),
    "half detached": lambda t: t + t.detach(),
    "reversed": Reversed.apply,
    "hooked": hooked,
    "view": written_through_a_view,
    "later": written_after_a_use,
}


def loss_after(steps, head, x, weight, bias):
    logits = result = head(x, weight, bias)
    for step in steps:
        result = STEPS[step](result)
    rows = result.reshape(-1, 11)
    target = torch.arange(len(rows), device=x.device) % 11
    return functional.cross_entropy(rows, target, ignore_index=2, label_smoothing=0.1), logits


@given(steps=st.lists(st.sampled_from(list(STEPS)), max_size=3), reads=st.booleans())
def test_deferred_logits_act_as_the_real_ones(device, steps, reads):
    x, weight, _, bias = operands(device)
    results = []
    for head, tensors in (
        (defer, (x, weight, bias)),
        (functional.linear, in_float64((x, weight, bias))),
    ):
        loss, logits = loss_after(steps, head, *tensors)
        results.append(with_gradients(loss + logits.sin().mean() if reads else loss, tensors))
    assert_all_near(*results)


@pytest.mark.parametrize("steps", [[], ["cap", *FUSED_STEPS], *([name] for name in STEPS)], ids=str)
def test_which_losses_go_without_the_logits(device, steps):
    x, weight, _, bias = operands(device)
    loss, logits = loss_after(steps, defer, x, weight, bias)
    assert logits._recipe.product.is_bypassed == (set(steps) <= {"cap", *FUSED_STEPS})
    exact = in_float64((x, weight, bias))
    expected = with_gradients(loss_after(steps, functional.linear, *exact)[0], exact)
    assert_all_near(with_gradients(loss, (x, weight, bias)), expected)


def test_every_way_of_reading_gives_the_logits(device):
    x, weight, _, _ = operands(device)
    expected = functional.linear(x, weight).detach()

    def saved(logits):
        torch.save(logits, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True)

    def in_inference(logits):
        with torch.inference_mode():
            return logits[:].float() + 0

    for read in (
        lambda t: torch.tensor(t.tolist()),
        lambda t: torch.from_numpy(t.detach().cpu().numpy()),
        lambda t: torch.cat([t]),
        lambda t: t.data,
        *(torch.clone, copy.deepcopy, saved, in_inference),
    ):
        assert_all_near([read(defer(x, weight))], [expected])
    assert repr(defer(x, weight)) == repr(expected) and defer(x, weight).data_ptr()


@pytest.mark.parametrize("steps", [["cap"], ["temperature"]], ids=str)
def test_the_copy_of_the_weight_is_freed_without_the_collector(device, steps):
    x, weight, _, bias = operands(device)
    weight = weight.clone()
    alive, (loss, logits) = weakref.ref(weight), loss_after(steps, defer, x, weight, bias)
    del weight, logits
    loss.backward()
    assert KEEPS_FRAMES or alive() is None


def test_what_deferred_logits_cannot_do_is_an_error(device):
    x, weight, _, bias = operands(device)
    _, logits = loss_after([], defer, x, weight, bias)
    with pytest.raises(RuntimeError, match=r"apex\.unpatch"):
        logits.retain_grad()
    with pytest.raises(RuntimeError, match="without the underscore"):
        logits.unsqueeze_(0)
