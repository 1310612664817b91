import copy
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from apex import amp
from apex.contrib.sparsity import ASP, create_mask
from apex.contrib.sparsity.sparse_masklib import mn_1d_best
from apex.fp16_utils import FP16_Optimizer
from apex.optimizers import FusedAdam

from .amp_support import fresh_amp  # noqa: F401
from .support import exact, random

MASK = "__weight_mma_mask"


@pytest.fixture(autouse=True)
def fresh_asp(monkeypatch):
    monkeypatch.setattr(ASP, "_pruning", None)


def network(device="cpu"):
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8)).to(device)


def assert_pruned(model):
    for layer in (model[0], model[2]):
        assert torch.equal(layer.weight != 0, getattr(layer, MASK))
        assert (layer.weight != 0).view(-1, 4).sum(1).eq(2).all()


@settings(max_examples=20)
@given(st.lists(st.integers(1, 3), max_size=3), st.integers(1, 3), st.integers(1, 13))
def test_the_largest_two_of_four_are_kept(device, rest, rows, columns):
    weight = random((rows, columns, *rest), torch.float32, device)
    mask = create_mask(weight)
    assert mask.shape == weight.shape and mask.dtype == weight.dtype
    for group, kept in zip(exact(weight).abs().split(4, 1), exact(mask).split(4, 1)):
        larger = (group.unsqueeze(1) > group.unsqueeze(2)).sum(2)
        assert torch.equal(kept, (larger < 2).double())


def test_vectors_ties_and_other_group_sizes(device):
    vector = torch.tensor([1, -5, 3, 2, 0, 0, 0, 0], dtype=torch.float16, device=device)
    assert create_mask(vector).tolist() == [0, 1, 1, 0, 1, 1, 0, 0]
    assert mn_1d_best(vector[None], 8, 1).tolist() == [[0, 1, 0, 0, 0, 0, 0, 0]]


def test_two_dimensional_patterns(device):
    weight = random((8, 12, 2), torch.float64, device)
    best, greedy = (exact(create_mask(weight, f"m4n2_2d_{name}")) for name in ("best", "greedy"))
    every = (torch.arange(1 << 16)[:, None] >> torch.arange(16) & 1).view(-1, 4, 4)
    valid = every[every.sum(1).eq(2).all(1) & every.sum(2).eq(2).all(1)]
    for i, j, k in itertools.product((0, 4), (0, 4, 8), (0, 1)):
        at = slice(i, i + 4), slice(j, j + 4), k
        block, taken = exact(weight)[at].abs(), torch.zeros(4, 4)
        assert torch.equal(best[at].long(), valid[(valid * block).sum((1, 2)).argmax()])
        for row, column in (divmod(n, 4) for n in (-block).flatten().argsort().tolist()):
            taken[row, column] = taken[row].sum() < 2 and taken[:, column].sum() < 2
        assert torch.equal(greedy[at].float(), taken)


