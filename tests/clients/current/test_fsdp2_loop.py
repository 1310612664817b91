"""The manual's loop like torchtitan's, with apex's norm, clipping and AdamW, and with torch's."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from manual import Model, assert_follows_and_resumes, batch, run_example, weights
from ranks import DEVICES, launch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.functional import mse_loss

from apex.contrib.clip_grad import clip_grad_norm_
from apex.normalization import FusedRMSNorm
from apex.optimizers import FusedAdamW

APEX = FusedRMSNorm, clip_grad_norm_, FusedAdamW
TORCH = torch.nn.RMSNorm, torch.nn.utils.clip_grad_norm_, torch.optim.AdamW
# As in torchtitan, the checkpoint has a key for each parameter's state and settings.
FLAT = StateDictOptions(flatten_optimizer_state_dict=True)


def train(parts, mesh, steps, load=None, save=None):
    norm, clip, adamw = parts
    model = Model(norm)

    def state():
        pair = get_state_dict(model, names["optimizer"], options=FLAT)
        return dict(zip(("model_state_dict", "optim_state_dict"), pair, strict=True))

    def batches():
        if load:
            dcp.load(loaded := state(), checkpoint_id=load)
            set_state_dict(model, names["optimizer"], **loaded, options=FLAT)
        for step in steps:
            yield batch(step, dist.get_rank(), mesh.device_type)
            if save and step == 2:
                dcp.save(state(), checkpoint_id=save)

    names = {"FusedAdamW": adamw, "clip_grad_norm_": clip, "fully_shard": fully_shard}
    names.update(model=model, mesh=mesh, batches=batches(), loss_fn=mse_loss)
    run_example("a loop like torchtitan's", names)
    assert all(isinstance(param, DTensor) for param in model.parameters())
    return weights(model)


def on_each_rank(device, folder):
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    return {
        "start": weights(Model()),
        "adamw": train(TORCH, mesh, range(6)),
        "unbroken": train(APEX, mesh, range(6), save=folder / "half"),
        "resumed": train(APEX, mesh, range(3, 6), load=folder / "half"),
    }


@pytest.mark.parametrize("kind", DEVICES)
def test_the_loop_follows_torchs_and_resumes(kind, tmp_path):
    assert_follows_and_resumes(**launch(__name__, kind, tmp_path))
