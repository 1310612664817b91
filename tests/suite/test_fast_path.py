"""The fast path: it is taken, changes no result, and hides from no one."""

import copy
import gc
import os
import subprocess
import sys
import threading
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import amp_C
from apex import _fast, optimizers
from apex._compat import torch_is_before
from apex.contrib.clip_grad import clip_grad_norm_
from apex.mlp import MLP
from apex.normalization.fused_layer_norm import fused_layer_norm

from .support import DTYPES, KEEPS_FRAMES, LAYOUTS, arranged, new_flag, random

when_on = pytest.mark.skipif(bool(_fast.off), reason=f"not run: no fast path, since {_fast.off}")


class Functions(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.add(str(function))
        return function(*args, **(kwargs or {}))


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.add(str(function))
        return function(*args, **(kwargs or {}))


class Subclass(torch.Tensor):
    pass


class Dispatching(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *_):
        return NotImplemented


def test_it_is_on_wherever_it_can_be():
    cannot = torch_is_before(2, 5) or "t" in sys.abiflags
    expected_off = cannot or os.environ.get("APEX_FAST_PATH") == "0"
    assert bool(_fast.off) == expected_off, _fast.off


def test_the_variable_switches_it_off():
    command = [sys.executable, "-c", "from apex import _fast; print(_fast.off)"]
    said = subprocess.check_output(command, env={**os.environ, "APEX_FAST_PATH": "0"}, text=True)
    assert said == "APEX_FAST_PATH is 0\n"


@when_on
def test_a_wrong_reading_is_noticed(monkeypatch):
    assert _fast._agrees_with_python(_fast.read_lists)
    monkeypatch.setitem(_fast.DTYPES, torch.float16, _fast.DTYPES[torch.bfloat16])
    assert not _fast._agrees_with_python(_fast.read_lists)


@when_on
def test_plain_calls_are_taken_and_others_declined(device):
    x, other = torch.ones(2, 4, device=device), torch.nn.Parameter(torch.ones(4, device=device))
    assert _fast.is_direct((x, [other, x], 1.0, None))
    assert not _fast.is_direct(([x, x.as_subclass(Subclass)],))
    assert not _fast.is_direct((iter([x]),))
    with Functions():
        assert not _fast.is_direct((x,))

    x.grad = x + 1
    (owner,), has_double = _fast.gradients([other, x])
    assert owner is x and not has_double and _fast.GradientsOf([x])[0] is x.grad
    second = x.clone()
    for odd in (x.to_sparse(), torch.Tensor._make_subclass(Dispatching, x)):
        second.grad = odd
        assert _fast.gradients([x, second]) is None

    def forward(x):
        return _fast.norm_forward(x, (4,), other, None, 1e-5, False, None, 0)

    assert forward(x)[0].count_nonzero() == 0
    for odd in (x.as_subclass(Subclass), x.double(), x.to("meta"), x._neg_view(), x.t(), None):
        assert forward(odd) is None


@when_on
@given(
    slots=st.lists(
        st.tuples(
            st.lists(st.integers(0, 3), max_size=3),
            *[st.tuples(st.sampled_from(DTYPES), st.sampled_from(LAYOUTS), st.booleans())] * 2,
        ),
        max_size=4,
    )
)
def test_both_paths_read_lists_alike(device, slots):
    def scaled():
        torch.manual_seed(0)
        lists = [], []
        for shape, *kinds in slots:
            for tensors, (dtype, layout, negated) in zip(lists, kinds):
                tensor = random(shape, dtype, device, layout)
                tensors.append(tensor._neg_view() if negated else tensor)
        amp_C.multi_tensor_scale(1, new_flag(device), lists, 0.5)
        return lists

    fast = scaled()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_fast, "read_lists", lambda *_: None)
        torch.testing.assert_close(fast, scaled(), rtol=0, atol=0)


@pytest.mark.parametrize("mode", [Functions, Operators])
def test_a_mode_sees_the_operators(device, mode):
    x = random(4, device=device)
    x.grad = x.clone()
    optimizer = optimizers.FusedSGD([x], lr=0.1)
    optimizer.step()
    with mode() as watcher:
        clip_grad_norm_([x], 1)
        optimizer.step()
        fused_layer_norm(x, 4)
    assert {"apex.l2norm.default", "apex.sgd.default"} <= watcher.seen
    assert watcher.seen & {"apex.norm.default", "apex.norm_forward.default"}


