"""The driver, the GPUs and the system."""

from __future__ import annotations

import json
import os
import platform
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

ROOT = Path("/")
SCHEDULERS = ("sbatch", "qsub", "bsub")


class Gpu(NamedTuple):
    name: str
    architecture: str  # "9.0", or "gfx942"


@dataclass
class Driver:
    library: str | None = None
    cuda: str | None = None
    release: str | None = None
    gpus: list[Gpu] = field(default_factory=list)
    failure: str | None = None


@dataclass
class Machine:
    driver: Driver = field(default_factory=Driver)
    # A value of LD_LIBRARY_PATH under which the GPUs appear, if they do not under the present one.
    better_path: list[str] | None = None
    amd: list[Gpu] = field(default_factory=list)

    @property
    def glibc(self) -> str | None:
        with suppress(ValueError, OSError):
            return (os.confstr("CS_GNU_LIBC_VERSION") or "").partition(" ")[2] or None
        return None

    @property
    def is_wsl(self) -> bool:
        return "microsoft" in read_text(ROOT / "proc/sys/kernel/osrelease").lower()

    @property
    def has_nvidia_card(self) -> bool:
        """Whether the PCI bus has one, with a driver or without."""
        return any(
            read_text(device / "vendor")[:6] == "0x10de"
            and read_text(device / "class")[:4] == "0x03"
            for device in ROOT.glob("sys/bus/pci/devices/*")
        )

    @property
    def is_login_node(self) -> bool:
        return not (self.driver.gpus or self.amd) and any(map(shutil.which, SCHEDULERS))

    @property
    def override(self) -> str | None:
        given = os.environ.get("CONDA_OVERRIDE_CUDA", "").strip()
        return given if re.fullmatch(r"[0-9]+(\.[0-9]+)*", given) else None

    @property
    def cuda(self) -> str | None:
        """The CUDA version of the driver that will run the kernels, here or on a compute node."""
        return self.driver.cuda if self.driver.gpus else self.override


def processor() -> str:
    """Return "x86_64" or "aarch64". Any other counts as the first, and finds no package."""
    return "aarch64" if platform.machine() == "aarch64" else "x86_64"


def read_text(path: Path) -> str:
    """Return "" for a file that cannot be read."""
    with suppress(OSError):
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data), errors="replace")
    return ""


def entries(variable: str) -> list[str]:
    value = os.environ.get(variable)
    return value.split(":") if value else []


def is_same(one: str | Path, other: str | Path) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)


def amd_gpus() -> list[Gpu]:
    gpus = []
    # A container sees the host's topology even if it was given no device.
    if os.path.exists(ROOT / "dev/kfd"):
        for file in sorted(ROOT.glob("sys/class/kfd/kfd/topology/nodes/*/properties")):
            if found := re.search(r"^gfx_target_version ([1-9][0-9]*)", read_text(file), re.M):
                code = int(found[1])
                gpus.append(
                    Gpu("AMD GPU", f"gfx{code // 10000}{code // 100 % 100:x}{code % 100:x}")
                )
    return gpus
