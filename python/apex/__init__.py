"""Fused optimizers and normalization layers for PyTorch: an independent implementation of Apex."""

from apex import multi_tensor_apply, normalization, optimizers
from apex._warnings import (
    DeprecatedFeatureWarning,
    check_cudnn_version_and_warn,
    deprecated_warning,
)

__version__ = "0.1.0"

__all__ = [
    "DeprecatedFeatureWarning",
    "check_cudnn_version_and_warn",
    "deprecated_warning",
    "multi_tensor_apply",
    "normalization",
    "optimizers",
]
