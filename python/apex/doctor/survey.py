"""Turns what the driver's probe tells into a description of the machine."""

from __future__ import annotations

import os

from apex._installation import machine as system
from apex._installation.machine import Driver, Gpu, Machine, amd_gpus, entries
from apex.doctor.child import Answers, Child

WSL_LIBRARIES = "usr/lib/wsl/lib"
STUB, NO_DEVICE, UNKNOWN = 34, 100, 999  # CUresult


def _driver(answers: Answers) -> Driver:
    status = answers.get("status")
    if status == STUB or "library" not in answers:
        return Driver(answers.get("library"))
    failure = answers.get("ended") if status is None else None
    # A login node may share the compute nodes' libraries, and have no kernel module.
    has_module = any(os.path.exists(system.ROOT / name) for name in ("dev/nvidiactl", "dev/dxg"))
    if status not in (None, 0, NO_DEVICE) and (has_module or status != UNKNOWN):
        failure = f"CUDA error {status}"
    gpus = [Gpu(*gpu) for gpu in answers.get("gpus", [])]
    return Driver(answers["library"], answers.get("cuda"), answers.get("release"), gpus, failure)


def survey(answers: Answers, python: str, seconds: float) -> Machine:
    machine = Machine(_driver(answers), amd=amd_gpus())
    if machine.driver.gpus or "ended" in answers:
        return machine
    # A toolkit's stub, a stale compatibility library or, in WSL, a Linux driver may hide the GPUs.
    path, tries = entries("LD_LIBRARY_PATH"), []
    rest = [entry for entry in path if not os.path.exists(os.path.join(entry, "libcuda.so.1"))]
    if rest != path:
        first = next(entry for entry in path if entry not in rest)
        tries += [[entry for entry in path if entry != first], rest]
    if machine.is_wsl and (system.ROOT / WSL_LIBRARIES).is_dir():
        tries.append([str(system.ROOT / WSL_LIBRARIES), *path])
    for better in tries:
        with Child(python, "driver", seconds, LD_LIBRARY_PATH=":".join(better)) as child:
            driver = _driver(child.answers())
        if driver.gpus:
            return Machine(driver, better, machine.amd)
    return machine
