"""Describes the machine that the tests run on."""

import os
import platform
import re
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from apex_channel.channel.variant import Variant
from apex_channel.net.solver import Machine
from apex_channel.util import resources
from apex_channel.util.processes import ask

QUERY_SECONDS = 60  # With a stuck driver, nvidia-smi never answers.


@dataclass(frozen=True)
class Host:
    facts: dict[str, str]
    nvidia: list[str]  # The GPUs' names.
    amd: list[str]

    @staticmethod
    def detect() -> "Host":
        nvidia, driver = _nvidia_gpus()
        amd = ["AMD GPU"] if os.path.exists("/dev/kfd") else []
        facts = {
            "Host": platform.node(),
            "System": f"{_field('/etc/os-release', 'PRETTY_NAME')}, {platform.platform()}",
            "CPU": f"{_field('/proc/cpuinfo', 'model name')}, {resources.cores()} cores",
            "GPU": ", ".join(nvidia + amd) or "none",
            "NVIDIA driver": driver or "none",
        }
        return Host(facts, nvidia, amd)

    def gpus_for(self, variant: Variant) -> list[str]:
        """For a CPU variant, all of them."""
        if variant.cuda:
            return self.nvidia
        return self.amd if variant.rocm else self.nvidia + self.amd


def _nvidia_gpus() -> tuple[list[str], str]:
    """Their names, and the driver's version."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        (answer := ask(command, timeout=QUERY_SECONDS)).check_returncode()
    except FileNotFoundError:  # A container may be given the devices alone.
        return ["NVIDIA GPU" for _ in Path("/dev").glob("nvidia[0-9]*")], ""
    except (OSError, subprocess.SubprocessError):
        return [], ""
    rows = re.findall(r"^(.+), (\S+)$", answer.stdout, re.MULTILINE)
    return [name for name, _ in rows], rows[0][1] if rows else ""


def _field(file: str, name: str) -> str:
    with suppress(OSError):
        text = Path(file).read_text("utf-8", errors="replace")
        if match := re.search(rf'^{name}\s*[:=]\s*"?([^"\n]+)', text, re.MULTILINE):
            return match[1]
    return "unknown"


def gpu_signs(variant: Variant, machine: Machine) -> list[str]:
    """Of the GPUs that this variant could use, found without a driver's tools. Empty if none."""
    if variant.rocm:
        return [str(device) for device in Path("/dev").glob("kfd")]
    drivers = [str(package) for package in machine if package.name.normalized == "__cuda"]
    if not (variant.cuda and drivers and variant.is_native):
        return []
    devices = sorted(map(str, Path("/dev").glob("nvidia[0-9]*")))
    return [*drivers, *devices, os.environ.get("CUDA_VISIBLE_DEVICES", "all")]
