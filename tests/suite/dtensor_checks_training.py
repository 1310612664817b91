"""Models under FSDP2. What four ranks save in `folder`, two ranks resume."""

import math
from functools import partial

import torch
from torch import nn

from apex import amp, fp16_utils, optimizers
from apex.contrib import optimizers as contrib

from . import small_llama
from .dtensor_support import MAKERS, assert_same, fully_shard, mesh_of, spread, whole
from .old_torch import require_torch
from .optimizing import LEAN

LLAMA_SETTINGS = {"lr": 0.01, "eps": 1e-6, "weight_decay": 0.1}
LLAMA_STEPS = range(20), range(20, 40)


def state_of(pairs):
    from torch.distributed.checkpoint.state_dict import get_state_dict

    return {
        name: dict(zip(("model_state_dict", "optim_state_dict"), get_state_dict(*pair)))
        for name, pair in pairs.items()
    }


def save(pairs, folder):
    from torch.distributed import checkpoint

    writer = checkpoint.FileSystemWriter(folder, sync_files=False)
    checkpoint.save(state_of(pairs), storage_writer=writer)


def resume(pairs, folder):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import set_state_dict

    checkpoint.load(states := state_of(pairs), checkpoint_id=folder)
    for name, pair in pairs.items():
        set_state_dict(*pair, **states[name])


def unsharded_llamas():
    """Return each optimizer's weights in float64, at the save and at the end."""
    weights = {}
    for name, make in (("FusedAdam", torch.optim.AdamW), ("FusedLAMB", optimizers.FusedLAMB)):
        model = small_llama.new_llama("cpu", torch.float64)
        optimizer, weights[name] = make(model.parameters(), **LLAMA_SETTINGS), []
        for steps in LLAMA_STEPS:
            small_llama.train(model, optimizer, steps, "cpu")
            weights[name].append([whole(param) for param in model.parameters()])
    return weights


def llamas_follow_the_unsharded_ones(device, rank, size, folder, expected):
    pairs, is_resumed = {}, size == 2
    mesh = mesh_of(device, 2) if is_resumed else mesh_of(device, 2, 2)["dp"]
    for name in expected:
        model = small_llama.new_llama(device, torch.float32)
        if not is_resumed:
            small_llama.parallelize(model, mesh_of(device, 2, 2)["tp"])
        fully_shard(model, mesh=mesh)
        pairs[name] = model, getattr(optimizers, name)(model.parameters(), **LLAMA_SETTINGS)
    if is_resumed:
        resume(pairs, folder / "llama")
    for name, pair in pairs.items():
        small_llama.train(*pair, LLAMA_STEPS[is_resumed], device, mesh.get_local_rank(), 2)
        assert_same(pair[0].parameters(), expected[name][is_resumed], name, 2e-4)
    if not is_resumed:
        save(pairs, folder / "llama")


class Factors(nn.Module):
    """A weight's gradient is its factor, which is exact in 16 bits and the same on all ranks."""

    def __init__(self):
        super().__init__()
        self.matrix = nn.Parameter(torch.randn(5, 3, dtype=torch.float32))
        self.row = nn.Parameter(torch.randn(1, 2, dtype=torch.float32))

    def forward(self, step):
        generator, loss = torch.Generator().manual_seed(step), 0
        for weight in (self.matrix, self.row):
            factor = torch.randint(-8, 9, weight.shape, generator=generator) / 64
            loss = loss + (weight * factor.to(weight)).sum()
        return loss


def new_model(device, mesh=None, dtype=torch.float32, **options):
    torch.manual_seed(0)
    model = Factors().to(device, dtype)
    if mesh is not None:
        fully_shard(model, mesh=mesh, **options)
    return model


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        if hasattr(optimizer, "_amp_stash"):
            with amp.scale_loss(model(step), optimizer) as scaled:
                scaled.backward()
        else:
            getattr(optimizer, "backward", torch.Tensor.backward)(model(step))
        optimizer.step()


def every_pair(device, mesh):
    pairs = {}
    for name, make in MAKERS.items():
        is_narrow = name in ("Adam with masters", "mixed LAMB")
        model = new_model(device, mesh, torch.bfloat16 if is_narrow else torch.float32)
        pairs[name] = model, make(model.parameters())
    for name, remainders in (("lean Adam", False), ("Adam with remainders", True)):
        model = new_model(device, mesh, torch.bfloat16)
        options = {**LEAN, "store_param_remainders": remainders}
        pairs[name] = model, MAKERS["Adam"](model.parameters(), **options)
    for name, module in (("Adam", fp16_utils), ("contrib Adam", contrib)):
        model = new_model(device, mesh, torch.float16)
        scaling = {"dynamic_loss_scale": True, "dynamic_loss_args": {"init_scale": 8}}
        pairs[f"wrapped {name}"] = (
            model,
            module.FP16_Optimizer(MAKERS[name](model.parameters()), **scaling),
        )
    for level, make in (("O2", MAKERS["LAMB"]), ("O5", partial(torch.optim.AdamW, lr=0.01))):
        model = new_model(device, mesh)
        options = {"opt_level": level, "loss_scale": 8.0, "verbosity": 0}
        pairs[level] = amp.initialize(model, make(model.parameters()), **options)
    return pairs


