"""The switch to AITER, with a stand-in that has the signatures of its `aiter.ops.rope`."""

import importlib.util
import math
import sys
from types import SimpleNamespace

import pytest
import torch

from apex.transformer.functional import _aiter, fused_rope

from .support import assert_close, exact, random
from .test_rope import check, turn, turn_by


def stand_in(calls):
    def sequences(x, cos, sin, rotate_style, reuse_freqs_front_part, nope_first, transpose_output):
        assert (rotate_style, reuse_freqs_front_part, nope_first) == (0, False, False)
        assert x.stride(-1) == 1 and len(cos) == len(x)
        y = turn(x.cpu().double(), cos, sin).to(x)
        return y.transpose(0, 1).contiguous().transpose(0, 1) if transpose_output else y

    def angles(x, freqs, *style):
        return sequences(x, freqs.cos(), freqs.sin(), *style)

    def packed(x, cu_seqlens, freqs, *style):
        assert cu_seqlens.dtype == torch.int32
        y, ends = torch.full_like(x, math.nan), cu_seqlens.tolist()
        for a, b in zip(ends, ends[1:]):
            y[a:b] = angles(x[a:b, None], freqs[: b - a], *style, False)[:, 0]
        return y

    def images(x, cos_h, sin_h, cos_w, sin_w, img_height, img_width, *style):
        assert style == (0, False, False)
        tables = cos_h, sin_h, cos_w, sin_w
        return turn_image(x.cpu().double(), img_height, img_width, *tables).to(x)

    def forward(name, function):
        def call(*arguments):
            calls.append(f"{name}_fwd")
            return function(*arguments)

        return call

    def backward(name, function):
        @torch.enable_grad()
        def call(dy, *arguments):
            calls.append(f"{name}_bwd")
            assert dy.stride(-1) == 1
            x = torch.zeros_like(dy, requires_grad=True)
            return torch.autograd.grad(function(x, *arguments), x, dy)[0]

        return call

    forms = {"rope": angles, "rope_cached": sequences, "rope_thd": packed, "rope_2d": images}
    return SimpleNamespace(
        **{f"{name}_fwd": forward(name, function) for name, function in forms.items()},
        **{f"{name}_bwd": backward(name, function) for name, function in forms.items()},
    )


def turn_image(x, height, width, cos_h, sin_h, cos_w, sin_w):
    by_row, by_column = x.unflatten(1, (height, width)).chunk(2, -1)
    by_row = turn(by_row, cos_h[:, :height, None], sin_h[:, :height, None])
    by_column = turn(by_column, cos_w[:, None, :width], sin_w[:, None, :width])
    return torch.cat([by_row, by_column], -1).flatten(1, 2)


@pytest.fixture
def imported(monkeypatch):
    """Return a function that imports a fresh fused_rope, and gives it with AITER's calls."""

    def fresh(switch="1", hip="6.4", is_installed=True, device="cpu"):
        calls = []
        with monkeypatch.context() as patch:
            patch.setenv(_aiter.SWITCH, switch)
            patch.setattr(torch.version, "hip", hip)
            patch.setitem(sys.modules, "aiter.ops.rope", stand_in(calls) if is_installed else None)
            module = importlib.util.module_from_spec(fused_rope.__spec__)
            fused_rope.__spec__.loader.exec_module(module)
        monkeypatch.setattr(_aiter, "_DEVICE", device)
        return module, calls

    return fresh


def flags(module):
    return module.IS_ROCM_PYTORCH, module.USE_ROCM_AITER_ROPE_BACKEND, module.AITER_ROPE_BACKEND


def test_it_must_be_asked_for_and_be_there(imported):
    assert flags(imported()[0]) == (True, True, True)
    for switch in ("", "0"):
        rope, calls = imported(switch)
        rope.fused_apply_rotary_pos_emb(random((3, 1, 1, 4)), random((3, 1, 1, 4)))
        assert flags(rope) == (True, False, False) and not calls
    with pytest.warns(UserWarning, match="not built for ROCm"):
        assert flags(imported(hip=None)[0]) == (False, True, False)
    with pytest.warns(UserWarning, match="aiter does not import"):
        assert flags(imported(is_installed=False)[0]) == (True, True, False)
    with pytest.raises(ValueError, match="Set it to 0 or 1"):
        imported("yes")


def test_each_form_calls_it_in_both_passes(imported, device):
    rope, calls = imported(device=device)
    x, angles = random((6, 2, 3, 8), device=device, layout="gaps"), random((7, 1, 1, 4)).to(device)
    cos, sin = angles.cos(), angles.sin()
    check(lambda x: rope.fused_apply_rotary_pos_emb(x, angles), lambda x: turn_by(x, angles), x)
    y, _, _ = check(
        lambda x: rope.fused_apply_rotary_pos_emb_cached(x, cos, sin, True),
        lambda x: turn_by(x, angles),
        x,
    )
    assert y.transpose(0, 1).is_contiguous()

    def by_sequence(x):
        first, second, spare = x[:, None].split([2, 3, 1])
        return torch.cat([turn_by(first, angles), turn_by(second, angles), 0 * spare])[:, 0]

    offsets = torch.tensor([0, 2, 5], device=device)
    check(
        lambda x: rope.fused_apply_rotary_pos_emb_thd(x, offsets, angles),
        by_sequence,
        x[:, 0].detach(),
    )
    image = 2, 3, *random((4, 1, 4, 1, 4), device=device)
    check(
        lambda x: rope.fused_apply_rotary_pos_emb_2d(x, *image),
        lambda x: turn_image(x, *image),
        x.transpose(0, 1).detach(),
    )
    forms = "rope", "rope_cached", "rope_thd", "rope_2d"
    assert calls == [f"{form}_{way}" for form in forms for way in ("fwd", "bwd")]


def test_what_it_cannot_do_stays_with_our_kernel(imported):
    rope, calls = imported()
    x, angles, apply = random((5, 2, 3, 8)), random((5, 1, 1, 4)), rope.fused_apply_rotary_pos_emb
    for y in (
        apply(x.double(), angles),
        apply(x, angles.clone().requires_grad_()),
        torch.vmap(lambda x: apply(x, angles))(x[None])[0],
        imported(device="cuda")[0].fused_apply_rotary_pos_emb(x, angles),
    ):
        assert_close(y, turn_by(exact(x), angles))
    assert not calls


def test_it_is_not_given_a_table_that_is_too_short(imported):
    rope, calls = imported()
    x, angles = random((5, 2, 3, 8)), random((4, 1, 1, 4))
    with pytest.raises(RuntimeError, match="longer table"):
        rope.fused_apply_rotary_pos_emb(x, angles)
    with pytest.raises(RuntimeError, match="longer table"):
        rope.fused_apply_rotary_pos_emb_thd(x[:, 0], torch.tensor([0, 5]), angles)
    assert not calls
