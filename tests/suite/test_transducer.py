import copy
import math
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from apex._ops import ops
from apex.contrib.transducer import TransducerJoint, TransducerLoss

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
)

each_packing = pytest.mark.parametrize("packed", [False, True], ids=["padded", "packed"])


class Batch:
    """Sequences of these numbers of frames and labels, and their arguments."""

    def __init__(self, device, packed, frames=(5, 1, 3), labels=(2, 3, 0)):
        self.device, self.packed, self.sizes = device, packed, list(zip(frames, labels))
        self.f_len, self.y_len = torch.tensor([frames, labels], dtype=torch.int32, device=device)
        self.shape = len(frames), max(frames), max(labels) + 1
        self.ends = torch.cumsum(self.f_len * (self.y_len + 1), 0) if packed else None
        self.is_node = torch.zeros(self.shape, dtype=torch.bool)
        for b, (t, u) in enumerate(self.sizes):
            self.is_node[b, :t, : u + 1] = True
        self.rows = int(self.is_node.sum())

    def laid_out(self, padded):
        return padded[self.is_node] if self.packed else padded.where(self.is_node[..., None], 0)

    def of_joint(self, cols=4, dtype=torch.float32, layout="contiguous"):
        f, g = (
            random((self.shape[0], n, cols), dtype, self.device, layout) for n in self.shape[1:]
        )
        return f, g, self.f_len, self.y_len + 1, self.ends, self.rows

    def labels(self, cols):
        return torch.randint(cols, (self.shape[0], self.shape[2] - 1), device=self.device)

    def of_loss(self, cols=4):
        x = self.laid_out(random((*self.shape, cols))).to(self.device)
        return x, self.labels(cols), self.f_len, self.y_len, self.ends, 0


def with_grad(count, arguments):
    return *(t.requires_grad_() for t in arguments[:count]), *arguments[count:]


def joint_backward_operands(device):
    arguments = *Batch(device, False).of_joint(), True
    return ops.transducer_joint(*arguments), *arguments


def loss_backward_operands(device):
    arguments = Batch(device, True).of_loss()
    return *ops.transducer_loss(*arguments), *arguments


OPERATOR_ARGUMENTS = {
    "transducer_joint": lambda device: (*with_grad(2, Batch(device, True).of_joint()), True),
    "transducer_joint_backward": joint_backward_operands,
    "transducer_loss": lambda device: with_grad(1, Batch(device, False).of_loss()),
    "transducer_loss_backward": loss_backward_operands,
}


def check_joint(batch, cols, dtype, relu, layout="contiguous"):
    f, g, *rest = with_grad(2, batch.of_joint(cols, dtype, layout))
    wide = with_grad(2, [exact(f), exact(g)])
    out = TransducerJoint(batch.packed, relu)(f, g, *rest)
    expected = batch.laid_out(wide[0][:, :, None] + wide[1][:, None])
    expected = expected.relu() if relu else expected
    grad = random(out.shape, dtype, batch.device, layout)
    results = out, *torch.autograd.grad(out, [f, g], grad)
    references = expected.detach(), *torch.autograd.grad(expected, wide, exact(grad))
    for result, reference in zip(results, references):
        assert_close(result, reference, arithmetic_of(dtype))


def negative_log_likelihood(logits, labels, blank):
    """Sum over the frame at which each label is emitted, a column of the lattice at a time."""
    scores = logits.log_softmax(-1)
    waits = torch.cat([scores.new_zeros(1, scores.shape[1]), scores[..., blank].cumsum(0)])
    alpha = waits[:-1, 0]
    for u, label in enumerate(labels):
        wait = waits[:-1, u + 1]
        alpha = wait + (alpha + scores[:, u, label] - wait).logcumsumexp(0)
    return -alpha[-1] - scores[-1, -1, blank]


