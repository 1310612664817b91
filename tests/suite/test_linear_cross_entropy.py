import math
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import func
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from apex.functional import linear_cross_entropy
from apex.functional._chunks import default_chunk_size, linear_cross_entropy_pass

from .head_cases import (
    assert_all_near,
    head_loss,
    in_float64,
    operands,
    relative_error,
    with_gradients,
)
from .old_torch import require_torch
from .parallel_ranks import checks_of, pass_on_every_rank
from .support import assert_close, no_synchronisation, random, short

SETTINGS = -100, 0.1, 2.0, 0.01, None, 4
EVERYTHING = {"label_smoothing": 0.1, "softcap": 2.0, "z_loss": 0.01}


def arguments_of_pass(device):
    x, weight, target, bias = (t.detach() for t in operands(device))
    return x, weight, bias, target, random(target.shape, device=device), [True] * 3, *SETTINGS


def arguments_of_loss(device):
    x, weight, target, bias = operands(device)
    return x, weight, bias, target, True, *SETTINGS


OPERATOR_ARGUMENTS = {
    "linear_cross_entropy": arguments_of_loss,
    "linear_cross_entropy_pass": arguments_of_pass,
}


def autocasting(device, dtype, enabled=True):
    if device == "cpu" and dtype == torch.float16:
        require_torch((2, 2), "fp16 autocast on the CPU")
    return torch.autocast(device, dtype, enabled)


def expected_of(tensors, upstream=1.0, **options):
    exact = in_float64(tensors)
    return with_gradients(head_loss(*exact, **options), exact, upstream)


@given(
    rows=st.lists(st.integers(1, 5), max_size=3).map(tuple),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    trained=st.sets(st.sampled_from([0, 1, 3]), min_size=1),
    chunk_size=st.sampled_from([None, 1, 4, 7]),
    options=st.fixed_dictionaries(
        {
            "reduction": st.sampled_from(["mean", "sum", "none"]),
            "ignore_index": st.sampled_from([-100, -1, 11, 500]),
            "label_smoothing": st.sampled_from([0.0, 0.2, 1.0]),
            "softcap": st.sampled_from([None, 0.5, 30.0]),
            "z_loss": st.sampled_from([0.0, 0.3]),
        }
    ),
)
def test_any_settings_and_upstream_gradient(device, rows, dtype, trained, chunk_size, options):
    tensors = operands(device, dtype, rows, ignored=options["ignore_index"])
    for at in (0, 1, 3):
        tensors[at].requires_grad_(at in trained)
    loss = linear_cross_entropy(*tensors, chunk_size=chunk_size, **options)
    upstream = random(loss.shape)
    assert loss.dtype == dtype
    tolerance = 2e-5 if dtype == torch.float32 else 1e-12
    expected = expected_of(tensors, upstream, **options)
    assert_all_near(with_gradients(loss, tensors, upstream), expected, tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, EVERYTHING], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=short)
@pytest.mark.parametrize("classes", [1, 7, 1003, 50257, 128256, 262147])
def test_vocabularies(classes, dtype, options):
    """With x as the identity, the weight is the logits and its gradient is theirs."""
    logits, target = random((classes, 8), dtype, "cuda").mul_(3), torch.randint(classes, (8,))
    target[:3] = torch.tensor([0, -100, classes - 1])
    tensors = torch.eye(8).to(logits), logits.requires_grad_(), target.cuda()
    loss = linear_cross_entropy(*tensors, reduction="none", chunk_size=5, **options)
    expected = expected_of(tensors, 64.0, reduction="none", **options)
    for ours, exact in zip(with_gradients(loss, tensors, 64.0), expected):
        assert_close(ours, exact.detach(), scale=200 if ours is loss else 64)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "classes"), [(9000, 67), (700, 30011), (450, 120001)])
def test_a_block_that_takes_many_rows(rows, classes):
    x, weight, target, _ = operands("cuda", rows=(rows,), classes=classes)
    target[torch.rand(rows) < 0.3] = -100
    loss = linear_cross_entropy(x, weight, target, reduction="none", chunk_size=rows)
    logits = x.double() @ weight.double().T
    expected = functional.cross_entropy(logits, target, reduction="none")
    assert_all_near(*(with_gradients(each, [x]) for each in (loss, expected)), 1e-4)


def test_defaults_are_those_of_torch(device):
    x, weight, target, _ = operands(device, rows=(300,))
    expected = functional.cross_entropy(x @ weight.T, target)
    with torch.no_grad():
        assert_all_near([linear_cross_entropy(x, weight, target.int())], [expected])


