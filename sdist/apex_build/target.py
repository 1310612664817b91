"""Finds the environment that apex is being installed into, and which GPUs its PyTorch is for.

No standard tells a backend which that is. pip runs the environment's own Python with its packages
hidden, and uv runs that of a temporary venv.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from apex_build.errors import BuildError

PYTHON = "APEX_PYTHON"
# It does not import torch, which takes seconds and can fail.
DESCRIBE = """\
import importlib.util, json, os, runpy, sys
spec = importlib.util.find_spec("torch")
file = os.path.join(os.path.dirname(spec and spec.origin or os.devnull), "version.py")
names = runpy.run_path(file) if os.path.isfile(file) else {}
print("\\n" + json.dumps([sys.prefix, *map(names.get, ("__version__", "cuda", "hip"))]))
"""


class Target(NamedTuple):
    prefix: str
    torch: str | None  # Its version, if the environment has one.
    cuda: str | None
    hip: str | None


def find_target() -> Target:
    given = os.environ.get(PYTHON)
    pythons = [given] if given else list(dict.fromkeys([sys.executable, _installers_python()]))
    targets = list(map(_describe, pythons))
    return next((target for target in targets if target.torch), targets[-1])


def _describe(python: str) -> Target:
    env = dict(os.environ)
    if "pip-build-env-" in env.get("PYTHONPATH", ""):
        del env["PYTHONPATH"]
        env.pop("PYTHONNOUSERSITE", None)
    command = [python, "-c", DESCRIBE]
    try:
        done = subprocess.run(command, env=env, capture_output=True, errors="replace")
        return Target(*json.loads(done.stdout.rstrip().rpartition("\n")[2]))
    except OSError as error:
        reason = error.strerror
    except (ValueError, TypeError):
        reason = done.stderr.strip().rpartition("\n")[2] or "it is no Python"
    raise BuildError(
        f"cannot run {python}: {reason}. Set {PYTHON} to the absolute path of the "
        "environment's Python."
    )


def _installers_python() -> str:
    """That of the environment which the parent process installs into."""
    parent = Path("/proc", str(os.getppid()))
    with suppress(OSError):
        program = os.fsdecode((parent / "cmdline").read_bytes().partition(b"\0")[0])
        if Path(program).name == "uv":
            return _locked_venv(parent) or str(Path(sys.base_prefix, "bin", "python3"))
        if Path(program).name.startswith("python") and _is_temporary_venv():
            if os.sep in program:
                return str((parent / "cwd").resolve() / program)
            others = [one for one in os.get_exec_path() if one != os.path.dirname(sys.executable)]
            return shutil.which(program, path=os.pathsep.join(others)) or sys.executable
    return sys.executable


def _is_temporary_venv() -> bool:
    """As `build` makes, and pip with --use-feature=venv-isolation."""
    return "build-env-" in Path(sys.prefix).name


def _locked_venv(process: Path) -> str | None:
    """uv keeps a lock open in the venv that it installs into, however that was chosen."""
    for descriptor in (process / "fd").iterdir():
        with suppress(OSError):
            file = descriptor.readlink()
            if file.name == ".lock" and file.with_name("pyvenv.cfg").is_file():
                return str(file.parent / "bin" / "python")
    return None
