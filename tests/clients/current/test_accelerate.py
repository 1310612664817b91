"""The manual's Accelerator with FSDP2, with FusedAdamW and with torch's AdamW."""

from functools import partial

import pytest
import torch
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, PartialState
from manual import Model, assert_follows_and_resumes, batch, run_example, weights
from ranks import DEVICES, launch
from torch.distributed.tensor import DTensor
from torch.nn.functional import mse_loss

from apex.optimizers import FusedAdamW

FORMATS = ["SHARDED_STATE_DICT", "FULL_STATE_DICT"]


def cpu_accelerator(fsdp_plugin):
    """On a CPU accelerate ignores the plugin. This sets the state that it sets on a GPU."""
    accelerator = Accelerator(fsdp_plugin=fsdp_plugin)
    assert accelerator.distributed_type == DistributedType.MULTI_CPU
    accelerator.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
    accelerator.state.fsdp_plugin = fsdp_plugin
    return accelerator


def train(adamw, device, kind, steps, load=None, save=None):
    AcceleratorState._reset_state(reset_partial_state=True)
    plugin = partial(FullyShardedDataParallelPlugin, state_dict_type=kind)
    names = {"FusedAdamW": adamw, "FullyShardedDataParallelPlugin": plugin, "model": Model()}
    names["Accelerator"] = cpu_accelerator if device == "cpu" else Accelerator
    run_example("an accelerate script", names)
    accelerator, model, optimizer = names["accelerator"], names["model"], names["optimizer"]
    assert accelerator.is_fsdp2 and type(optimizer.optimizer) is adamw
    assert all(isinstance(param, DTensor) for param in optimizer.param_groups[0]["params"])
    if load:
        accelerator.load_state(str(load))
    for step in steps:
        inputs, labels = batch(step, accelerator.process_index, device)
        accelerator.backward(mse_loss(model(inputs), labels))
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if save and step == 2:
            accelerator.save_state(str(save))
            accelerator.wait_for_everyone()
    return weights(model)


def on_each_rank(device, folder):
    return {
        kind: {
            "start": weights(Model()),
            "adamw": train(torch.optim.AdamW, device, kind, range(6)),
            "unbroken": train(FusedAdamW, device, kind, range(6), save=folder / kind),
            "resumed": train(FusedAdamW, device, kind, range(3, 6), load=folder / kind),
        }
        for kind in FORMATS
    }


@pytest.fixture(scope="module", params=DEVICES)
def results(request, tmp_path_factory):
    return launch(__name__, request.param, tmp_path_factory.mktemp("accelerate"))


@pytest.mark.parametrize("kind", FORMATS)
def test_fsdp2_follows_adamw_and_resumes(results, kind):
    assert_follows_and_resumes(**results[kind])
