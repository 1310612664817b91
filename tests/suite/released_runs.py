"""The training runs whose checkpoints are kept in released/, in a file for each release.

With a release installed, `python released_runs.py FILE` writes that release's file. So this uses
nothing but apex's public names.
"""

import copy
import pickle
import sys
import tempfile
from functools import partial

import torch
import torch.distributed as dist
from torch import nn

from apex import amp, fp16_utils, optimizers
from apex.contrib import optimizers as older

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
SGD = partial(optimizers.FusedSGD, momentum=0.9)


def sharded(name):
    return lambda params, **options: getattr(older, name)(params, **options)


def wrapped(wrapper, make):
    return lambda params, **options: wrapper(make(params, **options), static_loss_scale=8.0)


def after_torch(params, **options):
    """Resumed from torch.optim, where the last parameter had missed a step."""
    params = list(params)
    theirs = torch.optim.AdamW(params, **options)
    for count in (len(params) - 1, len(params)):
        for param in params[:count]:
            param.grad = torch.ones_like(param)
        theirs.step()
    ours = optimizers.FusedAdam(params)
    ours.load_state_dict(theirs.state_dict())
    return ours


# The model's dtype, or amp's level; and the optimizer.
RUNS = {
    "FusedAdam": (F32, optimizers.FusedAdam),
    "FusedAdam L2": (F32, partial(optimizers.FusedAdam, adam_w_mode=False, weight_decay=0.5)),
    "FusedAdam after torch": (F32, after_torch),
    "FusedAdam masters": (
        BF16,
        partial(optimizers.FusedAdam, capturable=True, master_weights=True),
    ),
    "FusedSGD": (F32, SGD),
    "FusedLAMB": (F32, optimizers.FusedLAMB),
    "FusedLAMB bf16": (BF16, optimizers.FusedLAMB),
    "FusedMixedPrecisionLamb": (
        BF16,
        partial(optimizers.FusedMixedPrecisionLamb, reduced_precision_dtype=BF16),
    ),
    "FusedNovoGrad": (F32, optimizers.FusedNovoGrad),
    "FusedAdagrad": (F32, optimizers.FusedAdagrad),
    "FusedLARS": (F32, partial(optimizers.FusedLARS, momentum=0.9, trust_coefficient=1.0)),
    "contrib FusedAdam": (F32, older.FusedAdam),
    "DistributedFusedAdam": (F32, sharded("DistributedFusedAdam")),
    "DistributedFusedLAMB": (F32, sharded("DistributedFusedLAMB")),
    "amp O2": ("O2", optimizers.FusedAdam),
    "FP16_Optimizer": (F16, wrapped(fp16_utils.FP16_Optimizer, optimizers.FusedAdam)),
    "contrib FP16_Optimizer": (F16, wrapped(older.FP16_Optimizer, older.FusedAdam)),
}


def start(name, device="cpu"):
    """Return what has a `state_dict`, by name."""
    kind, make = RUNS[name]
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2))
    model.to(device, F32 if kind == "O2" else kind)
    parts = {"model": model, "optimizer": make(model.parameters(), lr=1e-2)}
    if kind == "O2":
        amp.initialize(model, parts["optimizer"], opt_level=kind, loss_scale=8.0, verbosity=0)
        parts["amp"] = amp
    return parts


def train(parts, batches):
    """Return all the weights afterwards."""
    model, optimizer = parts["model"], parts["optimizer"]
    for x in batches:
        optimizer.zero_grad()
        loss = model(x.to(model[0].weight)).float().square().mean()
        if "amp" in parts:
            with amp.scale_loss(loss, optimizer) as scaled:
                scaled.backward()
        else:
            getattr(optimizer, "backward", torch.Tensor.backward)(loss)
        optimizer.step()
    return torch.cat([param.detach().float().cpu().flatten() for param in model.parameters()])


def record(name):
    torch.manual_seed(0)
    parts, (earlier, batches) = start(name), torch.randn(2, 4, 3, 4)
    train(parts, earlier)
    run = {"checkpoint": copy.deepcopy({key: part.state_dict() for key, part in parts.items()})}
    if not name.startswith(("Distributed", "amp")):
        run["pickle"] = pickle.dumps(parts, protocol=4)
    return {**run, "batches": batches.clone(), "weights": train(parts, batches)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        store = dist.FileStore(f"{folder}/store", 1)
        dist.init_process_group("gloo", store=store, rank=0, world_size=1)
        torch.save({name: record(name) for name in RUNS}, sys.argv[1])
        dist.destroy_process_group()
