"""The forward and backward passes of an MLP, without autograd.

`inputs` is x, the weights, then with `use_bias` the biases. The activation is 0 for none, 1 for
ReLU and 2 for sigmoid.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from apex.mlp import _layers


def forward(use_bias: int, activation: int, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Return y, then the outputs of the layers before the last."""
    *hidden, y = _layers.outputs_of(*_layers.split(use_bias, inputs), activation)
    return [y, *hidden]


def backward(
    use_bias: int, activation: int, dy: Tensor, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
) -> list[Tensor]:
    """Return a gradient for each of `inputs`. `outputs` is what `forward` returned."""
    x, weights, _ = _layers.split(use_bias, inputs)
    in_order = [*outputs[1:], *outputs[:1]]
    return _layers.gradients(dy, x, weights, in_order, activation, [True] * len(inputs))
