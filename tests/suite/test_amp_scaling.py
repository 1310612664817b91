"""amp.scale_loss and the loss scale."""

import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import distributed, nn

from apex import amp
from apex.amp import _amp_state
from apex.amp.scaler import LossScaler

from .amp_support import Weights, backward, firsts, fresh_amp, grads, start  # noqa: F401

INF = float("inf")
each_level = pytest.mark.parametrize("level", ["O1", "O2"])


def scales():
    return [entry["loss_scale"] for entry in amp.state_dict().values()]


@given(st.lists(st.booleans(), max_size=30))
def test_dynamic_scale_follows_its_rule(overflows):
    scaler = LossScaler("dynamic", 8.0, scale_window=3, min_loss_scale=2.0, max_loss_scale=16.0)
    exponent, clean = 3, 0
    for overflow in overflows:
        scaler._overflow_buf.fill_(overflow)
        assert scaler.update_scale() == overflow
        clean = 0 if overflow else clean + 1
        exponent = min(max(exponent - overflow + (clean > 0 and clean % 3 == 0), 1), 4)
        assert scaler.loss_scale() == 2**exponent


def test_limits_and_window():
    model, optimizer = start("O1", Weights(), min_loss_scale=4, max_loss_scale=8)
    history = scales()
    for factor in (INF, INF):
        backward(model(factor), optimizer)
        history += scales()
    amp.load_state_dict({"loss_scaler0": {"loss_scale": 4.0, "unskipped": 1998}})
    for _ in range(2):
        backward(model(1), optimizer)
        history += scales()
    assert history == [8, 4, 4, 4, 8]


@each_level
@pytest.mark.parametrize("bad", [INF, float("nan")])
def test_overflow_skips_one_step(device, level, bad, capsys):
    model, optimizer = start(level, Weights(device), torch.optim.Adam)
    _amp_state.verbosity = 1
    backward(model(0.25, bad), optimizer)
    optimizer.step()
    assert (firsts(model.parameters()), scales(), len(optimizer.state)) == ([1, 1], [32768], 0)
    assert "Gradient overflow" in capsys.readouterr().out
    model.zero_grad()
    backward(model(0.25), optimizer)
    optimizer.step()
    assert firsts(model.parameters()) == pytest.approx([0.875, 1])


@each_level
def test_static_scale_never_skips(level):
    model, optimizer = start(level, Weights(), loss_scale=4)
    backward(model(INF, 1), optimizer)
    optimizer.step()
    assert (firsts(model.parameters()), scales()) == ([-INF, 0.875], [4])


_FACTOR = st.sampled_from([None, -1, 0.5, 2])
_PASS = st.tuples(_FACTOR, _FACTOR, st.integers(0, 1), st.booleans())
_ZERO = st.tuples(st.sampled_from(["model", "optimizer"]), st.booleans())


@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
@settings(max_examples=25)
@given(actions=st.lists(st.one_of(_PASS, _PASS, _ZERO), max_size=6))
def test_gradients_accumulate_as_without_amp(device, level, actions):
    model, optimizer = start(level, Weights(device), loss_scale="dynamic", num_losses=2)
    for scaler, scale in zip(_amp_state.loss_scalers, (16.0, 128.0)):
        scaler._loss_scale = scale
    expected, delayed = [0, 0], False
    for action in [*actions, (0.5, None, 0, False)]:
        if len(action) == 2 and not (delayed and action[0] == "model"):
            (model if action[0] == "model" else optimizer).zero_grad(set_to_none=action[1])
            expected = [0, 0]
        elif len(action) == 4 and action[:2] != (None, None):
            *factors, loss_id, delayed = action
            backward(model(*factors), optimizer, loss_id=loss_id, delay_unscale=delayed)
            expected = [total + (factor or 0) for total, factor in zip(expected, factors)]
    assert [grad or 0 for grad in grads(optimizer)] == expected
    assert [grad or 0 for grad in firsts(p.grad for p in model.parameters())] == expected


@each_level
def test_delayed_gradients_stay_scaled_until_the_step(level):
    model, optimizer = start(level, Weights(), loss_scale=8)
    backward(model(1), optimizer, delay_unscale=True)
    assert model.a.grad[0] == 8
    optimizer.step()
    assert model.a[0] == 0.875


@each_level
def test_zero_grad_and_step_inside_the_block(level):
    model, optimizer = start(level, Weights(), max_loss_scale=8)
    for factor in (INF, 1, 1):
        with amp.scale_loss(model(factor), optimizer) as scaled:
            optimizer.zero_grad()
            scaled.backward()
            optimizer.step()
    assert (model.a[0], scales()) == (0.75, [4])


@each_level
def test_delayed_overflow_check(device, level):
    model, optimizer = start(level, Weights(device))
    backward(model(INF, 0.25), optimizer, delay_overflow_check=True)
    assert (grads(optimizer), scales()) == ([INF, 0.25], [65536])
    backward(model(0.25), optimizer)
    optimizer.step()
    assert (firsts(model.parameters()), scales()) == ([1, 1], [32768])


