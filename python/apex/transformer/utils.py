"""Exact division, and flat tensors that are spread over the tensor group."""

from torch import Tensor

from apex.transformer._checks import require
from apex.transformer._collectives import finish, own_part, start_gather

__all__ = [
    "divide",
    "ensure_divisibility",
    "gather_split_1d_tensor",
    "split_tensor_into_1d_equal_chunks",
]


def ensure_divisibility(numerator: int, denominator: int) -> None:
    require(
        denominator != 0 and numerator % denominator == 0,
        f"{numerator} is not divisible by {denominator}. Choose a multiple of it.",
    )


def divide(numerator: int, denominator: int) -> int:
    ensure_divisibility(numerator, denominator)
    return numerator // denominator


def split_tensor_into_1d_equal_chunks(tensor: Tensor) -> Tensor:
    """Return this rank's part of the flattened tensor."""
    return own_part(tensor.reshape(-1), 0)


def gather_split_1d_tensor(tensor: Tensor) -> Tensor:
    """Join the ranks' parts into one flat tensor. Autograd does not see this."""
    return finish(start_gather(tensor.detach().reshape(-1)))
