"""Master weights behave alike, whoever keeps them."""

from functools import partial

import pytest
import torch
from torch import nn

from apex import amp, fp16_utils, optimizers
from apex.contrib import optimizers as older
from apex.optimizers._masters import Masters

from .amp_support import Weights, backward, fresh_amp  # noqa: F401
from .old_torch import require_torch
from .optimizing import saved_and_loaded, through_distributed_checkpoint
from .support import LAYOUTS, arranged, random

BF16 = torch.bfloat16
# Far below the last place of a 16-bit 1.
TINY = 2**-14


def own(make, model, dtype, **options):
    optimizer = make(model.to(dtype).parameters(), lr=TINY, eps=0.0, weight_decay=0, **options)
    return optimizer, torch.Tensor.backward, lambda: optimizer.param_groups_master[0]["params"]


def mixed_lamb(model, dtype):
    return own(optimizers.FusedMixedPrecisionLamb, model, dtype, reduced_precision_dtype=dtype)


def by_amp(make, model, dtype):
    level, optimizer = "O5" if dtype == BF16 else "O2", make(model.parameters(), lr=TINY)
    amp.initialize(model, optimizer, opt_level=level, loss_scale=4, verbosity=0)
    return (
        optimizer,
        partial(backward, optimizers=optimizer),
        lambda: [*amp.master_params(optimizer)],
    )


def wrapped(wrapper, make, model, dtype):
    optimizer = wrapper(make(model.to(dtype).parameters(), lr=TINY), static_loss_scale=4)
    return optimizer, optimizer.backward, lambda: optimizer.param_groups[0]["params"]


KEEPERS = {
    "FusedAdam": partial(own, optimizers.FusedAdam, capturable=True, master_weights=True),
    "mixed LAMB": mixed_lamb,
    "amp": partial(by_amp, optimizers.FusedSGD),
    "amp with torch": partial(by_amp, torch.optim.SGD),
    "fp16_utils": partial(wrapped, fp16_utils.FP16_Optimizer, torch.optim.SGD),
    "contrib": partial(wrapped, older.FP16_Optimizer, older.FusedSGD),
}


class Training:
    """Each step takes TINY from every master, and so changes no 16-bit weight."""

    def __init__(self, keeper, device, dtype=BF16):
        self.model = Weights(device)
        self.optimizer, self._backward, self.masters = KEEPERS[keeper](self.model, dtype)

    def step(self, count=1):
        for _ in range(count):
            self.optimizer.zero_grad()
            self._backward(self.model(1, 1))
            self.optimizer.step()

    def expect(self, weights, masters):
        assert torch.cat([*self.model.parameters()]).tolist() == weights
        assert torch.cat(self.masters()).tolist() == pytest.approx(masters, abs=TINY / 16)


each_keeper = pytest.mark.parametrize("keeper", KEEPERS)
WRITES = {
    "load_state_dict": lambda model, new: model.load_state_dict({"a": new}, strict=False),
    "in place": lambda model, new: model.a.detach().copy_(new),
    "through data": lambda model, new: model.a.data.copy_(new),
    "new data": lambda model, new: setattr(model.a, "data", new),
}


@each_keeper
@pytest.mark.parametrize("write", WRITES.values(), ids=list(WRITES))
@pytest.mark.parametrize(("dtype", "lent"), [(BF16, False), (torch.float16, True)])
def test_a_written_weight_wins_and_the_others_keep_their_digits(device, keeper, write, dtype, lent):
    run = Training(keeper, device, dtype)
    if lent:
        run.masters()
    run.step(2)
    write(run.model, run.model.a.new_tensor([0.75, 1]))
    run.step()
    run.expect([0.75, 1, 1, 1], [0.75 - TINY] + [1 - 3 * TINY] * 3)


@each_keeper
def test_weights_that_only_change_places_win(device, keeper):
    run = Training(keeper, device)
    run.model.a.data[0] = 3
    run.masters()
    run.step()
    run.model.a.data.copy_(run.model.a.data.flip(0))
    run.step()
    assert run.model.a.tolist() == [1, 3]


@each_keeper
@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_written_master_reaches_the_model(device, keeper, steps_before):
    run = Training(keeper, device)
    masters = run.masters()
    run.step(steps_before)
    masters[0].data[0] = 0.75
    run.model.b.data[1] = 3
    run.step()
    rest = 1 - (steps_before + 1) * TINY
    run.expect([0.75, 1, 1, 3], [0.75 - TINY, rest, rest, 3 - TINY])


