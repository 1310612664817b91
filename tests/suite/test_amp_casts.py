"""The casts of O1 and O4."""

import os
import threading
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from apex import amp
from apex._compat import is_autocast_enabled
from apex.amp import _casts
from apex.normalization import FusedLayerNorm, FusedRMSNorm
from apex.normalization.fused_layer_norm import fused_layer_norm_affine

from .amp_support import HALF, backward, fresh_amp, network, start  # noqa: F401

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


def product_dtype(device="cpu"):
    """Return the dtype in which a loss would multiply matrices."""
    with torch.enable_grad():
        x = torch.ones(2, 2, device=device, requires_grad=True) + 1
        return (x @ x).dtype


@pytest.mark.parametrize("level", ["O1", "O4"])
def test_operators_in_a_loss(device, level):
    start(level, network(device))
    x = torch.rand(4, 4, device=device)
    h, labels = x.to(HALF[level]), torch.arange(4, device=device)
    narrow = [x @ h, x.mv(h[0]), torch.einsum("ij,jk", x, h), functional.linear(h, x, x[0])]
    narrow += [functional.conv1d(x[None], h[..., None]), torch.addmm(x, x, h), h.relu(), h + h]
    assert [result.dtype for result in narrow] == [HALF[level]] * len(narrow)
    wide = [h.softmax(1), h.log_softmax(1), h.exp(), h.log(), h**2, 2**h, h.sum(), h.sum(0)]
    wide += [h.mean(), h.var(), h.std(1), h.norm(), h.cumsum(0), h.prod(), h.rsqrt()]
    wide += [functional.layer_norm(h, (4,), x[0]), functional.group_norm(h, 2, x[0])]
    wide += [functional.cross_entropy(h, labels), functional.mse_loss(h, x)]
    wide += [h + x, h * x, torch.cat([h, x]), torch.stack([h, x]), h[0].dot(x[0]), h.addcmul(x, h)]
    assert [result.dtype for result in wide] == [F32] * len(wide)
    assert (x.double() @ x.double()).exp().dtype == torch.float64
    assert labels.sum().dtype == torch.int64
    assert torch.full((2,), 49152, dtype=HALF[level], device=device).sum() == 98304


@pytest.mark.parametrize("level", ["O1", "O4"])
def test_code_that_has_nothing_from_the_model_is_left_alone(device, level):
    x, blur = torch.full((2, 4), 70001.0, device=device), nn.Conv1d(2, 2, 1).to(device)

    def prepare_data():
        with torch.no_grad():
            results = [functional.linear(x, x), x @ x.T, torch.einsum("ij,ij->i", x, x), blur(x)]
            return [*results, x.mv(x[0]), functional.scaled_dot_product_attention(x, x, x)]

    expected = prepare_data()
    model, optimizer = start(level, network(device), loss_scale=1)
    for _ in range(2):
        torch.testing.assert_close(prepare_data(), expected, rtol=0, atol=0)
        output = model(torch.randn(3, 4, device=device))
        torch.testing.assert_close(prepare_data(), expected, rtol=0, atol=0)
        backward(output.sum(), optimizer)
        optimizer.step()


def test_all_that_has_something_from_the_model_is_cast(device):
    class Fixed(nn.Linear):
        def forward(self, x):
            return x @ x

    model, _ = start("O4", nn.Sequential(Fixed(2, 2), nn.Linear(2, 2)).to(device))
    x, seen = torch.ones(2, 2, device=device), []
    model[0].register_forward_hook(lambda *arguments: seen.append(arguments[2].dtype))
    with torch.no_grad():
        seen += [(model(x) @ x).dtype, model[1](x).dtype]
        with torch.autocast(device):
            seen.append((x @ x).dtype)
    assert seen == [BF16] * 4


def test_fused_norms_run_in_fp32(device):
    start("O1", network(device))
    x = torch.randn(3, 8, device=device) * 1e6
    for norm in (FusedLayerNorm(8).to(device), FusedRMSNorm(8).to(device)):
        assert norm(x).dtype == F32
        assert norm(x).isfinite().all()
    assert fused_layer_norm_affine((x / 1e6).half(), x[0], x[1], (8,)).dtype == F32


