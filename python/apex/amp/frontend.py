"""`initialize`, and the loss scales' checkpoint."""

from __future__ import annotations

import re
import warnings
from collections import OrderedDict
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from apex.amp import _casts, _initialize, _precision, _rules
from apex.amp._amp_state import _amp_state, maybe_print
from apex.amp._masters import Pair
from apex.amp._optimizer import Stash, find_stash, innermost
from apex.amp._properties import Properties, as_dtype, as_scale, properties_of
from apex.amp.handle import AmpHandle, listed
from apex.amp.scaler import LossScaler


def _check_optimizer(optimizer: Any) -> None:
    name = type(optimizer).__name__
    if name == "FP16_Optimizer":
        raise RuntimeError(
            "amp does the work of FP16_Optimizer itself. Pass the optimizer without that wrapper."
        )
    if not isinstance(innermost(optimizer), torch.optim.Optimizer):
        raise TypeError(
            f"optimizers must be a torch.optim.Optimizer or a list of them, but has a {name}."
        )


def _make_scalers(loss_scale: Any, count: int, lowest: Any, highest: Any) -> list[LossScaler]:
    if not isinstance(count, int) or count < 1:
        raise ValueError(f"num_losses must be a whole number from 1, but is {count!r}.")
    lowest = as_scale("min_loss_scale", lowest) if lowest else None
    highest = highest if highest == float("inf") else as_scale("max_loss_scale", highest)
    if lowest is not None and lowest > highest:
        raise ValueError(f"min_loss_scale is {lowest}. Set max_loss_scale, {highest}, no lower.")
    return [
        LossScaler(loss_scale, min_loss_scale=lowest, max_loss_scale=highest) for _ in range(count)
    ]


def _begin(properties: Properties, verbosity: int) -> None:
    """Put an earlier call's settings out of force."""
    _casts.stop()
    vars(_amp_state).pop("handle", None)
    vars(_amp_state).pop("loss_scalers", None)
    _amp_state.opt_properties, _amp_state.verbosity = properties, verbosity


def initialize(
    models: Any,
    optimizers: Any = None,
    enabled: bool = True,
    opt_level: str = "O1",
    cast_model_type: Any = None,
    patch_torch_functions: bool | str | None = None,
    keep_batchnorm_fp32: bool | str | None = None,
    master_weights: bool | str | None = None,
    loss_scale: float | str | None = None,
    cast_model_outputs: torch.dtype | None = None,
    num_losses: int = 1,
    verbosity: int = 1,
    min_loss_scale: float | None = None,
    max_loss_scale: float = 2.0**24,
    patch_torch_functions_type: torch.dtype | None = None,
) -> Any:
    """Prepare models and optimizers, each one or a list, for mixed precision, and return them.

    Without optimizers only the models are returned. Call this before wrapping a model for data
    parallelism. Each argument that is not None overrides the level's setting:

    | Level | Model | Casts of operators | BatchNorm in fp32 | Master weights | Loss scale |
    | O0    | fp32  | no                 |                   | no             | 1          |
    | O1    | as is | fp16               |                   | no             | dynamic    |
    | O2    | fp16  | no                 | yes               | yes            | dynamic    |
    | O3    | fp16  | no                 | no                | no             | 1          |
    | O4    | as is | bf16               |                   | no             | 1          |
    | O5    | bf16  | no                 | yes               | yes            | 1          |
    """
    result = models if optimizers is None else (models, optimizers)
    if not enabled:
        options = dict.fromkeys(properties_of("O0").options)
        _begin(Properties(**{**options, "enabled": False, "loss_scale": 1.0}), verbosity)
        return result

    properties = properties_of(
        opt_level,
        cast_model_type=cast_model_type,
        patch_torch_functions=patch_torch_functions,
        patch_torch_functions_type=patch_torch_functions_type,
        keep_batchnorm_fp32=keep_batchnorm_fp32,
        master_weights=master_weights,
        loss_scale=loss_scale,
    )
    if cast_model_outputs is not None and not isinstance(cast_model_outputs, torch.dtype):
        cast_model_outputs = as_dtype("cast_model_outputs", cast_model_outputs)
    scalers = _make_scalers(properties.loss_scale, num_losses, min_loss_scale, max_loss_scale)
    models, optimizers = listed(models), listed(optimizers)
    for model in models:
        _initialize.check(model)
    for optimizer in optimizers:
        _check_optimizer(optimizer)
    if properties.patch_torch_functions:
        _casts.check(_initialize.device_of(models), properties.patch_torch_functions_type)

    _begin(properties, verbosity)
    _amp_state.loss_scalers = scalers
    stashes = [find_stash(optimizer) or Stash(optimizer) for optimizer in optimizers]
    for stash in stashes:
        stash.release()
    originals = {}
    for model in models:
        if properties.master_weights:
            originals.update(_precision.remember(model))
        _initialize.prepare(model, properties, cast_model_outputs)
    _precision.precise.update(originals)
    pairs: dict[Tensor, Pair] = {}
    for stash in stashes:
        stash.loss_scalers = scalers
        stash.adopt(pairs if properties.master_weights else None)
    _precision.set_aside(originals)
    if properties.patch_torch_functions:
        trained = [model.parameters() for model in models] + [s.model_params() for s in stashes]
        _rules.model_parameters.update((param._cdata, param) for each in trained for param in each)
        _casts.start(_initialize.device_of(models), properties.patch_torch_functions_type)
        _amp_state.handle = AmpHandle(properties.loss_scale)
    settings = ", ".join(f"{name}={value}" for name, value in properties.options.items())
    maybe_print(f"apex.amp: {settings}", rank0=True)
    return result


def state_dict(destination: MutableMapping[str, Any] | None = None) -> MutableMapping[str, Any]:
    """Return each loss's scale, and its count of steps since the scale last changed."""
    destination = OrderedDict() if destination is None else destination
    for index, scaler in enumerate(getattr(_amp_state, "loss_scalers", ())):
        entry = {"loss_scale": scaler.loss_scale(), "unskipped": scaler._unskipped}
        destination[f"loss_scaler{index}"] = entry
    return destination


def load_state_dict(state_dict: Mapping[str, Any]) -> None:
    """Restore what `state_dict` returned. Call it after `initialize`."""
    if not hasattr(_amp_state, "opt_properties"):
        raise RuntimeError(
            "amp.load_state_dict has nothing to load into. Call amp.initialize first."
        )
    if foreign := [key for key in state_dict if not re.fullmatch(r"loss_scaler\d+", str(key))]:
        raise RuntimeError(
            f"Unexpected key(s) in state_dict: {', '.join(map(repr, foreign))}. "
            "Pass what amp.state_dict() returned."
        )
    entries = {}
    for key, entry in state_dict.items():
        if not (isinstance(entry, Mapping) and {"loss_scale", "unskipped"} <= entry.keys()):
            raise RuntimeError(
                f"{key} lacks loss_scale or unskipped. Pass what amp.state_dict() returned."
            )
        entries[key] = as_scale(f"{key}'s scale", entry["loss_scale"]), int(entry["unskipped"])
    scalers = getattr(_amp_state, "loss_scalers", [])
    if scalers and len(entries) != len(scalers):
        warnings.warn(
            f"The checkpoint has {len(entries)} loss scales, but amp.initialize was given "
            f"num_losses={len(scalers)}. Only those that both have are loaded.",
            stacklevel=2,
        )
    for index, scaler in enumerate(scalers):
        if entry := entries.get(f"loss_scaler{index}"):
            scaler._loss_scale, scaler._unskipped = entry
