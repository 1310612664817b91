"""The manual's `configure_optimizers`, with FusedAdamW and with torch's AdamW."""

import lightning
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from manual import Model, assert_follows_and_resumes, batch, run_example, weights
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader

from apex.optimizers import FusedAdamW


def fit(adamw, device, folder, epochs, checkpoint=None):
    example = run_example("a LightningModule", {"FusedAdamW": adamw})

    class Module(lightning.LightningModule):
        configure_optimizers = example["configure_optimizers"]

        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, pair):
            return mse_loss(self.model(pair[0]), pair[1])

    trainer = lightning.Trainer(
        accelerator=device,
        devices=1,
        plugins=[LightningEnvironment()],
        max_epochs=epochs,
        gradient_clip_val=1.0,
        default_root_dir=folder,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loader = DataLoader([batch(step) for step in range(3)], batch_size=None)
    trainer.fit(Module(), loader, ckpt_path=checkpoint)
    assert [type(optimizer) for optimizer in trainer.optimizers] == [adamw]
    return trainer


def test_the_module_follows_adamw_and_resumes(device, tmp_path):
    fit(FusedAdamW, device, tmp_path, 1).save_checkpoint(tmp_path / "half.ckpt")
    adamw = fit(torch.optim.AdamW, device, tmp_path, 2)
    unbroken = fit(FusedAdamW, device, tmp_path, 2)
    resumed = fit(FusedAdamW, device, tmp_path, 2, tmp_path / "half.ckpt")
    reached = (weights(trainer.lightning_module) for trainer in (adamw, unbroken, resumed))
    assert_follows_and_resumes(weights(Model()), *reached)