def weights_of(model, optimizer):
    """Return the masters where there are any, which 16-bit weights cannot show."""
    has_masters = any("master_param" in state for state in optimizer.state.values())
    return (optimizer.param_groups_master if has_masters else optimizer.param_groups)[0]["params"]


def every_optimizer_resumes_at_another_size(device, rank, size, folder):
    sharded = every_pair(device, mesh_of(device, size))
    if size == 4:
        for pair in sharded.values():
            train(*pair, range(2))
        save(sharded, folder / "every")
        return
    resume(sharded, folder / "every")
    for name, pair in every_pair(device, None).items():
        train(*pair, range(4))
        train(*sharded[name], range(2, 4))
        assert_same(weights_of(*sharded[name]), weights_of(*pair), name)
        assert_same(sharded[name][0].parameters(), pair[0].parameters(), name, 0.01)
    assert sharded["wrapped Adam"][1].loss_scaler.cur_iter == 4
    assert sharded["wrapped contrib Adam"][1].cur_iter == 4


def check_mixed_precision_and_offload_of_fsdp(device, rank, size):
    require_torch((2, 10), "an FSDP2 that runs on gloo")
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy

    policies = {
        "mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32),
        "offload_policy": CPUOffloadPolicy(pin_memory=device == "cuda"),
    }
    for key, policy in policies.items():
        mesh = mesh_of(device, size // 2, 2)  # replicas of shards
        models = new_model(device, mesh, **{key: policy}), new_model("cpu", None, torch.float64)
        for model in models:
            train(model, MAKERS["LAMB"](model.parameters()), range(2))
        assert_same(*(model.parameters() for model in models), key)


def check_a_whole_checkpoint_loads_into_shards(device, rank, size):
    pairs = []
    for mesh in (None, mesh_of(device, size)):
        model = new_model(device, mesh, torch.bfloat16)
        pairs.append((model, MAKERS["Adam with masters"](model.parameters())))
    (model, optimizer), (sharded, new) = pairs
    train(model, optimizer, range(2))
    weights = zip(model.named_parameters(), sharded.parameters())
    sharded.load_state_dict({k: spread(v, p.device_mesh, p.placements) for (k, v), p in weights})
    new.load_state_dict(optimizer.state_dict())
    for pair in pairs:
        train(*pair, [2])
    assert_same(*(weights_of(*pair) for pair in pairs))


def check_masters_made_on_meta_train_under_fsdp(device, rank, size):
    with torch.device("meta"):
        model = Factors().bfloat16()
    fully_shard(model, mesh=mesh_of(device, size))
    twin = new_model(device, None, torch.bfloat16)
    pairs = [(each, MAKERS["Adam with masters"](each.parameters())) for each in (model, twin)]
    assert pairs[0][1].param_groups_master[0]["params"][0].is_meta
    model.to_empty(device=device)
    weights = zip(twin.named_parameters(), model.parameters())
    model.load_state_dict({k: spread(v, p.device_mesh, p.placements) for (k, v), p in weights})
    for pair in pairs:
        train(*pair, range(2))
    assert_same(*(weights_of(*pair) for pair in pairs))


def check_a_grad_scaler_skips_a_step_on_all_ranks(device, rank, size):
    models = new_model(device, mesh_of(device, size)), new_model(device, None, torch.float64)
    optimizer, scaler = (
        MAKERS["mixed LAMB"](models[0].parameters()),
        torch.amp.GradScaler(device, 8),
    )
    for step in range(2):
        optimizer.zero_grad()
        scaler.scale(models[0](step)).backward()
        if (rank, step) == (1, 0):
            models[0].matrix.grad.to_local().detach().fill_(math.inf)
        scaler.step(optimizer)
        scaler.update()
    train(models[1], MAKERS["LAMB"](models[1].parameters()), [1])
    assert scaler.get_scale() == 4
    assert_same(*(model.parameters() for model in models))


def check_amp_skips_a_step_on_all_ranks(device, rank, size):
    model = new_model(device, mesh_of(device, size))
    optimizer = MAKERS["Adam"](model.parameters())
    amp.initialize(model, optimizer, opt_level="O2", verbosity=0, max_loss_scale=8)
    before = [whole(param) for param in model.parameters()]
    with amp.scale_loss(model(0), optimizer) as scaled:
        scaled.backward()
        if rank == 1:
            model.matrix.grad.to_local().detach().fill_(math.inf)
    optimizer.step()
    assert amp.state_dict()["loss_scaler0"]["loss_scale"] == 4
    assert_same(model.parameters(), before, tolerance=0)
