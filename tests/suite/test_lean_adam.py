"""FusedAdam with bf16 moments, remainders or stochastic rounding."""

import copy
import math
from functools import partial

import pytest
import torch
from torch import nn

from apex import amp
from apex.contrib.optimizers._sharded.weights import split
from apex.optimizers import FusedAdam, FusedAdamW

from . import reference
from .amp_support import backward, fresh_amp  # noqa: F401
from .old_torch import require_torch
from .optimizing import (
    BF16_MOMENTS,
    LEAN,
    give_gradients,
    new_params,
    saved_and_loaded,
    through_distributed_checkpoint,
    train,
    unit,
)
from .support import LAYOUTS, arranged, assert_close, exact, no_synchronisation, random, short

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
REMAINDERS = {"store_param_remainders": True}
MASTERS = {"capturable": True, "master_weights": True}
KINDS = {
    "lean": LEAN,
    "capturable": {**LEAN, "capturable": True},
    "rounding": {"stochastic_rounding": True},
    "first moment": {"exp_avg_dtype": BF16},
    "second moment": {"exp_avg_sq_dtype": BF16},
    "remainders": {**LEAN, **REMAINDERS},
    "remainders alone": {"stochastic_rounding": True, **REMAINDERS},
    "masters": {**LEAN, **MASTERS},
}
each_kind = pytest.mark.parametrize("options", KINDS.values(), ids=list(KINDS))
each_16_bits = pytest.mark.parametrize("dtype", [BF16, FP16], ids=short)


def _arguments(device):
    lists = [[random(shape, BF16, device).abs() for shape in (3, (2, 5))] for _ in "gpmv"]
    remainders = [torch.zeros_like(p, dtype=torch.int16) for p in lists[1]]
    settings = 0.9, 0.99, 1e-8, True, True, 0.1, True, 7, [0, 5]
    return *lists, remainders, 0.1, None, 1, None, None, None, *settings


OPERATOR_ARGUMENTS = {"lean_adam": _arguments}


def weight_of(param, state):
    """Return all that the optimizer knows of a parameter's value."""
    if "param_remainder" in state:
        return (param.detach().float().view(torch.int32) + state["param_remainder"]).view(FP32)
    return state.get("master_param", param.detach())


def assert_equal(first, second):
    for one, other in zip(first.param_groups[0]["params"], second.param_groups[0]["params"]):
        assert torch.equal(one, other)
        torch.testing.assert_close(first.state[one], second.state[other], rtol=0, atol=0)


def assert_is_a_neighbour(actual, expected):
    info, noise = torch.finfo(actual.dtype), 2e-6 * expected.abs().max()
    spacing = expected.abs().clamp(min=info.smallest_normal).log2().floor().exp2() * info.eps
    assert ((exact(actual) - expected).abs() < spacing + noise).all()


@each_kind
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32, torch.float64], ids=short)
def test_each_step_is_adams_but_for_one_rounding(device, options, dtype):
    shapes = (), 7, (33, 5), 8192, 16384 + 2051
    params = [nn.Parameter(random(shape, dtype, device)) for shape in shapes]
    params += [nn.Parameter(random((9, 8), dtype, device, layout)) for layout in LAYOUTS]
    params += [nn.Parameter(random(3, FP32, device))]
    optimizer = FusedAdam([*params, unit(device, 0, dtype)], 0.125, weight_decay=0.3, **options)
    before = [[exact(p), exact(p) * 0, exact(p) * 0] for p in params]
    for step in (1, 2, 3):
        give_gradients(params, step)
        grads = [exact(p.grad) for p in params]
        optimizer.adam_w_mode = mode = step % 2
        optimizer.step()
        for index, (param, g) in enumerate(zip(params, grads)):
            state = optimizer.state[param]
            stored = weight_of(param, state), state["exp_avg"], state["exp_avg_sq"]
            settings = 0.125, 0.9, 0.999, 1e-8, step, mode, True, 0.3
            right = reference.adam(g, *before[index], *settings)
            for place, (ours, expected) in enumerate(zip(stored, right)):
                if ours.element_size() == 2 and (place or "stochastic_rounding" in options):
                    assert_is_a_neighbour(ours, expected)
                else:
                    assert_close(ours, expected, torch.promote_types(ours.dtype, FP32), 4.0)
            assert_close(param, exact(stored[0]), scale=0.0)
            assert torch.equal(exact(param.grad), g)
            for key in ("exp_avg", "exp_avg_sq"):
                wanted = options.get(f"{key}_dtype", FP32)
                assert state[key].dtype == (param.dtype if param.element_size() == 8 else wanted)
            before[index] = [exact(tensor) for tensor in stored]


