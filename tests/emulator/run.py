"""Builds the GPU kernels for emulated waves of 64 lanes, and runs the suite's GPU tests on them.

It needs x86-64, make, g++ (or $CXX), and in this Python a CPU build of torch, pytest and
hypothesis. Other arguments go to pytest.
"""

from __future__ import annotations

import argparse
import os
import platform
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import choice

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parents[1]


def build(folder: Path, quick: bool) -> None:
    # The second also fuses products with sums, as HIP's compiler does.
    optimize = "-O0" if quick else "-O1 -fexpensive-optimizations"
    jobs = [] if "MAKEFLAGS" in os.environ else [f"-j{len(os.sched_getaffinity(0))}"]
    # make cannot handle a space in the checkout's path.
    settings = f"BUILD={os.path.relpath(folder, HERE)}", f"OPTIMIZE={optimize}"
    if subprocess.run(["make", "-s", *jobs, *settings], cwd=HERE).returncode:
        sys.exit(
            "The kernels do not compile for the emulator, which needs g++ 14 or later. If they use "
            f"more of HIP than before, add that to {HERE / 'device/hip/hip_runtime.h'}."
        )


def stage(folder: Path) -> Path:
    """Lay out an apex whose only library is the emulated one, so no CPU kernel can stand in."""
    site = folder / "site"
    shutil.rmtree(site, ignore_errors=True)
    shutil.copytree(CHECKOUT / "python", site)
    shutil.copytree(CHECKOUT / "tests/suite", site / "apex/tests")
    (site / "pytest.ini").touch()
    (site / "apex/lib").mkdir()
    for name in ("libapex.so.1", "libapex-cpu.so.1"):
        (site / "apex/lib" / name).symlink_to(folder / "libapex.so.1")
    return site


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--quick", action="store_true", help="a few tests of each kernel")
    parser.add_argument("--partial", action="store_true", help="let kernels go unlaunched")
    options, for_pytest = parser.parse_known_args()
    if platform.machine() != "x86_64":
        parser.error("the emulator runs only on x86-64")
    missing = [name for name in ("torch", "pytest", "hypothesis") if not find_spec(name)]
    missing += [name for name in ("make",) if not shutil.which(name)]
    if missing:
        parser.error(f"install {', '.join(missing)} first")

    folder = CHECKOUT / "build/emulator" / ("quick" if options.quick else "whole")
    build(folder, options.quick)
    site = stage(folder)
    files = [f"test_{name}.py" for name in (choice.QUICK if options.quick else choice.WHOLE)]
    flags = [f"--{name}" for name, is_set in vars(options).items() if is_set]
    command = [sys.executable, "-m", "pytest", "-p", "emulated_gpu", *flags, *for_pytest, *files]
    env = {**os.environ, "PYTHONPATH": f"{site}:{HERE}", "OMP_NUM_THREADS": "1"}
    return subprocess.run(command, cwd=site / "apex/tests", env=env).returncode


if __name__ == "__main__":
    sys.exit(main())
