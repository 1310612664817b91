"""Which GPU code runs where, and what the channel's toolkits hold."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from pathlib import Path

from apex._build import Build
from apex._fit import numbers
from apex._installation.machine import Gpu, Machine, processor

# It runs on every driver from release 525, and on every GPU from Pascal on. CUDA 13 does neither.
DEFAULT = "cuda129"
# PyPI has one flavour of each PyTorch: below this limit, this CUDA and these GPUs.
PYPI_TORCH = [
    ("", "13.0", ["75-real", "80-real", "90-real", "100-real", "120-real"]),
    (",<2.11", "12.8", ["70-real", "80-real", "90-real", "100-real", "120-real"]),
    (",<2.8", "12.4", ["50-real", "60-real", "70-real", "80-real", "90-real"]),
]


def catalog() -> list[Build]:
    """Return this processor's toolkits in the solver's order, the default one first.

    Of those for ROCm the older comes first, so a PyTorch gets the one built with its own HIP.
    """
    rows = json.loads(Path(__file__).with_name("toolkits.json").read_bytes())
    builds = [Build.of("conda", **row) for row in rows if row.pop("machine") == processor()]
    builds.sort(key=lambda build: numbers(build.toolkit), reverse=True)
    return sorted(builds, key=lambda build: numbers(build.toolkit) > numbers(DEFAULT))


def in_cmake_form(torch_code: Iterable[str]) -> list[str]:
    """Turn PyTorch's sm_90 and compute_90 into 90-real and 90-virtual."""
    return [
        re.sub(r"^compute_(.+)", r"\1-virtual", re.sub(r"^sm_(.+)", r"\1-real", code))
        for code in torch_code
    ]


def code_for(gpu: Gpu, architectures: list[str]) -> str | None:
    """Return "native", "ptx" for code that the driver must compile, or None."""
    if not architectures:  # Not known, so only running a kernel can tell.
        return "native"
    if gpu.architecture.startswith("gfx"):
        return "native" if gpu.architecture in (a.split(":")[0] for a in architectures) else None
    capability, found = numbers(gpu.architecture), None
    for architecture in architectures:
        if not (parts := re.fullmatch(r"([0-9]+)([0-9])([af]?)(-real|-virtual)?", architecture)):
            return "native"  # CMake's "all" or "native".
        built = (int(parts[1]), int(parts[2]))
        is_family = built[0] == capability[0]
        if built > capability or {"a": built != capability, "f": not is_family}.get(parts[3]):
            continue
        if is_family and parts[4] != "-virtual":
            return "native"
        if parts[4] != "-real":
            found = "ptx"
    return found


def driver_needed(build: Build, gpus: list[Gpu]) -> str | None:
    """A driver cannot compile PTX that is newer than itself."""
    uses_ptx = any(code_for(gpu, build.architectures) == "ptx" for gpu in gpus)
    return build.toolkit_version if uses_ptx else build.least_driver


def is_older(version: str | None, than: str | None) -> bool:
    """False if either is unknown. 12 counts as 12.0."""
    return bool(version and than and (*numbers(version), 0)[:2] < (*numbers(than), 0)[:2])


def runs_on(build: Build, machine: Machine) -> bool:
    """Whether nothing that is known of the machine rules this build out."""
    if is_older(machine.glibc, build.glibc):
        return False
    if build.backend == "rocm":
        # One will do: a processor's own graphics often stand beside the real GPUs.
        return not machine.amd or any(code_for(gpu, build.architectures) for gpu in machine.amd)
    gpus = machine.driver.gpus
    has_code = all(code_for(gpu, build.architectures) for gpu in gpus)
    return has_code and not is_older(machine.cuda, driver_needed(build, gpus))


def pypi_torch_limit(machine: Machine) -> str | None:
    """Return what holds pip to a PyTorch that suits the machine, or None if PyPI has none."""
    # For Arm, the releases before 2.11 have no GPU code.
    flavours = PYPI_TORCH[:1] if processor() == "aarch64" else PYPI_TORCH
    fitting = (limit for limit, cuda, code in flavours if torch_serves(cuda, code, machine))
    return next(fitting, None)


def torch_serves(cuda: str, architectures: list[str], machine: Machine) -> bool:
    """A CUDA program runs on any driver of its major version."""
    has_code = all(code_for(gpu, architectures) for gpu in machine.driver.gpus)
    return has_code and not is_older(machine.cuda, cuda.partition(".")[0])