@pytest.mark.parametrize(
    ("dtype", "start", "spacing"),
    [(BF16, 1.5, 2**-7), (BF16, -1.5, 2**-7), (FP16, -1.5, 2**-10), (FP16, 2**-18, 2**-24)],
    ids=short,
)
def test_rounding_is_unbiased_and_independent(device, dtype, start, spacing):
    count, chance, moves = 2**15, 0.3, []
    param = unit(device, count, dtype)
    optimizer = FusedAdam([param], chance * spacing, betas=(0, 0), eps=0, **LEAN)
    for _ in range(8):
        param.data.fill_(start)
        optimizer.step()
        moves.append((start - exact(param)) / spacing)
    moves = torch.stack(moves)
    assert moves.unique().tolist() == [0, 1]
    errors = (moves - chance) / math.sqrt(chance * (1 - chance))
    of_steps = errors @ errors.T / count
    of_neighbours = [(errors * errors.roll(gap, 1)).mean(1) for gap in (1, 2, 8, 2048, 8192)]
    for means in (errors.mean(1), of_steps.triu(1), *of_neighbours):
        assert means.abs().max() < 4.5 / math.sqrt(count)


@pytest.mark.parametrize("options", [LEAN, BF16_MOMENTS])
def test_a_second_moment_decays_and_small_steps_add_up(device, options):
    param = unit(device, 4096, BF16)
    optimizer = FusedAdam([param], lr=1e-3, weight_decay=0.5, eps=1e9, **options)
    optimizer.step()
    param.grad.zero_()
    for _ in range(299):
        optimizer.step()
    squares = exact(optimizer.state[param]["exp_avg_sq"])
    assert squares.mean() == pytest.approx(0.001 * 0.999**299, rel=0.004)
    assert exact(param).mean() == pytest.approx(0.9995**300 if options is LEAN else 1, rel=0.004)


@each_16_bits
@pytest.mark.parametrize("name", ["lean", "remainders"])
def test_exact_values_stay_and_a_nan_spreads(device, dtype, name):
    values = torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(dtype)
    param, spoilt = nn.Parameter(values.clone()), unit(device, 100, dtype)
    param.grad = torch.zeros_like(param)
    spoilt.grad.view(torch.int16).fill_(0x7FFF)
    FusedAdam([param, spoilt], **KINDS[name]).step()
    torch.testing.assert_close(param.detach(), values, rtol=0, atol=0, equal_nan=True)
    assert spoilt.isnan().all()


def test_remainders_are_those_of_fp32_weights(device):
    narrow = new_params(device, BF16)
    wide = [nn.Parameter(param.detach().float()) for param in narrow]
    ours, theirs = (FusedAdam(params, **REMAINDERS) for params in (narrow, wide))
    for step in range(4):
        give_gradients(narrow, step)
        for one, other in zip(narrow, wide):
            other.grad = one.grad.float()
        ours.step()
        theirs.step()
    for one, other in zip(narrow, wide):
        rounded, remainder = split(other.detach())
        assert torch.equal(one.float(), rounded)
        assert torch.equal(ours.state[one]["param_remainder"], remainder)
        assert "param_remainder" not in theirs.state[other]


@pytest.mark.parametrize("value", [0.0, -0.0, 0.5])
@pytest.mark.parametrize("name", ["remainders", "masters"])
def test_a_written_parameter_wins(device, name, value):
    params = new_params(device, BF16)
    train(optimizer := FusedAdam(params, **KINDS[name]), range(2))
    params[2].data.fill_(value)
    optimizer.param_groups[0]["lr"] = 0.0
    optimizer.step()
    assert (params[2] == value).all()


