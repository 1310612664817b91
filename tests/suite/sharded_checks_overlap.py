"""When the sharded optimizers communicate, told by the order of events."""

import contextlib
import copy
import pickle
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from apex.contrib.optimizers.distributed_fused_adam import _disable_pre_forward_hook

from .old_torch import require_torch
from .sharded_support import adam, assert_equal, lamb, pair

COLLECTIVES = {
    "scatter": ("reduce_scatter_single", "reduce_scatter_tensor"),
    "gather": ("all_gather_single", "all_gather_into_tensor"),
}


@contextlib.contextmanager
def recorded(events):
    """Note the start of each asynchronous collective, and the wait for it."""

    require_torch((2, 3), "gloo's reduce-scatter")

    def spy(kind, function):
        def start(*args, **kwargs):
            events.append(kind)
            work = function(*args, **kwargs)
            return SimpleNamespace(wait=lambda: (events.append(f"await {kind}"), work.wait()))

        return start

    with contextlib.ExitStack() as stack:
        for kind, names in COLLECTIVES.items():
            name = next(name for name in names if hasattr(dist, name))
            stack.enter_context(mock.patch.object(dist, name, spy(kind, getattr(dist, name))))
        yield


def traced_model(device, events):
    """Return three layers that note the end of their forward and the start of their backward."""

    def note(layer, inputs, output):
        events.append("forward")
        output.register_hook(lambda _: events.append("backward"))

    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(3))).to(device)
    for layer in model:
        layer.register_forward_hook(note)
    return model


def check_transfers_overlap_backward_and_forward(device, rank, size):
    one_layer = 4 * (16 * 16 + 16) / 2**20
    x = torch.randn(2, 16).to(device)
    for make, options in ((adam, {"bucket_cap_mb": one_layer}), (lamb, {"dwu_num_blocks": 3})):
        events = []
        model = traced_model(device, events)
        # The groups' order is not that of the gradients, which the first backward shows.
        groups = [{"params": [getattr(each, key) for each in model]} for key in ("weight", "bias")]
        optimizer = make(groups, overlap_param_sync=True, process_group=pair(), **options)
        model(x).sum().backward()
        events.clear()
        with recorded(events):
            optimizer.step()
            model.zero_grad()
            optimizer.zero_grad()
            assert events == ["gather"] * 3
            events.clear()
            loss = model(x).sum()
            assert events == ["await gather", "forward"] * 3
            events.clear()
            loss.backward()
            optimizer.grad_sync()
            assert events == ["backward", "scatter"] * 3 + ["await scatter"] * 3
            events.clear()
            with optimizer.no_sync():
                model(x).sum().backward()
            assert events == ["forward"] * 3 + ["backward"] * 3


def check_without_overlap_everything_happens_in_the_step(device, rank, size):
    events = []
    model = traced_model(device, events)
    optimizer = adam(model.parameters(), overlap_grad_sync=False, process_group=pair())
    with recorded(events):
        model(torch.randn(2, 16).to(device)).sum().backward()
        optimizer.step()
    assert events[6:] == ["scatter", "await scatter", "gather", "await gather"]


def check_every_use_sees_the_new_value(device, rank, size):
    uses = [
        lambda module: torch.cat([module.weight]),
        lambda module: torch.add(torch.zeros((), device=device), other=module.weight),
        lambda module: module.state_dict()["weight"],
        lambda module: copy.deepcopy(module).weight,
        lambda module: pickle.loads(pickle.dumps(module)).weight,
    ]
    module = nn.Linear(8, 8, bias=False).to(device)
    optimizer = adam(module.parameters(), overlap_param_sync=True, process_group=pair())
    for use in uses:
        module.weight.sum().backward()
        old = module.weight.detach().clone()
        optimizer.step()
        with _disable_pre_forward_hook(module.weight):
            assert_equal(module.weight.detach(), old)
        seen = use(module)
        assert type(module.weight) is nn.Parameter and not vars(module.weight)
        assert type(seen) in (nn.Parameter, torch.Tensor) and (seen < old).all()
        assert_equal(seen, module.weight)

    optimizer.step()
    with _disable_pre_forward_hook(module.weight):
        stale = module.weight.sum()
    with pytest.raises(RuntimeError, match=r"param_sync\(\) before forward"):
        stale.backward()
    optimizer.param_sync()


def check_parameters_move_into_one_buffer(device, rank, size):
    module = nn.Linear(8, 8).to(device)
    before = copy.deepcopy(module.state_dict())
    optimizer = adam(module.parameters(), bucket_cap_mb=1e-6, process_group=pair())
    optimizer.init_params_bucket(module.parameters())
    optimizer.init_param_buffer()
    assert len({param.untyped_storage().data_ptr() for param in module.parameters()}) == 1
    assert optimizer.contiguous_param_buffer
    assert_equal(module.state_dict(), before)


def check_gradients_from_two_streams(device, rank, size):
    if device != "cuda":
        return
    params = [nn.Parameter(torch.ones(4096, device=device)) for _ in range(2)]
    optimizer = adam(params)
    optimizer.init_params()
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    side.wait_stream(main)
    with torch.cuda.stream(side):
        first = (3 * params[0]).sum()
    main.wait_stream(side)
    (first + (4 * params[1]).sum()).backward()
    assert optimizer.grad_norm().item() == pytest.approx(5 * 64)
