"""The rule for the stack of layers. Its own forward runs, but does not wait for the GPU.

To find packed sequences, transformers reads the positions back from the GPU, even those that it has
just counted out itself. The host then starts each step with nothing queued, and a slow host cannot
keep up with the fused layers.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import nn

from apex._compat import is_compiling
from apex._exporting import is_exporting
from apex._patch._classes import own_forward
from apex._patch._rebinding import rebound
from apex._patch._rule import (
    GEMMAS,
    LLAMA_LIKE,
    Rule,
    ancestor,
    foreign_method,
    in_transformers,
    unwrapped,
    written_in,
)

_CLASSES = in_transformers((*LLAMA_LIKE, *GEMMAS), "Model") | in_transformers(GEMMAS, "TextModel")
_MASKS = "create_causal_mask", "create_sliding_window_causal_mask"
# The forward's decorators all run, so any of transformers' own will do.
_DECORATORS = ("transformers.",)


def _masks_of(forward: Any) -> dict[str, Any]:
    """Return those of transformers' mask functions that an undecorated forward would find now."""
    names = getattr(forward, "__globals__", {})
    home = "transformers.masking_utils"
    return {name: names[name] for name in _MASKS if written_in(unwrapped(names.get(name))) == home}


def _unpacked(theirs: Any, *arguments: Any, **options: Any) -> Any:
    if "position_ids" in options:
        options["position_ids"] = None
    return theirs(*arguments, **options)


class Decoder(Rule):
    replacement = "masks made without waiting for the GPU"
    is_leaf = False

    def claims(self, module: nn.Module, parent: nn.Module | None) -> bool:
        home = ancestor(module, _CLASSES)
        return home is not None and bool(_masks_of(unwrapped(home.forward, _DECORATORS)))

    def objection(self, module: nn.Module) -> str | None:
        return foreign_method(module, ancestor(module, _CLASSES), "forward", beneath=_DECORATORS)

    def forward(self, module: Any, *arguments: Any, **options: Any) -> Any:
        if is_compiling() or is_exporting() or len(arguments) > 1:
            return NotImplemented
        if options.get("position_ids") is not None or options.get("cache_position") is not None:
            return NotImplemented
        forward = own_forward(module)
        inmost = unwrapped(forward, _DECORATORS)
        masks = {name: partial(_unpacked, each) for name, each in _masks_of(inmost).items()}
        return rebound(forward, inmost, masks)(module, *arguments, **options)