def check_loss(batch, cols, dtype, blank, layout="contiguous"):
    wide, labels = exact(random((*batch.shape, cols), dtype)).requires_grad_(), batch.labels(cols)
    expected = torch.stack(
        [
            negative_log_likelihood(wide[b, :t, : u + 1], labels[b, :u].tolist(), blank)
            for b, (t, u) in enumerate(batch.sizes)
        ]
    )
    x = wide.detach().where(batch.is_node[..., None], math.nan)
    x = arranged((x[batch.is_node] if batch.packed else x).to(batch.device, dtype), layout)
    losses = TransducerLoss(packed_input=batch.packed)(
        x.requires_grad_(), labels, batch.f_len, batch.y_len, blank, batch.ends, batch.shape[1]
    )
    arithmetic = arithmetic_of(dtype)
    assert losses.dtype == arithmetic
    length = sum(batch.shape[1:])
    assert_close(losses, expected.detach(), arithmetic, 4 * length)
    weights = random(losses.shape, arithmetic, batch.device)
    reference = batch.laid_out(torch.autograd.grad(expected, wide, exact(weights))[0])
    scale = weights.abs().max().item() * (8 * length if dtype == torch.float64 else 8)
    assert_close(torch.autograd.grad(losses, x, weights)[0], reference, arithmetic, scale)


@each_dtype
@each_packing
def test_match_their_formulas(device, dtype, packed):
    batch = Batch(device, packed)
    check_joint(batch, 72, dtype, relu=packed)
    check_joint(batch, 13, dtype, relu=not packed)
    check_loss(batch, 29, dtype, blank=28)
    check_loss(batch, 1100, dtype, blank=0)


@settings(max_examples=12)
@given(data=st.data())
def test_any_sizes_and_strides(device, data):
    sizes = st.lists(st.tuples(st.integers(1, 7), st.integers(0, 5)), min_size=1, max_size=4)
    batch = Batch(device, data.draw(st.booleans()), *zip(*data.draw(sizes)))
    cols, dtype = data.draw(st.integers(1, 40)), data.draw(st.sampled_from(DTYPES))
    layout = data.draw(st.sampled_from(LAYOUTS))
    check_joint(batch, cols, dtype, data.draw(st.booleans()), layout)
    check_loss(batch, cols, dtype, data.draw(st.integers(0, cols - 1)), layout)


def test_a_long_lattice_keeps_its_precision(device):
    check_loss(Batch(device, True, [40], [270]), 5, torch.float32, 0)


@each_packing
def test_uniform_logits_count_the_paths_and_no_frames_allow_no_labels(device, packed):
    x, labels, f_len, y_len, ends, _ = Batch(device, packed, [0, 4, 0], [0, 2, 1]).of_loss(3)
    lattices = []
    losses = TransducerLoss(packed_input=packed)(
        x * 0, labels, f_len, y_len, 0, ends, debug_list=lattices
    )
    expected = -math.log(math.comb(5, 2) / 3**6)
    assert losses.tolist() == pytest.approx([0, expected, math.inf])
    alpha, beta = lattices
    assert alpha.shape == beta.shape == (3, 4, 3)
    assert [alpha[1, 3, 2].item(), beta[1, 0, 0].item()] == pytest.approx(
        [math.log(3) - expected, -expected]
    )


@pytest.mark.parametrize("relu", [False, True])
def test_dropout_follows_its_mask_and_only_in_training(device, relu):
    f, g, *rest = with_grad(2, Batch(device, True).of_joint(64))
    joint = TransducerJoint(True, relu, dropout=True, dropout_prob=0.25, probe_mask=True)
    out, plain = joint(f, g, *rest), joint.eval()(f, g, *rest)
    mask = joint.mask_probe[0]
    assert 0.68 < mask.sum() / plain.count_nonzero() < 0.82
    expected = plain * mask / 0.75
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), [f, g]) for y in (out, expected)))


class Head(torch.nn.Module):
    def __init__(self, batch):
        super().__init__()
        self.joint, self.loss = TransducerJoint(True, True), TransducerLoss(packed_input=True)
        self.rows = batch.rows

    def forward(self, f, g, labels, f_len, y_len, ends):
        x = self.joint(f, g, f_len, y_len + 1, ends, self.rows)
        return self.loss(x, labels, f_len, y_len, 0, ends)


