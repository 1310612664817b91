"""The command `doctor`, which runs apex's own doctor on any environment."""

import argparse
import importlib
import os
import shutil
import sys
from os.path import normpath
from pathlib import Path
from types import ModuleType

from apex_channel import PACKAGE, SOURCES, __version__
from apex_channel.util.errors import InputError
from apex_channel.util.layout import CHANNEL_NAME, DEFAULT_OUTPUT
from apex_channel.util.platforms import NATIVE

WORKSPACES = SOURCES, SOURCES / ".pixi" / NATIVE  # scripts/pixi makes the second on Arm.


def run_doctor(options: argparse.Namespace) -> int:
    nearby = [f"{DEFAULT_OUTPUT}/{CHANNEL_NAME}", DEFAULT_OUTPUT]
    _leave_pixi()
    python, prefix = _find_python(options.prefix)
    given = {"--channel": options.channel, "--timeout": options.timeout}
    arguments = [f"{name}={value}" for name, value in given.items() if value is not None]
    return _load_doctor().main([*arguments, *["--json"] * options.json], python, prefix, nearby)


def _leave_pixi() -> None:
    """Undoes `pixi run`, so that the doctor sees the user's own shell and not the driver's."""
    if Path(os.environ.get("PIXI_PROJECT_ROOT", "")).resolve() not in WORKSPACES:
        return
    for variable, own in (("PATH", Path(sys.prefix, "bin")), ("PYTHONPATH", PACKAGE.parent)):
        entries = os.environ.get(variable, "").split(":")
        os.environ[variable] = ":".join(entry for entry in entries if Path(normpath(entry)) != own)


def _find_python(given: Path | None) -> tuple[str | None, Path]:
    """A conda environment may have no Python yet."""
    if given is None:
        if not (found := shutil.which("python") or shutil.which("python3")):
            raise InputError("there is no python on PATH. Name an environment with --prefix.")
        return os.path.abspath(found), Path(found).parent.parent
    prefix = Path(os.path.abspath(given.expanduser()))
    pythons = (prefix / "bin" / name for name in ("python", "python3"))
    python = next((str(path) for path in pythons if os.path.lexists(path)), None)
    if not python and not (prefix / "conda-meta").is_dir():
        raise InputError(
            f"{prefix} is no environment: it has neither bin/python nor conda-meta. Give --prefix "
            "the folder that `conda env list` shows, or that of a venv."
        )
    return python, prefix


def _load_doctor() -> ModuleType:
    """Imports the doctor from apex's sources, without the __init__.py that needs PyTorch."""
    apex = sys.modules["apex"] = ModuleType("apex")
    vars(apex).update(__path__=[str(SOURCES / "python/apex")], __version__=__version__)
    sys.dont_write_bytecode = True
    return importlib.import_module("apex.doctor.command")
