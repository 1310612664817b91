"""A chain of dense layers, each followed by the same activation.

The passes are PyTorch's own operators, but for one kernel on plain GPU tensors. So they work on any
device, tracers and tensor subclasses see through them, and they can be differentiated.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from apex import _abi, _fast
from apex._compat import is_compiling
from apex._ops._autocast import without_autocast
from apex._ops._call import Call
from apex._ops._registry import compose, define, is_differentiated
from apex._ops._tensors import dense, in_kernel

Tensors = Sequence[Tensor]
# Callers number the first three. GELU has no backward here, since that needs more than the output.
NONE, RELU, SIGMOID, _GELU = range(4)
_aten = torch.ops.aten


def check_activation(activation: int) -> None:
    if activation not in (NONE, RELU, SIGMOID):
        raise ValueError(
            f"The activation must be 0 (none), 1 (relu) or 2 (sigmoid), but is {activation}."
        )


def _check_like(x: Tensor, name: str, layer: int, tensor: Tensor, shape: Any = None) -> None:
    if shape is not None and tensor.shape != shape:
        problem = f"must have shape {list(shape)}, but has {list(tensor.shape)}."
    elif tensor.device != x.device:
        problem = f"is on {tensor.device}, but the input is on {x.device}. Move one of them."
    elif tensor.dtype is not x.dtype:
        problem = (
            f"has dtype {tensor.dtype}, but the input has {x.dtype}. Cast one of them, or call "
            "the layer under autocast."
        )
    else:
        return
    raise RuntimeError(f"The {name} of layer {layer} {problem}")


def _check(x: Tensor, weights: Tensors, biases: Tensors) -> None:
    if not weights:
        raise RuntimeError("An MLP needs at least one weight.")
    if biases and len(biases) != len(weights):
        raise RuntimeError(
            f"Got {len(weights)} weights and {len(biases)} biases. Pass one bias for each weight, "
            "or none."
        )
    if x.dim() == 0:
        raise RuntimeError("The input is a scalar. Its last axis must hold the features.")
    if not x.is_floating_point():
        raise RuntimeError(f"The input must be floating point, but has dtype {x.dtype}.")
    width = x.shape[-1]
    for layer, weight in enumerate(weights):
        shape = weight.shape
        if len(shape) != 2 or shape[1] != width:
            raise RuntimeError(
                f"Layer {layer} receives {width} features, so its weight must have shape "
                f"[out, {width}], but has {list(shape)}."
            )
        _check_like(x, "weight", layer, weight)
        width = shape[0]
        if biases:
            _check_like(x, "bias", layer, biases[layer], (width,))


def _as_matrix(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _with_axes_of(x: Tensor, matrix: Tensor) -> Tensor:
    """Autograd does not take the result for a view, so callers may change it in place."""
    if x.dim() == 2:
        return matrix
    return _aten._unsafe_view.default(matrix, (*x.shape[:-1], matrix.shape[1]))


def _layer(x: Tensor, weight: Tensor, bias: Tensor | None, activation: int) -> Tensor:
    # The fused call's GELU is the erf form on the CPU, is too coarse for fp32, and with no input
    # features may be left out. Its ReLU is not used, since cuBLASLt's turns NaN into 0.
    fused = activation == _GELU and x.is_cuda and x.element_size() == 2 and weight.shape[1] > 0
    if fused and bias is not None:
        return torch._addmm_activation(bias, x, weight.t(), use_gelu=True)
    y = torch.nn.functional.linear(x, weight, bias)
    if activation == RELU:
        return y.relu_()
    if activation == SIGMOID:
        return y.sigmoid_()
    return torch.nn.functional.gelu(y, approximate="tanh") if activation == _GELU else y


def _outputs(
    x: Tensor, weights: Tensors, biases: Tensors, activation: int, keep: bool = True
) -> list[Tensor]:
    """Return each layer's output, with x's leading axes. Without `keep`, only the last."""
    results, y = [], _as_matrix(x)
    with without_autocast(x):
        for layer, weight in enumerate(weights):
            y = _layer(y, weight, biases[layer] if biases else None, activation)
            if keep or layer + 1 == len(weights):
                results.append(_with_axes_of(x, y))
    return results


def _through_activation(
    dy: Tensor, y: Tensor, activation: int, of_bias: bool
) -> tuple[Tensor, Tensor | None]:
    """Return the gradient before the activation, and if it comes with that, the bias's."""
    # A small layer waits for the host, so one launch beats PyTorch's two. Neither autograd nor a
    # tracer would see it.
    rows, cols = y.shape
    small = of_bias and in_kernel(y) and 0 < rows <= _abi.DENSE_MOST_ROWS and cols > 0
    if small and not is_grad_enabled() and not is_compiling() and _fast.is_direct((dy, y)):
        call, y = Call(y.device), dense(y)
        dz, dbias = torch.empty_like(y), y.new_empty(cols)
        arrays = map(call.array, (dense(dy, y.dtype), y, dz, dbias))
        settings = _abi.ActivationGradients(rows, cols, activation == SIGMOID, *arrays)
        call.run("apex_activation_backward", settings)
        return dz, dbias
    if activation == RELU:
        return _aten.threshold_backward.default(dy, y, 0), None
    return _aten.sigmoid_backward.default(dy, y), None


