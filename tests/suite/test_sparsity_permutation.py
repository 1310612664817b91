import copy
import itertools
import json
import random as pythons_random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from apex import amp
from apex.contrib.sparsity import ASP
from apex.contrib.sparsity._search import find_order
from apex.contrib.sparsity.permutation_lib import Permutation
from apex.normalization import FusedLayerNorm
from apex.optimizers import FusedAdam

from .amp_support import fresh_amp  # noqa: F401
from .support import exact, random


@pytest.fixture(autouse=True)
def fresh_asp(monkeypatch):
    monkeypatch.setattr(ASP, "_pruning", None)
    monkeypatch.setattr(ASP, "_report_folder", None)
    monkeypatch.setattr(Permutation, "_named", None)


def kept(matrix):
    return exact(matrix).abs().reshape(-1, 4).sort().values[:, 2:].sum().item()


def permute_only(model, optimizer=None):
    """Return the names of the modules that changed."""
    before, ASP._pruning = copy.deepcopy(model.state_dict()), None
    ASP.init_model_for_pruning(model, torch.ones_like, verbosity=1)
    if optimizer is not None:
        ASP.init_optimizer_for_pruning(optimizer)
    ASP.compute_sparse_masks()
    after = model.state_dict()
    return {key.rpartition(".")[0] for key in before if not torch.equal(before[key], after[key])}


def test_no_swap_improves_the_order(device):
    matrix = random((6, 16), torch.float64, device)
    order, gain = find_order(matrix)
    best = kept(matrix[:, order])
    assert gain > 1 and gain == pytest.approx(best / kept(matrix), rel=1e-5)
    for i, j in itertools.combinations(range(16), 2):
        other = order.tolist()
        other[i], other[j] = other[j], other[i]
        assert kept(matrix[:, other]) < best * (1 + 1e-5)


def test_large_channels_are_spread_over_a_wide_matrix(device):
    matrix = random((2, 264), device=device).abs() + 1
    matrix[:, 132:] = 0
    order, _ = find_order(matrix)
    assert sorted(order.tolist()) == list(range(264))
    assert kept(matrix[:, order]) == pytest.approx(matrix.sum().item())
    for hopeless in (matrix[:, order], matrix * 0, matrix * torch.nan, matrix[:, :4]):
        assert find_order(hopeless) is None


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16)
        self.up, self.down = nn.Conv2d(16, 32, 1), nn.Conv2d(32, 16, 3, padding=1)
        self.depthwise, self.head = nn.Conv2d(32, 32, 3, padding=1, groups=32), nn.Conv2d(16, 8, 1)

    def forward(self, x):
        x = F.max_pool2d(self.norm(self.stem(x)).relu(), 2)
        x += self.down(F.silu(self.depthwise(self.up(x))))
        return self.head(x).view(x.size(0), -1)


def test_a_residual_network_computes_the_same(device, tmp_path):
    model, x = Residual().to(device, torch.float64), random((2, 3, 6, 6), torch.float64, device)
    model(x)
    twin, seed = copy.deepcopy(model), torch.get_rng_state()
    ASP.set_permutation_saving_params(True, True, tmp_path)
    assert permute_only(model) == {"stem", "norm", "up", "depthwise", "down", "head"}
    assert torch.equal(torch.get_rng_state(), seed) and model.training
    for mode in (False, True):
        torch.testing.assert_close(model.train(mode)(x), twin.train(mode)(x))
    assert kept(model.down.weight.movedim(1, -1)) > kept(twin.down.weight.movedim(1, -1))
    report = json.loads((tmp_path / "permutations.json").read_text())
    assert [len(entry["order"]) for entry in report] == [16, 32]
    # Three convolutions read the channels. Four write them, with a bias each, beside a batch norm.
    assert Permutation.get_permutation_stats() == (3, 4 * 2 + 4)


class Between(nn.Module):
    """Nothing but `function` keeps the channels between `a` and `b` from being reordered."""

    def __init__(self, function, extra=None):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(16, 16) for _ in range(3))
        self.function, self.extra = function, extra

    def forward(self, x, y=None):
        return self.c(self.b(self.function(self, self.a(x), x, y)).relu())


def stores(model, h, *_):
    model.features = [h]
    return h


def through(model, h, *_):
    return model.extra(h)


def hooked():
    layer = nn.ReLU()
    layer.register_forward_hook(lambda _, x, y: y.flip(-1))
    return layer


PINNED = {
    "input": (lambda m, h, x, y: h + x, None),
    "slice": (lambda m, h, x, y: h * h[..., :1], None),
    "constant": (lambda m, h, x, y: h * torch.arange(16).to(h), None),
    "attribute": (lambda m, h, x, y: h.mT, None),
    "training": (lambda m, h, x, y: h.flip(-1) if m.training else h, None),
    "evaluation": (lambda m, h, x, y: h if m.training else h.flip(-1), None),
    "default": (lambda m, h, x, y: h.flip(-1) if y is None else h, None),
    "argument": (lambda m, h, x, y: h if y is None else h + y, None),
    "parameter": (lambda m, h, x, y: h + m.a.bias, None),
    "stored": (stores, None),
    "hook": (through, hooked),
    "pool": (through, lambda: nn.MaxPool1d(3, 1, 1)),
    "axis": (through, lambda: nn.Conv1d(16, 16, 3, padding=1, groups=16)),
    "batch-norm": (through, lambda: nn.BatchNorm1d(16)),
}


def check_unchanged(model, device):
    model.to(device, torch.float64)
    twin, x = copy.deepcopy(model), random((2, 16, 16), torch.float64, device)
    changed = permute_only(model)
    assert not hasattr(model, "features")
    for mode, y in itertools.product((False, True), (None, x)):
        torch.testing.assert_close(model.train(mode)(x, y), twin.train(mode)(x, y))
    return changed


