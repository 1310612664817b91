"""What is worth knowing, and is no fault."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from apex.doctor import libraries
from apex.doctor.findings import Examination


def notes_on(examination: Examination) -> Iterator[str]:
    env = examination.env
    if note := _on_gpus(examination):
        yield note
    if not libraries.overridden(env, examination.answers.get("libraries", [])):
        for folder in libraries.system_folders(env):
            yield f"LD_LIBRARY_PATH lists {folder}, which does PyTorch no harm here."
    if not os.access(env.prefix, os.W_OK) and env.manager != "pip":
        yield f"You cannot write to {env.prefix}. To change packages, make one of your own."
    if examination.is_torch_usable or not env.intruding_torch:
        for copy in env.torches[1:]:
            yield f"PyTorch {copy.version} in {copy.path} is hidden by the one in use."
    is_asked_for = env.manager == "pixi" or re.search(r"(?m)^# \w+ specs:.*torch", env.history)
    came_with_apex = re.search(r"::apex-0\.1\.", env.history) and not is_asked_for
    if came_with_apex and (command := examination.remedies.keep_torch()):
        yield (
            "PyTorch came with an apex that required it, so an update may remove it as unused. "
            f"This keeps it as it is: {command}"
        )


def _on_gpus(examination: Examination) -> str | None:
    env, machine, torch = examination.env, examination.machine, examination.torch
    if machine.driver.gpus or machine.amd:
        if torch and not (torch.cuda or torch.hip):
            return "This PyTorch is built for the CPU, so it leaves the GPU unused."
        if env.apex and env.backend == "cpu" and not examination.remedies.gpu_builds():
            return (
                "No GPU build serves this driver, GPU and PyTorch, so the CPU's is the right one."
            )
        return None
    if machine.driver.cuda and "CUDA_VISIBLE_DEVICES" in os.environ:
        return "CUDA_VISIBLE_DEVICES leaves no GPU visible, so none was checked."
    if not machine.driver.cuda and machine.has_nvidia_card:
        return (
            "There is an NVIDIA card, but no driver. An administrator must install one; a "
            "container must be started with access to the GPU."
        )
    if machine.is_login_node and not machine.override and (env.backend == "cpu" or not torch):
        return (
            "This looks like a cluster's login node. If the compute nodes have GPUs, set "
            "CONDA_OVERRIDE_CUDA to the CUDA version that nvidia-smi shows there, and run the "
            "doctor again."
        )
    if machine.is_wsl:
        return "WSL sees no GPU. That takes WSL 2 and NVIDIA's driver for Windows, none inside."
    if env.backend != "cpu" and torch and (torch.cuda or torch.hip):
        return "There is no GPU here, so the GPU kernels were not run. Ask again beside one."
    return None
