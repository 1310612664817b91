"""Fused operators that Apex's API does not have."""

from apex.functional._block import fused_add_layer_norm, fused_add_rms_norm, geglu, rope, swiglu
from apex.functional._linear_cross_entropy import linear_cross_entropy

__all__ = [
    "fused_add_layer_norm",
    "fused_add_rms_norm",
    "geglu",
    "linear_cross_entropy",
    "rope",
    "swiglu",
]
