import copy
import io
import math
import pickle
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from apex import fp16_utils as utils
from apex.fp16_utils import DynamicLossScaler, FP16_Optimizer, LossScaler
from apex.optimizers import FusedAdam

from .old_torch import require_torch
from .support import assert_close, exact, random, short

each_16_bit = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=short)


def wrapped(device, dtype=torch.float16, inner=torch.optim.Adam, lr=1e-2, **options):
    params = [random(5, held, device).requires_grad_() for held in (dtype, torch.float32)]
    return params, FP16_Optimizer(inner(params, lr=lr), verbose=False, **options)


def dynamic(scale=4.0, window=2):
    arguments = {"init_scale": scale, "scale_window": window}
    return {"dynamic_loss_scale": True, "dynamic_loss_args": arguments}


def linear_loss(params, slopes):
    return sum((param.float() * slopes).sum() for param in params)


@each_16_bit
@pytest.mark.parametrize(
    "options", [{"static_loss_scale": 128.0}, dynamic()], ids=["static", "dynamic"]
)
def test_steps_follow_float64(device, dtype, options):
    params, optimizer = wrapped(device, dtype, **options)
    wide = [exact(param).requires_grad_() for param in params]
    reference = torch.optim.Adam(wide, lr=1e-2)
    for step in range(5):
        # Whole numbers, so that the 16-bit gradients add up without rounding.
        parts = torch.randint(-9, 9, (3, 5)).float().to(device)
        optimizer.zero_grad(set_grads_to_None=step == 2)
        for number, slopes in enumerate(parts):
            optimizer.backward(linear_loss(params, slopes), update_master_grads=number != step)
        if step == 2:
            optimizer.update_master_grads()
        for param in wide:
            param.grad = exact(parts.sum(0))
        assert_close(optimizer.clip_master_grads(3.0), nn.utils.clip_grad_norm_(wide, 3.0))
        for grad, param in zip(optimizer.inspect_master_grad_data()[0], wide):
            assert_close(grad, param.grad)
        optimizer.step()
        reference.step()
    master = optimizer.fp32_from_fp16_groups[0][0]
    assert_close(master, wide[0].detach())
    assert_close(params[1], wide[1].detach())
    assert torch.equal(params[0], master.to(dtype))


@pytest.mark.parametrize("culprit", [0, 1])
def test_overflow_skips_the_step(device, culprit, capsys):
    params, optimizer = wrapped(device, **dynamic())
    optimizer.verbose = True
    before = copy.deepcopy(params)
    optimizer.backward(linear_loss(params, 1) + params[culprit].sum() * math.inf)
    assert (optimizer.overflow, optimizer.loss_scale) == (True, 2)
    assert (optimizer.clip_master_grads(1), optimizer.inspect_master_grad_data()) == (-1, None)
    optimizer.step()
    assert all(map(torch.equal, params, before))
    assert not optimizer.state
    assert "step skipped" in capsys.readouterr().out


def test_static_scale_never_skips():
    params, optimizer = wrapped("cpu")
    optimizer.backward(linear_loss(params, math.inf))
    optimizer.step()
    assert params[0].isnan().all()


@each_16_bit
@pytest.mark.parametrize("inner", [torch.optim.Adam, FusedAdam])
def test_resume_is_exact_and_loads_weights_only(device, dtype, inner):
    require_torch((2, 4), "add_safe_globals")

    def train(params, optimizer):
        for factor in (1, math.inf, 2, 3, 1):
            optimizer.zero_grad()
            optimizer.backward(sum(param.float().sin().sum() for param in params) * factor)
            optimizer.step()

    params, optimizer = wrapped(device, dtype, inner, **dynamic())
    train(params, optimizer)
    torch.save([params, optimizer.state_dict()], file := io.BytesIO())
    clone = pickle.loads(pickle.dumps(optimizer))
    train(params, optimizer)

    loaded, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert list(state) == [
        *("loss_scaler", "dynamic_loss_scale", "overflow", "first_closure_call_this_step"),
        *("optimizer_state_dict", "fp32_from_fp16"),
    ]
    resumed = FP16_Optimizer(inner(loaded), verbose=False)
    resumed.load_state_dict(state)
    for other in (resumed, clone):
        train(other.all_fp16_params + other.all_fp32_from_fp32_params, other)
        assert all(
            map(torch.equal, other.param_groups[0]["params"], optimizer.param_groups[0]["params"])
        )
        assert torch.equal(other.fp16_groups[0][0], params[0])
        assert vars(other.loss_scaler) == vars(optimizer.loss_scaler)


