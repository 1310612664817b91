"""A small training run whose gradients are known, and its float64 reference."""

import contextlib
import functools
import warnings

import torch
import torch.distributed as dist

from apex.contrib.optimizers.distributed_fused_adam import DistributedFusedAdam
from apex.contrib.optimizers.distributed_fused_lamb import DistributedFusedLAMB

from . import reference
from .support import arranged, assert_close, exact

SHAPES = [(61, 19), (19,), (0, 3), (), (7, 5, 9), (900,)]
LR, BETAS, EPS, DECAYS = 0.0625, (0.8, 0.9), 1e-6, [0.25] * 4 + [0.0] * 2
SETTINGS = {"lr": LR, "betas": BETAS, "eps": EPS}
# The batch has this many parts, whatever the number of ranks.
PARTS = 4


@functools.cache
def pair():
    """Return this rank's group of two neighbours, or all ranks if there is only one."""
    return dist.new_subgroups(2)[0] if dist.get_world_size() > 1 else dist.group.WORLD


def each_group():
    return dict.fromkeys([dist.group.WORLD, pair()])


def adam(params, **options):
    return DistributedFusedAdam(params, **{**SETTINGS, "bucket_cap_mb": 0.005, **options})


def lamb(params, **options):
    buckets = {"dwu_num_blocks": 2, "dwu_num_chunks": 1}
    return DistributedFusedLAMB(params, **{**SETTINGS, **buckets, **options})


def new_params(device, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    values = [torch.randn(shape, generator=generator).to(device, dtype) for shape in SHAPES]
    values[4] = arranged(values[4], "transposed")
    return [torch.nn.Parameter(value) for value in values]


def groups_of(params):
    return [
        {"params": params[:4], "weight_decay": DECAYS[0]},
        {"params": params[4:], "weight_decay": DECAYS[4]},
    ]


@functools.cache
def gradients(step, rank=0, size=1):
    """Return a rank's gradients. Any sum over the ranks is exact, even in bf16."""
    generator = torch.Generator().manual_seed(step)
    parts = [torch.randint(-16, 17, (PARTS, *shape), generator=generator) for shape in SHAPES]
    return [part[rank::size].double().mean(0) / 4 for part in parts]


def own_gradients(step, params, group=None):
    grads = gradients(step, dist.get_rank(group), dist.get_world_size(group))
    return [grad.to(param.device, param.dtype) for grad, param in zip(grads, params)]


def loss_of(params, grads):
    return sum((param * grad).sum().float() for param, grad in zip(params, grads))


def backward(params, step, group=None):
    loss_of(params, own_gradients(step, params, group)).backward()


def train(optimizer, params, steps, group=None):
    for step in steps:
        backward(params, step, group)
        optimizer.step()


def norm_of(tensors):
    return torch.cat([exact(tensor).reshape(-1) for tensor in tensors]).norm()


class Reference:
    def __init__(self, params, mode=1, corrects=True):
        self.params = [exact(param) for param in params]
        self.moments = [(torch.zeros_like(p), torch.zeros_like(p)) for p in self.params]
        self.steps = [0] * len(params)
        self.mode, self.corrects = mode, corrects

    def _each(self, grads):
        for i, grad in enumerate(grads):
            if grad is not None:
                self.steps[i] += 1
                yield i, (grad, self.params[i], *self.moments[i])

    def adam(self, grads):
        for i, tensors in self._each(grads):
            self.params[i], *self.moments[i] = reference.adam(
                *tensors, LR, *BETAS, EPS, self.steps[i], self.mode, self.corrects, DECAYS[i]
            )

    def lamb(self, grads, limit=0.0, averages=True, nvlamb=False):
        clipping = norm_of(grad for grad in grads if grad is not None), limit
        for i, tensors in self._each(grads):
            settings = *BETAS, EPS, self.steps[i], self.corrects, DECAYS[i], averages, self.mode
            update, *self.moments[i] = reference.lamb_update(*tensors, *settings, *clipping)
            self.params[i] = reference.lamb_step(tensors[1], update, LR, nvlamb or DECAYS[i] != 0)

    def assert_matches(self, params, arithmetic=torch.float32):
        for param, expected in zip(params, self.params):
            assert_close(param, expected, arithmetic, scale=4.0)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def state_bytes(optimizer):
    states = [optimizer.state[param] for param in optimizer.parameters()]
    tensors = [state[key] for state in states for key in state.keys() - {"step"}]
    return sum(t.untyped_storage().nbytes() for t in tensors if isinstance(t, torch.Tensor))


@contextlib.contextmanager
def scaler_may_warn():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "GradScaler is going to stop passing itself")
        yield