@pytest.mark.parametrize("make", [nn.LSTM, nn.GRU, nn.LSTMCell])
def test_recurrent_layers(device, make):
    layer, x = make(4, 4).to(device), torch.randn(3, 4, device=device)
    expected = layer(x)[0]
    start("O1", layer)
    for given in (x, x.half()):
        torch.testing.assert_close(layer(given)[0].float(), expected, rtol=0, atol=4e-3)


def test_transformer_layer_in_evaluation(device):
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).to(device).eval()
    x = torch.randn(2, 3, 8, device=device)
    with torch.no_grad():
        expected = layer(x)
        start("O1", layer)
        torch.testing.assert_close(layer(x).float(), expected, rtol=0, atol=1e-2)


def test_binary_cross_entropy_refuses_only_fp16(device):
    start("O1", network(device))
    p = torch.full((2,), 0.5, device=device)
    assert functional.binary_cross_entropy(p, p).item() == pytest.approx(0.693147)
    with pytest.raises(NotImplementedError, match="binary_cross_entropy_with_logits"):
        nn.BCELoss()(p.half(), p)


def test_no_cast_weight_outlives_a_step_or_no_grad(device):
    model, optimizer = start("O1", nn.Linear(1, 1, bias=False).to(device), loss_scale=2)
    x = torch.ones(1, 1, device=device)
    nn.init.ones_(model.weight)
    with torch.no_grad():
        model(x)
    for expected in (1, 0.875, 0.75):
        optimizer.zero_grad()
        output = model(x)
        assert output.item() == expected
        backward(output.sum(), optimizer)
        optimizer.step()


def test_backward_and_step_have_no_casts(device):
    class Watching(torch.optim.SGD):
        def step(self, closure=None):
            seen.append(product_dtype(device))
            return super().step(closure)

    seen = []
    model, optimizer = start("O1", nn.Linear(1, 1, bias=False).to(device), Watching, loss_scale=2)
    x = torch.full((1, 1), 1 + 2**-20, device=device)
    with amp.disable_casts():
        loss = model(x).sum()
    assert torch.autograd.grad(loss, model.weight, retain_graph=True)[0] == x
    backward(loss, optimizer)
    assert model.weight.grad == x
    optimizer.step(lambda: seen.append(product_dtype(device)))
    assert seen == [F32, F16]


def test_custom_backward_has_the_casts_of_its_forward(device):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(w)
            return x @ w

        @staticmethod
        def backward(ctx, grad):
            return grad @ ctx.saved_tensors[0], None

    start("O1", network(device))
    x, w = torch.ones(1, 1, device=device).requires_grad_(), torch.ones(1, 1, device=device) / 3
    assert torch.autograd.grad(Product.apply(x, w), x)[0] == w.half()
    with amp.disable_casts():
        y = Product.apply(x, w)
    assert torch.autograd.grad(y, x)[0] == w


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_recomputes_with_the_same_casts(device, reentrant):
    model = nn.Sequential(nn.Linear(4, 4), nn.Softmax(1), nn.Linear(4, 1)).to(device)
    model, optimizer = start("O1", model, loss_scale=64)
    x, results = torch.randn(3, 4, device=device, requires_grad=True), []
    for run in (model, lambda x: checkpoint(model, x, use_reentrant=reentrant)):
        optimizer.zero_grad()
        backward(run(x).sum(), optimizer)
        results.append([p.grad for p in model.parameters()])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_nesting_with_autocast_and_disable_casts(device):
    model, _ = start("O1", nn.Linear(2, 2).to(device))
    x = torch.ones(2, device=device)
    with torch.autocast(device, BF16):
        assert model(x).dtype == BF16
        with amp.disable_casts():
            assert model(x).dtype == F32
    with torch.autocast(device, enabled=False):
        assert model(x).dtype == F32
    with pytest.raises(KeyError), amp.disable_casts():
        raise KeyError
    assert model(x).dtype == F16


def test_another_thread_has_the_casts_from_its_first_call_of_the_model(device):
    model, _ = start("O4", nn.Linear(2, 2).to(device))
    x, seen = torch.ones(2, device=device), []

    def work():
        with amp.disable_casts():
            seen.append(model(x).dtype)
        seen.extend([product_dtype(device), model(x).dtype, product_dtype(device)])

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert seen == [F32, F32, BF16, BF16]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_has_no_casts():
    start("O1", network())
    if (child := os.fork()) == 0:
        os._exit(int(is_autocast_enabled("cpu")))
    assert os.waitpid(child, 0)[1] == 0
    assert product_dtype() == F16


