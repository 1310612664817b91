"""amp.initialize: levels, options, and what becomes of the model."""

import copy
import dataclasses
import inspect
import pickle
from collections import OrderedDict, namedtuple

import pytest
import torch
from torch import nn

from apex import amp
from apex.fused_dense import FusedDense, FusedDenseGeluDense
from apex.normalization import FusedLayerNorm
from apex.optimizers import FusedAdam

from .amp_support import HALF, Weights, backward, firsts, fresh_amp, network, start  # noqa: F401
from .support import torchscript

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


@pytest.mark.parametrize(
    ("level", "linear", "norm", "output", "stepped", "scale"),
    [
        ("O0", F32, F32, F32, F32, 1),
        ("O1", F32, F32, F16, F32, 65536),
        ("O2", F16, F32, F32, F32, 65536),
        ("O3", F16, F16, F32, F16, 1),
        ("O4", F32, F32, BF16, F32, 1),
        ("O5", BF16, F32, F32, F32, 1),
    ],
)
def test_levels(device, level, linear, norm, output, stepped, scale):
    model, optimizer = start(level, network(device))
    assert model[0].weight.dtype == linear
    assert model[1].weight.dtype == model[1].running_var.dtype == norm
    x = torch.randn(5, 4, device=device)
    assert model(x).dtype == model.forward(input=x).dtype == output
    assert {p.dtype for p in amp.master_params(optimizer)} == {stepped}
    assert {t.dtype for t in model.state_dict().values()} == {F32, torch.int64}
    assert model[0].state_dict()["weight"].dtype == F32
    assert model.state_dict(keep_vars=True)["0.weight"] is model[0].weight
    assert amp.state_dict() == {"loss_scaler0": {"loss_scale": scale, "unskipped": 0}}


def test_returns_what_it_was_given():
    models = [Weights(), Weights()]
    optimizers = [torch.optim.SGD(model.parameters(), 1) for model in models]
    assert amp.initialize(models, optimizers, opt_level="O2") == (models, optimizers)
    assert amp.initialize(models[0], optimizers[:1]) == (models[0], optimizers[:1])
    assert amp.initialize(models[1]) is models[1]
    assert amp.initialize(models, [], False) == (models, [])


def test_overrides_in_nvidia_s_order_and_as_strings():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 1)
    amp.initialize(model, optimizer, True, "O2", BF16, "False", "False", "False", "128.0", F16, 2)
    assert model(torch.randn(5, 4)).dtype == F16
    assert {p.dtype for p in amp.master_params(optimizer)} == {BF16}
    assert [scaler.loss_scale() for scaler in amp._amp_state.loss_scalers] == [128, 128]
    model, _ = start("O1", network(), patch_torch_functions_type=BF16)
    assert model(torch.randn(5, 4)).dtype == BF16


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"opt_level": "02"}, RuntimeError, "capital letter O"),
        ({"loss_scale": "big"}, ValueError, 'positive number or "dynamic"'),
        ({"loss_scale": 0}, ValueError, "loss_scale"),
        ({"master_weights": "yes"}, ValueError, "master_weights must be True"),
        ({"cast_model_type": torch.int8}, ValueError, "cast_model_type"),
        ({"num_losses": 0}, ValueError, "num_losses"),
        ({"min_loss_scale": 8, "max_loss_scale": 4}, ValueError, "min_loss_scale"),
        ({"optimizers": "adam"}, TypeError, "torch.optim.Optimizer"),
        ({"extra": nn.Linear(1, 1).half()}, RuntimeError, "Parameter weight is torch.float16"),
        ({"extra": len}, TypeError, "torch.nn.Module"),
    ],
)
def test_bad_arguments_change_nothing(options, error, message):
    amp.initialize([], opt_level="O0")
    options = {"opt_level": "O2", **options}
    models = [Weights(), options.pop("extra", Weights())]
    with pytest.raises(error, match=message):
        amp.initialize(models, **options)
    assert models[0].a.dtype == F32
    assert amp._amp_state.opt_properties.opt_level == "O0"


def test_wrapped_model_is_refused(device):
    with pytest.raises(RuntimeError, match="already wrapped in DataParallel"):
        amp.initialize(nn.DataParallel(Weights(device), [0]))


def test_disabled_changes_nothing():
    model, optimizer = start("O2", Weights(), enabled=False)
    loss = model(2)
    with amp.scale_loss(loss, optimizer) as scaled:
        assert scaled is loss
    assert model.a.dtype == F32
    amp.load_state_dict({"loss_scaler0": {"loss_scale": 8.0, "unskipped": 0}})
    assert amp.state_dict() == {}


def test_inputs_and_outputs_are_cast_through_containers():
    Point = namedtuple("Point", "x name")

    @dataclasses.dataclass(frozen=True)
    class Batch:
        x: torch.Tensor

    class Echo(nn.Module):
        def forward(self, items, *, log):
            log += [items[0].x.dtype, items[1]["x"].dtype, items[2].x.dtype, items[3].dtype]
            return items

    x, log = torch.ones(1), []
    items = [Point(x, "p"), OrderedDict(x=x), Batch(x), torch.ones(1, dtype=torch.int64), None]
    model = amp.initialize(Echo(), opt_level="O2")
    result = model(items, log=log)
    assert log == [F16, F16, F16, torch.int64]
    assert list(map(type, result)) == list(map(type, items))
    assert result[0].x.dtype == result[1]["x"].dtype == result[2].x.dtype == F32
    assert items[1]["x"] is items[2].x is x
    assert list(inspect.signature(model.forward).parameters) == ["items", "log"]


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_uses_its_own_weights(level, clone):
    model, _ = start(level, network())
    x, other = torch.randn(5, 4), clone(model)
    expected = model(x)
    nn.init.zeros_(model[3].weight)
    torch.testing.assert_close(other(x), expected, rtol=0, atol=0)
    assert other.state_dict()["0.weight"].dtype == F32


