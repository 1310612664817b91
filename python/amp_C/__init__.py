"""Operators on lists of tensors. Each takes `(chunk_size, noop_flag, tensor_lists, ...)`."""

from apex._multi_tensor import (
    multi_tensor_adam,
    multi_tensor_adam_capturable,
    multi_tensor_adam_capturable_master,
    multi_tensor_l2norm,
    multi_tensor_scale,
)

__all__ = [
    "multi_tensor_adam",
    "multi_tensor_adam_capturable",
    "multi_tensor_adam_capturable_master",
    "multi_tensor_l2norm",
    "multi_tensor_scale",
]
