"""The rule for attention. Its own forward runs, but finds our RoPE under the name of its own."""

from __future__ import annotations

import inspect
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from apex._compat import get_autocast_dtype, is_autocast_enabled
from apex._ops.rope_qk import formula, rope_qk
from apex._patch._classes import own_forward
from apex._patch._linears import project
from apex._patch._rebinding import rebound
from apex._patch._rule import (
    GEMMAS,
    LLAMA_LIKE,
    Rule,
    foreign_method,
    full_name,
    in_transformers,
    is_plain_call,
    is_unwatched,
    unwrapped,
    written_in,
)
from apex._patch._stand_ins import Projected

_KINDS = "Attention", "SdpaAttention", "FlashAttention2"
_CLASSES = frozenset().union(*(in_transformers((*LLAMA_LIKE, *GEMMAS), kind) for kind in _KINDS))
_ROPE, _PROJECTIONS = "apply_rotary_pos_emb", ("q_proj", "k_proj", "v_proj")


def _home(module: nn.Module) -> Any:
    return next((cls for cls in type(module).__mro__ if full_name(cls) in _CLASSES), None)


@cache
def _is_known(theirs: Any, rotate_half: Any, source: str) -> bool:
    """Try it on a sample, since a later release may give it another formula."""
    # With the `kernels` package installed, transformers wraps the function in a module.
    is_wrapped = isinstance(theirs, nn.Module)
    if written_in(rotate_half) != source or not (is_wrapped or written_in(theirs) == source):
        return False
    values = torch.arange(72, dtype=torch.float32, device="cpu").sin()
    (q, k), (cos, sin) = values[:48].view(2, 1, 2, 3, 4), values[48:].view(2, 1, 3, 4)
    try:
        # Older releases take positions, which some of them use.
        has_positions = "position_ids" in inspect.signature(theirs).parameters
        found = theirs(q, k, cos, sin, *[q.new_zeros(1, 3).long()] * has_positions)
        return all(map(partial(torch.allclose, atol=1e-6), found, formula(q, k, cos, sin)))
    except (IndexError, TypeError, ValueError, RuntimeError):
        return False


def _known_rope(forward: Any) -> Any:
    """Return the RoPE that the function would call now, if that is what ours stands for."""
    names = forward.__globals__
    theirs = names.get(_ROPE)
    if isinstance(theirs, nn.Module) and not is_unwatched(theirs):
        return None
    return theirs if _is_known(theirs, names.get("rotate_half"), names["__name__"]) else None


def _fits(q: Any, k: Any, cos: Any, sin: Any) -> bool:
    if not is_plain_call(q, k, cos, sin) or (q.dim(), k.dim(), cos.dim()) != (4, 4, 3):
        return False
    if k.dtype is not q.dtype or sin.shape != cos.shape or cos.shape[2] % 2:
        return False
    if k.shape[0] != len(q) or k.shape[2:] != q.shape[2:] or not 0 < cos.shape[2] <= q.shape[3]:
        return False
    # Wider tables would widen the result, which autocast then narrows again for its products.
    device = q.device.type
    is_narrowed = is_autocast_enabled(device) and q.dtype is get_autocast_dtype(device)
    keeps_dtype = all(torch.promote_types(q.dtype, t.dtype) is q.dtype for t in (cos, sin))
    return len(cos) in (1, len(q)) and cos.shape[1] == q.shape[2] and (keeps_dtype or is_narrowed)


def _rope(theirs: Any, *arguments: Any, **options: Any) -> Any:
    has_positions = len(arguments) == 5 and isinstance(arguments[4], Tensor)
    if not options and len(arguments) == 4 + has_positions and _fits(*arguments[:4]):
        return rope_qk(*arguments[:4])
    return theirs(*arguments, **options)


class Attention(Rule):
    replacement = "fused RoPE"
    is_leaf = False

    def claims(self, module: nn.Module, parent: nn.Module | None) -> bool:
        return _home(module) is not None

    def objection(self, module: nn.Module) -> str | None:
        home = _home(module)
        if reason := foreign_method(module, home, "forward"):
            return reason
        forward = unwrapped(home.forward)
        if _ROPE not in forward.__code__.co_names or _known_rope(forward) is None:
            return f"its {_ROPE} is not known"
        return None

    def forward(self, module: Any, *arguments: Any, **options: Any) -> Any:
        x: Any = arguments[0] if arguments else options.get("hidden_states")
        if not is_plain_call(x):
            return NotImplemented
        forward = own_forward(module)
        inmost = unwrapped(forward)
        theirs = _known_rope(inmost)
        if theirs is None:
            return NotImplemented
        linears = [module._modules.get(name) for name in _PROJECTIONS]
        if not arguments and (results := project(x, linears)):
            options["hidden_states"] = Projected(x, linears, results)
        stand_ins = {_ROPE: partial(_rope, theirs)}
        return rebound(forward, inmost, stand_ins)(module, *arguments, **options)
