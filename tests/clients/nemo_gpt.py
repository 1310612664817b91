"""Trains NeMo's MegatronGPTModel with its own Trainer: nemo_gpt.py DEVICE FOLDER LAYOUT...

Each layout's last rank writes its losses and gradient norms to FOLDER/LAYOUT.json.
"""

import importlib
import json
import os
import re
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import old_nemo
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

LAYERS, WIDTH, HEADS, VOCABULARY, LENGTH = 8, 16, 2, 32, 8
BATCH, STEPS, MAX_NORM = 8, 3, 0.5
ADAM = {"lr": 0.01, "betas": (0.9, 0.95), "eps": 1e-3, "weight_decay": 0.1}
SHARDED = {"optim": {"name": "distributed_fused_adam"}}
RECOMPUTED = {
    "activations_checkpoint_granularity": "full",
    "activations_checkpoint_method": "uniform",
}
O2 = {"precision": "bf16", "megatron_amp_O2": True}
# The number of ranks, and what differs from the usual settings.
LAYOUTS = {
    "plain": (1, RECOMPUTED),
    "sharded": (1, SHARDED),
    "o2": (1, {**O2, "gradient_accumulation_fusion": True}),
    "tensor-pipeline": (
        4,
        {
            "tensor_model_parallel_size": 2,
            "pipeline_model_parallel_size": 2,
            "sequence_parallel": True,
        },
    ),
    "sharded-pipeline": (4, {**SHARDED, "pipeline_model_parallel_size": 2}),
    "o2-interleaved": (
        4,
        {**O2, "pipeline_model_parallel_size": 4, "virtual_pipeline_model_parallel_size": 2},
    ),
}


def text():
    generator = torch.Generator().manual_seed(1)
    return torch.randint(VOCABULARY, (BATCH, LENGTH + 1), generator=generator)


def first_weights():
    """Return the whole model, by the ends of NeMo's names."""
    shapes = {
        "word_embeddings.weight": (VOCABULARY, WIDTH),
        "position_embeddings.weight": (LENGTH, WIDTH),
    }
    layers = {"final_layernorm": (WIDTH,)}
    for i in range(LAYERS):
        layers |= {
            f"{i}.input_layernorm": (WIDTH,),
            f"{i}.self_attention.query_key_value": (3 * WIDTH, WIDTH),
            f"{i}.self_attention.dense": (WIDTH, WIDTH),
            f"{i}.post_attention_layernorm": (WIDTH,),
            f"{i}.mlp.dense_h_to_4h": (4 * WIDTH, WIDTH),
            f"{i}.mlp.dense_4h_to_h": (WIDTH, 4 * WIDTH),
        }
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    generator = torch.Generator().manual_seed(0)
    return {
        name: 0.2 * torch.randn(shape, generator=generator) + name.endswith("norm.weight")
        for name, shape in shapes.items()
    }


@torch.no_grad()
def load_own_part(chunks, state):
    weights = first_weights()
    for chunk in chunks:
        modules = dict(chunk.named_modules())
        for name, param in chunk.named_parameters():
            if found := re.match(r"(.*\.layers\.\d+)\.(.*)", name):
                whole = weights[f"{modules[found[1]].layer_number - 1}.{found[2]}"]
            else:
                whole = weights[".".join(name.split(".")[-2:])]
            if whole.shape != param.shape:
                pieces = whole.chunk(
                    state.get_tensor_model_parallel_world_size(), param.partition_dim
                )
                whole = pieces[state.get_tensor_model_parallel_rank()]
            param.copy_(whole)


def settings(changes):
    from omegaconf import OmegaConf

    usual = {
        "precision": 32,
        "micro_batch_size": 1,
        "global_batch_size": BATCH,
        "encoder_seq_length": LENGTH,
        "max_position_embeddings": LENGTH,
        "num_layers": LAYERS,
        "hidden_size": WIDTH,
        "ffn_hidden_size": 4 * WIDTH,
        "num_attention_heads": HEADS,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "bias_activation_fusion": False,
        "bias_dropout_add_fusion": False,
        "get_attention_mask_from_fusion": False,
        "use_cpu_initialization": True,
        "do_layer_norm_weight_decay": True,
        "optim": {"name": "fused_adam_anywhere", **ADAM},
        "data": {"num_workers": 0, "dataloader_type": "single"},
    }
    return OmegaConf.merge(usual, changes)


def without_workers(dataset, batch_sampler, **_):
    return DataLoader(dataset, batch_sampler=batch_sampler)


