"""Random sequences of all that happens to an optimizer, against a float64 model of its rule."""

import math
import random as choices
from dataclasses import dataclass

import pytest
import torch
from torch import Tensor, nn

from apex import optimizers
from apex._compat import torch_is_before
from apex.contrib import optimizers as older

from . import reference
from .optimizing import LEAN, saved_and_loaded, through_distributed_checkpoint
from .support import each_dtype, exact, random


@dataclass
class Modelled:
    p: Tensor
    m: Tensor
    v: Tensor
    steps: int = 0


def adam(x, g, s, _):
    options = *s["betas"], s["eps"], x.steps, s["adam_w_mode"], True, s["weight_decay"]
    x.p, x.m, x.v = reference.adam(g, x.p, x.m, x.v, s["lr"], *options)


def older_adam(x, g, s, _):
    b1, b2 = s["betas"]
    x.m, x.v = b1 * x.m + (1 - b1) * g, b2 * x.v + (1 - b2) * g * g
    root = (x.v + s["eps"]).sqrt() if s["eps_inside_sqrt"] else x.v.sqrt() + s["eps"]
    rate = s["lr"] * math.sqrt(1 - b2**x.steps) / (1 - b1**x.steps)
    x.p = x.p - rate * (x.m / root + s["weight_decay"] * x.p)


def lamb(x, g, s, norm):
    options = *s["betas"], s["eps"], x.steps, True, s["weight_decay"], True, s["adam_w_mode"]
    u, x.m, x.v = reference.lamb_update(g, x.p, x.m, x.v, *options, norm, s["max_grad_norm"])
    x.p = reference.lamb_step(x.p, u, s["lr"], s["weight_decay"] != 0)


def sgd(x, g, s, _):
    options = s["weight_decay"], s["momentum"], s["dampening"], s["lr"], False, x.steps == 1
    x.p, x.m = reference.sgd(g, x.p, x.m, *options, s["wd_after_momentum"], 1)


def lars(x, g, s, _):
    options = s["lr"], s["trust_coefficient"], 0, s["weight_decay"], s["momentum"], False, False
    dampening = s["dampening"] * (x.steps > 1)
    x.p, x.m = reference.lars(g, x.p, x.m, *options, dampening, s["wd_after_momentum"])


def adagrad(x, g, s, _):
    options = s["lr"], s["eps"], int(s["adagrad_w_mode"]), s["weight_decay"]
    x.p, x.v = reference.adagrad(g, x.p, x.v, *options)


def novograd(x, g, s, _):
    options = *s["betas"], s["eps"], x.steps, True, s["weight_decay"], True
    norm = g.norm() if x.steps == 1 else x.v
    mode = int(not s["reg_inside_moment"])
    x.p, x.m, x.v = reference.novograd(g, x.p, x.m, norm, s["lr"], *options, mode, 2)


# The values that each setting takes. A run starts with the first.
SHARED = {"lr": [0.0625, 0.03125], "weight_decay": [0.25, 0.0], "maximize": [False, True]}
MOMENTS = {**SHARED, "betas": [(0.8, 0.95), (0.5, 0.75)], "eps": [0.01, 0.1]}
ADAM = {**MOMENTS, "adam_w_mode": [False, True]}
LAMB = {**ADAM, "max_grad_norm": [2.0, 0.0]}
SGD = {**SHARED, "momentum": [0.5, 0.75], "dampening": [0.25, 0.0]}
SGD["wd_after_momentum"] = [True, False]
ON_DEVICE = {"capturable": True}
KINDS = {
    "Adam": (optimizers.FusedAdam, {}, adam, ADAM),
    "capturable Adam": (optimizers.FusedAdam, ON_DEVICE, adam, ADAM),
    "Adam with masters": (optimizers.FusedAdam, {**ON_DEVICE, "master_weights": True}, adam, ADAM),
    "lean Adam": (optimizers.FusedAdam, LEAN, adam, ADAM),
    "capturable lean Adam": (optimizers.FusedAdam, {**ON_DEVICE, **LEAN}, adam, ADAM),
    "LAMB": (optimizers.FusedLAMB, {}, lamb, LAMB),
    "LAMB with masters": (optimizers.FusedMixedPrecisionLamb, {}, lamb, LAMB),
    "SGD": (optimizers.FusedSGD, {}, sgd, SGD),
    "LARS": (optimizers.FusedLARS, {}, lars, {**SGD, "trust_coefficient": [0.5, 1.0]}),
    "Adagrad": (
        *(optimizers.FusedAdagrad, {}, adagrad),
        {**SHARED, "eps": [0.01, 0.1], "adagrad_w_mode": [True, False]},
    ),
    "NovoGrad": (
        *(optimizers.FusedNovoGrad, {}, novograd),
        {**MOMENTS, "reg_inside_moment": [True, False]},
    ),
    "older Adam": (older.FusedAdam, {}, older_adam, {**MOMENTS, "eps_inside_sqrt": [True, False]}),
    "older LAMB": (older.FusedLAMB, {}, lamb, LAMB),
    "older SGD": (older.FusedSGD, {}, sgd, SGD),
}


