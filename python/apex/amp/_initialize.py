"""Prepares a model: its dtype, the casts round its forward, and an fp32 state_dict."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping, MutableMapping
from functools import partial
from itertools import chain
from types import MethodType
from typing import Any, Callable

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from apex._autocast_utils import _16_BIT
from apex._compat import is_compiling
from apex.amp import _casts, _wrappers
from apex.amp._amp_state import _amp_state
from apex.amp._precision import take_loaded_digits
from apex.amp._properties import Properties


def applier(value: Any, fn: Callable[[Any], Any]) -> Any:
    """Apply `fn` to each tensor, and each other object with a `to`, through nested containers.

    A container keeps its class. One in which nothing changes is returned itself.
    """
    return _visit(value, fn)[0]


def _visit(value: Any, fn: Callable[[Any], Any]) -> tuple[Any, bool]:
    """Also return whether the value changed: torch.compile cannot ask `is` of containers."""
    if isinstance(value, Tensor):
        result = fn(value)
        return result, result is not value
    if value is None or isinstance(value, (nn.Module, type, str, int, float)):
        return value, False
    items: list[tuple[Any, Any]]
    if isinstance(value, (list, tuple)):
        items = list(enumerate(value))
    elif isinstance(value, Mapping):
        items = list(value.items())
    elif callable(getattr(value, "to", None)):
        return fn(value), True
    elif dataclasses.is_dataclass(value):
        items = [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    else:
        return value, False
    results = [(key, _visit(item, fn)) for key, item in items]
    changes = {key: result for key, (result, changed) in results if changed}
    return (_with_changes(value, changes), True) if changes else (value, False)


def _with_changes(container: Any, changes: dict[Any, Any]) -> Any:
    kind = type(container)
    if isinstance(container, (list, tuple)):
        items = [changes.get(index, item) for index, item in enumerate(container)]
        return kind(*items) if hasattr(container, "_fields") else kind(items)
    if isinstance(container, Mapping):
        if kind is dict or not isinstance(container, MutableMapping):
            return {**container, **changes}
        container = copy.copy(container)
        for key, item in changes.items():
            container[key] = item
        return container
    container = copy.copy(container)
    for key, item in changes.items():
        object.__setattr__(container, key, item)  # the dataclass may be frozen
    return container


def to_type(dtype: torch.dtype, value: Any) -> Any:
    if isinstance(value, Tensor) and (not value.is_floating_point() or value.dtype == dtype):
        return value
    return value.to(dtype)


def device_of(models: list[nn.Module]) -> str:
    """Return the type of device that the models train on."""
    tensors = [t for model in models for t in chain(model.parameters(), model.buffers())]
    on_gpu = any(t.is_cuda for t in tensors) if tensors else torch.cuda.is_available()
    return "cuda" if on_gpu else "cpu"


@torch._disable_dynamo
def _before_forward(model: nn.Module) -> None:
    casts = _casts.current
    if casts is not None and casts.device == "cpu":
        first = next(model.parameters(), None)
        if first is not None and first.is_cuda:  # it has moved since `initialize`
            _casts.start("cuda", casts.dtype, casts.allow_banned, casts.knows_models)
    _casts.join_thread()
    _wrappers.note(DistributedDataParallel._active_ddp_module)


def _forward(
    model: nn.Module,
    forward: Callable[..., Any],
    input_type: torch.dtype | None,
    output_type: torch.dtype | None,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not is_compiling():
        _before_forward(model)
    if input_type is not None:
        args, kwargs = applier((args, kwargs), partial(to_type, input_type))
    with _casts.throughout():
        output = forward(*args, **kwargs)
    return output if output_type is None else applier(output, partial(to_type, output_type))


def _replicate(model: nn.Module) -> nn.Module:
    """Give DataParallel a copy whose forward uses the copy's weights, and this thread's casts."""
    replica = type(model)._replicate_for_data_parallel(model)
    forward, *types = _wrapping(model) or (model.forward, None, None)
    if getattr(forward, "__self__", None) is model:
        forward = MethodType(forward.__func__, replica)
    _casts.join_thread()
    with_casts = _casts.casting_to(_casts.active_dtype())
    replica.forward = with_casts(partial(_forward, replica, forward, *types))
    return replica


def _scriptable(model: nn.Module) -> nn.Module:
    """Give torch.jit.script the same weights under the class's own forward."""
    bare = copy.copy(model)
    del vars(bare)["forward"], vars(bare)["__prepare_scriptable__"]
    return bare


