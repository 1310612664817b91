"""Takes a layer's call from DTensors, nested tensors and torch.func down to plain tensors.

`_description` says how a layer is described, and each public module here describes one family.
"""

from apex._dispatch._axes import Axes, leading
from apex._dispatch._layer import Layer, RoutedFunction, is_ordinary, is_special, is_wrapped
from apex._dispatch._nested import NestedBatch

__all__ = [
    "Axes",
    "Layer",
    "NestedBatch",
    "RoutedFunction",
    "is_ordinary",
    "is_special",
    "is_wrapped",
    "leading",
]