def test_a_z_loss_on_very_negative_logits(device):
    x, weight, target, bias = operands(device)
    tensors = x, weight, target, (bias.detach() - 9).requires_grad_()
    loss = linear_cross_entropy(*tensors, z_loss=0.5)
    assert_all_near(with_gradients(loss, tensors), expected_of(tensors, z_loss=0.5))


@pytest.mark.parametrize("options", [{}, {"reduction": "none"}, EVERYTHING], ids=str)
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=short)
def test_as_accurate_as_the_unfused_loss(device, dtype, autocast, options):
    x, weight, target, bias = tensors = operands(
        device, torch.float32 if autocast else dtype, (96,), 16, 200
    )
    scale = 3.0 if "reduction" in options else 3000.0
    with autocasting(device, dtype, autocast):
        loss = linear_cross_entropy(*tensors, chunk_size=4, **options)
        logits = functional.linear(x, weight, bias).double().cpu()
    unfused = head_loss(logits, torch.eye(200).double(), target.cpu(), **options)
    found = with_gradients(loss, tensors, scale)
    assert [t.dtype for t in found] == [torch.float32, *[x.dtype] * 3]
    theirs = with_gradients(unfused, tensors, scale)
    for ours, other, exact in zip(found, theirs, expected_of(tensors, scale, **options)):
        bound = 1.5 * relative_error(other, exact) + torch.finfo(dtype).eps / 16
        assert relative_error(ours, exact) <= bound


@pytest.mark.parametrize("size", [1, 300])
def test_fp16_keeps_small_probabilities_and_survives_large_weights(device, size):
    x, weight, target, bias = operands(device, rows=(8,))
    x, weight = (t.detach().requires_grad_() for t in (x / size, weight * size))
    bias = bias.detach().index_fill(0, torch.tensor([10], device=device), -17).requires_grad_()
    tensors = x, weight, target.clamp(0, 9), bias
    with autocasting(device, torch.float16):
        loss = linear_cross_entropy(*tensors)
    found, expected = with_gradients(loss, tensors, 2.0**16), expected_of(tensors, 2.0**16)
    assert relative_error(found[1], expected[1]) < 0.01
    # Large weights leave less room at the other end of fp16's range.
    assert size > 1 or relative_error(found[2][10], expected[2][10]) < 0.05


def test_grad_scaler(device):
    x, weight, target, _ = operands(device)
    scaler, optimizer = torch.amp.GradScaler(device), torch.optim.SGD([weight], 1.0)
    before, expected = weight.detach().clone(), expected_of((x, weight, target))[2]
    with autocasting(device, torch.float16):
        loss = linear_cross_entropy(x, weight, target)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    assert relative_error(before - weight, expected) < 0.003


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_tied_weight_a_second_backward_and_a_second_derivative(device, reduction):
    _, weight, target, _ = operands(device)

    def derivatives(function, weight, target):
        loss = function(weight[target.clamp_min(0).flip(1)], weight, target, reduction=reduction)
        loss = loss.square().sum()
        first = [torch.autograd.grad(loss, weight, retain_graph=True)[0] for _ in range(2)]
        (slope,) = torch.autograd.grad(loss, weight, create_graph=True)
        return *first, slope, torch.autograd.grad(slope.sin().sum(), weight)[0]

    found = derivatives(linear_cross_entropy, weight.double(), target)
    assert_all_near(found, derivatives(head_loss, *in_float64([weight, target])), 1e-9)


@pytest.mark.parametrize("rows", [(0,), (4,)])
def test_the_mean_of_no_rows_is_nan_with_gradients_of_zero(device, rows):
    x, weight, target, bias = operands(device, rows=rows)
    loss = linear_cross_entropy(x, weight, target.fill_(3), bias, ignore_index=3, **EVERYTHING)
    _, *gradients = with_gradients(loss, (x, weight, bias))
    assert loss.isnan() and not any(each.any() for each in gradients)


@pytest.mark.parametrize("label", [-1, 11, 2**40])
def test_a_target_out_of_range(device, label):
    x, weight, target, _ = operands(device)
    target[0, 0] = label
    if device == "cpu":
        with pytest.raises(IndexError, match=f"holds {label}. Use a class from 0 to 10"):
            linear_cross_entropy(x, weight, target)
    else:
        found = with_gradients(linear_cross_entropy(x, weight, target), (x, weight))
        assert all(each.isnan().any() for each in found)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reduction": "avg"}, "'mean', 'sum' or 'none'"),
        ({"label_smoothing": 1.5}, "from 0 to 1"),
        ({"softcap": 0.0}, "above 0"),
        ({"z_loss": math.nan}, "0 or more"),
        ({"chunk_size": 0}, "1 or more"),
        ({"ignore_index": None}, "an int"),
        ({"weight": None}, "weight is None"),
        ({"weight": torch.ones(6, 11)}, r"\[classes, width\]"),
        ({"weight": torch.ones(11, 6).double()}, "Cast them to one dtype"),
        ({"weight": torch.ones(11, 6, device="meta")}, "Move both to one device"),
        ({"bias": torch.ones(6)}, r"must have shape \[11\]"),
        ({"target": torch.ones(3, 5)}, "Use int64"),
        ({"target": torch.ones(15).long()}, r"must have shape \[3, 5\]"),
    ],
)
def test_bad_arguments(change, message):
    arguments = dict(zip(("x", "weight", "target", "bias"), operands("cpu")))
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        linear_cross_entropy(**{**arguments, **change})


