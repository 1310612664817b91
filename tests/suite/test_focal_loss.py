import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from apex.contrib.focal_loss.focal_loss import FocalLoss, focal_loss

from .support import (
    DTYPES,
    LAYOUTS,
    arithmetic_of,
    assert_close,
    each_dtype,
    exact,
    no_synchronisation,
    random,
)


def operands(device, grad=False):
    logits = random((2, 3, 8), device=device).requires_grad_(grad)
    targets = torch.randint(-2, 7, (2, 3), device=device)
    return logits, targets, torch.tensor(3.0, device=device), 7, 0.25, 1.5, 0.1


OPERATOR_ARGUMENTS = {
    "focal_loss": lambda device: operands(device, grad=True),
    "focal_loss_backward": lambda device: (torch.ones((), device=device), *operands(device)),
}


def formula(logits, targets, divisor, classes, alpha, gamma, smoothing):
    logits, targets = logits[targets != -2][:, :classes], targets[targets != -2]
    hot = (targets[:, None] == torch.arange(classes)).double()
    soft = hot * (1 - smoothing) + smoothing / 2
    yes, no = functional.logsigmoid(logits), functional.logsigmoid(-logits)
    focus = hot * alpha * (gamma * no).exp() + (1 - hot) * (1 - alpha) * (gamma * yes).exp()
    return -(focus * (soft * yes + (1 - soft) * no)).sum() / float(divisor)


def check(function, logits, targets, *rest):
    wide = exact(logits).requires_grad_()
    loss = function(logits.requires_grad_(), targets, *rest)
    expected = formula(wide, targets.cpu(), *rest)
    arithmetic = arithmetic_of(logits.dtype)
    assert loss.dtype == arithmetic and loss.shape == ()
    assert_close(loss, expected.detach(), arithmetic, 4 * expected.item())
    (grad,) = torch.autograd.grad(loss * 3, logits)
    assert_close(grad, torch.autograd.grad(expected * 3, wide)[0], arithmetic, 3)


@each_dtype
@pytest.mark.parametrize("function", [focal_loss, FocalLoss.apply], ids=["function", "class"])
def test_matches_the_formula(device, dtype, function):
    logits = 3 * random((2, 5, 9, 96), dtype, device)
    targets = torch.randint(-2, 90, (2, 5, 9), device=device)
    check(function, logits, targets, torch.tensor([4.0], device=device), 90, 0.25, 1.5, 0.1)


@settings(max_examples=20)
@given(data=st.data())
def test_any_sizes_settings_and_strides(device, data):
    rows, cols = data.draw(st.integers(0, 70)), data.draw(st.integers(1, 40))
    dtype, layout = data.draw(st.sampled_from(DTYPES)), data.draw(st.sampled_from(LAYOUTS))
    targets = torch.randint(-4, cols + 2, (rows, 2), dtype=torch.int32, device=device)[:, 0]
    options = [data.draw(st.sampled_from(x)) for x in ([0, 0.25, 1], [0, 0.5, 2], [0, 0.2])]
    logits = random((rows, cols), dtype, device, layout)
    check(focal_loss, logits, targets, 2, data.draw(st.integers(0, cols)), *options)


def test_extreme_logits_are_stable_and_unused_ones_may_be_nan(device):
    nan = float("nan")
    logits = torch.tensor([[200, -200, nan], [-200, 200, nan], [nan] * 3], device=device)
    check(focal_loss, logits, torch.tensor([0, 0, -2], device=device), 1, 2, 0.25, 0.5, 0.0)


@pytest.mark.parametrize("gamma", [0.0, 2.0])
def test_small_gradients_keep_their_relative_precision(device, gamma):
    logits = torch.linspace(-12, 12, 4000, device=device).view(-1, 8).requires_grad_()
    wide, targets = exact(logits).requires_grad_(), torch.randint(-1, 8, (500,))
    focal_loss(logits, targets.to(device), 1, 8, 0.25, gamma).backward()
    formula(wide, targets, 1, 8, 0.25, gamma, 0).backward()
    torch.testing.assert_close(exact(logits.grad), wide.grad, rtol=2e-6, atol=0)


def test_a_scaled_fp16_gradient_does_not_underflow(device):
    logits = torch.full((1, 8), -8.0, dtype=torch.float16, device=device, requires_grad=True)
    loss = FocalLoss.apply(logits, torch.tensor([-1], device=device), 1, 8, 0.25, 2.0)
    (loss * 2**24).backward()
    assert logits.grad.tolist() == [pytest.approx([1.423e-3] * 8, rel=5e-3)]


def test_compiles_and_exports(device):
    class Loss(torch.nn.Module):
        def forward(self, *tensors):
            return focal_loss(*tensors, *arguments[3:])

    arguments = operands(device)
    exported = torch.export.export(Loss(), arguments[:3]).module()
    check(lambda *given: exported(*given[:3]), *arguments)
    compiled = torch.compile(lambda *a: FocalLoss.apply(*a), backend="aot_eager", fullgraph=True)
    check(compiled, *arguments)


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (0, torch.ones(2, 3, 8, dtype=torch.int32), "cls_output is torch.int32"),
        (1, torch.ones(2, 3), "Use int64"),
        (1, torch.ones(6, dtype=torch.int64), r"must have shape \[2, 3\]"),
        (2, torch.ones(2), "Sum it first"),
        (3, 9, "num_real_classes is 9"),
        (4, -1.0, "from 0 to 1"),
    ],
)
def test_bad_arguments_are_named(place, value, message):
    arguments = list(operands("cpu"))
    arguments[place] = value
    with pytest.raises(RuntimeError, match=message):
        focal_loss(*arguments)


@pytest.mark.gpu
def test_threads_that_take_several_runs():
    logits = random((33000, 263), torch.float16, "cuda")
    check(focal_loss, logits, torch.randint(-2, 263, (33000,), device="cuda"), 2, 263, 0.25, 2, 0)


@pytest.mark.gpu
@pytest.mark.graph
def test_a_graph_replays_both_passes_to_the_bit():
    logits, *rest = operands("cuda", grad=True)

    def step():
        loss = focal_loss(logits, *rest)
        return loss.detach(), *torch.autograd.grad(loss, logits)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    logits.detach().normal_()
    graph.replay()
    with no_synchronisation():
        expected = step()
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
