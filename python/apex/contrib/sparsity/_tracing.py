"""A model's graphs: one for each mode, and for each choice of optional arguments.

What is traced is a copy with tensors on the meta device. A forward pass that writes to its module
then harms nothing, and one that reads a weight behind the tracer's back leaves a meta constant.
"""

from __future__ import annotations

import inspect
import itertools
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from apex.parallel import DistributedDataParallel

_WRAPPERS = nn.DataParallel, nn.parallel.DistributedDataParallel, DistributedDataParallel
_OUR_LAYERS = tuple(
    f"apex.{name}."
    for name in ("contrib", "fused_dense", "mlp", "normalization", "parallel", "transformer")
)
_MAX_OPTIONAL = 4


class Untraceable(Exception):
    """The graphs would not show all that the model does."""


class Trace(NamedTuple):
    graph: fx.Graph
    # The values that the forward pass stored on a module, where anyone may read them.
    stored: list[fx.Node]


def unwrapped(model: nn.Module) -> nn.Module:
    while isinstance(model, _WRAPPERS):
        model = model.module
    return model


def is_customized(module: nn.Module) -> bool:
    """Whether a call does more than the class's forward."""
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def getattr(self, name: str, value: Any, cache: dict[str, Any]) -> Any:
        if isinstance(value, Tensor) and not value.is_meta:
            raise TypeError(f"it reads {name} through a closure or a global")
        return super().getattr(name, value, cache)

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return (
            is_customized(module)
            or type(module).__module__.startswith(_OUR_LAYERS)
            or super().is_leaf_module(module, name)
        )


def traces(model: nn.Module) -> Iterator[Trace]:
    hooks = nn.modules.module
    if hooks._global_forward_hooks or hooks._global_forward_pre_hooks:
        raise Untraceable("a global forward hook sees every layer's channels")
    forward = inspect.unwrap(model.forward)
    if getattr(forward, "__func__", forward) is not inspect.unwrap(type(model).forward):
        raise Untraceable("its forward is not that of its class")
    parameters = inspect.signature(forward).parameters.values()
    if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
        raise Untraceable("its forward takes *args or **kwargs")
    optional = [(p.name, p.default) for p in parameters if p.default is not p.empty]
    if len(optional) > _MAX_OPTIONAL:
        raise Untraceable(f"its forward has more than {_MAX_OPTIONAL} optional arguments")
    is_mixed = len({module.training for module in model.modules()}) > 1
    for mode in (True, False, None) if is_mixed else (True, False):
        for count in range(len(optional) + 1):
            for omitted in itertools.combinations(optional, count):
                yield _trace(model, mode, dict(omitted))


def _trace(model: nn.Module, training: bool | None, defaults: dict[str, Any]) -> Trace:
    try:
        copy = _hollow(model, training, {})
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            warnings.simplefilter("ignore")
            graph = _Tracer().trace(copy, defaults)
    except Exception as error:  # the model's own code runs here, and may raise anything
        raise Untraceable(f"torch.fx cannot trace it ({type(error).__name__}: {error})") from error
    if any(isinstance(value, Tensor) and value.is_meta for value in vars(copy).values()):
        raise Untraceable("its forward reads parameters in a way that torch.fx does not record")
    values = [value for module in copy.modules() for value in contents(vars(module))]
    return Trace(graph, [value.node for value in values if isinstance(value, fx.Proxy)])


def contents(value: Any) -> Iterator[Any]:
    """Yield what nested lists, tuples, sets and dicts hold."""
    if isinstance(value, (dict, list, tuple, set)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from contents(item)
    else:
        yield value


def _hollow(value: Any, training: bool | None, seen: dict[int, Any]) -> Any:
    """Copy a module with its containers. Its parameters and buffers go to the meta device."""
    if id(value) in seen:
        return seen[id(value)]
    if isinstance(value, nn.Module):
        if isinstance(value, getattr(torch.jit, "ScriptModule", ())):
            raise TypeError("it holds TorchScript")
        copy = seen[id(value)] = object.__new__(type(value))
        for tensor in itertools.chain(value.parameters(False), value.buffers(False)):
            meta = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            is_parameter = isinstance(tensor, nn.Parameter)
            seen.setdefault(id(tensor), nn.Parameter(meta, False) if is_parameter else meta)
        vars(copy).update({name: _hollow(v, training, seen) for name, v in vars(value).items()})
        copy.training = value.training if training is None else training
        return copy
    if isinstance(value, dict) and type(value).__module__ in ("builtins", "collections"):
        items = seen[id(value)] = value.copy()
        items.update({key: _hollow(item, training, seen) for key, item in value.items()})
        return items
    if type(value) in (list, tuple, set):
        return type(value)(_hollow(item, training, seen) for item in value)
    return value