class Watch(TorchDispatchMode):
    """Counts the calls and the largest result, inside the operator too."""

    def __init__(self):
        super().__init__()
        self.calls, self.largest = Counter(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.apex.linear_cross_entropy_pass.default:
            with self:
                return linear_cross_entropy_pass(*args)
        result = op(*args, **(kwargs or {}))
        self.calls[op.__name__.partition(".")[0]] += 1
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize(
    ("reduction", "frozen", "products"), [("mean", False, 3), ("sum", True, 2), ("none", False, 4)]
)
def test_the_products_and_the_largest_allocation(device, reduction, frozen, products):
    x, weight, target, _ = operands(device, rows=(512,), classes=100)
    weight.requires_grad_(not frozen)
    with Watch() as watch:
        linear_cross_entropy(x, weight, target, reduction=reduction, **EVERYTHING).sum().backward()
    assert sum(watch.calls[name] for name in ("linear", "mm", "addmm_")) == 4 * products
    assert watch.largest == 512 * 100 * 4 // 4


@given(rows=st.integers(129, 2**22), classes=st.integers(1, 2**20))
def test_a_default_chunk_is_never_the_whole(rows, classes):
    size = default_chunk_size(rows, 4 * classes, False)
    assert 0 < size < rows and 4 * classes * size <= 2**29


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=short)
@pytest.mark.parametrize("options", [{}, {"reduction": "none"}, EVERYTHING], ids=str)
def test_the_host_does_not_wait(dtype, options):
    tensors = operands("cuda", dtype)
    with no_synchronisation():
        linear_cross_entropy(*tensors, chunk_size=4, **options).sum().backward()
    assert relative_error(tensors[1].grad, expected_of(tensors, **options)[2]) < 0.03


@pytest.mark.filterwarnings("ignore:`torch.jit.script", "ignore:.*performance drop")
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_torch_func(device, reduction):
    def results(function, x, weight, target, bias):
        def loss(x, weight, target):
            return function(x, weight, target, bias, reduction=reduction, **EVERYTHING).sin().sum()

        def of_weight(weight):
            return loss(x, weight, target)

        batch = torch.tensor([1.0, -2.0]).to(x)
        return [
            func.vmap(loss, (0, None, 0))(x, weight, target),
            func.grad(of_weight)(weight),
            func.vmap(func.grad(loss, 1), (0, None, 0))(x, weight, target),
            func.jvp(of_weight, (weight,), (weight.cos(),))[1],
            torch.autograd.grad(of_weight(weight), weight, batch, is_grads_batched=True)[0],
        ]

    tensors = operands(device)
    found = results(linear_cross_entropy, *tensors)
    assert_all_near(found, results(head_loss, *in_float64(tensors)), 1e-4)


def test_a_jagged_batch(device):
    require_torch((2, 5), "jagged tensors")
    x, weight, target, bias = tensors = operands(device, rows=(6,))
    offsets = torch.tensor([0, 4, 4, 6], device=device)
    x, target = (torch.nested.nested_tensor_from_jagged(t, offsets) for t in (x, target))
    loss = linear_cross_entropy(x, weight, target, bias)
    assert_all_near(with_gradients(loss, tensors), expected_of(tensors))


def test_one_compiled_graph_serves_every_batch(device):
    def loss(*tensors):
        return linear_cross_entropy(*tensors, chunk_size=4, **EVERYTHING)

    torch.compiler.reset()
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (7, 13):
            tensors = operands(device, rows=(rows,))
            torch._dynamo.mark_dynamic(tensors[0], 0)
            torch._dynamo.mark_dynamic(tensors[2], 0)
            found = with_gradients(compiled(*tensors), tensors, 0.3)
            assert_all_near(found, expected_of(tensors, 0.3, **EVERYTHING))


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_dtensors(device, tmp_path):
    require_torch((2, 5), "torch.distributed.tensor")
    from . import head_checks_sharded

    pass_on_every_rank(checks_of(head_checks_sharded), "gloo", device, 2, tmp_path)
