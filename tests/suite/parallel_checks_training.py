"""What each rank checks of optimizers and amp under torch's and apex's data parallelism."""

import copy
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

from apex import amp, optimizers, parallel

from .amp_support import Weights, backward, grads, start
from .optimizing import give_gradients, new_params, saved_and_loaded, train

BF16 = torch.bfloat16


def check_zero_redundancy_optimizer_resumes_bit_for_bit(device, rank, size):
    for make, options in [
        (optimizers.FusedAdam, {"capturable": True, "master_weights": True}),
        (optimizers.FusedAdam, {"adam_w_mode": False, "weight_decay": 0.5}),
        (optimizers.FusedMixedPrecisionLamb, {"reduced_precision_dtype": BF16}),
        (optimizers.FusedNovoGrad, {}),
    ]:
        new = partial(ZeroRedundancyOptimizer, optimizer_class=make, lr=1e-3, **options)
        params = new_params(device, BF16)
        optimizer = new(params)
        for step in range(3):
            give_gradients(params[: step + 1], step)
            optimizer.step()
        for target in range(size):
            optimizer.consolidate_state_dict(target)
            if target == rank:
                saved = saved_and_loaded(optimizer.state_dict(), only=False)
        twins = copy.deepcopy(params)
        resumed = new(twins)
        resumed.load_state_dict(saved)
        for each in (optimizer, resumed):
            train(each, range(3, 6))
        torch.testing.assert_close(twins, params, rtol=0, atol=0)
        for twin, param in zip(twins, params):
            states = resumed.optim.state.get(twin, {}), optimizer.optim.state.get(param, {})
            torch.testing.assert_close(*states, rtol=0, atol=0)


def check_amp_averages_what_has_accumulated_without_synchronizing(device, rank, size):
    @contextmanager
    def disabled(wrapper):
        wrapper.disable_allreduce()
        yield
        wrapper.enable_allreduce()

    torchs = nn.parallel.DistributedDataParallel
    for wrap, pause in ((torchs, torchs.no_sync), (parallel.DistributedDataParallel, disabled)):
        model, optimizer = start("O2", Weights(device).float(), loss_scale=4)
        del model.forward  # as when it is compiled, amp learns nothing from a call
        wrapper = wrap(model)
        with pause(wrapper):
            backward(wrapper(2 * rank, 1), optimizer)
        backward(wrapper(1, 1), optimizer)
        assert grads(optimizer) == [size, 2]
    amp.initialize([], enabled=False)


def _broadcast(model):
    for param in model.parameters():
        dist.broadcast(param.data, 0)
    return model


def check_amps_masters_are_alike_on_all_ranks(device, rank, size):
    for wrap in (nn.parallel.DistributedDataParallel, parallel.DistributedDataParallel, _broadcast):
        for start_alike in (True, False):
            torch.manual_seed(0 if start_alike else rank)
            model = nn.Linear(8, 8, device=device, dtype=torch.float32)
            original = model.weight.detach().clone()
            optimizer = torch.optim.SGD(model.parameters(), 0)
            amp.initialize(model, optimizer, opt_level="O2", loss_scale=1, verbosity=0)
            backward(wrap(model)(torch.eye(8, device=device)).sum(), optimizer)
            optimizer.step()
            master = next(amp.master_params(optimizer)).detach()
            first = master.clone()
            dist.broadcast(first, 0)
            assert torch.equal(master, first)
            assert torch.equal(master, original) == (start_alike or size == 1)
    amp.initialize([], enabled=False)