def head_and_step(device):
    batch = Batch(device, True)
    f, g = with_grad(2, batch.of_joint()[:2])
    arguments = f, g, batch.labels(4), batch.f_len.clone(), batch.y_len.clone(), batch.ends

    def step(head):
        losses = head(*arguments)
        return losses.detach(), *torch.autograd.grad(losses.sum(), [f, g])

    return Head(batch), arguments, step


def test_modules_copy_compile_and_export(device):
    head, arguments, step = head_and_step(device)
    for same in (
        pickle.loads(pickle.dumps(copy.deepcopy(head))),
        torch.autocast(device, torch.bfloat16)(head.forward),
        torch.compile(head, backend="aot_eager", fullgraph=True),
        torch.export.export(head, arguments).module(),
    ):
        torch.testing.assert_close(step(same), step(head), rtol=0, atol=0)


def test_bad_arguments_are_named():
    x, labels, f_len, y_len, ends, _ = Batch("cpu", True).of_loss()
    loss = TransducerLoss(packed_input=True)
    with pytest.raises(ValueError, match="pass batch_offset"):
        loss(x, labels, f_len, y_len, 0)
    with pytest.raises(RuntimeError, match="blank_idx is 4"):
        loss(x, labels, f_len, y_len, 4, ends)
    with pytest.raises(IndexError, match=r"label\[0, 0\] is -1"):
        loss(x, labels * 0 - 1, f_len, y_len, 0, ends)
    with pytest.raises(RuntimeError, match=r"sequence 2 .* running sum"):
        loss(x[1:], labels, f_len, y_len, 0, ends)
    with pytest.raises(RuntimeError, match=r"\[batch, frames, labels \+ 1, classes\]"):
        TransducerLoss()(x, labels, f_len, y_len, 0)
    f, g, f_len, g_len, ends, _ = Batch("cpu", True).of_joint()
    with pytest.raises(ValueError, match="packed_batch"):
        TransducerJoint(pack_output=True)(f, g, f_len, g_len, ends)
    with pytest.raises(RuntimeError, match="sequence 0 has f_len 6"):
        TransducerJoint()(f, g, f_len + 1, g_len)


@pytest.mark.gpu
@each_packing
@pytest.mark.parametrize("bad", [-1, 9, 2**62])
def test_values_out_of_range_give_nan_on_the_gpu(packed, bad):
    x, labels, f_len, y_len, ends, _ = with_grad(1, Batch("cuda", packed).of_loss())
    good = [labels, f_len.long(), y_len.long(), ends]
    for place in range(3 + packed):
        integers = [t if t is None else t.clone() for t in good]
        integers[place][0] = bad
        losses, _ = ops.transducer_loss(x, *integers, 0)
        assert losses[0].isnan() and losses[2].isfinite()
        assert torch.autograd.grad(losses.sum(), x)[0].isnan().any()
    f, g, f_len, *rest = with_grad(2, Batch("cuda", packed).of_joint())
    out = TransducerJoint(packed)(f, g, f_len.long().fill_(bad), *rest)
    assert out.isnan().all() and not torch.autograd.grad(out.sum(), f)[0].any()


@pytest.mark.gpu
@each_dtype
def test_long_lines_of_wide_rows(dtype):
    batch = Batch("cuda", False, [19, 8], [6, 13])
    check_joint(batch, 1096, dtype, relu=True)
    check_joint(batch, 601, dtype, relu=True)
    check_loss(batch, 2051, dtype, blank=2050)


@pytest.mark.gpu
@pytest.mark.graph
def test_a_graph_replays_both_passes_to_the_bit():
    head, arguments, step = head_and_step("cuda")
    step(head)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(head)
    arguments[0].detach().normal_()
    graph.replay()
    with no_synchronisation():
        expected = step(head)
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
