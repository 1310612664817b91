"""Reorders a model's channels so that pruning keeps more of its weights' magnitude."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Callable

import torch
from torch import Tensor, nn

from apex.contrib.sparsity._channels import free_channels
from apex.contrib.sparsity._search import find_order
from apex.contrib.sparsity._tracing import unwrapped


def permute(
    model: nn.Module, pruned: set[Tensor], companions: Callable[[Tensor], Iterable[Tensor]]
) -> list[dict[str, Any]]:
    """Return what was done to each set of channels. Raises Untraceable before any change.

    `companions` gives the tensors that have an entry for each of a parameter's.
    """
    names, report = {layer: name for name, layer in model.named_modules()}, []
    for slots in free_channels(unwrapped(model)):
        readers = [s.tensor.detach() for s in slots if s.axis == 1 and s.tensor in pruned]
        rows = [weight.movedim(1, -1).flatten(0, -2).to(readers[0].device) for weight in readers]
        if not rows or (found := find_order(torch.cat(rows))) is None:
            continue
        order, gain = found
        for slot in slots:
            # By memory, since a master may be listed twice, or be the parameter itself.
            for tensor in {
                t.data_ptr(): t for t in (slot.tensor, *companions(slot.tensor))
            }.values():
                with torch.no_grad():
                    tensor.copy_(tensor.index_select(slot.axis, order.to(tensor.device)))
        axes = [{"module": names[s.layer], "tensor": s.name, "axis": s.axis} for s in slots]
        report.append({"axes": axes, "order": order.tolist(), "gain": gain})
    return report