@pytest.mark.parametrize("memory_efficient", [False, True])
def test_a_mode_may_begin_between_a_norms_passes(device, memory_efficient):
    x, dy = random((3, 4), device=device).requires_grad_(), random((3, 4), device=device)
    y = fused_layer_norm(x, 4, 1e-5, memory_efficient)
    unwatched = torch.autograd.grad(y, x, dy, retain_graph=True)
    with Operators() as watcher:
        torch.testing.assert_close(torch.autograd.grad(y, x, dy), unwatched, rtol=0, atol=0)
    assert "apex.norm_backward.default" in watcher.seen


def test_the_profiler_sees_the_operators(device):
    x = random(4, device=device)
    with torch.autograd.profiler.profile() as profile:
        amp_C.multi_tensor_scale(1, new_flag(device), [[x], [x]], 2)
        fused_layer_norm(x, 4)
    assert {"apex::scale", "apex::norm_forward"} <= {e.name for e in profile.function_events}


def test_errors_keep_their_type(device):
    x = random((2, 4), device=device).requires_grad_()

    def refuse(_):
        raise KeyError("from a hook")

    with torch.autograd.graph.saved_tensors_hooks(refuse, refuse):
        for layer in (lambda x: fused_layer_norm(x, 4), MLP([4, 4]).to(device)):
            with pytest.raises(KeyError, match="from a hook"):
                layer(x)
    with pytest.raises(RuntimeError, match="normalized_shape"):
        fused_layer_norm(x, 5)


@pytest.mark.skipif(KEEPS_FRAMES, reason="not run: compute-sanitizer holds on to frames")
def test_a_step_holds_on_to_nothing(device):
    x = random(4, device=device)
    optimizer = optimizers.FusedAdam([x])

    def step():
        x.grad = random(4, device=device)
        clip_grad_norm_([x], 1)
        optimizer.step()
        return sys.getrefcount(x), sys.getrefcount(optimizer.state[x])

    assert step() == step() == step()
    state = optimizer.state.pop(x)
    held = [weakref.ref(t) for t in (x.grad, state.pop("exp_avg"), state.pop("exp_avg_sq"))]
    x.grad = None
    gc.collect()
    assert [ref() for ref in held] == [None] * 3


def test_another_thread_may_empty_a_list_during_a_call():
    tensors, done = [], threading.Event()

    def churn():
        while not done.wait(1e-4):
            tensors[:] = [torch.ones(2**18) for _ in range(4)]

    tensors[:] = [torch.ones(2**18) for _ in range(4)]
    thread = threading.Thread(target=churn)
    thread.start()
    try:
        norms = {
            amp_C.multi_tensor_l2norm(1, new_flag("cpu"), [tensors])[0].item() for _ in range(30)
        }
    finally:
        done.set()
        thread.join()
    assert norms == {1024}


def change(optimizer, what, group, index, values):
    params = optimizer.param_groups[group]["params"]
    param, state = params[index], optimizer.state
    if what == "gradient":
        param.grad = values.clone()
    elif what == "no gradient":
        param.grad = None
    elif what == "data":
        param.data = values.clone()
    elif what == "parameter":
        params[index] = values.clone()
        params[index].grad = values.clone()
        if param in state:
            state[params[index]] = state.pop(param)
    elif what == "state tensor" and param in state:
        state[param].update({key: values.abs() for key in optimizer._state_keys})
    elif what == "subclass" and param in state:
        state[param].update({k: values.abs().as_subclass(Subclass) for k in optimizer._state_keys})
    elif what == "strided gradient":
        param.grad = arranged(values, "gaps")
    elif what == "state":
        state.pop(param, None)


CHANGES = ["gradient", "no gradient", "data", "parameter", "state tensor", "state"]
CHANGES += ["subclass", "strided gradient"]


@given(
    name=st.sampled_from(["FusedAdam", "FusedSGD", "FusedLAMB", "FusedAdagrad"]),
    changes=st.lists(
        st.tuples(st.sampled_from(CHANGES), st.integers(0, 1), st.integers(0, 2)), max_size=8
    ),
)
def test_whatever_is_replaced_between_steps_is_seen(device, name, changes):
    groups = [{"params": list(map(torch.clone, random((3, 5), device=device)))} for _ in range(2)]
    for group in groups:
        for param in group["params"]:
            param.grad = random(5, device=device)
    options = {"momentum": 0.9} if name == "FusedSGD" else {}
    direct, plain = (
        getattr(optimizers, name)(copy.deepcopy(groups), lr=0.1, **options) for _ in range(2)
    )
    for what in [("nothing", 0, 0), *changes]:
        values = random(5, device=device)
        change(direct, *what, values)
        change(plain, *what, values)
        direct.step()
        with Functions():
            plain.step()
        for ours, theirs in zip(direct.param_groups, plain.param_groups):
            assert all(map(torch.equal, ours["params"], theirs["params"]))
