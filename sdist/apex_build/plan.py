"""Decides what to build, before anything is compiled."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import NamedTuple

from apex_build.errors import CPU_ONLY, FOR_THE_CPU, BuildError
from apex_build.nvcc import Nvcc, bring_nvcc, choose_architectures, find_nvcc, present_gpus
from apex_build.target import find_target


class Plan(NamedTuple):
    prefixes: list[Path]  # The conda environments that may provide compilers.
    nvcc: Nvcc | None
    architectures: list[str]

    @property
    def toolkit(self) -> str:
        return f"cuda{self.nvcc.version.replace('.', '')}" if self.nvcc else "cpu"

    @property
    def label(self) -> str:
        """The local version. It is no published wheel's, so either replaces the other."""
        return f"{self.toolkit}.sdist"


def make_plan() -> Plan:
    """PyTorch is no input. It only keeps a user from a build that cannot serve their GPUs."""
    if sys.platform != "linux":
        raise BuildError("apex builds only on Linux. On Windows, use WSL 2.")
    cpu_only = os.environ.get(CPU_ONLY, "")
    if cpu_only not in ("", "0", "1"):
        raise BuildError(f'{CPU_ONLY} is "{cpu_only}". Set it to 1 or 0.')
    target = find_target()
    places = filter(None, (os.environ.get("CONDA_PREFIX"), target.prefix))
    prefixes = [Path(one).resolve() for one in places if Path(one, "conda-meta").is_dir()]
    if cpu_only == "1":
        return Plan(prefixes, None, [])
    if target.hip:
        raise BuildError(
            f"PyTorch {target.torch} is built for ROCm, and the sdist compiles only for CUDA. "
            f"Install a ROCm wheel, or the conda package apex-rocm. {FOR_THE_CPU}"
        )
    if nvcc := find_nvcc(prefixes):
        return Plan(prefixes, nvcc, choose_architectures(nvcc, present_gpus()))
    if target.cuda:
        raise BuildError(
            f"PyTorch {target.torch} is built for CUDA {target.cuda}, and no active conda "
            "environment has nvcc. The system's is never used. Run this, then install apex "
            f"again:\n    {bring_nvcc(target.cuda, prefixes)}\n{FOR_THE_CPU}"
        )
    return Plan(prefixes, None, [])
