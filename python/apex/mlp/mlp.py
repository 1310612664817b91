"""A multi-layer perceptron that runs as one operator."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from apex._dispatch import RoutedFunction
from apex._exporting import exportable
from apex.mlp import _layers


def mlp_function(bias: int, activation: int, *args: Tensor) -> Tensor:
    """Apply an MLP. `args` is the input, the weights, then with `bias` the biases.

    The activation is 0 for none, 1 for ReLU and 2 for sigmoid.
    """
    return _layers.run(*_layers.split(bias, args), activation)


class MlpFunction(RoutedFunction):
    """`mlp_function` as an autograd class."""

    _function, _input_at = staticmethod(mlp_function), 2

    @staticmethod
    def forward(ctx: Any, bias: int, activation: int, *args: Tensor) -> Tensor:
        input, weights, biases = _layers.autocast(*_layers.split(bias, args))
        outputs = _layers.outputs_of(input, weights, biases, activation)
        needed = outputs[:-1] if activation == _layers.NONE else outputs
        ctx.save_for_backward(input, *weights, *needed)
        ctx.layers, ctx.activation = len(weights), activation
        ctx.wanted = _layers.wanted_of(ctx, bias, activation, *args)[2:]
        return exportable(outputs[-1], mlp_function, bias, activation, *args)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        input, *saved = ctx.saved_tensors
        weights, outputs = saved[: ctx.layers], saved[ctx.layers :]
        grads = _layers.gradients(grad_output, input, weights, outputs, ctx.activation, ctx.wanted)
        return None, None, *grads


class MLP(nn.Module):
    """Dense layers of the widths `mlp_sizes`, the input's first.

    The activation, "none", "relu" or "sigmoid", follows every layer, the last included.
    """

    def __init__(
        self,
        mlp_sizes: Sequence[int],
        bias: bool = True,
        activation: str = "relu",
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.mlp_sizes = [int(size) for size in mlp_sizes]
        if len(self.mlp_sizes) < 2 or min(self.mlp_sizes) < 1 or self.mlp_sizes != list(mlp_sizes):
            raise ValueError(
                "mlp_sizes must hold the input's width and each layer's, as positive integers, "
                f"but is {mlp_sizes}."
            )
        if activation not in _layers.ACTIVATIONS:
            raise ValueError(
                f"activation must be one of {_layers.ACTIVATIONS}, not {activation!r}."
            )
        self.num_layers = len(self.mlp_sizes) - 1
        self.bias = int(bool(bias))
        self.activation = _layers.ACTIVATIONS.index(activation)
        for layer, (inputs, outputs) in enumerate(zip(self.mlp_sizes, self.mlp_sizes[1:])):
            weight = torch.empty(outputs, inputs, device=device, dtype=dtype)
            self.register_parameter(f"weight_{layer}", nn.Parameter(weight))
            if bias:
                self.register_parameter(f"bias_{layer}", nn.Parameter(weight.new_empty(outputs)))
        self.reset_parameters()

    # Looked up on each use, so that a parameter which is replaced is seen.
    @property
    def weights(self) -> list[Tensor]:
        return self._named([f"weight_{layer}" for layer in range(self.num_layers)])

    @property
    def biases(self) -> list[Tensor]:
        return self._named([f"bias_{layer}" for layer in range(self.num_layers * self.bias)])

    def _named(self, names: list[str]) -> list[Tensor]:
        # A parameter is the last place where getattr looks.
        known = self._parameters
        return [known[name] if name in known else getattr(self, name) for name in names]

    def reset_parameters(self) -> None:
        for weight in self.weights:
            nn.init.xavier_normal_(weight)
        for bias in self.biases:
            nn.init.normal_(bias, std=math.sqrt(1 / len(bias)))

    def forward(self, input: Tensor) -> Tensor:
        return _layers.run(input, self.weights, self.biases, self.activation)

    def extra_repr(self) -> str:
        activation = _layers.ACTIVATIONS[self.activation]
        return f"{self.mlp_sizes}, bias={bool(self.bias)}, activation={activation!r}"