def _gradients(
    dy: Tensor,
    x: Tensor,
    weights: Tensors,
    outputs: Tensors,
    activation: int,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """`wanted` and the result are in the order x, weights, biases. What is not wanted is None.

    Without an activation, the last of `outputs` is not read.
    """
    layers = len(weights)
    of_weight, of_bias = wanted[1 : 1 + layers], wanted[1 + layers :] or [False] * layers
    # The walk back ends at the first layer that anything is wanted of.
    first = 0
    while not wanted[0] and first < layers and not of_weight[first] and not of_bias[first]:
        first += 1

    results: list[Tensor | None] = [None] * len(wanted)
    gradient = _as_matrix(dy)
    with without_autocast(x):
        for i in reversed(range(first, layers)):
            dbias = None
            if activation != NONE:
                y = _as_matrix(outputs[i])
                gradient, dbias = _through_activation(gradient, y, activation, of_bias[i])
            if of_weight[i]:
                results[1 + i] = gradient.t().mm(_as_matrix(outputs[i - 1] if i else x))
            if of_bias[i]:
                results[1 + layers + i] = gradient.sum(0) if dbias is None else dbias
            if i > first or wanted[0]:
                gradient = gradient.mm(weights[i])
    if wanted[0]:
        results[0] = _with_axes_of(x, gradient)
    return results


@define("(Tensor x, Tensor[] weights, Tensor[] biases, int activation) -> Tensor[]")
def mlp_forward(x: Tensor, weights: Tensors, biases: Tensors, activation: int) -> list[Tensor]:
    """Return each layer's output."""
    check_activation(activation)
    _check(x, weights, biases)
    return _outputs(x, weights, biases, activation)


@define(
    "(Tensor dy, Tensor x, Tensor[] weights, Tensor[] outputs, int activation, bool[] wanted)"
    " -> Tensor[]"
)
def mlp_backward(
    dy: Tensor,
    x: Tensor,
    weights: Tensors,
    outputs: Tensors,
    activation: int,
    wanted: Sequence[bool],
) -> list[Tensor]:
    """Return the wanted gradients. Without an activation, `outputs` may lack the last layer's."""
    check_activation(activation)
    _check(x, weights, ())
    layers = len(weights)
    if len(outputs) != layers and (len(outputs) != layers - 1 or activation != NONE):
        raise RuntimeError(
            f"The backward pass needs the output of each of the {layers} layers, but got "
            f"{len(outputs)}. Pass what the forward pass returned."
        )
    if len(wanted) not in (1 + layers, 1 + 2 * layers):
        raise RuntimeError(
            "`wanted` needs an entry for the input, each weight and each bias if any, but has "
            f"{len(wanted)} for {layers} layers."
        )
    for layer, (output, weight) in enumerate(zip(outputs, weights)):
        _check_like(x, "output", layer, output, (*x.shape[:-1], weight.shape[0]))
    _check_like(x, "output gradient", layers - 1, dy, (*x.shape[:-1], weights[-1].shape[0]))
    gradients = _gradients(dy, x, weights, outputs, activation, wanted)
    return [gradient for gradient in gradients if gradient is not None]


@define("(Tensor x, Tensor weight, Tensor[] biases) -> Tensor")
def dense_gelu(x: Tensor, weight: Tensor, biases: Tensors) -> Tensor:
    """One layer and GELU, for inference: a backward pass would need the value between the two."""
    _check(x, [weight], biases)
    return _outputs(x, [weight], biases, _GELU)[0]


class FusedMlp(torch.autograd.Function):
    """An MLP of usual size waits for the host, so all of its layers share one autograd node."""

    @staticmethod
    def forward(ctx: Any, layers: int, activation: int, x: Tensor, *parameters: Tensor) -> Tensor:
        outputs = _outputs(x, parameters[:layers], parameters[layers:], activation)
        # As with a Linear, the caller may then change the result in place.
        last = None if activation == NONE else outputs[-1]
        ctx.save_for_backward(x, *parameters, *outputs[:-1], last)
        ctx.layers, ctx.activation = layers, activation
        return outputs[-1]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, *rest), layers = ctx.saved_tensors, ctx.layers
        weights, biases, outputs = rest[:layers], rest[layers:-layers], rest[-layers:]
        if is_grad_enabled():  # The saved outputs have no history, which create_graph=True needs.
            outputs = _outputs(x, weights, biases, ctx.activation)
        wanted = ctx.needs_input_grad[2:]
        return None, None, *_gradients(dy, x, weights, outputs, ctx.activation, wanted)


@compose("(Tensor x, Tensor[] weights, Tensor[] biases, int activation) -> Tensor")
def mlp(x: Tensor, weights: Tensors, biases: Tensors, activation: int) -> Tensor:
    check_activation(activation)
    _check(x, weights, biases)
    if is_differentiated(x, *weights, *biases):
        return FusedMlp.apply(len(weights), activation, x, *weights, *biases)
    return _outputs(x, weights, biases, activation, keep=False)[0]