@pytest.mark.parametrize("name", PINNED)
def test_channels_that_something_else_sees_keep_their_order(device, name):
    function, extra = PINNED[name]
    assert check_unchanged(Between(function, extra and extra()), device) == {"b", "c"}


def test_tied_weights_keep_their_order(device):
    model = Between(through, nn.Linear(16, 16))
    model.extra.weight = model.a.weight
    assert check_unchanged(model, device) == {"b", "c"}


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda m, h, *_: h if h.sum() > 0 else -h, "cannot trace"),
        (lambda m, h, *_: h + m.extra(next(m.a.parameters())[0] * 2), "does not record"),
        (lambda m, h, *_: h, "does not reach extra"),
    ],
)
def test_a_model_that_cannot_be_followed_is_left_alone(function, reason, capsys):
    assert check_unchanged(Between(function, nn.Linear(16, 16)), "cpu") == set()
    assert reason in capsys.readouterr().out


def test_a_weight_read_through_a_closure_stops_the_permutation():
    model = Between(lambda m, h, x, y: h + m.extra(model.a.bias * 2), nn.Linear(16, 16))
    assert permute_only(model) == set()


LAYERS = [
    lambda: nn.Linear(16, 16),
    lambda: nn.Conv1d(16, 16, 1),
    lambda: nn.Conv1d(16, 16, 1, groups=2),
    lambda: nn.LayerNorm(16),
    lambda: FusedLayerNorm(16),
    lambda: nn.GroupNorm(4, 16),
    lambda: nn.AvgPool1d(3, 1, 1),
    nn.GELU,
]


class Wired(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.first, self.last, self.steps = nn.Linear(16, 16), nn.Linear(16, 16), steps
        self.layers = nn.ModuleDict({str(kind): LAYERS[kind]() for kind, _ in steps})
        for param in self.parameters():
            nn.init.normal_(param, std=0.3)

    def forward(self, x, y):
        values = [self.first(x)]
        for kind, skip in self.steps:
            h = self.layers[str(kind)](values[-1])
            values.append(h + values[-skip] if 0 < skip <= len(values) else h)
        return self.last(values[-1])


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, len(LAYERS) - 1), st.integers(0, 3)), max_size=5))
def test_any_wiring_computes_the_same(device, steps):
    changed = check_unchanged(Wired(steps), device)
    if all(kind in (0, 3, 4, 7) for kind, _ in steps):
        assert {"first", "last"} <= changed


@pytest.mark.parametrize("level", ["O0", "O2"])
def test_the_optimizers_state_and_masters_follow(device, level):
    model = nn.Sequential(nn.Embedding(5, 16), nn.Tanh(), nn.Linear(16, 8)).to(device)
    options = {"cast_model_type": torch.bfloat16, "loss_scale": 1.0} if level == "O2" else {}
    optimizer = FusedAdam(model.parameters())
    model, optimizer = amp.initialize(model, optimizer, opt_level=level, verbosity=0, **options)
    with amp.scale_loss(model(torch.arange(5, device=device)).square().sum(), optimizer) as loss:
        loss.backward()
    optimizer.step()

    def snapshot():
        master = list(amp.master_params(optimizer))[1]
        return torch.stack([exact(master), exact(optimizer.state[master]["exp_avg"])])

    before = snapshot()
    assert permute_only(model, optimizer) == {"0", "2"}
    after = snapshot()
    assert not torch.equal(after, before)
    assert torch.equal(after[..., after[0, 0].argsort()], before[..., before[0, 0].argsort()])


def three_layers(device="cpu"):
    layers = nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8)
    return nn.Sequential(*layers).to(device, torch.float64)


def test_permutation_lib_serves_the_weights_that_were_named(device, tmp_path):
    model, x = three_layers(device), random((4, 16), torch.float64, device)
    twin = copy.deepcopy(model)
    model(x).square().sum().backward()
    last = "4", model[4], "weight", model[4].weight, None, None
    Permutation.set_permutation_params_from_asp(model, [last], [], 0)
    assert Permutation.permute_model(model, True, tmp_path / "orders.json")
    assert Permutation.get_permutation_stats() == (1, 2)
    torch.testing.assert_close(model(x), twin(x))
    grads = torch.autograd.grad(model(x).square().sum(), list(model.parameters()))
    torch.testing.assert_close([param.grad for param in model.parameters()], list(grads))
    (saved,) = json.loads((tmp_path / "orders.json").read_text())
    assert torch.equal(model[4].weight, twin[4].weight[:, saved["order"]])
    assert kept(model[4].weight) > kept(twin[4].weight)
    assert torch.equal(model[0].weight, twin[0].weight)

    assert Permutation.permute_model(twin)
    assert Permutation.get_permutation_stats() == (2, 4)


def test_permutation_lib_leaves_alone_what_it_would_harm():
    assert not Permutation.permute_model(Between(lambda m, h, *_: h if h.sum() > 0 else -h))
    assert Permutation.get_permutation_stats() == (0, 0)
    model = three_layers()
    with pytest.raises(ValueError, match="no parameter of the model"):
        Permutation.set_permutation_params_from_asp(model, [("0", model[0], "weight", None)])
    ASP.prune_trained_model(model, FusedAdam(model.parameters()))
    with pytest.raises(RuntimeError, match="would break its pattern"):
        Permutation.permute_model(model)


def test_set_identical_seed():
    def draws(*seed):
        Permutation.set_identical_seed(*seed)
        return torch.rand(1).item(), pythons_random.random()

    assert draws() == draws(1) and not set(draws()) & set(draws(2))