class Run:
    def __init__(self, kind, dtype, device, seed):
        self.make, self.options, self.rule, self.values = KINDS[kind]
        self.dtype, self.device, self.random = dtype, device, choices.Random(seed)
        self.has_masters = "masters" in kind and dtype.itemsize == 2
        if self.has_masters and self.rule is lamb:
            self.options = {"reduced_precision_dtype": dtype}
        self.model, self.modelled, self.settings = nn.ParameterList(), [], []
        self.optimizer = self.make([self.new_group()], lr=1.0, **self.options)

    def new_group(self):
        params = [nn.Parameter(random(shape, self.dtype, self.device)) for shape in (70, (3, 4))]
        self.model.extend(params)
        self.modelled += [Modelled(exact(p), exact(p) * 0, exact(p) * 0) for p in params]
        self.settings.append({key: values[0] for key, values in self.values.items()})
        return {"params": params, **self.settings[-1]}

    def step(self, chance=1.0):
        for param in self.model:
            has_one = self.random.random() < chance
            param.grad = random(param.shape, self.dtype, self.device) if has_one else None
        grads = [exact(param.grad) for param in self.model]
        norm = math.sqrt(sum(g.square().sum() for g in grads if g is not None))
        self.optimizer.step()
        for index, (param, x, g) in enumerate(zip(self.model, self.modelled, grads)):
            if g is not None:
                assert torch.equal(exact(param.grad), g)
                settings, x.steps = self.settings[index // 2], x.steps + 1
                self.rule(x, -g if settings["maximize"] else g, settings, norm)
        self.compare()

    def compare(self):
        eps = torch.finfo(self.dtype).eps
        for param, x in zip(self.model, self.modelled):
            state = self.optimizer.state.get(param, {})
            assert int(state.get("step", x.steps)) == x.steps
            slack = 1e-5 + (eps / 4 if "momentum_buffer" in state else 0)
            is_lean = "stochastic_rounding" in self.options
            rtol = eps if is_lean else eps / 2
            torch.testing.assert_close(exact(param), x.p, rtol=rtol, atol=slack)
            if is_lean and state:
                stored = exact(state["exp_avg"]), exact(state["exp_avg_sq"])
                torch.testing.assert_close(stored, (x.m, x.v), rtol=2**-7, atol=1e-6)
                x.m, x.v = stored
            if not self.has_masters:
                # What is stored in 16 bits goes on from its rounded value.
                x.p = exact(param)
                x.m = exact(state.get("momentum_buffer", x.m))

    def step_with_missing_gradients(self):
        self.step(chance=0.5)

    def add_group(self):
        if len(self.settings) < 3:
            self.optimizer.add_param_group(self.new_group())

    def change_setting(self):
        index, key = self.random.randrange(len(self.settings)), self.random.choice([*self.values])
        value = self.settings[index][key] = self.random.choice(self.values[key])
        self.optimizer.param_groups[index][key] = value

    def write_weight(self):
        index = self.random.randrange(len(self.model))
        param = self.model[index]
        values = -param.detach().sign() * (0.5 + torch.rand_like(param))
        if self.random.random() < 0.5:
            param.data.copy_(values)
        else:
            param.data = values
        self.modelled[index].p = exact(param)

    def overflow(self):
        for param in self.model:
            param.grad = torch.full_like(param, math.inf)
        if getattr(self.optimizer, "_step_supports_amp_scaling", False):
            self.optimizer.found_inf = torch.ones(1, device=self.device)  # as GradScaler does
            self.optimizer.step()
            del self.optimizer.found_inf
        elif self.dtype == torch.float32 and not torch_is_before(2, 3):
            scaler = torch.amp.GradScaler(self.device)
            scaler.scale(torch.ones(1, device=self.device))
            scaler.step(self.optimizer)
        self.compare()

    def restart(self):
        """Return a model of other values, and an optimizer with the default settings."""
        model = nn.ParameterList(random(p.shape, self.dtype, self.device) for p in self.model)
        groups = [{"params": [model[i], model[i + 1]]} for i in range(0, len(model), 2)]
        return model, self.make(groups, lr=1.0, **self.options)

    def save_and_load(self):
        saved = saved_and_loaded([self.model.state_dict(), self.optimizer.state_dict()])
        self.model, self.optimizer = parts = self.restart()
        for part, state in self.random.sample([*zip(parts, saved)], 2):
            part.load_state_dict(state)

    def save_and_load_distributed(self):
        # As with torch.optim, that needs state for every parameter.
        if all(x.steps for x in self.modelled) and not torch_is_before(2, 4):
            before = self.model, self.optimizer
            self.model, self.optimizer = self.restart()
            through_distributed_checkpoint(*before, self.model, self.optimizer)


EVENTS = [
    *[Run.step] * 4,
    *[Run.step_with_missing_gradients] * 5,
    *[Run.change_setting] * 4,
    *[Run.add_group, Run.write_weight, Run.overflow] * 2,
    *[Run.save_and_load, Run.save_and_load_distributed],
]


@pytest.mark.parametrize("kind", KINDS)
@each_dtype
def test_any_sequence_follows_the_rule(device, kind, dtype):
    run = Run(kind, dtype, device, seed=f"{kind} {dtype} {device}")
    for _ in range(2):
        for event in run.random.sample(EVENTS, len(EVENTS)):
            event(run)
    for event in (Run.step, Run.save_and_load_distributed, Run.step):
        event(run)
    assert min(x.steps for x in run.modelled) >= 2
