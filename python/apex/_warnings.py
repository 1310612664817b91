import warnings

import torch


class DeprecatedFeatureWarning(FutureWarning):
    """A feature that a later release may lack."""


def deprecated_warning(msg: str) -> None:
    """Warn of a deprecated feature; in a distributed job, on rank 0 only."""
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if not distributed or torch.distributed.get_rank() == 0:
        warnings.warn(msg, DeprecatedFeatureWarning, stacklevel=2)


def check_cudnn_version_and_warn(global_option: str, required_cudnn_version: int) -> bool:
    """Return whether PyTorch's cuDNN is new enough for a feature, and warn if it is not."""
    version = torch.backends.cudnn.version() if torch.backends.cudnn.is_available() else None
    if version is not None and version >= required_cudnn_version:
        return True
    warnings.warn(
        f"{global_option} needs cuDNN {required_cudnn_version} or later, "
        f"but this PyTorch has {version or 'none'}.",
        stacklevel=2,
    )
    return False
