"""The optimizers beside torch.optim.AdamW, torch.compile, the meta device and get_state_dict."""

import copy
import inspect
import types

import pytest
import torch
from torch import nn

from apex import amp, fp16_utils
from apex.optimizers import FusedAdam, FusedAdamW
from apex.parallel import LARC

from .amp_support import backward, fresh_amp  # noqa: F401
from .dtensor_support import MAKERS, assert_same
from .old_torch import require_torch
from .optimizing import (
    give_gradients,
    new_params,
    saved_and_loaded,
    through_distributed_checkpoint,
    train,
)
from .support import exact


def twins(params):
    return [nn.Parameter(exact(param)) for param in params]


def test_adamw_has_the_signature_of_torchs():
    def described(kind):
        return [(p.name, p.kind, p.default) for p in inspect.signature(kind).parameters.values()]

    lean = [each for each in described(FusedAdam) if each[1] is inspect.Parameter.KEYWORD_ONLY]
    assert described(FusedAdamW) == described(torch.optim.AdamW) + lean


@pytest.mark.parametrize(
    "options", [{}, {"maximize": True}, {"capturable": True, "foreach": True, "lr": 0.1}], ids=str
)
def test_adamw_gives_the_weights_of_torchs(device, options):
    ours = new_params(device)
    theirs = twins(ours)
    shared = {key: options[key] for key in options.keys() & {"maximize", "lr"}}
    for optimizer, params in (
        (FusedAdamW(ours[:2], **options), ours),
        (torch.optim.AdamW(theirs[:2], **shared), theirs),
    ):
        optimizer.add_param_group({"params": params[2:]})
        train(copy.copy(optimizer), range(5))
    assert_same(ours, theirs, tolerance=2e-6)


@pytest.mark.parametrize("name", ["amsgrad", "differentiable"])
def test_adamw_refuses_what_it_lacks(name):
    with pytest.raises(RuntimeError, match=r"Use torch\.optim\.Adam"):
        FusedAdamW(new_params("cpu"), **{name: True})


@pytest.mark.parametrize("name", ["Adam", "AdamW", "Adam with masters"])
def test_a_checkpoint_goes_to_torchs_adamw_and_back(device, name):
    params = new_params(device)
    expected = twins(params)
    ours = MAKERS[name](params)
    settings = {key: float(ours.defaults[key]) for key in ("lr", "weight_decay")}
    train(torch.optim.AdamW(expected, maximize=name == "AdamW", **settings), range(9))
    train(ours, range(3))
    theirs = torch.optim.AdamW(params)
    theirs.load_state_dict(saved_and_loaded(ours.state_dict()))
    train(theirs, range(3, 6))
    ours.load_state_dict(saved_and_loaded(theirs.state_dict()))
    train(ours, range(6, 9))
    assert_same(params, expected, tolerance=2e-6)


script = types.SimpleNamespace()


def step_of_a_global():
    script.optimizer.step()


@pytest.mark.parametrize(
    "name", [n for n in MAKERS if n not in ("contrib LAMB", "NovoGrad by maximum")]
)
def test_seven_compiled_steps_make_at_most_two_graphs(device, name):
    from torch._dynamo.backends.registry import lookup_backend

    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return lookup_backend("aot_eager" if name == "Adam" else "eager")(graph, inputs)

    torch.compiler.reset()
    params = new_params(device)[1:2]
    expected = twins(params)
    script.optimizer = optimizer = MAKERS[name](params)
    step = torch.compile(step_of_a_global, backend=backend)
    for count in range(7):
        give_gradients(params, count)
        step()
    assert len(graphs) <= 2
    assert params[0].is_leaf
    # A checkpoint has the same form as ever, and the counts go on outside the graph.
    saved, twin = optimizer.state_dict(), MAKERS[name](expected)
    train(optimizer, [7])
    train(twin, range(8))
    assert_same(params, expected)
    kinds = [
        {k: type(v) for k, v in each["state"][0].items()} for each in (saved, twin.state_dict())
    ]
    assert kinds[0] == kinds[1]


def test_adam_compiles_without_a_break(device):
    torch.compiler.reset()
    params = new_params(device)[:1]
    expected, optimizer = twins(params), FusedAdamW(params)
    train(optimizer, range(2))
    give_gradients(params, 2)
    torch.compile(lambda: optimizer.step(), backend="eager", fullgraph=True)()
    train(torch.optim.AdamW(expected), range(3))
    assert_same(params, expected, tolerance=1e-6)


def with_masters(kind, model):
    if kind == "amp":
        optimizer = LARC(FusedAdam(model.parameters(), lr=0.01))
        return amp.initialize(model, optimizer, opt_level="O5", verbosity=0)[1]
    model.bfloat16()
    if kind == "FP16_Optimizer":
        return fp16_utils.FP16_Optimizer(torch.optim.AdamW(model.parameters(), lr=0.01), 4.0)
    optimizer = MAKERS[kind](model.parameters())
    assert optimizer.param_groups_master[0]["params"][0].dtype == torch.float32
    return optimizer


def fit(model, optimizer, steps):
    """The gradients are exact in bf16, and do not depend on the weights."""
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        optimizer.zero_grad()
        loss = sum(
            (param * torch.randint(1, 9, param.shape, generator=generator).to(param)).sum()
            for param in model.parameters()
        )
        if hasattr(getattr(optimizer, "optim", None), "_amp_stash"):
            backward(loss, optimizer)
        else:
            getattr(optimizer, "backward", torch.Tensor.backward)(loss)
        optimizer.step()


def masters_of(optimizer):
    groups = getattr(optimizer, "param_groups_master", optimizer.param_groups)
    return groups[0]["params"]


@pytest.mark.parametrize("kind", ["Adam with masters", "mixed LAMB", "amp", "FP16_Optimizer"])
def test_masters_made_on_meta_train_once_the_weights_exist(device, kind):
    require_torch((2, 3), "conversions that keep a module's parameters")
    twin = nn.Linear(3, 4, device=device)
    if kind != "amp":  # whose masters start from the digits that are loaded
        twin.bfloat16().float()
    with torch.device("meta"):
        model = nn.Linear(3, 4)
        optimizer = with_masters(kind, model)
    # Or the model gets new parameters, which no optimizer knows.
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.to_empty(device=device)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    model.load_state_dict(twin.state_dict())
    start = exact(model.weight)
    fit(model, optimizer, range(3))
    fit(twin, theirs := with_masters(kind, twin), range(3))
    assert not exact(model.weight).equal(start)
    assert_same([*masters_of(optimizer), model.weight], [*masters_of(theirs), twin.weight], "", 0)


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("kind", ["amp", "FP16_Optimizer"])
def test_masters_in_the_groups_go_through_get_state_dict(device, kind, flat):
    require_torch((2, 4), "partial loads")
    models = [nn.Linear(3, 4, device=device) for _ in range(2)]
    first, second = ((model, with_masters(kind, model)) for model in models)
    fit(*first, range(2))
    through_distributed_checkpoint(*first, *second, flat=flat)
    for pair in (first, second):
        fit(*pair, range(2, 4))
    assert_same(masters_of(second[1]), masters_of(first[1]), tolerance=0)
    assert_same(second[0].parameters(), first[0].parameters(), tolerance=0)
