"""Whether an installed apex fits a PyTorch. The loader and the doctor share it, without torch."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple

from apex import _build

CPU_LIBRARY, GPU_LIBRARY, BINDING = "libapex-cpu.so.1", "libapex.so.1", "libapex-binding.so"
OLDEST_TORCH = "2.1"
OLDEST_HIP = 6


class Torch(NamedTuple):
    version: str
    cuda: str | None
    hip: str | None
    location: str


def numbers(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"[0-9]+", text))


def library_folders(package: Path) -> list[Path]:
    """Return the package's own lib/, then the lib/ that holds pythonX.Y/site-packages/apex."""
    return [package / "lib", package.parent.parent.parent]


def find_library(package: Path, name: str) -> Path | None:
    """Pass over what another build has left behind, as conda's does under a wheel."""
    if name == GPU_LIBRARY and (build := _build.read(package)) and build.backend == "cpu":
        return None
    for folder in library_folders(package):
        if os.path.isfile(folder / CPU_LIBRARY):
            return folder / name if os.path.isfile(folder / name) else None
    return None


def too_old(torch: Torch) -> str | None:
    """Say so if this PyTorch is. A vendor's version that names no release is taken on trust."""
    release = re.match(r"[0-9]+\.[0-9]+", torch.version)
    if release and (0, 0) < numbers(release[0]) < numbers(OLDEST_TORCH):
        return (
            f"apex needs PyTorch {OLDEST_TORCH} or later, but {torch.version} is imported from "
            f"{torch.location}."
        )
    return None


def other_backend(torch: Torch, build: _build.Build | None) -> str | None:
    """Say why this build cannot serve the GPUs of this PyTorch, if that is so.

    A CPU build on either side still serves CPU tensors. Any two versions of CUDA go together,
    since cudart is linked statically. The HIP runtime is PyTorch's, and a build knows what it needs
    of that to be alike from HIP 6 up to its own major version.
    """
    if not build or build.backend == "cpu" or not (torch.cuda or torch.hip):
        return None
    if build.backend == "cuda" and not torch.hip:
        return None
    major = numbers(build.toolkit_version or "")[:1]
    if build.backend == "rocm" and (OLDEST_HIP,) <= numbers(torch.hip or "")[:1] <= major:
        return None
    own = f"{'CUDA' if build.backend == 'cuda' else 'ROCm'} {build.toolkit_version}"
    other = f"ROCm {torch.hip}" if torch.hip else f"CUDA {torch.cuda}"
    return (
        f"apex was built for {own}, but PyTorch {torch.version} in {torch.location} is built for "
        f"{other}."
    )
