"""One rank of a DeepSpeed job. It writes the weights that each optimizer and stage reach."""

import os
import sys
from functools import partial

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

from apex.optimizers import FusedAdam

SETTINGS = {"lr": 0.01, "weight_decay": 0.1}
MAKERS = {
    "torch": partial(torch.optim.AdamW, **SETTINGS),
    "apex": partial(FusedAdam, **SETTINGS),
    "capturable": partial(FusedAdam, **SETTINGS, capturable=True),
}


def new_engine(make, stage):
    torch.manual_seed(0)
    model = nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(16, 16), nn.Tanh())))
    groups = [{"params": [m.weight for m in model[::2]]}]
    groups += [{"params": [m.bias for m in model[::2]], "weight_decay": 0.0}]
    # Stage 3 then steps the weights in four parts, which take turns in one group.
    zero = {"stage": stage, "sub_group_size": 100, "stage3_param_persistence_threshold": 0}
    zero.update(reduce_bucket_size=10_000, stage3_prefetch_bucket_size=0)
    config = {"train_micro_batch_size_per_gpu": 8, "zero_optimization": zero}
    return deepspeed.initialize(model=model, optimizer=make(groups), config=config)[0]


def train(engine, steps):
    for step in steps:
        generator = torch.Generator().manual_seed(10 * step + dist.get_rank())
        x = torch.randn(8, 16, generator=generator).to(engine.device)
        engine.backward((engine(x) - x.flip(1)).square().mean())
        engine.step()
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        return torch.cat([param.detach().flatten().cpu() for param in engine.parameters()])


def run(make, stage, folder):
    engine = new_engine(make, stage)
    start = train(engine, ())
    train(engine, range(3))
    engine.save_checkpoint(folder)
    resumed = new_engine(make, stage)
    resumed.load_checkpoint(folder)
    results = {"unbroken": train(engine, range(3, 6)), "resumed": train(resumed, range(3, 6))}
    inner = engine.optimizer.optimizer
    counts = [int(state["step"]) for state in inner.state.values()]
    steps = [int(group.get("step", 0)) for group in inner.param_groups]
    return {**results, "start": start, "counts": counts, "steps": steps}


if __name__ == "__main__":
    folder, rank, size = sys.argv[1], int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    # Its collectives through shared memory would be compiled now.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    backend = "nccl" if os.environ["DS_ACCELERATOR"] == "cuda" else "gloo"
    store = dist.FileStore(f"{folder}/store", size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    found = {
        (name, stage): run(make, stage, f"{folder}/{name}{stage}")
        for stage in (1, 2, 3)
        for name, make in MAKERS.items()
    }
    torch.save(found, f"{folder}/{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()
