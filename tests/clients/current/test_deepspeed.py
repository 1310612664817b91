"""The manual's DeepSpeed engine, with FusedAdam and with torch's AdamW."""

import pytest
import torch
from manual import Model, assert_follows_and_resumes, batch, run_example, weights
from ranks import DEVICES, launch
from torch.nn.functional import mse_loss

from apex.optimizers import FusedAdam, FusedAdamW

STAGES = [1, 2, 3]


def train(deepspeed, adam, stage, steps, load=None, save=None):
    zero = {"stage": stage, "reduce_bucket_size": 10_000, "stage3_prefetch_bucket_size": 0}
    config = {"train_micro_batch_size_per_gpu": 8, "zero_optimization": zero}
    names = {"deepspeed": deepspeed, "FusedAdam": adam, "model": Model(), "config": config}
    engine = run_example("a DeepSpeed script", names)["engine"]
    assert type(engine.optimizer.optimizer) is adam
    if load:
        engine.load_checkpoint(str(load))
    for step in steps:
        inputs, labels = batch(step, engine.global_rank, engine.device)
        engine.backward(mse_loss(engine(inputs), labels))
        engine.step()
        if save and step == 2:
            engine.save_checkpoint(str(save))
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        return weights(engine)


def on_each_rank(device, folder):
    import deepspeed  # It chooses its accelerator now, from the rank's environment.

    # Its collectives through shared memory would be compiled on first use.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    found = {
        stage: {
            "start": weights(Model()),
            "adamw": train(deepspeed, torch.optim.AdamW, stage, range(6)),
            "unbroken": train(deepspeed, FusedAdam, stage, range(6), save=folder / str(stage)),
            "resumed": train(deepspeed, FusedAdam, stage, range(3, 6), load=folder / str(stage)),
        }
        for stage in STAGES
    }
    try:
        train(deepspeed, FusedAdamW, 1, ())
    except AssertionError as error:
        found["refusal"] = str(error)
    return found


@pytest.fixture(scope="module", params=DEVICES)
def results(request, tmp_path_factory):
    return launch(__name__, request.param, tmp_path_factory.mktemp("deepspeed"))


@pytest.mark.parametrize("stage", STAGES)
def test_zero_follows_adamw_and_resumes(results, stage):
    assert_follows_and_resumes(**results[stage])


def test_zero_refuses_fused_adamw_as_untested(results):
    assert "zero_allow_untested_optimizer" in results["refusal"]
