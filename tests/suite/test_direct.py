"""The calls that go round torch.ops: they are taken, change no result, and hide from no one."""

import copy
import gc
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
from apex import _direct, optimizers
from apex.contrib.clip_grad import clip_grad_norm_
from apex.mlp import MLP
from apex.normalization.fused_layer_norm import fused_layer_norm

from .support import KEEPS_FRAMES, new_flag, random

DECLINED = object()


def without_fallback(name):
    return _direct.eager(name, lambda *_: DECLINED)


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


@pytest.mark.skipif("t" in sys.abiflags, reason="not run: this Python has no GIL")
def test_plain_calls_are_taken_and_others_declined(device):
    l2norm, flag, x = without_fallback("l2norm"), new_flag(device), torch.ones(4, device=device)
    for tensors in ([x], (torch.nn.Parameter(x),)):
        assert [norm.tolist() for norm in l2norm(flag, tensors, True)] == [[2], [2]]
    for odd in (x.as_subclass(Subclass), x.to_sparse(), x.to("meta"), x._neg_view(), None, 1.0):
        assert l2norm(flag, [x, odd], True) is DECLINED
    for arguments in ((flag, [x]), (flag, x, True), (flag, [x], 1), (None, [x], True)):
        assert l2norm(*arguments) is DECLINED

    step_lists, x.grad, state = without_fallback("step_lists"), x + 1, {"m": x + 2}
    ((grads, params, moments, states),) = step_lists([[x, x + 3]], {x: state}, ("m",))
    assert [id(item) for item in grads + params + moments + states] == [
        id(item) for item in (x.grad, x, state["m"], state)
    ]
    assert step_lists([[x]], {x: state}, ("m", "v")) is DECLINED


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
    held = [weakref.ref(t) for t in (x.grad, *optimizer.state.pop(x).values())]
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
    elif what == "state":
        state.pop(param, None)


CHANGES = ["gradient", "no gradient", "data", "parameter", "state tensor", "state"]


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
        pairs = zip(direct._parameters_in_order(), plain._parameters_in_order())
        assert all(torch.equal(*pair) for pair in pairs)