@pytest.mark.gpu
@pytest.mark.parametrize("moved_later", [False, True])
def test_training_on_the_gpu_leaves_the_cpu_alone(moved_later):
    model, _ = start("O1", network("cpu" if moved_later else "cuda"))
    assert model.cuda()(torch.randn(3, 4, device="cuda")).dtype == F16
    assert (product_dtype("cuda"), product_dtype("cpu")) == (F16, F32)


@pytest.mark.parametrize("options", [{"opt_level": "O0"}, {"opt_level": "O2"}, {"enabled": False}])
def test_a_later_call_leaves_torch_as_it_was(options):
    def settings():
        with torch.autocast("cpu"):
            dtypes = product_dtype(), torch.ones(1, dtype=BF16).exp().dtype
        backward_class = dict(vars(torch.autograd.function.BackwardCFunction))
        engine = getattr(torch.autograd, "_engine_run_backward", torch.autograd.backward)
        return dtypes, product_dtype(), torch.is_autocast_cache_enabled(), backward_class, engine

    before = settings()
    for level, dtype in (("O4", BF16), ("O1", F16)):
        start(level, network())
        assert product_dtype() == dtype
    amp.initialize(network(), **options)
    assert settings() == before


def test_decorators(device):
    def dtypes(x, y):
        return x[0].dtype, y.dtype, product_dtype(device)

    half, bf16 = amp.half_function(dtypes), amp.bfloat16_function(dtypes)
    full, promoted = amp.float_function(dtypes), amp.promote_function(dtypes)
    x = torch.ones(1, device=device)
    h = x.half()
    assert half([x], y=h) == (F32, F16, F32)
    start("O1", network(device))
    assert half([x], y=x) == (F16, F16, F16)
    assert bf16([x], h) == (BF16, BF16, F16)
    assert full([h], x.long()) == (F32, torch.int64, F32)
    assert promoted([h], y=x) == (F32, F32, F16)
    assert promoted([h], h) == (F16, F16, F16)
    with amp.disable_casts():
        assert half([x], x) == (F32, F32, F32)


def test_registration_lasts_while_there_are_casts(monkeypatch):
    class Kernels:
        @staticmethod
        def same(x):
            return x

    monkeypatch.setattr(_casts, "registered", [])
    sigmoid, h = torch.sigmoid, torch.ones(1, dtype=F16)
    module = SimpleNamespace(first=lambda x, y: x)
    amp.register_float_function(torch, "sigmoid")
    amp.register_promote_function(module, "first")
    start("O1", network())
    amp.register_half_function(Kernels, "same")
    assert torch.sigmoid(h).dtype == module.first(h, h.float()).dtype == F32
    assert Kernels().same(h.float()).dtype == F16
    start("O2", network())
    assert torch.sigmoid is sigmoid
    assert Kernels().same(h.float()).dtype == F32
    with pytest.raises(ValueError, match="torch has no function named 'sigmoyd'"):
        amp.register_half_function(torch, "sigmoyd")


def test_the_older_handle():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    handle = amp.init(allow_banned=True)
    weight = nn.Parameter(torch.ones(1, device=device))
    optimizer = handle.wrap_optimizer(torch.optim.SGD([weight], 1), num_loss=2)
    assert handle.is_active()
    assert product_dtype(device) == F16
    assert functional.binary_cross_entropy(weight.half(), weight.detach()).dtype == F32
    scales = []
    for factors in ((float("inf"), 1), (0.25, 0.5)):
        optimizer.zero_grad()
        for factor in factors:
            with optimizer.scale_loss(weight.sum() * factor) as scaled:
                scaled.backward()
            scales.append(scaled.item() / factor)
        optimizer.step()
    assert (weight.item(), scales[2:]) == (0.25, [32768, 65536])
    with handle.scale_loss(weight.sum(), optimizer) as scaled:
        assert scaled == 16384

    handle = amp.init(enabled=False)
    with handle.scale_loss(weight, optimizer) as scaled:
        assert scaled is weight
    assert not handle.is_active()
    assert product_dtype(device) == F32
