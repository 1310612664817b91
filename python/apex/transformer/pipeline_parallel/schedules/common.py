"""Builds a rank's part of a model, and runs one microbatch forward or backward through it."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any, Callable

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from apex.normalization import FusedLayerNorm
from apex.transformer import parallel_state
from apex.transformer._devices import default_device
from apex.transformer.enums import ModelType
from apex.transformer.pipeline_parallel.p2p_communication import FutureTensor
from apex.transformer.pipeline_parallel.utils import get_num_microbatches, listify_model
from apex.transformer.tensor_parallel.layers import (
    set_defaults_if_not_set_tensor_model_parallel_attributes,
)

__all__ = ["backward_step", "build_model", "forward_step", "listify_model"]

FwdStepFunc = Callable[..., tuple[Any, Any]]


def _roles(model_type: ModelType) -> dict[str, bool]:
    """Return the provider's keywords for the current stage."""
    first, last = parallel_state.is_pipeline_first_stage(), parallel_state.is_pipeline_last_stage()
    if model_type != ModelType.encoder_and_decoder:
        return {"pre_process": first, "post_process": last}
    if parallel_state.get_pipeline_model_parallel_world_size() > 1:
        split = parallel_state.get_pipeline_model_parallel_split_rank()
        if not split:
            raise RuntimeError(
                "The decoder must begin on a stage after the first. Pass that stage as "
                "pipeline_model_parallel_split_rank_ to initialize_model_parallel()."
            )
        rank = parallel_state.get_pipeline_model_parallel_rank()
        first, last = first or rank == split, last or rank == split - 1
    return {
        "pre_process": first,
        "post_process": last,
        "add_encoder": parallel_state.is_pipeline_stage_before_split(),
        "add_decoder": parallel_state.is_pipeline_stage_after_split(),
    }


def build_model(
    model_provider_func: Callable[..., nn.Module],
    wrap_with_ddp: bool = True,
    virtual_pipeline_model_parallel_size: int | None = None,
    model_type: ModelType = ModelType.encoder_or_decoder,
    *args: Any,
    **kwargs: Any,
) -> list[nn.Module]:
    """Return this rank's modules, one for each virtual stage, on the current GPU if any."""
    device = default_device()

    def build() -> nn.Module:
        module = model_provider_func(*args, **{**kwargs, **_roles(model_type)}).to(device)
        if not hasattr(module, "model_type"):
            module.model_type = model_type
        for parameter in module.parameters():
            set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
        if not wrap_with_ddp:
            return module
        return DistributedDataParallel(
            module,
            device_ids=[device.index] if device.type == "cuda" else None,
            process_group=parallel_state.get_data_parallel_group(),
        )

    count = virtual_pipeline_model_parallel_size
    if count is None or parallel_state.get_pipeline_model_parallel_world_size() == 1:
        return [build()]
    if model_type == ModelType.encoder_and_decoder:
        raise RuntimeError("An encoder and a decoder cannot be interleaved. Drop the virtual size.")
    check_virtual_size(count)
    chunks = []
    for chunk in range(count):
        parallel_state.set_virtual_pipeline_model_parallel_rank(chunk)
        chunks.append(build())
    parallel_state.set_virtual_pipeline_model_parallel_rank(0)
    return chunks


def check_virtual_size(chunks: int) -> None:
    known = parallel_state.get_virtual_pipeline_model_parallel_world_size()
    if chunks != known:
        raise RuntimeError(
            f"The model has {chunks} virtual stages on this rank, but parallel_state has {known}. "
            "Pass the same virtual size to initialize_model_parallel() and build_model()."
        )