def test_the_noise_depends_on_the_seed_the_step_and_the_index_alone(device):
    values = random(9001, BF16, device)

    def trained(before=0, layout="contiguous", **options):
        param = nn.Parameter(arranged(values, layout))
        others = [unit(device, 5, BF16) for _ in range(before)]
        optimizer = FusedAdamW([*others, param], **LEAN, **options)
        torch.manual_seed(before)  # as ranks differ
        for step in range(3):
            give_gradients([param], step)
            optimizer.step()
        return param

    first = trained()
    for same in (trained(200), trained(layout="misaligned"), trained(capturable=True)):
        assert torch.equal(same, first)
    assert (trained(rounding_seed=2**40) != first).float().mean() > 0.1


@each_kind
@pytest.mark.parametrize("way", ["state_dict", "copy", "distributed"])
def test_a_run_resumes_bit_for_bit(device, options, way):
    model, new_model = (nn.ParameterList(new_params(device, BF16)) for _ in range(2))
    train(optimizer := FusedAdam(model, rounding_seed=5, **options), range(3))
    if way == "copy":
        new = copy.deepcopy(optimizer)
    elif way == "distributed":
        require_torch((2, 4), "a distributed checkpoint without a process group")
        through_distributed_checkpoint(
            model, optimizer, new_model, new := FusedAdam(new_model, **options)
        )
    else:
        # The checkpoint brings its settings.
        new = FusedAdam(new_model, **{key: options[key] for key in MASTERS if key in options})
        new.load_state_dict(saved_and_loaded(optimizer.state_dict()))
        new_model.load_state_dict(model.state_dict())
    for each in (optimizer, new):
        train(each, range(3, 6))
    assert_equal(optimizer, new)
    assert new.param_groups[0]["exp_avg_dtype"] is options.get("exp_avg_dtype", FP32)


def test_a_checkpoint_with_masters_becomes_lean(device):
    params = new_params(device, BF16)
    train(old := FusedAdam(params, **MASTERS), range(3))
    # A tie that was rounded towards zero.
    params[2].data[0], old.state[params[2]]["master_param"][0] = 1.0, 1 + 2**-8
    new = FusedAdam([{"params": params, **BF16_MOMENTS, **REMAINDERS}])
    new.load_state_dict(old.state_dict())
    for param in params:
        theirs, ours = old.state[param], new.state[param]
        assert_close(weight_of(param, ours), exact(theirs["master_param"]), scale=0.1)
        assert torch.equal(ours["exp_avg_sq"], theirs["exp_avg_sq"].to(BF16))
        assert "master_param" not in ours


def test_the_defaults_add_no_key():
    optimizer = FusedAdam([unit("cpu")], exp_avg_dtype=FP32, stochastic_rounding=False)
    assert not {*LEAN, *REMAINDERS, "rounding_seed"} & {*optimizer.state_dict()["param_groups"][0]}


def test_a_group_obeys_its_own_settings_and_their_changes(device):
    first, second = unit(device, 3, BF16), unit(device, 3, BF16)
    optimizer = FusedAdam([{"params": [first]}, {"params": [second], **BF16_MOMENTS, **REMAINDERS}])

    def dtypes():
        optimizer.step()
        states = (optimizer.state[param].values() for param in (first, second))
        return [[each.dtype for each in state if torch.is_tensor(each)] for state in states]

    assert dtypes() == [[FP32, FP32], [BF16, BF16, torch.int16]]
    optimizer.param_groups[0]["exp_avg_dtype"] = BF16
    optimizer.param_groups[1].update(exp_avg_dtype=FP32, store_param_remainders=False)
    assert dtypes() == [[BF16, FP32], [FP32, BF16]]
    assert_close(optimizer.state[first]["exp_avg_sq"], torch.full((3,), 0.001999).double())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"exp_avg_sq_dtype": FP16}, "vanish.*torch.bfloat16"),
        ({"exp_avg_dtype": "int8"}, "exp_avg_dtype is 'int8'"),
        ({**LEAN, "rounding_seed": -1}, "rounding_seed"),
        (REMAINDERS, "Leave out master_weights"),
    ],
)
def test_what_cannot_work_is_refused(options, words):
    param = unit("cpu", 1, BF16)
    with pytest.raises(ValueError, match=words):
        FusedAdam([param], **MASTERS, **options)
    optimizer = FusedAdam([param], **MASTERS)
    saved = optimizer.state_dict()
    saved["param_groups"][0].update(options)
    with pytest.raises(ValueError, match=words):
        optimizer.load_state_dict(saved)
    optimizer.param_groups[0].update(options)
    with pytest.raises(ValueError, match=words):
        optimizer.step()