def train(rank, device, folder, layout):
    from nemo.collections.nlp.models.language_modeling.megatron_gpt_model import MegatronGPTModel
    from nemo.collections.nlp.modules.common.megatron import fused_layer_norm
    from nemo.collections.nlp.parts import nlp_overrides
    from nemo.core.optim.optimizers import AVAILABLE_OPTIMIZERS
    from pytorch_lightning import Trainer
    from pytorch_lightning.plugins.environments import TorchElasticEnvironment

    from apex.transformer import parallel_state, tensor_parallel
    from apex.transformer.layers import FastLayerNorm

    # NeMo refuses the usual name without a GPU.
    AVAILABLE_OPTIMIZERS["fused_adam_anywhere"] = AVAILABLE_OPTIMIZERS["fused_adam"]
    size, changes = LAYOUTS[layout]
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0, "WORLD_SIZE": size}
    os.environ.update({k: str(v) for k, v in {**ranks, "LOCAL_WORLD_SIZE": size}.items()})
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    dist.init_process_group(
        "nccl" if device == "cuda" else "gloo",
        store=dist.FileStore(f"{folder}/{layout}.store", size),
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=120),
    )
    logged = {"reduced_train_loss": [], "grad_norm": []}

    class Model(MegatronGPTModel):
        padded_vocab_size = VOCABULARY

        def model_provider_func(self, **roles):
            if device == "cpu":  # NeMo does this only if there is a GPU
                tensor_parallel.model_parallel_cuda_manual_seed(0)
            return super().model_provider_func(**roles)

        def build_train_valid_test_datasets(self):
            same = {"position_ids": torch.arange(LENGTH), "loss_mask": torch.ones(LENGTH)}
            same["attention_mask"] = torch.ones(1, LENGTH, LENGTH, dtype=torch.bool).triu(1)
            rows = [{"tokens": row[:-1], "labels": row[1:], **same} for row in text()]
            self._train_ds = rows * (STEPS + 1)

        def setup(self, stage):
            # NeMo's loader insists on worker processes.
            with mock.patch("torch.utils.data.DataLoader", without_workers):
                super().setup(stage)
            chunks = self.model if isinstance(self.model, list) else [self.model]
            load_own_part(chunks, parallel_state)

        def log(self, name, value, **_):
            logged.get(name, []).append(float(value))

    config = settings(changes)
    if config.get("sequence_parallel"):
        # As with persist_layer_norm, which needs a wider model. NeMo does not mark its other norm.
        fused_layer_norm.MixedFusedLayerNorm = lambda size, eps, **_: FastLayerNorm(
            size, eps, sequence_parallel_enabled=True
        )
    plugins = [TorchElasticEnvironment()]
    if config.get("megatron_amp_O2"):
        plugins.append(nlp_overrides.MegatronHalfPrecisionPlugin("bf16", device))
    trainer = Trainer(
        accelerator=device,
        devices=size,
        strategy=nlp_overrides.NLPDDPStrategy(
            no_ddp_communication_hook=True, find_unused_parameters=False
        ),
        plugins=plugins,
        precision=config.precision,
        max_steps=STEPS,
        gradient_clip_val=MAX_NORM,
        limit_val_batches=0,
        replace_sampler_ddp=False,
        default_root_dir=folder,
        **dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False),
    )
    trainer.fit(Model(config, trainer))
    if rank == size - 1:
        Path(folder, f"{layout}.json").write_text(json.dumps(logged))
    dist.destroy_process_group()


def import_every_user_of_apex():
    """Return how many there are. NeMo would hide a missing name behind its flags."""
    import nemo

    root, count = Path(nemo.__file__).parent, 0
    for path in sorted(root.rglob("*.py")):
        if "apex.transformer" in path.read_text():
            name = ".".join(path.relative_to(root.parent).with_suffix("").parts)
            flags = {k: v for k, v in vars(importlib.import_module(name)).items() if "_APEX" in k}
            assert all(flags.values()), (name, flags)
            count += 1
    return count


def main(device, folder, *layouts):
    torch.set_num_threads(1)
    old_nemo.prepare()
    Path(folder, "imported.json").write_text(json.dumps(import_every_user_of_apex()))
    if device == "cuda":
        (layout,) = layouts
        return train(0, device, folder, layout)
    old_nemo.use_the_cpu()
    for layout in layouts:
        # A fork saves the imports, which take longer than the training.
        arguments, size = (device, folder, layout), LAYOUTS[layout][0]
        torch.multiprocessing.start_processes(train, arguments, size, start_method="fork")


if __name__ == "__main__":
    main(*sys.argv[1:])