def start(device, setup):
    """Return a model, an optimizer that keeps it pruned, and a function that takes steps."""
    ASP._pruning = None
    model, options = network(device), {}
    if setup == "masters" or "fp16" in setup:
        model.bfloat16()
    if setup == "masters":
        options = {"capturable": True, "master_weights": True}
    optimizer = FusedAdam(model.parameters(), lr=0.01, weight_decay=0.1, **options)
    for stage in setup.split("-") if "asp" in setup else ["asp"]:
        if stage == "amp":
            half = {"cast_model_type": torch.bfloat16, "loss_scale": 128.0, "verbosity": 0}
            model, optimizer = amp.initialize(model, optimizer, opt_level="O2", **half)
        elif stage == "fp16":
            optimizer = FP16_Optimizer(optimizer, verbose=False)
        else:
            ASP.init_model_for_pruning(model, verbosity=0)
            ASP.init_optimizer_for_pruning(optimizer)
    x = torch.randn(8, 16, generator=torch.Generator().manual_seed(1)).to(model[0].weight)

    def train(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            loss = (model(x).float() - 1).square().mean()
            if "amp" in setup:
                with amp.scale_loss(loss, optimizer) as scaled:
                    scaled.backward()
            elif "fp16" in setup:
                optimizer.backward(loss)
            else:
                loss.backward()
            optimizer.step()
        return loss.item()

    return model, optimizer, train


@pytest.mark.parametrize(
    "setup", ["plain", "masters", "amp-asp", "asp-amp", "fp16-asp", "asp-fp16"]
)
def test_the_pattern_survives_training_and_a_checkpoint(device, setup):
    model, optimizer, train = start(device, setup)
    first = train(2)  # leaves momentum where the weights will be pruned
    assert not ASP.is_sparsity_enabled()
    ASP.compute_sparse_masks()
    for _ in range(50):
        last = train(1)
        assert_pruned(model)
    assert last < first / 10
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    train(3)

    resumed, optimizer, train = start(device, setup)
    resumed.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    assert ASP().is_sparsity_enabled()
    train(3)
    assert_pruned(resumed)
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("with_closure", [False, True])
def test_steps_match_adam_on_masked_gradients(device, with_closure):
    model = network()
    optimizer = FusedAdam(model.parameters(), lr=0.01)
    ASP.prune_trained_model(model, optimizer)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
    model.to(device)
    twin, x = copy.deepcopy(model).to("cpu", torch.float64), random((8, 16), device=device)
    reference = torch.optim.Adam(twin.parameters(), lr=0.01)

    def backward():
        optimizer.zero_grad()
        model(x).square().sum().backward()

    for _ in range(3):
        optimizer.step(backward if with_closure else backward())
        scheduler.step()
        reference.zero_grad()
        twin(exact(x)).square().sum().backward()
        for layer in (twin[0], twin[2]):
            layer.weight.grad *= getattr(layer, MASK)
        reference.step()
    for ours, theirs in zip(model.parameters(), twin.parameters()):
        torch.testing.assert_close(exact(ours), exact(theirs), atol=1e-4, rtol=0)
    assert not optimizer.state[model[0].weight]["exp_avg"][~getattr(model[0], MASK)].any()


def test_which_weights_get_masks():
    class Subclass(nn.Linear):
        pass

    layers = {
        "linear": Subclass(16, 8),
        "conv": nn.Conv3d(16, 8, 2),
        "attention": nn.MultiheadAttention(16, 2),
        "custom": nn.Embedding(8, 16),
        "narrow": nn.Linear(8, 8),
        "frozen": nn.Linear(16, 8).requires_grad_(False),
        "excluded": nn.Linear(16, 8),
    }
    model, custom = nn.ModuleDict(layers), {nn.Embedding: ["weight"]}
    ASP.init_model_for_pruning(model, disallowed_layer_names=["excluded"], custom_layer_dict=custom)
    ASP.compute_sparse_masks()
    masks = {key: value for key, value in model.state_dict().items() if "mma" in key}
    owners = "linear", "conv", "attention.out_proj", "custom"
    assert set(masks) == {"attention.__in_proj_weight_mma_mask", *(f"{o}.{MASK}" for o in owners)}
    assert all(m.dtype == torch.bool and 2 * m.sum() == m.numel() for m in masks.values())


def test_restoring_and_recomputing_with_a_shared_weight(device):
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)).to(device)
    model[1].weight = weight = model[0].weight
    dense = weight.detach().clone()
    ASP.init_model_for_pruning(model, lambda p: create_mask(p).bool(), allow_recompute_mask=True)
    for _ in range(2):
        ASP.compute_sparse_masks()
        removed = model.state_dict()["1.__weight_mma_pruned_p"]
        assert removed.is_cpu and torch.equal(weight, dense * create_mask(dense))
        assert torch.equal(weight + removed.to(device), dense)
    ASP.restore_pruned_weights()
    assert torch.equal(weight, dense) and not ASP.is_sparsity_enabled()


def test_misuse():
    model = network()
    optimizer = FusedAdam(model.parameters())
    with pytest.raises(AssertionError, match="init_model_for_pruning first"):
        ASP.init_optimizer_for_pruning(optimizer)
    with pytest.raises(ValueError, match="Choose one of m4n2_1d"):
        ASP.init_model_for_pruning(model, "m4n3")
    with pytest.raises(ValueError, match="custom_layer_dict"):
        ASP.init_model_for_pruning(model, whitelist=[nn.ReLU])
    assert ASP.already_init_asp_model() is False
    ASP.prune_trained_model(model, optimizer)
    assert ASP.already_init_asp_model() is True
    getattr(model[0], MASK).fill_(True)
    for message, call in {
        "already has a model": lambda: ASP.init_model_for_pruning(model),
        "already has an optimizer": lambda: ASP.init_optimizer_for_pruning(optimizer),
        "allow_recompute_mask": ASP.compute_sparse_masks,
        "partly pruned": ASP.is_sparsity_enabled,
    }.items():
        with pytest.raises(AssertionError, match=message):
            call()


def test_an_optimizer_of_other_tensors_is_warned_of():
    model = network().bfloat16()
    wrapper = FP16_Optimizer(FusedAdam(model.parameters()), verbose=False)
    ASP.init_model_for_pruning(model)
    with pytest.warns(UserWarning, match="pass the wrapper"):
        ASP.init_optimizer_for_pruning(wrapper.optimizer)


@pytest.mark.gpu
def test_semi_structured_tensors_take_the_weights():
    if torch.version.hip or torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("not run: needs NVIDIA's sparse tensor cores")
    has_cusparselt = hasattr(torch.backends, "cusparselt") and torch.backends.cusparselt.version()
    if torch.cuda.get_device_capability()[0] != 8 and not has_cusparselt:
        pytest.skip("not run: this PyTorch has no 2:4 kernels for this GPU")
    model = nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 128)).cuda().half()
    ASP.prune_trained_model(model, FusedAdam(model.parameters()))
    x = random((128, 128), torch.float16, "cuda")
    for layer in (model[0], model[2]):
        sparse = torch.sparse.to_sparse_semi_structured(layer.weight.detach())
        y = nn.functional.linear(x, sparse)
        torch.testing.assert_close(exact(y), exact(x) @ exact(layer.weight).T, atol=0.01, rtol=0.01)