@each_keeper
@pytest.mark.parametrize("order", [(0, 1), (1, 0), (1,)])
def test_resumes_in_either_order_and_keeps_another_model(device, keeper, order):
    run = Training(keeper, device)
    run.step(2)
    saved = saved_and_loaded([run.model.state_dict(), run.optimizer.state_dict()], only=False)
    run = Training(keeper, device)
    held = run.masters()[0]
    for param in run.model.parameters():
        param.data.fill_(3)
    run.step()
    for index in order:
        (run.model, run.optimizer)[index].load_state_dict(saved[index])
    run.step()
    weight, master = (1, 1 - 3 * TINY) if 0 in order else (3, 3 - TINY)
    run.expect([weight] * 4, [master] * 4)
    assert held is run.masters()[0]


@pytest.mark.parametrize("keeper", ["FusedAdam", "mixed LAMB"])
@pytest.mark.parametrize("flat", [False, True])
def test_a_distributed_checkpoint_carries_the_masters(device, keeper, flat):
    require_torch((2, 4), "torch.distributed.checkpoint without a process group")
    first, second = Training(keeper, device), Training(keeper, device)
    first.step(3)
    second.masters()
    through_distributed_checkpoint(
        first.model, first.optimizer, second.model, second.optimizer, flat
    )
    for run in (first, second):
        run.step()
    torch.testing.assert_close(second.masters(), first.masters(), rtol=0, atol=0)
    second.expect([1] * 4, [1 - 4 * TINY] * 4)


def test_a_master_that_is_put_into_the_lists_is_used(device):
    run = Training("FusedAdam", device)
    run.step()
    run.masters()[1] = new = torch.full((2,), 3.0, device=device)
    run.step()
    assert run.masters()[1] is run.optimizer.state[run.model.b]["master_param"] is new
    run.expect([1, 1, 3, 3], [1 - 2 * TINY] * 2 + [3 - TINY] * 2)


def test_a_model_that_is_cast_later_keeps_its_digits_in_the_masters(device):
    def new(value):
        param = nn.Parameter(torch.full((2,), value, device=device))
        optimizer = optimizers.FusedAdam([param], capturable=True, master_weights=True)
        param.data = param.data.to(BF16)
        return optimizer

    resumed = new(1.0)
    resumed.load_state_dict(new(1 + TINY).state_dict())
    assert not resumed.state
    assert resumed.param_groups_master[0]["params"][0].tolist() == [1 + TINY] * 2


def test_the_reduced_dtype_may_be_set_later(device):
    run = Training("mixed LAMB", device)
    run.optimizer = optimizers.FusedMixedPrecisionLamb(run.model.parameters(), TINY, weight_decay=0)
    run.masters = lambda: run.optimizer.param_groups_full_precision[0]["params"]
    run.step()
    assert run.masters() == [None, None]
    run.optimizer.reduced_precision_dtype = BF16
    run.step(2)
    run.expect([1] * 4, [1 - 2 * TINY] * 4)


def test_a_parameter_that_is_thawed_gets_a_master(device):
    run = Training("fp16_utils", device)
    run.model.a.requires_grad_(False)
    run.optimizer, run._backward, run.masters = KEEPERS["fp16_utils"](run.model, BF16)
    run.step()
    run.model.a.requires_grad_()
    run.step()
    run.expect([1] * 4, [1 - TINY] * 2 + [1 - 2 * TINY] * 2)


@pytest.mark.parametrize("dtype", [torch.float16, BF16])
def test_the_kernels_round_as_torch_does(device, dtype):
    """Every 16-bit value, the ties beside it and their neighbours, and random bits."""
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).float()
    every = every[every.isfinite()].sort().values
    ties = ((every[1:].double() + every[:-1].double()) / 2).float()
    bits = [ties.view(torch.int32) + offset for offset in (-1, 0, 1)]
    bits += [torch.randint(-(2**31), 2**31, (2**16,)).int()]
    edges = torch.tensor([65519.9, 65520, 3.4e38, float("inf")])
    values = torch.cat([every, edges, -edges, torch.cat(bits).view(torch.float32)])
    values = values[~values.isnan()].to(device)
    master, param = values.clone(), values.to(dtype)
    Masters().reconcile([(param, master)])
    assert torch.equal(master, values)
    Masters().publish([(param.zero_(), master)])
    assert torch.equal(param, values.to(dtype))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_element_among_many_is_told_apart(device, layout):
    masters = [random(shape, device=device) for shape in ((300, 200), (0,), (70, 900), (5,))]
    params = [arranged(master.to(BF16), layout) for master in masters]
    sync, pairs = Masters(), list(zip(params, masters))
    sync.reconcile(pairs)
    expected = [master.clone() for master in masters]
    params[0][299, 7] = expected[0][299, 7] = 9
    masters[2][3, 899] = expected[2][3, 899] = 9 + TINY
    sync.reconcile(pairs)
    torch.testing.assert_close(masters, expected, rtol=0, atol=0)
    torch.testing.assert_close(params, [each.to(BF16) for each in expected], rtol=0, atol=0)
