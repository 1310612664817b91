"""The operators of torch.ops.apex: checks, allocation and autograd around the C ABI."""

from apex._ops import (  # noqa: F401
    add_norm,
    channels,
    cross_entropy,
    focal_loss,
    gated,
    group_norm,
    index_mul,
    lamb,
    masters,
    mlp,
    norm,
    optimizers,
    rope,
    rope_qk,
    scaling,
    softmax,
    swiglu,
    transducer,
    weight_gradient,
)
from apex._ops._registry import operator, ops

__all__ = ["operator", "ops"]