def test_an_fp16_parameter_has_no_remainders(device):
    params = [unit(device, 1, BF16), unit(device, 1, FP16)]
    with pytest.raises(RuntimeError, match="stochastic_rounding=True"):
        FusedAdam(params, lr=0.5, **REMAINDERS).step()
    assert params[0] == 1


@pytest.mark.filterwarnings("ignore:GradScaler is going to stop")
@pytest.mark.parametrize("capturable", [False, True])
def test_a_grad_scaler_skips_and_unscales(device, capturable):
    require_torch((2, 3), "a GradScaler for every device")
    params = new_params(device)
    twins = copy.deepcopy(params)
    scaled, plain = (FusedAdam(each, capturable=capturable, **LEAN) for each in (params, twins))
    scaler = torch.amp.GradScaler(device, 64)
    for step in range(3):
        give_gradients(params, step)
        for param in params:
            param.grad = scaler.scale(param.grad + (math.inf if step == 1 else 0))
        scaler.step(scaled)
        scaler.update()
    train(plain, [0, 2])
    assert_equal(scaled, plain)


def test_amp_keeps_its_masters_beside_bf16_moments(device):
    model = nn.Linear(4, 4, device=device)
    twin = copy.deepcopy(model)
    ours, plain = (FusedAdam(each.parameters(), **KINDS["remainders"]) for each in (model, twin))
    amp.initialize(model, ours, opt_level="O5", verbosity=0)
    for _ in range(3):
        for each, optimizer, run in ((model, ours, backward), (twin, plain, None)):
            optimizer.zero_grad()
            loss = each(torch.ones(1, 4, device=device)).sum()
            run(loss, optimizer) if run else loss.backward()
            optimizer.step()
    for master, param in zip(amp.master_params(ours), twin.parameters()):
        assert torch.equal(master, param)
        assert ours.state[master]["exp_avg_sq"].dtype == BF16


def test_a_compiled_step_is_the_same(device):
    params = new_params(device, BF16)
    compiled, plain = (FusedAdam(each, **LEAN) for each in (params, copy.deepcopy(params)))
    compiled.step = torch.compile(compiled.step, backend="aot_eager")
    for optimizer in (compiled, plain):
        train(optimizer, range(3))
    assert_equal(compiled, plain)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "bytes_each"), [("capturable", 4), ("lean", 4), ("remainders", 6)]
)
def test_a_step_neither_waits_nor_takes_more_memory_than_its_state(name, bytes_each):
    optimizer = FusedAdam([unit("cuda", count := 2**22, BF16)], **KINDS[name])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with no_synchronisation():
        optimizer.step()
        optimizer.step()
    assert torch.cuda.max_memory_allocated() - before < (bytes_each + 0.5) * count


@pytest.mark.gpu
@pytest.mark.graph
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("name", ["lean", "remainders", "masters"])
def test_a_graph_rounds_anew_in_each_replay(name):
    make = partial(FusedAdam, **{**KINDS[name], "capturable": True})
    captured, plain = (make([unit("cuda", 5000, BF16)]) for _ in range(2))
    captured.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured.step()
    for step in [graph.replay] * 3 + [plain.step] * 4:
        step()
    assert_equal(captured, plain)

    on_host = FusedAdam([unit("cuda", 1, BF16)], bias_correction=False, **LEAN)
    on_host.step()
    with pytest.raises(RuntimeError, match="capturable"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        on_host.step()
