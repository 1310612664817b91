"""The rule for a decoder layer. Its own forward runs on a `Stream`, which its norms understand."""

from __future__ import annotations

from typing import Any

from torch import nn

from apex._patch._classes import own_forward, rule_in_force
from apex._patch._norms import StreamNorm
from apex._patch._rule import (
    GEMMAS,
    LLAMA_LIKE,
    ClassRule,
    in_transformers,
    is_plain_call,
    is_unwatched,
    unwrapped,
)
from apex._patch._stand_ins import Stream, as_tensor

# The children that a known forward uses, in its order.
_ORDERS = {
    "input_layernorm self_attn post_attention_layernorm mlp",
    "input_layernorm self_attn resid_attn_dropout post_attention_layernorm mlp resid_mlp_dropout",
    "input_layernorm self_attn post_attention_layernorm pre_feedforward_layernorm mlp"
    " post_feedforward_layernorm",
}


def _takes_a_stream(norm: nn.Module) -> bool:
    return isinstance(rule_in_force(norm), StreamNorm) and is_unwatched(norm)


class DecoderLayer(ClassRule):
    replacement = "residuals added in the norms"
    classes = in_transformers((*LLAMA_LIKE, *GEMMAS), "DecoderLayer")

    def doubt(self, module: nn.Module, home: Any) -> str | None:
        used = [
            name for name in unwrapped(home.forward).__code__.co_names if name in module._modules
        ]
        return None if " ".join(used) in _ORDERS else f"this release's {home.__name__} is not known"

    def forward(self, module: Any, x: Any = None, *others: Any, **options: Any) -> Any:
        if not is_plain_call(x):
            return NotImplemented
        children = module._modules
        second = children.get("pre_feedforward_layernorm", children["post_attention_layernorm"])
        if not _takes_a_stream(children["input_layernorm"]) or not _takes_a_stream(second):
            return NotImplemented
        result = own_forward(module)(module, Stream(x), *others, **options)
        return tuple(map(as_tensor, result)) if type(result) is tuple else as_tensor(result)
