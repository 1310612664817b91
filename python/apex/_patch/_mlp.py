"""The rule for a gated MLP. It calls each projection that a hook or an adapter has changed."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from apex import _abi
from apex._patch._linears import project, project_gated
from apex._patch._rule import (
    GEMMAS,
    LLAMA_LIKE,
    ClassRule,
    foreign_method,
    full_name,
    in_transformers,
    is_plain_call,
    is_unwatched,
)

_ACTIVATIONS = {
    "torch.nn.modules.activation.SiLU": _abi.SILU,
    "transformers.activations.SiLUActivation": _abi.SILU,
    "transformers.activations.GELUActivation": _abi.GELU,
    "transformers.activations.GELUTanh": _abi.GELU_TANH,
    "transformers.activations.NewGELUActivation": _abi.GELU_TANH,
    "transformers.activations.PytorchGELUTanh": _abi.GELU_TANH,
}


def _is_joined(module: nn.Module) -> bool:
    """Phi-3 has one projection for both halves."""
    return "gate_up_proj" in module._modules


def _activation_of(module: nn.Module) -> tuple[Any, int | None]:
    """Return the activation, and its number if the kernel may stand in for it."""
    child = module._modules.get("activation_fn" if _is_joined(module) else "act_fn")
    number = _ACTIVATIONS.get(full_name(type(child)))
    if child is None or number is None or not is_unwatched(child):
        return child, None
    return child, None if foreign_method(child, type(child), "forward") else number


def _is_sliced(module: nn.Module) -> bool:
    """Older Llamas then go round their projections."""
    return getattr(getattr(module, "config", None), "pretraining_tp", 1) not in (None, 1)


def _agrees(home: Any) -> bool:
    """Try the forward on made-up parts, since a later release may give it another formula."""
    x = torch.arange(6, dtype=torch.float32, device="cpu").view(2, 3) / 4
    parts = SimpleNamespace(gate_proj=torch.sin, up_proj=torch.cos, down_proj=torch.exp)
    parts.gate_up_proj = lambda x: torch.cat([x.sin(), x.cos()], -1)
    parts.act_fn = parts.activation_fn = torch.tanh
    parts.config = SimpleNamespace(pretraining_tp=1)
    try:
        return torch.allclose(home.forward(parts, x), (x.sin().tanh() * x.cos()).exp())
    except (AttributeError, TypeError, RuntimeError):
        return False


class GatedMLP(ClassRule):
    replacement = "fused gate"
    classes = in_transformers((*LLAMA_LIKE, *GEMMAS), "MLP")

    def doubt(self, module: nn.Module, home: Any) -> str | None:
        if _activation_of(module)[1] is None:
            return "its activation is not a plain SiLU or GELU"
        if _is_sliced(module):
            return "its pretraining_tp is not 1"
        return None if _agrees(home) else f"this release's {home.__name__} is not known"

    def forward(self, module: Any, x: Any = None, *others: Any, **options: Any) -> Any:
        if others or options or not is_plain_call(x):
            return NotImplemented
        activate, activation = _activation_of(module)
        if activation is None or _is_sliced(module):
            return NotImplemented
        if _is_joined(module):
            gate, up = module.gate_up_proj(x), None
        else:
            linears = module.gate_proj, module.up_proj
            gate, up = project(x, linears) or (each(x) for each in linears)
        if is_plain_call(gate, up) and (
            up is None or (up.dtype, up.shape) == (gate.dtype, gate.shape)
        ):
            return project_gated(gate, up, activation, module.down_proj)
        gate, up = gate.chunk(2, -1) if up is None else (gate, up)
        return module.down_proj(activate(gate) * up)