def test_stored_scalers_load():
    stored = (
        b"\x80\x02capex.fp16_utils.loss_scaler\nDynamicLossScaler\n)\x81}(Vcur_scale\nK\x08"
        b"Vcur_iter\nK\x04Vlast_overflow_iter\nK\x01Vscale_factor\nK\x02Vscale_window\nK\x03ub."
    )
    of_amp = SimpleNamespace(_loss_scale=8.0, _unskipped=2, _scale_seq_len=3)
    for scaler in (pickle.loads(stored), of_amp):
        params, optimizer = wrapped("cpu", **dynamic())
        optimizer.load_state_dict({**optimizer.state_dict(), "loss_scaler": scaler})
        assert optimizer.loss_scaler.cur_scale == 8
        optimizer.backward(linear_loss(params, 1))
        assert optimizer.loss_scale == 16


def test_wrong_checkpoint_changes_nothing():
    _, optimizer = wrapped("cpu")
    state = wrapped("cpu", lr=5.0, static_loss_scale=8.0)[1].state_dict()
    for wrong, message in [
        (state["optimizer_state_dict"], "lacks loss_scaler"),
        ({**state, "fp32_from_fp16": [[torch.ones(1)]]}, "same parameters"),
        ({**state, "loss_scaler": 8.0}, "must be a loss scaler"),
    ]:
        with pytest.raises((KeyError, ValueError, TypeError), match=message):
            optimizer.load_state_dict(wrong)
        assert (optimizer.loss_scale, optimizer.param_groups[0]["lr"]) == (1, 1e-2)


def test_closure_is_repeated_until_the_scale_fits(device):
    params, optimizer = wrapped(device, inner=torch.optim.LBFGS, lr=1, **dynamic(2**20, 1000))
    target = 2

    def closure():
        optimizer.zero_grad()
        loss = sum((param.float() - target).square().sum() for param in params)
        optimizer.backward(loss)
        return loss

    optimizer.step(closure)
    assert all((param - 2).abs().max() < 1e-2 for param in params)
    assert optimizer.loss_scale < 2**16
    target = math.nan
    with pytest.raises(FloatingPointError, match="even at loss scale 1"):
        optimizer.step(closure)


def test_later_groups_schedulers_and_unused_frozen_and_sparse_parameters(device):
    params, optimizer = wrapped(device, inner=torch.optim.SGD, lr=0.5, static_loss_scale=4.0)
    table = nn.Embedding(3, 1, sparse=True).to(device).half()
    nn.init.zeros_(table.weight)
    frozen = torch.ones(1, dtype=torch.float16, device=device)
    optimizer.add_param_group({"params": [table.weight, frozen]})
    with pytest.raises(ValueError, match="more than one"):
        optimizer.add_param_group({"params": params[0]})
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for _ in range(2):
        optimizer.zero_grad()
        optimizer.backward(table(torch.tensor([1, 1], device=device)).sum())
        optimizer.step()
        scheduler.step()
    assert table.weight.flatten().tolist() == [0, -1.5, 0]
    assert optimizer.inspect_master_grad_data()[0] == [None, None]
    assert [len(group) for group in optimizer.fp32_from_fp16_groups] == [1, 1]


def test_existing_state_moves_to_the_master_in_fp32():
    inner = torch.optim.Adagrad([random(2, torch.float16).requires_grad_()])
    ((master, state),) = FP16_Optimizer(inner).state.items()
    assert master.dtype == state["sum"].dtype == torch.float32


