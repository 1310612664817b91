"""The operators of torch.ops.apex: checks, allocation and autograd around the C ABI."""

from apex._ops import (  # noqa: F401
    channels,
    cross_entropy,
    focal_loss,
    group_norm,
    index_mul,
    lamb,
    masters,
    mlp,
    norm,
    optimizers,
    rope,
    scaling,
    softmax,
    swiglu,
    transducer,
    weight_gradient,
)
from apex._ops._registry import operator, ops

__all__ = ["operator", "ops"]
