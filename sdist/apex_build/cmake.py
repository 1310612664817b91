"""Builds the two CMake projects that the conda packages are built from."""

from __future__ import annotations

import ctypes
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from apex_build.errors import BuildError
from apex_build.plan import Plan

OLDEST = (3, 24)
MAX_JOBS = 8  # Each nvcc takes about a gigabyte.
FLAGS = ("CXX", "CXXFLAGS", "CPPFLAGS", "LDFLAGS")
# Through these, a system toolkit's headers, libraries or programs could enter the kernels.
SEARCH_PATHS = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "LD_LIBRARY_PATH")
TOOLKIT_SETTINGS = ("CUDA_", "CUDACXX", "CUDAHOSTCXX", "CUDAToolkit_", "NVCC_PREPEND_FLAGS")
CONDAS = "*-conda-linux-gnu-g++"
COMPILER = f"conda install -c conda-forge gxx_linux-{os.uname().machine.removeprefix('x86_')}"


def missing_tools() -> list[str]:
    """What the installer is to fetch, if it isolates the build."""
    cmake = [] if _find("cmake", OLDEST) else ["cmake>=3.24"]
    return cmake + ([] if _find("ninja") or _find("make") else ["ninja"])


def build(plan: Plan, sources: Path, scratch: Path, package: Path) -> None:
    """Leaves the libraries in the package's lib/, once they have loaded."""
    env = host_environment(plan.prefixes)
    _build(sources / "host", scratch, package, env, [])
    if plan.nvcc:
        tools = plan.nvcc.prefix / "bin"
        options = [
            f"-DCMAKE_CUDA_COMPILER={tools / 'nvcc'}",
            f"-DCMAKE_CUDA_HOST_COMPILER={next(tools.glob(CONDAS), None) or _compiler(env)}",
            f"-DCMAKE_CUDA_ARCHITECTURES={';'.join(plan.architectures)}",
        ]
        _build(sources / "kernels", scratch, package, kernel_environment(tools), options)
    for library in sorted((package / "lib").iterdir()):
        try:
            ctypes.CDLL(str(library))
        except OSError as error:
            raise BuildError(
                f"{library.name} was built, but does not load: {error}\nSet CXX to a compiler "
                "for this machine's glibc, such as the system's."
            ) from None


def host_environment(prefixes: Sequence[Path]) -> dict[str, str]:
    """Without CXX, conda's compiler goes before the system's, which is often too old."""
    env = dict(os.environ)
    own = [path for prefix in prefixes for path in (prefix / "bin").glob(CONDAS)]
    if own and not env.get("CXX"):
        env["CXX"] = str(own[0])
    _compiler(env)
    return env


def kernel_environment(tools: Path) -> dict[str, str]:
    env = {
        name: value
        for name, value in os.environ.items()
        if name not in (*FLAGS, *SEARCH_PATHS) and not name.startswith(TOOLKIT_SETTINGS)
    }
    return env | {"PATH": os.pathsep.join([str(tools), *os.get_exec_path()])}


def _compiler(env: dict[str, str]) -> str:
    given = env.get("CXX", "")
    name = given if os.path.isfile(given) else (shlex.split(given) or ["c++"])[0]
    if not (path := shutil.which(name)):
        raise BuildError(
            f"there is no C++ compiler {name}. Set CXX to one, or run this and activate the "
            f"environment again:\n    {COMPILER}"
        )
    return path


def _build(
    source: Path, scratch: Path, package: Path, env: dict[str, str], options: list[str]
) -> None:
    if missing := missing_tools():
        raise BuildError(
            "the build needs CMake 3.24 or later, and ninja or make. Leave out "
            f"--no-build-isolation, or run:\n    pip install {shlex.join(missing)}"
        )
    cmake, folder = str(_find("cmake", OLDEST)), str(scratch / source.name)
    ninja = _find("ninja")
    options = [
        f"-G{'Ninja' if ninja else 'Unix Makefiles'}",
        f"-DCMAKE_MAKE_PROGRAM={ninja or _find('make')}",
        "-DCMAKE_BUILD_TYPE=Release",
        f"-DCMAKE_INSTALL_PREFIX={package}",
        *options,
    ]
    env = {name: value for name, value in env.items() if name != "DESTDIR"}
    for arguments in (
        ["-S", str(source), "-B", folder, *options],
        ["--build", folder, "--parallel", _jobs()],
        ["--install", folder, "--strip"],
    ):
        print(shlex.join([cmake, *arguments]), flush=True)
        if subprocess.run([cmake, *arguments], env=env).returncode:
            raise BuildError(
                f"csrc/{source.name} did not build; the cause is above. It needs gcc 11 or later "
                "with its static libstdc++, and CXX may name one. If memory ran out, set "
                f"MAX_JOBS=1. conda has such a compiler:\n    {COMPILER}"
            )


def _jobs() -> str:
    jobs = os.environ.get("MAX_JOBS") or str(min(MAX_JOBS, len(os.sched_getaffinity(0))))
    if not re.fullmatch(r"[1-9][0-9]*", jobs):
        raise BuildError(f'MAX_JOBS is "{jobs}". Set it to a whole number from 1 up, or unset it.')
    return jobs


def _find(name: str, oldest: tuple[int, ...] = ()) -> str | None:
    """The first that runs: isolation breaks the scripts that pip has put in the environment."""
    for folder in [*os.get_exec_path(), os.path.dirname(sys.executable)]:
        if path := shutil.which(name, path=folder):
            try:
                done = subprocess.run([path, "--version"], capture_output=True, errors="replace")
            except OSError:
                continue
            version = tuple(map(int, re.findall(r"[0-9]+", done.stdout)[:2]))
            if done.returncode == 0 and version >= oldest:
                return path
    return None
