"""Puts `SyncBatchNorm` into an existing model."""

from __future__ import annotations

import torch.distributed as dist
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from apex.parallel._groups import ProcessGroup, require_distributed
from apex.parallel.optimized_sync_batchnorm import SyncBatchNorm


def convert_syncbn_model(
    module: nn.Module, process_group: ProcessGroup = None, channel_last: bool = False
) -> nn.Module:
    """Replace each batch norm with a `SyncBatchNorm` that holds the very same tensors."""
    for name, layer in module.named_modules():
        if isinstance(layer, _BatchNorm) and isinstance(layer, nn.modules.lazy.LazyModuleMixin):
            raise ValueError(
                f"The batch norm {name!r} is lazy and has no size yet. "
                "Run the model once before converting it."
            )
        if isinstance(layer, _BatchNorm) and _has_own_forward(layer):
            raise ValueError(
                f"The batch norm {name!r} is a {type(layer).__name__}, whose own forward would be "
                "lost, with any activation in it. Convert the other layers one by one, or use the "
                "converter of its library, such as timm's convert_sync_batchnorm."
            )
    # A layer that appears in several places stays one layer.
    done: dict[nn.Module, nn.Module] = {}

    def convert(old: nn.Module) -> nn.Module:
        if old not in done:
            is_norm = isinstance(old, _BatchNorm)
            new = done[old] = _replacement(old, process_group, channel_last) if is_norm else old
            for name, child in list(old._modules.items()):
                new._modules[name] = None if child is None else convert(child)
        return done[old]

    return convert(module)


def _has_own_forward(layer: _BatchNorm) -> bool:
    plain = _BatchNorm.forward, nn.SyncBatchNorm.forward
    return not isinstance(layer, SyncBatchNorm) and type(layer).forward not in plain


def _replacement(old: _BatchNorm, group: ProcessGroup, channel_last: bool) -> SyncBatchNorm:
    if isinstance(old, SyncBatchNorm):
        old.process_group = group
        old.channel_last = old.channel_last or channel_last
        return old
    settings = old.num_features, old.eps, old.momentum, old.affine, old.track_running_stats
    new = SyncBatchNorm(*settings, group, channel_last)
    for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
        setattr(new, name, getattr(old, name))
    return new.train(old.training)


def create_syncbn_process_group(group_size: int) -> ProcessGroup:
    """Cut the ranks into consecutive groups and return this rank's. All ranks must call it."""
    if group_size == 0:
        return None
    require_distributed("create_syncbn_process_group")
    ranks = dist.get_world_size()
    if group_size < 0 or ranks % group_size:
        raise ValueError(f"group_size must divide the {ranks} ranks, and {group_size} does not.")
    starts = range(0, ranks, group_size)
    groups = [dist.new_group(list(range(start, start + group_size))) for start in starts]
    return groups[dist.get_rank() // group_size]
