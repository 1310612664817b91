"""Finds conda's nvcc, and chooses the GPUs to compile for. PATH and CUDA_HOME are not consulted."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from apex_build.errors import FOR_THE_CPU, BuildError

ARCHITECTURES = "TORCH_CUDA_ARCH_LIST"
OLDEST = 60
# The names that PyTorch accepts in that variable.
GENERATIONS = {
    "Pascal": "6.0 6.1+PTX",
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 12.0+PTX",
}


class Nvcc(NamedTuple):
    prefix: Path
    version: str
    targets: list[int]  # The compute capabilities that it and the kernels support, ascending.


def find_nvcc(prefixes: Sequence[Path]) -> Nvcc | None:
    """That of the first of these conda environments which has one."""
    for prefix in prefixes:
        program = prefix / "bin" / "nvcc"
        # conda-forge's package nvcc_linux-64 is only a script that runs the system's.
        is_packaged = any(prefix.glob("conda-meta/cuda-nvcc-*.json"))
        if is_packaged and program.is_file() and program.resolve().is_relative_to(prefix):
            version = _ask(program, "--version", r"release ([0-9]+\.[0-9]+)")[0]
            targets = set(map(int, _ask(program, "--list-gpu-arch", r"compute_([0-9]+)")))
            return Nvcc(prefix, version, sorted(one for one in targets if one >= OLDEST))
    return None


def bring_nvcc(cuda: str, prefixes: Sequence[Path]) -> str:
    """The command that installs one for a PyTorch of that CUDA version."""
    # conda-forge has no nvcc 11, and a later one does not install beside CUDA 11.
    is_old = cuda.startswith("11.")
    spec = f"-c conda-forge cuda-nvcc={'12.0' if is_old else cuda}"
    if prefixes and not is_old:
        return f"conda install -p {shlex.quote(str(prefixes[0]))} {spec}"
    return f"conda create -n nvcc {spec} && conda activate --stack nvcc"


def present_gpus() -> list[int]:
    """Their compute capabilities, such as 86. Empty without a driver that works."""
    command = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, errors="replace", timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return []
    return [int("".join(one)) for one in re.findall(r"(?m)^([0-9]+)\.([0-9])$", done.stdout)]


def choose_architectures(nvcc: Nvcc, gpus: Sequence[int]) -> list[str]:
    """As CMake lists them: "80-real" is machine code, and "80" has PTX as well."""
    if listed := os.environ.get(ARCHITECTURES, "").replace(";", " ").replace(",", " ").split():
        return _parse(listed, nvcc)
    # A GPU that is newer than nvcc runs the PTX of an older one.
    usable = [gpu for gpu in gpus if gpu >= nvcc.targets[0]]
    if gpus and not usable:
        raise BuildError(
            f"this machine's GPU has compute capability {_dotted(max(gpus))}, but with nvcc "
            f"{nvcc.version} apex starts at {_dotted(nvcc.targets[0])}. Install an older nvcc, or "
            f"name other GPUs in {ARCHITECTURES}. {FOR_THE_CPU}"
        )
    nearest = {max(one for one in nvcc.targets if one <= gpu): gpu for gpu in sorted(usable)}
    if not nearest:  # Code for the first of a generation runs on all of it.
        firsts = {one // 10: one for one in reversed(nvcc.targets)}
        nearest = {one: one for one in firsts.values()}
    return [
        str(one) if one == max(nearest) or one != gpu else f"{one}-real"
        for one, gpu in sorted(nearest.items())
    ]


def _parse(listed: Sequence[str], nvcc: Nvcc) -> list[str]:
    has_ptx: dict[tuple[int, str], bool] = {}
    for word in " ".join(GENERATIONS.get(one, one) for one in listed).split():
        found = re.fullmatch(r"([0-9]{1,2})\.([0-9])([af]?)(\+PTX)?", word)
        if not found or int(found[1] + found[2]) not in nvcc.targets:
            raise BuildError(
                f'{ARCHITECTURES} holds "{word}", for which nvcc {nvcc.version} cannot build apex. '
                f"Unset it, or choose among {' '.join(map(_dotted, nvcc.targets))}, each with or "
                "without +PTX."
            )
        key = int(found[1] + found[2]), found[3]
        has_ptx[key] = has_ptx.get(key, False) or bool(found[4])
    return [f"{n}{suffix}{'' if ptx else '-real'}" for (n, suffix), ptx in sorted(has_ptx.items())]


def _ask(program: Path, option: str, pattern: str) -> list[str]:
    # Activation adds flags that name a compiler, which these questions do not need.
    env = {name: value for name, value in os.environ.items() if not name.startswith("NVCC_")}
    try:
        done = subprocess.run([program, option], env=env, capture_output=True, errors="replace")
        found, reason = re.findall(pattern, done.stdout), done.stderr.strip()
    except OSError as error:
        found, reason = [], str(error)
    if not found:
        raise BuildError(f"{program} {option} failed: {reason}\nReinstall cuda-nvcc.")
    return found


def _dotted(capability: int) -> str:
    return f"{capability // 10}.{capability % 10}"