def _get_params_for_weight_decay_optimization(
    model: Any, *, no_weight_decay_modules: Any = (FusedLayerNorm,)
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return two parameter groups. The second has the norms and biases, and does not decay."""
    decaying, others, seen = [], [], set()
    for module in nn.ModuleList(listify_model(model)).modules():
        for name, parameter in module.named_parameters(recurse=False):
            if parameter in seen:
                continue
            seen.add(parameter)
            if name == "bias" or isinstance(module, no_weight_decay_modules):
                others.append(parameter)
            else:
                decaying.append(parameter)
    return {"params": decaying}, {"params": others, "weight_decay": 0.0}


def _inner_attribute(model: Any, name: str) -> Any:
    """Look through DistributedDataParallel and other wrappers."""
    while not hasattr(model, name) and hasattr(model, "module"):
        model = model.module
    return getattr(model, name, None)


def only_module(model: Any) -> nn.Module:
    modules = listify_model(model)
    if len(modules) != 1:
        raise RuntimeError(
            f"This schedule runs one module on each rank, but got {len(modules)}. "
            "Pass the virtual size to get_forward_backward_func()."
        )
    return modules[0]


def has_two_sides(model: nn.Module) -> bool:
    return _inner_attribute(model, "model_type") == ModelType.encoder_and_decoder


def device_of(model: nn.Module) -> torch.device:
    return next((parameter.device for parameter in model.parameters()), default_device())


def as_list(tensors: Any) -> list[Any]:
    tensors = tensors if isinstance(tensors, (list, tuple)) else [tensors]
    return [tensor.get() if isinstance(tensor, FutureTensor) else tensor for tensor in tensors]


def forward_step(
    forward_step_func: FwdStepFunc,
    batch: Any,
    model: nn.Module,
    input_tensor: Any,
    losses_reduced: list[Any],
    dtype: torch.dtype | None = None,
    disable_autocast: bool = False,
    checkpoint_activations_micro_batch: bool | None = None,
) -> Any:
    """Return what goes to the next stage, or on the last stage the microbatch's share of the loss.

    That is a list if `input_tensor` is one, or if there are several tensors.
    """
    inputs = as_list(input_tensor)
    if set_input_tensor := _inner_attribute(model, "set_input_tensor"):
        set_input_tensor(list(inputs))
    elif inputs[0] is not None:
        raise AttributeError(
            f"{type(model).__name__} cannot take the previous stage's output. "
            "Give it a method set_input_tensor(tensors)."
        )
    flag = checkpoint_activations_micro_batch
    casts = dtype in (torch.float16, torch.bfloat16) and not disable_autocast
    with torch.autocast(device_of(model).type, dtype) if casts else nullcontext():
        output, loss_func = forward_step_func(batch, model, *([] if flag is None else [flag]))
        if parallel_state.is_pipeline_last_stage():
            loss, value = loss_func(output)
            losses_reduced.append(value)
            outputs = [loss / get_num_microbatches()]
        else:
            outputs = as_list(output)
            decodes = has_two_sides(model) and parallel_state.is_pipeline_stage_after_split()
            if decodes and len(outputs) == 1:
                # The later stages of the decoder read the encoder's output too.
                outputs.append(inputs[-1])
    return outputs if isinstance(input_tensor, list) or len(outputs) > 1 else outputs[0]


def backward_step(
    input_tensor: Any,
    output_tensor: Any,
    output_tensor_grad: Any,
    model_type: ModelType | None = None,
    *,
    grad_scaler: Any = None,
    deallocate_pipeline_outputs: bool = False,
) -> Any:
    """Return the gradient of `input_tensor`. An output without a gradient is the loss.

    Autograd adds up the gradients of an encoder's output, so `model_type` is not needed.
    `deallocate_pipeline_outputs` has no effect.
    """
    inputs: list[Tensor | None] = as_list(input_tensor)
    outputs, gradients = as_list(output_tensor), as_list(output_tensor_grad)
    for tensor in inputs:
        if tensor is not None and tensor.requires_grad:
            tensor.retain_grad()
    if gradients[0] is None:
        loss = outputs[0] if grad_scaler is None else grad_scaler.scale(outputs[0])
        loss.backward()
    elif pairs := [pair for pair in zip(outputs, gradients) if pair[0].requires_grad]:
        torch.autograd.backward(*zip(*pairs))
    results = [None if tensor is None else tensor.grad for tensor in inputs]
    return results if isinstance(input_tensor, list) else results[0]
