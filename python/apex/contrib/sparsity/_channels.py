"""Finds the sets of channels that can be reordered without changing what a model computes.

Layers that write or read the same channels are joined into a set. A set is pinned as soon as
anything else sees it: the model's input or output, or an operation that `_rules` does not know.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple, Optional

import torch
from torch import Tensor, fx, nn

from apex.contrib.sparsity import _rules
from apex.contrib.sparsity._tracing import Trace, Untraceable, contents, is_customized, traces


class Slot(NamedTuple):
    """An axis of a layer's parameter or buffer."""

    layer: nn.Module
    name: str
    axis: int

    @property
    def tensor(self) -> Tensor:
        return getattr(self.layer, self.name)


class _Port(NamedTuple):
    """A layer's input or output channels."""

    layer: nn.Module
    is_output: bool
    axis: int
    size: int


# None stands for all channels whose order is fixed.
_Channels = Optional[_Port]


def free_channels(model: nn.Module) -> list[list[Slot]]:
    """Return lists of axes, each of which may be put into any one order. Raises Untraceable."""
    sets = _Sets(model)
    for trace in traces(model):
        sets.follow(trace)
    for name, layer in model.named_modules():
        if layer not in sets.reached and list(layer.parameters(recurse=False)):
            raise Untraceable(f"its forward does not reach {name or 'its own parameters'}")
    return sets.free()


class _Sets:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.reached: set[nn.Module] = set()
        self._pinned_layers = set(_layers_with_shared_memory(model))
        self._parents: dict[_Channels, _Channels] = {}
        self._slots: dict[_Port, list[Slot]] = {}

    def free(self) -> list[list[Slot]]:
        for port in self._slots:
            if port.layer in self._pinned_layers:
                self._join(port, None)
        found: dict[_Channels, list[Slot]] = defaultdict(list)
        for port, slots in self._slots.items():
            found[self._root(port)] += slots
        return [slots for root, slots in found.items() if root != self._root(None)]

    def follow(self, trace: Trace) -> None:
        values: dict[fx.Node, _Channels] = {}
        for node in trace.graph.nodes:
            values[node] = self._result(node, [values[each] for each in node.all_input_nodes])
        self._join(None, *(values[node] for node in trace.stored))

    def _root(self, channels: _Channels) -> _Channels:
        while (parent := self._parents.get(channels, channels)) != channels:
            channels = parent
        return channels

    def _join(self, first: _Channels, *others: _Channels) -> None:
        for other in others:
            self._parents[self._root(other)] = self._root(first)

    def _pin(self, *layers: nn.Module) -> None:
        self.reached.update(layers)
        self._pinned_layers.update(layers)

    def _result(self, node: fx.Node, inputs: list[_Channels]) -> _Channels:
        operation = node.target if node.op in ("call_function", "call_method") else None
        if node.op == "get_attr":
            path, _, name = node.target.rpartition(".")
            owner = self.model.get_submodule(path)
            value = getattr(owner, name, None)
            self._pin(*(value.modules() if isinstance(value, nn.Module) else [owner]))
        elif node.op == "call_module":
            layer = self.model.get_submodule(node.target)
            if not is_customized(layer):
                if len(inputs) == 1 and (sides := _rules.sides(layer)):
                    return self._through(layer, inputs[0], *sides)
                operation = type(layer)
            self._pin(*layer.modules())
        elif _rules.reads_no_values(node):
            return None
        first = inputs[0] if inputs else None
        keeps = first is not None and _rules.keeps_channels(operation, first.axis)
        result = first if keeps and all(_are_alike(first, each) for each in inputs) else None
        self._join(result, *inputs)
        return result

    def _through(
        self, layer: nn.Module, given: _Channels, reads: _rules.Side | None, writes: _rules.Side
    ) -> _Port:
        self.reached.add(layer)
        port = None if reads is None else self._port(layer, reads is writes, reads)
        self._join(port if _are_alike(port, given) else None, port, given)
        return self._port(layer, True, writes)

    def _port(self, layer: nn.Module, is_output: bool, side: _rules.Side) -> _Port:
        port = _Port(layer, is_output, side.axis, side.size)
        slots = [Slot(layer, name, axis) for name, axis in side.tensors.items()]
        self._slots[port] = [slot for slot in slots if getattr(layer, slot.name, None) is not None]
        return port


def _are_alike(a: _Channels, b: _Channels) -> bool:
    return a is not None and b is not None and (a.axis, a.size) == (b.axis, b.size)


def _layers_with_shared_memory(model: nn.Module) -> Iterator[nn.Module]:
    """Also yield those with a tensor whose memory cannot be told, such as a DTensor."""
    held = []
    for layer in model.modules():
        for value in contents(vars(layer)):
            if type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided:
                held.append((layer, value.untyped_storage().data_ptr()))
            elif isinstance(value, Tensor):
                yield layer
    counts = Counter(address for _, address in held)
    yield from (layer for layer, address in held if counts[address] > 1)