@each_level
def test_several_losses_models_and_optimizers(device, level):
    first, second = models = [Weights(device), Weights(device)]
    optimizers = [torch.optim.SGD(model.parameters(), 1) for model in models]
    amp.initialize(models, optimizers, opt_level=level, num_losses=2, max_loss_scale=64)
    backward(first(INF), optimizers[0], loss_id=0)
    backward(first(1) + second(0.5), optimizers, loss_id=1)
    for optimizer in optimizers:
        optimizer.step()
    assert (firsts([first.a, second.a]), scales()) == ([1, 0.5], [32, 64])
    with pytest.raises(IndexError, match="num_losses=2"):
        backward(first(1), optimizers, loss_id=2)


@each_level
def test_parameter_in_two_optimizers(level):
    model = Weights()
    optimizers = [torch.optim.SGD(params, 0.25) for params in ([model.a], model.parameters())]
    amp.initialize(model, optimizers, opt_level=level, loss_scale=16)
    backward(model(1, 1), optimizers)
    for optimizer in optimizers:
        optimizer.step()
    assert firsts(model.parameters()) == [0.5, 0.75]


@each_level
def test_exception_leaves_the_earlier_gradients(level):
    model, optimizer = start(level, Weights(), loss_scale=8)
    backward(model(1), optimizer)
    with pytest.raises(MemoryError), amp.scale_loss(model(2, 2), optimizer) as scaled:
        scaled.backward()
        raise MemoryError
    assert grads(optimizer) == [1, None]


@each_level
def test_sparse_gradients(device, level):
    table = nn.Embedding.from_pretrained(torch.ones(3, 1), freeze=False, sparse=True)
    model, optimizer = start(level, table.to(device), max_loss_scale=64)
    for factors in ((INF,), (1, 2)):
        optimizer.zero_grad()
        for factor in factors:
            backward(model(torch.tensor([0, 0, 2], device=device)).sum() * factor, optimizer)
        optimizer.step()
    assert (model.weight.flatten().tolist(), scales()) == ([0.25, 1, 0.625], [32])


@each_level
@pytest.mark.parametrize("as_view", [False, True])
def test_torch_s_distributed_data_parallel(level, as_view, tmp_path, monkeypatch):
    def doubling(_, bucket):
        """Stands for a second process: only what goes through here is synchronized."""
        future = torch.futures.Future()
        future.set_result(bucket.buffer().mul_(2))
        return future

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model, optimizer = start(level, Weights(), loss_scale=8)
        wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=as_view)
        wrapped.register_comm_hook(None, doubling)
        for _ in range(2):
            wrapped.zero_grad(set_to_none=False)
            with wrapped.no_sync():
                backward(wrapped(1, 2), optimizer)
            backward(wrapped(0.5, 1), optimizer)
            assert grads(optimizer) == [3, 6]
            backward(wrapped(1, 1), optimizer)
            assert grads(optimizer) == [5, 8]
    finally:
        # As the group's last owner, the wrapper would hold the GIL and wait for gloo's threads,
        # which can be waiting for the GIL.
        wrapped = None
        distributed.destroy_process_group()


def test_scale_loss_needs_initialize_and_an_optimizer():
    with pytest.raises(RuntimeError, match=r"before amp\.initialize"):
        backward(torch.ones(()), [])
    model, _ = start("O1", Weights())
    with pytest.raises(TypeError, match="given a Weights"):
        backward(model(1), model)


def test_loading_the_scales():
    entry = {"loss_scale": 8.0, "unskipped": 5}
    with pytest.raises(RuntimeError, match=r"Call amp\.initialize first"):
        amp.load_state_dict({"loss_scaler0": entry})
    start("O2", Weights(), num_losses=2)
    with pytest.raises(RuntimeError, match="'model'"):
        amp.load_state_dict({"loss_scaler0": entry, "model": {}})
    with pytest.raises(RuntimeError, match="loss_scaler1 lacks"):
        amp.load_state_dict({"loss_scaler0": entry, "loss_scaler1": {}})
    assert scales() == [65536, 65536]
    with pytest.warns(UserWarning, match="num_losses=2"):
        amp.load_state_dict({"loss_scaler0": entry})
    assert scales() == [8, 65536]
    assert amp.state_dict({"epoch": 1})["loss_scaler0"] == entry


@pytest.mark.gpu
@each_level
@pytest.mark.parametrize(("loss_scale", "expected"), [("dynamic", 1), (8, 0)])
def test_synchronizations(level, loss_scale, expected):
    model, optimizer = start(level, Weights("cuda"), loss_scale=loss_scale)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            for _ in range(2):
                backward(model(0.25, 0.25), optimizer)
            optimizer.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(w.message) for w in caught) == 2 * expected
