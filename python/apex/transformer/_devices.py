"""Where new tensors go, and what carries them between ranks."""

import torch
import torch.distributed as dist


def default_device() -> torch.device:
    """Return the current GPU, or the CPU if PyTorch sees none."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def is_gloo(group: dist.ProcessGroup, device: torch.device) -> bool:
    return f"{device.type}:gloo" in dist.get_backend_config(group)
