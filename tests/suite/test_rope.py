import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fused_rotary_positional_embedding as extension
from apex.transformer.functional import (
    fused_apply_rotary_pos_emb,
    fused_apply_rotary_pos_emb_2d,
    fused_apply_rotary_pos_emb_cached,
    fused_apply_rotary_pos_emb_thd,
)

from .support import (
    DTYPES,
    LAYOUTS,
    arithmetic_of,
    assert_close,
    each_dtype,
    exact,
    no_synchronisation,
    random,
    require_gpu_memory,
)

OPERATOR_ARGUMENTS = {
    "rope": lambda d: (
        *(random((3, 2, 2, 8), device=d), random((4, 1, 1, 4), device=d)),
        *(None, None, 1, False, True),
    )
}


def turn(x, cos, sin):
    r = cos.shape[-1]
    partners = torch.cat([-x[..., r // 2 : r], x[..., : r // 2]], -1)
    return torch.cat([x[..., :r] * exact(cos) + partners * exact(sin), x[..., r:]], -1)


def turn_by(x, angles):
    angles = exact(angles)[: len(x)]
    return turn(x, angles.cos(), angles.sin())


def check(ours, reference, x):
    """Compare a function of x, and its gradient. Return both, and the output's gradient."""
    wide = exact(x).requires_grad_()
    y, expected = ours(x.requires_grad_()), reference(wide)
    dy, arithmetic = torch.randn_like(y), arithmetic_of(x.dtype)
    assert y.dtype == x.dtype
    assert_close(y, expected.detach(), arithmetic, 4)
    (dx,) = torch.autograd.grad(y, x, dy)
    assert_close(dx, torch.autograd.grad(expected, wide, exact(dy))[0], arithmetic, 4)
    return y, dx, dy


def test_tables_that_are_learned_get_their_gradient(device):
    x, dy = random((2, 5, 2, 3, 8), device=device)
    angles = random((6, 1, 1, 4), device=device).requires_grad_()
    wide = exact(angles).requires_grad_()
    turning = exact(x)[..., :4]
    partners = torch.cat([-turning[..., 2:], turning[..., :2]], -1)
    y = turning * wide[:5].cos() + partners * wide[:5].sin()
    (expected,) = torch.autograd.grad(y, wide, exact(dy)[..., :4])
    for ours in (
        fused_apply_rotary_pos_emb(x, angles),
        fused_apply_rotary_pos_emb_cached(x, angles.cos(), angles.sin()),
    ):
        assert_close(torch.autograd.grad(ours, angles, dy)[0], expected)


@each_dtype
@pytest.mark.parametrize("batch_first", [False, True])
def test_angles(device, dtype, batch_first):
    x, angles = random((5, 2, 19, 128), dtype, device), 3000 * random((6, 1, 1, 96), device=device)
    y, dx, dy = check(
        lambda x: fused_apply_rotary_pos_emb(x, angles, batch_first),
        lambda x: turn_by(x, angles),
        x,
    )
    assert (y.transpose(0, 1) if batch_first else y).is_contiguous()
    assert torch.equal(extension.forward(x.detach(), angles, batch_first), y)
    assert torch.equal(extension.backward(dy, angles, batch_first), dx)


@given(data=st.data())
def test_cached_tables_with_any_shape_and_layout(device, data):
    s, b, h = (data.draw(st.integers(1, most)) for most in (5, 3, 11))
    r, kept = data.draw(st.sampled_from([2, 6, 16, 32])), data.draw(st.sampled_from([0, 1, 8]))
    dtype, layout = data.draw(st.sampled_from(DTYPES)), data.draw(st.sampled_from(LAYOUTS))
    angles = random((s, 1, 1, r), data.draw(st.sampled_from([dtype, torch.float32])), device)
    tables, x = (angles.cos(), angles.sin()), random((s, b, h, r + kept), dtype, device, layout)
    y, dx, dy = check(
        lambda x: fused_apply_rotary_pos_emb_cached(x, *tables), lambda x: turn(x, *tables), x
    )
    assert torch.equal(extension.forward_cached(x.detach(), *tables, False), y)
    assert torch.equal(extension.backward_cached(dy, *tables, False), dx)


@each_dtype
def test_packed_sequences_in_a_slice_of_qkv(device, dtype):
    x, angles = random((11, 3, 96), dtype, device)[..., 32:64], random((7, 1, 1, 32), device=device)
    offsets = torch.tensor([0, 3, 3, 10, 11], dtype=torch.int32, device=device)

    def reference(x):
        return torch.cat([turn_by(part[:, None], angles)[:, 0] for part in x.split([3, 7, 1])])

    y, dx, dy = check(lambda x: fused_apply_rotary_pos_emb_thd(x, offsets, angles), reference, x)
    assert torch.equal(extension.forward_thd(x.detach(), offsets, angles), y)
    assert torch.equal(extension.backward_thd(dy, offsets, angles), dx)
    beyond = extension.forward_thd(x.detach(), offsets, angles[:6])
    assert beyond.isnan().flatten(1).any(1).nonzero().tolist() == [[9]]


def test_padding_after_the_packed_sequences_stays_finite(device):
    x, angles = random((16, 3, 32), device=device), random((4, 1, 1, 32), device=device)
    offsets = torch.tensor([0, 4, 7], dtype=torch.int32, device=device)
    for turn_packed in (extension.forward_thd, extension.backward_thd):
        y = turn_packed(x, offsets, angles)
        assert y.isfinite().all()
        assert torch.equal(y[:7], turn_packed(x[:7], offsets, angles))


@each_dtype
def test_images(device, dtype):
    x = random((2, 12, 3, 32), dtype, device)
    tables = [random((1, 5, 1, 16), dtype, device).tanh() for _ in range(4)]

    def reference(x):
        first, second = x.view(2, 3, 4, 3, 32).chunk(2, -1)
        by_row = turn(first, *(table[:, :3, None] for table in tables[:2]))
        by_column = turn(second, *(table[:, None, :4] for table in tables[2:]))
        return torch.cat([by_row, by_column], -1).view(x.shape)

    y, dx, dy = check(lambda x: fused_apply_rotary_pos_emb_2d(x, 3, 4, *tables), reference, x)
    assert torch.equal(extension.forward_2d(x.detach().unflatten(1, (3, 4)), *tables), y)
    assert torch.equal(extension.backward_2d(dy.unflatten(1, (3, 4)), *tables), dx)


def test_empty_input_and_bad_arguments(device):
    x, angles = random((4, 2, 2, 8), device=device), random((4, 1, 1, 8), device=device)
    assert fused_apply_rotary_pos_emb(x[:0], angles).shape == (0, 2, 2, 8)
    for call, message in [
        (lambda: extension.forward(x, angles[:3], False), "longer table"),
        (lambda: extension.forward(x, angles[..., :7], False), "multiple of 2"),
        (lambda: extension.forward(x[..., :4], angles, False), "at most the input's 4"),
        (lambda: extension.forward(x[0], angles, False), r"must be \[s, b, h, d\]"),
        (lambda: extension.forward_cached(x, angles, angles[:3], False), "must have shape"),
        (lambda: extension.forward_thd(x[0], x[0, 0, 0], angles), "integer offsets"),
        (lambda: fused_apply_rotary_pos_emb_2d(x, 3, 3, *[angles] * 4), "Reshape it"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()


class Packed(torch.nn.Module):
    def forward(self, x, offsets, angles):
        return fused_apply_rotary_pos_emb_thd(x, offsets, angles)


def test_compiles_and_exports(device):
    x, angles = random((5, 2, 8), device=device), random((3, 1, 1, 4), device=device)
    rest = torch.tensor([0, 2, 5], device=device), angles

    def reference(x):
        return torch.cat([turn_by(part[:, None], angles)[:, 0] for part in x.split([2, 3])])

    exported = torch.export.export(Packed(), (x, *rest))
    assert "ops.apex" not in exported.graph_module.code
    assert_close(exported.module()(x, *rest), reference(exact(x)))
    compiled = torch.compile(Packed(), backend="aot_eager", fullgraph=True)
    check(lambda x: compiled(x, *rest), reference, x)


@pytest.mark.gpu
@pytest.mark.huge
def test_more_than_two_billion_elements_without_waiting():
    require_gpu_memory(10)
    x = torch.randn(4100, 128, 32, 128, dtype=torch.bfloat16, device="cuda")
    angles = random((4100, 1, 1, 128), device="cuda")
    with no_synchronisation():
        y = fused_apply_rotary_pos_emb(x, angles)
    assert_close(y[-1:], turn_by(exact(x[-1:]), angles[-1:]))
