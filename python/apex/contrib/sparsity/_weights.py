"""Which parameters are pruned, and the buffers that each gains."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

PARAMETER_NAMES: dict[type, Sequence[str]] = {
    **dict.fromkeys((nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d), ("weight",)),
    nn.MultiheadAttention: ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight"),
}


class Weight(NamedTuple):
    """Its tensors are looked up at each use, since moving a model replaces its buffers."""

    layer: nn.Module
    name: str
    label: str

    @property
    def param(self) -> Tensor:
        return getattr(self.layer, self.name)

    @property
    def mask(self) -> Tensor:
        return getattr(self.layer, f"__{self.name}_mma_mask")

    @property
    def removed(self) -> Tensor | None:
        return getattr(self.layer, f"__{self.name}_mma_pruned_p", None)

    def has_prunable_shape(self) -> bool:
        shape = self.param.shape
        rows, columns = (8, 16) if self.param.dtype in (torch.float32, torch.float16) else (1, 4)
        return len(shape) > 1 and 0 not in shape and shape[0] % rows == shape[1] % columns == 0

    def add_buffers(self, keeps_removed: bool) -> None:
        mask = torch.ones_like(self.param, dtype=torch.bool)
        self.layer.register_buffer(f"__{self.name}_mma_mask", mask)
        if keeps_removed:
            removed = torch.zeros_like(self.param, device="cpu")
            self.layer.register_buffer(f"__{self.name}_mma_pruned_p", removed)

    @torch.no_grad()
    def set_mask(self, mask: Tensor) -> None:
        """Also save what it removes. The parameter itself stays as it is."""
        self.mask.copy_(mask)
        if self.removed is not None:
            self.removed.copy_(self.param.masked_fill(self.mask, 0))

    @torch.no_grad()
    def restore(self) -> None:
        param, removed = self.param, self.removed
        assert removed is not None
        # Not a sum, which would count twice for a parameter that two layers share.
        param.copy_(torch.where(self.mask, param, removed.to(param)))
        self.mask.fill_(True)
        removed.zero_()


def candidates(
    layers: Iterable[tuple[str, nn.Module]],
    whitelist: Iterable[type],
    custom: Mapping[type, Sequence[str]],
) -> list[Weight]:
    """Return the trainable weights of the layers whose class, or a base of it, is listed."""
    known, listed, found = {**PARAMETER_NAMES, **custom}, (*whitelist, *custom), []
    for path, layer in layers:
        kind = type(layer)
        if not issubclass(kind, listed):
            continue
        names = next((known[base] for base in kind.__mro__ if base in known), None)
        if names is None:
            raise ValueError(
                f"ASP does not know which parameters of {kind.__name__} to prune. "
                f'Name them, as in custom_layer_dict={{{kind.__name__}: ["weight"]}}.'
            )
        for name, param in layer.named_parameters(recurse=False):
            if name in names and param.requires_grad:
                found.append(Weight(layer, name, f"{path}.{name}".lstrip(".")))
    return found
