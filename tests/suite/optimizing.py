"""Parameters and training steps for the optimizers' tests."""

import io
import tempfile
import warnings

import torch
from torch import nn

from .support import random

BF16_MOMENTS = {"exp_avg_dtype": torch.bfloat16, "exp_avg_sq_dtype": torch.bfloat16}
LEAN = {**BF16_MOMENTS, "stochastic_rounding": True}


def unit(device, size=1, dtype=torch.float32):
    """Return a parameter of ones whose gradient is ones."""
    param = nn.Parameter(torch.ones(size, dtype=dtype, device=device))
    param.grad = torch.ones_like(param)
    return param


def new_params(device, dtype=torch.float32):
    return [nn.Parameter(random(shape, dtype, device)) for shape in ((), (5, 7), (3000,))]


def give_gradients(params, step):
    """Set gradients that depend on the step's number alone."""
    generator = torch.Generator().manual_seed(step)
    for param in params:
        param.grad = torch.randn(param.shape, generator=generator).to(param)


def train(optimizer, steps):
    for step in steps:
        give_gradients([p for group in optimizer.param_groups for p in group["params"]], step)
        optimizer.step()


def saved_and_loaded(value, only=True):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=only)


def through_distributed_checkpoint(model, optimizer, new_model, new, flat=False, thin_out=None):
    """Resume in the new pair. `thin_out` takes keys from the optimizer's checkpoint."""
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint import state_dict

    options = state_dict.StateDictOptions(flatten_optimizer_state_dict=flat)
    saved, loaded = (
        dict(zip(("model", "optim"), state_dict.get_state_dict(*pair, options=options)))
        for pair in ((model, optimizer), (new_model, new))
    )
    if thin_out:
        thin_out(saved["optim"])
    planner = checkpoint.DefaultLoadPlanner(allow_partial_load=bool(thin_out))
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"torch\.distributed is .*unavailable or uninitialized")
        writer = checkpoint.FileSystemWriter(folder, sync_files=False)
        checkpoint.save(saved, storage_writer=writer)
        checkpoint.load(loaded, checkpoint_id=folder, planner=planner)
    states = {"model_state_dict": loaded["model"], "optim_state_dict": loaded["optim"]}
    state_dict.set_state_dict(new_model, new, **states, options=options)
