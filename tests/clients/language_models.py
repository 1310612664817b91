"""Tiny language models, and comparisons of a patched one with a plain one."""

import pytest
import torch
import transformers
from apex.tests.head_cases import relative_error
from torch import nn

import apex

CLASSES = 50


def new_model(device, family="Llama", layers=2, **others):
    cls = getattr(transformers, f"{family}ForCausalLM", None)
    if cls is None:
        pytest.skip(f"not run: transformers {transformers.__version__} lacks {family}")
    settings = {"vocab_size": CLASSES, "hidden_size": 16, "intermediate_size": 24, "head_dim": 8}
    settings.update(num_hidden_layers=layers, num_attention_heads=2, num_key_value_heads=1)
    settings.update(pad_token_id=0, bos_token_id=1, eos_token_id=2, initializer_range=0.2)
    settings.update(attn_implementation="eager")
    if family.startswith("Gemma"):
        settings.update(final_logit_softcapping=2.0)
    settings.update(others)
    torch.manual_seed(0)
    model = cls(cls.config_class(**settings)).to(device, torch.float32)
    model.config.use_cache = False
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data.add_(0.2 * torch.randn_like(parameter))
    return model


def pair(device, family="Llama", layers=2, **others):
    plain, patched = (new_model(device, family, layers, **others) for _ in range(2))
    apex.patch(patched)
    return plain, patched


def batch(device, seed=0, rows=4):
    """Each row counts upwards, and begins with a prompt of its own length that has no labels."""
    start = torch.randint(CLASSES, (rows, 1), generator=torch.Generator().manual_seed(seed))
    tokens = 3 + (start + torch.arange(20)) % (CLASSES - 3)
    labels = tokens.masked_fill(torch.arange(20) < start % 7, -100)
    return {"input_ids": tokens.to(device), "labels": labels.to(device)}


def flat(tensors):
    whole = (t.full_tensor() if hasattr(t, "full_tensor") else t for t in tensors)
    return torch.cat([t.detach().flatten() for t in whole])


def gradients(model):
    return flat(p.grad for p in model.parameters() if p.requires_grad)


def went_without_logits(output):
    recipe = getattr(output.logits, "_recipe", None)
    return recipe is not None and recipe.product.is_bypassed and not recipe.is_read()


def apex_operators(model, inputs):
    with torch.autograd.profiler.profile() as profile:
        model(**inputs)
    return {e.name[6:] for e in profile.function_events if e.name.startswith("apex::")}


def assert_same_step(plain, patched, inputs, fused=True, loss_of=lambda output: output.loss):
    expected, found = plain(**inputs), patched(**inputs)
    assert went_without_logits(found) == fused
    for output in (expected, found):
        loss_of(output).backward()
    torch.testing.assert_close(loss_of(found), loss_of(expected))
    assert relative_error(gradients(patched), gradients(plain)) < 2e-5
    torch.testing.assert_close(found.logits, expected.logits, rtol=1e-4, atol=1e-4)


def check_fsdp2(device, rank, size):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device, (size,))
    for early, reads in ((True, False), (False, True)):
        plain, patched = new_model(device), new_model(device)
        if early:
            apex.patch(patched)
        for model in (plain, patched):
            for part in (*model.model.layers, model):
                fully_shard(part, mesh=mesh, reshard_after_forward=True)
        assert "lm_head" in apex.patch(patched).replaced
        loss_of = (lambda out: out.logits.sin().mean()) if reads else (lambda out: out.loss)
        assert_same_step(plain, patched, batch(device, rank), loss_of=loss_of)


def check_ddp(device, rank, size):
    models = map(nn.parallel.DistributedDataParallel, pair(device))
    assert_same_step(*models, batch(device, rank))