def _wrapping(model: nn.Module) -> tuple[Any, ...]:
    """Return the forward and the two dtypes that an earlier `prepare` wrapped, if any."""
    wrapper = vars(model).get("forward")
    return wrapper.args[1:] if isinstance(wrapper, partial) and wrapper.func is _forward else ()


def _report_fp32(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for name, own in chain(module._parameters.items(), module._buffers.items()):
        saved = state.get(prefix + name)
        # With keep_vars, as exporters call it, the entry must stay the parameter itself.
        if isinstance(saved, Tensor) and saved is not own and saved.dtype in _16_BIT:
            state[prefix + name] = saved.float()


def _was_cast(module: nn.Module) -> bool:
    return _report_fp32 in module._state_dict_hooks.values()


def check(model: Any) -> None:
    """Refuse a model that `prepare` cannot serve."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"models must be a torch.nn.Module or a list of them, but has a {type(model).__name__}."
        )
    if isinstance(model, nn.DataParallel) or _wrappers.is_distributed(model):
        raise RuntimeError(
            f"The model is already wrapped in {type(model).__name__}. "
            "Call amp.initialize first, and wrap the model that it returns."
        )
    if _amp_state.allow_incoming_model_not_fp32:
        return
    for prefix, module in model.named_modules():
        for name, param in module.named_parameters(prefix, recurse=False):
            if param.dtype in _16_BIT and not _was_cast(module):
                raise RuntimeError(
                    f"Parameter {name} is {param.dtype}, but amp.initialize takes an fp32 model "
                    "and casts it as the level needs. Remove the call of .half() or .bfloat16()."
                )


def _cast(model: nn.Module, dtype: torch.dtype, keep_batchnorm_fp32: bool) -> None:
    spared = set()
    for module in model.modules():
        if dtype in _16_BIT and not _was_cast(module):
            nn.Module._register_state_dict_hook(module, _report_fp32)  # a ScriptModule's refuses
            nn.Module._register_load_state_dict_pre_hook(module, take_loaded_digits, True)
        if keep_batchnorm_fp32 and isinstance(module, _BatchNorm):
            params = list(module.parameters(recurse=False))
            spared.update([*params, *(p.grad for p in params), *module.buffers(recurse=False)])
    # Unlike Module.to, this leaves complex tensors alone.
    model._apply(lambda t: to_type(torch.float32 if t in spared else dtype, t))


def prepare(model: nn.Module, properties: Properties, output_type: torch.dtype | None) -> None:
    """Change the model in place. Whatever an earlier call did to it is replaced."""
    _wrappers.watch()
    dtype = properties.cast_model_type
    if dtype is not None:
        _cast(model, dtype, bool(properties.keep_batchnorm_fp32))
        output_type = output_type or torch.float32
    elif _was_cast(model):
        _cast(model, torch.float32, False)

    # Not a hook, since scripts also call model.forward; and not a closure, which neither deepcopy
    # nor pickle would bind to the new model.
    forward, *_ = _wrapping(model) or (model.forward,)
    wrapper: Any = partial(_forward, model, forward, dtype, output_type)
    wrapper.__wrapped__ = forward  # callers read the signature to choose the model's inputs
    wrapper.__name__ = "forward"
    vars(model).update(forward=wrapper, _replicate_for_data_parallel=partial(_replicate, model))
    if not (hasattr(model, "__prepare_scriptable__") or isinstance(model, torch.jit.ScriptModule)):
        vars(model)["__prepare_scriptable__"] = partial(_scriptable, model)