def test_data_parallel_replica_uses_its_own_weights():
    model, _ = start("O2", Weights())
    replica = model._replicate_for_data_parallel()
    replica.a = replica.b = torch.full((2,), 3, dtype=F16)
    assert (model(1).item(), replica(1).item()) == (2, 6)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_compiled_model_matches(device, level):
    if not torch._dynamo.is_dynamo_supported():
        pytest.skip("not run: this PyTorch cannot compile under this Python")
    model, optimizer = start(level, nn.Sequential(nn.Linear(4, 3), nn.Softmax(1)).to(device))
    x, results = torch.randn(5, 4, device=device), []
    for run in (model, torch.compile(model, backend="aot_eager", fullgraph=True)):
        optimizer.zero_grad()
        output = run(x)
        backward(output[:, 0].mean() / 16, optimizer)
        results.append([output, *(p.grad for p in amp.master_params(optimizer))])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_before_and_after():
    x = torch.ones(2)
    model, _ = start("O2", torchscript("script")(nn.Linear(2, 2)))
    assert (model.weight.dtype, model(x).dtype) == (F16, F32)
    model, _ = start("O2", nn.Linear(2, 2))
    assert torch.equal(torchscript("script")(model)(x.half()), model(x).half())


def test_initializing_again_at_another_level_keeps_the_state():
    model, optimizer = start("O2", Weights(), torch.optim.Adam, lr=2**-14, loss_scale=8)
    for level, dtype in (("O2", F16), ("O1", F32), ("O5", BF16)):
        before = firsts(amp.master_params(optimizer))
        backward(model(1, 1), optimizer)
        optimizer.step()
        optimizer.zero_grad()
        assert firsts(amp.master_params(optimizer)) == [value - 2**-14 for value in before]
        amp.initialize(model, optimizer, opt_level=level, loss_scale=8)
        assert model.a.dtype == dtype
        if level == "O1":
            assert model.a[0].item() == 1 - 2 * 2**-14
    assert [state["step"] for state in optimizer.state.values()] == [3, 3]


@pytest.mark.parametrize("second", [{"opt_level": "O0"}, {"enabled": False}])
def test_an_earlier_optimizer_keeps_its_kind_of_scale(second):
    model, optimizer = start("O2", Weights(), lr=2**26)
    amp.initialize(Weights(), **second)
    backward(model(2**-27), optimizer)  # too small for fp16 unless scaled
    optimizer.step()
    assert model.a[0] == 0.5


def test_private_names():
    from apex.amp import _amp_state
    from apex.amp._amp_state import _amp_state as same

    assert same is _amp_state is amp._amp_state
    assert not hasattr(_amp_state, "loss_scalers")
    model, optimizer = start("O2", network())
    options = _amp_state.opt_properties.options
    assert options["cast_model_type"] == F16
    assert options.get("cast_model_outputs", F32) == F32
    assert _amp_state.opt_properties.master_weights
    _amp_state.loss_scalers[0]._loss_scale = 4
    with amp.scale_loss(torch.ones((), dtype=F16), optimizer) as scaled:
        assert (scaled.item(), scaled.dtype) == (4, F32)
    assert amp._initialize.applier({"x": (torch.ones(()), "s")}, torch.neg) == {"x": (-1, "s")}
    stash = optimizer._amp_stash
    assert stash.all_fp16_params[0] is model[0].weight
    assert (len(stash.all_fp32_from_fp16_params), len(stash.all_fp32_from_fp32_params)) == (4, 2)


@pytest.mark.parametrize("level", list(HALF))
def test_fused_layers_follow_plain_pytorch_and_resume_exactly(device, level):
    up, down = nn.Linear(8, 16), nn.Linear(16, 8)
    plain = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), up, nn.GELU("tanh"), down).double()
    x, y = torch.randn(12, 16, 4), torch.randint(3, (16,))

    def new():
        fused = nn.Sequential(FusedDense(4, 8), FusedLayerNorm(8), FusedDenseGeluDense(8, 16, 8))
        for param, value in zip(fused.parameters(), plain.parameters()):
            param.data.copy_(value)
        return start(level, fused.to(device), FusedAdam, lr=0.01, max_loss_scale=1024)

    def train(model, optimizer, batches):
        for batch in batches:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(batch.to(device)), y.to(device))
            backward(loss, optimizer)
            optimizer.step()
            yield loss.item()

    parts = new()
    losses = list(train(*parts, x[:6]))
    saved = copy.deepcopy([part.state_dict() for part in (*parts, amp)])
    losses += train(*parts, x[6:])
    parts = new()
    for part, state in zip((*parts, amp), saved):
        part.load_state_dict(state)
    assert list(train(*parts, x[6:])) == losses[6:]

    optimizer, expected = torch.optim.Adam(plain.parameters(), 0.01), []
    for batch in x:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(plain(batch.double()), y)
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    assert expected[-1] < 0.8 * expected[0]
    assert losses == pytest.approx(expected, rel=4 * torch.finfo(HALF[level]).eps)