@given(st.lists(st.booleans(), max_size=30), st.integers(1, 4))
def test_dynamic_scale_halves_and_doubles(overflows, window):
    scaler, scale, clean = DynamicLossScaler(8, 2.0, window), 8, 0
    for overflow in overflows:
        scaler.update_scale(overflow)
        clean = 0 if overflow else clean + 1
        if overflow:
            scale = max(scale / 2, 1)
        elif clean == window:
            scale, clean = scale * 2, 0
        assert scaler.loss_scale == scale


def test_scalers(device):
    param = torch.ones(2, device=device, requires_grad=True)
    for scaler in (LossScaler(2**32), DynamicLossScaler()):
        param.grad = None
        scaler.backward(param.sum())
        assert param.grad.tolist() == [2**32] * 2
        assert not scaler.has_overflow([param, torch.ones(1)])
        param.grad[1] = math.nan
        assert scaler.has_overflow([param]) == isinstance(scaler, DynamicLossScaler)
        assert scaler.scale_gradient(None, (torch.ones(()), None), None) == (2**32, None)
    for wrong in (0, math.inf, "dynamic", None):
        with pytest.raises(ValueError, match="positive, finite"):
            LossScaler(wrong)


def test_casts_spare_affine_batch_norms_and_integers(device):
    def network():
        layers = nn.Embedding(4, 2), nn.BatchNorm1d(2), nn.BatchNorm1d(2, affine=False)
        model = nn.Sequential(*layers).to(device)
        model[1].weight.data.fill_(1 + 2**-20)
        return model

    rows = torch.arange(4, device=device)
    for convert in (utils.network_to_half, utils.FP16Model):
        assert convert(model := network())(rows).dtype == torch.float16
        assert model[1].weight.tolist() == [1 + 2**-20] * 2
        assert [buffer.dtype for buffer in model[2].buffers()] == [torch.half] * 2 + [torch.int64]
        assert convert(nn.Identity())(rows.float()).dtype == torch.float16
    model = utils.BN_convert_float(network().half())
    assert [p.dtype for p in model.parameters()] == [torch.half, torch.float, torch.float]
    (model := network())(rows).sum().backward()
    utils.convert_module(model, torch.bfloat16)
    assert model[0].weight.dtype == torch.float32
    assert utils.convert_network(model, torch.bfloat16)[0].weight.grad.dtype == torch.bfloat16


def test_a_cast_recurrent_layer_runs(device):
    lstm = utils.convert_network(nn.LSTM(2, 2).to(device), torch.float64)
    assert lstm(random((3, 1, 2), torch.float64, device))[0].dtype == torch.float64


@pytest.mark.parametrize("flat", [False, True])
def test_master_lists(device, flat):
    model = nn.Sequential(nn.Linear(2, 3).half(), nn.Linear(3, 1)).to(device)
    model[1].bias.requires_grad_(False)
    params, masters = utils.prep_param_lists(model, flat)
    assert (len(params), len(masters)) == (3, 1 if flat else 3)
    for param in params[:2]:
        param.grad = torch.randn_like(param)
    expected = [exact(p) - (0 if p.grad is None else exact(p.grad)) for p in params]
    utils.model_grads_to_master_grads(params, masters, flat)
    torch.optim.SGD(masters, 1).step()
    with pytest.raises(ValueError, match="same flat_master"):
        utils.master_params_to_model_params(params, masters, not flat)
    utils.master_params_to_model_params(params, masters, flat)
    for param, value in zip(params, expected):
        assert_close(param, value)


def test_small_functions():
    assert [utils.to_python_float(t) for t in (torch.tensor([2.0]), [2.0], 2.0)] == [2.0] * 3
    param = torch.zeros(2, requires_grad=True)
    param.grad = torch.tensor([3.0, 4.0])
    assert utils.clip_grad_norm([param], 1) == 5
    assert param.grad.tolist() == pytest.approx([0.6, 0.8])
