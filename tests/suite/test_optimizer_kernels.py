"""amp_C's steps of SGD, LARS, Adagrad, NovoGrad and LAMB."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import amp_C

from . import reference
from .support import DTYPES, LAYOUTS, as_lists, assert_close, each_dtype, exact, new_flag, random

# Around a round and a chunk.
SIZES = [0, 1, 2047, 2048, 8193, 17000, 0]
F32 = torch.float32


def new_slot(shape, device, dtypes, layouts=None):
    """Return a gradient, a parameter, and state that is positive."""
    pairs = zip(dtypes, layouts or ["contiguous"] * len(dtypes))
    g, p, *state = (random(shape, dtype, device, layout) for dtype, layout in pairs)
    return g, p, *(tensor.abs_().add_(0.1) for tensor in state)


def norms_of(tensors, device):
    return torch.stack([exact(tensor).norm() for tensor in tensors]).to(device, F32)


def compare(slots, expected):
    for slot, values in zip(slots, expected):
        for actual, value in zip(slot, values):
            scale = max(1.0, value.abs().max().item()) if value.numel() else 1.0
            assert_close(actual, value, scale=scale)


def check_sgd(slots, flag, a, b, c):
    options = 0.1, 0.9 * a, 0.2, 0.5, b, c and not b, c, 0.25
    steps = [reference.sgd(*slot[:3], *options) for slot in slots]
    expected = [(exact(slot[0]), p, buffer, p) for slot, (p, buffer) in zip(slots, steps)]
    amp_C.multi_tensor_sgd(1, flag, as_lists(slots), *options)
    for index, (g, p, buffer, _) in enumerate(expected):
        # The step is that of the buffer as it was stored.
        p = p - a * 0.5 * (0.9 if b else 1) * (exact(slots[index][2]) - buffer)
        expected[index] = g, p, buffer, p
    compare(slots, expected)


def check_lars(slots, flag, a, b, c):
    options = 0.5, 0.7, 0.01, 0.1 * a, 0.9
    steps = [
        reference.lars(exact(g) / 4, p, buffer, *options, b, c, 0.3 * (a == b), a != c)
        for g, p, buffer, *_ in slots
    ]
    expected = [(exact(slot[0]), p, buffer, p) for slot, (p, buffer) in zip(slots, steps)]
    norms = [norms_of(tensors, flag.device) for tensors in as_lists(slots)[:2]]
    options += 0.3, b, a != b, a != c, 0.25, c
    amp_C.multi_tensor_lars(1, flag, as_lists(slots), *norms, *options)
    compare(slots, expected)


def check_adagrad(slots, flag, a, b, c):
    options = 0.5, 0.01 * b, int(c), 0.1 * a
    expected = [(exact(slot[0]), *reference.adagrad(*slot, *options)) for slot in slots]
    amp_C.multi_tensor_adagrad(1, flag, as_lists(slots), *options)
    compare(slots, expected)


def check_novograd(slots, flag, a, b, c):
    options = 0.5, 0.9, 0.8, 0.01, 3, int(a), 0.1, int(a != b), int(b), 2 * c
    norms = random(len(slots), F32, flag.device, "gaps").abs_().add_(1)
    steps = [reference.novograd(*slot, norm, *options) for slot, norm in zip(slots, norms)]
    expected = [(exact(slot[0]), *step) for slot, step in zip(slots, steps)]
    amp_C.multi_tensor_novograd(1, flag, as_lists(slots), norms, *options)
    compare([(*slot, norm) for slot, norm in zip(slots, norms)], expected)


def compare_lamb(slots, before, updates, adapts):
    """The step is that of the update as it was rounded into g."""
    expected = []
    for slot, p, (u, m, v) in zip(slots, before, updates):
        ratio = p.norm() / u.norm() if adapts and p.norm() > 0 and u.norm() > 0 else 1
        p = reference.lamb_step(p, slot[0], 0.5 * ratio, adapts=False)
        expected.append((u, p, m, v, p))
    compare(slots, expected)


def check_lamb(slots, flag, a, b, c):
    options = 0.9, 0.8, 0.01, 3, int(b), 0.1 * a, int(a != c), int(c)
    limit, before = (0, 2, 2, 9)[2 * a + c], [exact(slot[1]) for slot in slots]
    updates = [reference.lamb_update(*slot, *options, 4, limit) for slot in slots]
    norm = flag.new_full([1], 4, dtype=F32)
    amp_C.multi_tensor_lamb(1, flag, as_lists(slots), 0.5, *options, norm, limit, b or None)
    compare_lamb(slots, before, updates, a or b)


def check_lamb_mp(slots, flag, a, b, c):
    options, before = (int(b), 0.1 * a, 1, int(c)), [exact(slot[1]) for slot in slots]
    updates = [
        reference.lamb_update(exact(g) / 8, p, m, v, 0.9, 0.8, 0.01, 3, *options, 4, 2)
        for g, p, m, v, *_ in slots
    ]
    lr, norm, limit, inv_scale = flag.new_tensor([0.5, 32, 16, 1 / 8], dtype=F32)
    moments = 0.9, 0.8, 0.01, flag.new_tensor([3]), *options
    amp_C.multi_tensor_lamb_mp(
        1, flag, as_lists(slots), lr, *moments, norm, limit, b, lr, inv_scale
    )
    compare_lamb(slots, before, updates, a or b)


def check_lamb_stages(slots, flag, a, b, c):
    decays, before = torch.rand(len(slots), device=flag.device), as_lists(slots)[:2]
    expected = [
        (exact(g), exact(p), m, v, u)
        for (g, p, m, v, _), decay in zip(slots, decays.tolist())
        for u, m, v in [
            reference.lamb_update(g, p, m, v, 0.9, 0.8, 0.01, 1, 1, decay, 1, 1, 4, 2 * c)
        ]
    ]
    options = decays, 0, 0.9, 0.8, 0.01, torch.tensor([4.0]), 2 * c
    amp_C.multi_tensor_lamb_stage1_cuda(1, flag, as_lists(slots), *options)
    compare(slots, expected)

    lists = [before[1], as_lists(slots)[4]]
    expected = [(reference.lamb_step(p, u, 0.5, a or b), exact(u)) for p, u in zip(*lists)]
    norms = [norms_of(tensors, flag.device) for tensors in lists]
    amp_C.multi_tensor_lamb_stage2_cuda(1, flag, lists, *norms, 0.5, 0.1 * a, b)
    compare(zip(*lists), expected)


# Each check, and its number of lists. Three switches choose its settings.
CHECKS = {
    "sgd": (check_sgd, 3),
    "sgd_copying": (check_sgd, 4),
    "lars": (check_lars, 3),
    "lars_copying": (check_lars, 4),
    "adagrad": (check_adagrad, 3),
    "novograd": (check_novograd, 3),
    "lamb": (check_lamb, 4),
    "lamb_mp": (check_lamb_mp, 4),
    "lamb_mp_copying": (check_lamb_mp, 5),
    "lamb_stages": (check_lamb_stages, 5),
}
each_check = pytest.mark.parametrize(("check", "count"), CHECKS.values(), ids=list(CHECKS))


@each_check
@each_dtype
def test_one_dtype(device, check, count, dtype):
    flag = new_flag(device)
    check([new_slot(size, device, [dtype] * count) for size in SIZES], flag, True, False, True)
    assert flag.item() == 0


@each_check
def test_every_setting(device, check, count):
    for bits in range(8):
        slots = [new_slot(size, device, [F32] * count) for size in (5, 5, 300)]
        slots[0][1].zero_()
        check(slots, new_flag(device), *(bool(bits >> i & 1) for i in range(3)))


@pytest.mark.parametrize("name", ["sgd_copying", "lars_copying", "lamb_mp_copying"])
@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
def test_master_weights_with_a_narrow_copy(device, name, dtype):
    check, count = CHECKS[name]
    dtypes = [dtype, *[F32] * (count - 2), torch.float16 if dtype == F32 else dtype]
    check([new_slot(size, device, dtypes) for size in SIZES], new_flag(device), True, True, False)


@pytest.mark.parametrize("name", ["lars", "novograd", "lamb"])
def test_each_tensor_keeps_its_own_norms_over_many_launches(device, name):
    check, count = CHECKS[name]
    sizes = range(410 if device == "cuda" else 30)
    slots = [new_slot(1 + i % 3, device, [DTYPES[i % 5 % 2]] * count) for i in sizes]
    check(slots, new_flag(device), True, True, False)


@settings(max_examples=60)
@given(
    name=st.sampled_from(list(CHECKS)),
    shape=st.lists(st.integers(0, 9), max_size=3).map(tuple),
    dtypes=st.tuples(*[st.sampled_from(DTYPES)] * 5),
    layouts=st.tuples(*[st.sampled_from(LAYOUTS)] * 5),
    switches=st.tuples(*[st.booleans()] * 3),
)
def test_any_dtypes_and_layouts(device, name, shape, dtypes, layouts, switches):
    check, count = CHECKS[name]
    check([new_slot(shape, device, dtypes[:count], layouts)], new_flag(device), *switches)


def calls(device):
    """Return each function with plain arguments after the lists, for one tensor."""
    one, step = torch.ones(1, device=device), new_flag(device) + 1
    moments = 0.9, 0.9, 1e-3
    return {
        "sgd": (3, [0.1, 0.9, 0, 0.5, False, False, False, 1]),
        "lars": (3, [one, one, 0.5, 1, 0, 0.1, 0.9, 0, False, False, False, 1, False]),
        "adagrad": (3, [0.5, 1e-3, 0, 0.1]),
        "novograd": (3, [one.clone(), 0.5, *moments, 1, 1, 0.1, 1, 1, 2]),
        "lamb": (4, [0.5, *moments, 1, 1, 0.1, 1, 1, one, 1, False]),
        "lamb_mp": (4, [one, *moments, step, 1, 0.1, 1, 1, one, one, False, one, one]),
        "lamb_stage1_cuda": (5, [one, 0, *moments, 1, 1]),
        "lamb_stage2_cuda": (2, [one, one, 0.5, 0.1, False]),
    }


def call(name, flag, lists, arguments):
    getattr(amp_C, f"multi_tensor_{name}")(1, flag, lists, *arguments)


def ones(count, device):
    return [[torch.full([4], 2.0, device=device)] for _ in range(count)]


def is_unchanged(lists):
    return all(tensor.eq(2).all() for tensors in lists for tensor in tensors)


@pytest.mark.parametrize("name", calls("cpu"))
def test_a_set_flag_skips_only_some(device, name):
    count, arguments = calls(device)[name]
    lists, flag = ones(count, device), new_flag(device) + 1
    call(name, flag, lists, arguments)
    assert (is_unchanged(lists), flag.item()) == (name in ("sgd", "lars", "lamb_mp"), 1)


@pytest.mark.parametrize(("name", "last"), [("novograd", 0), ("novograd", 2), ("lamb", False)])
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_a_norm_that_is_not_finite_sets_the_flag(device, name, last, bad):
    count, arguments = calls(device)[name]
    lists, flag = ones(count, device), new_flag(device)
    lists[0][0][1] = bad
    call(name, flag, lists, [*arguments[:-1], last])
    assert flag.item() == 1


def test_lamb_without_eps_is_not_spoilt_by_the_end_of_a_tensor(device):
    lists, flag = ones(4, device), new_flag(device)
    amp_C.multi_tensor_lamb(1, flag, lists, 0.5, 0.9, 0.9, 0.0, 1, 1, 0.1, 1, 1, 1.0, 1.0, False)
    assert (lists[1][0].tolist(), flag.item()) == (pytest.approx([1] * 4), 0)


def test_sgd_does_not_read_its_buffer_at_first(device):
    lists = ones(3, device)
    lists[2][0].fill_(math.nan)
    amp_C.multi_tensor_sgd(1, new_flag(device), lists, 0, 0.9, 0, 0.5, False, True, False, 1)
    assert [tensors[0][0].item() for tensors in lists] == [2, 1, 2]


@pytest.mark.parametrize("name", calls("cpu"))
def test_bad_lists_are_refused_before_anything_is_written(device, name):
    count, arguments = calls(device)[name]
    lists, flag = ones(count, device), new_flag(device)
    short = [torch.full([3], 2.0, device=device)]
    for spoilt, message in [
        (lists[:-1], "lists of tensors"),
        ([*lists[:-1], []], "Pass lists of one length"),
        ([*lists, []], "lists of tensors|Pass lists of one length"),
        ([*lists[:-1], short], "Pass the same sizes"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call(name, flag, spoilt, arguments)
    assert is_unchanged(lists)


@pytest.mark.parametrize(
    ("name", "index", "spoil", "message"),
    [
        ("lars", 1, lambda x: x.repeat(2), "param_norms must be .* each of the 1 tensors"),
        ("adagrad", 2, lambda x: 2, "mode is 2"),
        ("novograd", 0, lambda x: x.double(), "norms must be a torch.float32 tensor"),
        ("novograd", 5, lambda x: 0, "Count steps from 1"),
        ("novograd", 10, lambda x: 1, "norm_type is 1"),
        ("lamb", 9, lambda x: x.repeat(2), "global_grad_norm must be a one-element"),
        ("lamb_mp", 0, lambda x: x.half(), "lr must be a one-element torch.float32"),
        ("lamb_stage1_cuda", 1, lambda x: -1, "Count steps from 0"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(device, name, index, spoil, message):
    count, arguments = calls(device)[name]
    lists, arguments[index] = ones(count, device), spoil(arguments[index])
    with pytest.raises(RuntimeError, match=message):
        call(name, new_flag(device), lists, arguments)
    assert is_unchanged(lists)
    assert name != "novograd" or arguments[0].item() == 1
