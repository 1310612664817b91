"""pip's PyTorch, installed once in a venv that no wheel enters. Each test's venv refers to it."""

import os
import shutil
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from apex_channel.net.pip import Pip, Torch
from apex_channel.net.solver import Solver
from apex_channel.testing.installers import CondaInstall, PipInstall, Venv, provide
from apex_channel.util.errors import InputError, SuiteError, UnavailableError
from apex_channel.util.files import STAMP, is_made
from apex_channel.util.memo import fingerprint
from apex_channel.util.processes import ask

OLDEST_PYTHON = "3.10"  # That pip itself runs on.
SPARE_PYTHON = "3.11"  # The newest that PyTorch 2.1 has wheels for.
TEST_TOOLS = ("pytest", "hypothesis", "setuptools", "numpy")
KEPT = 2  # A CUDA build of PyTorch takes 6 GB.
DESCRIBE = """\
import sys
print("%d.%d" % sys.version_info[:2], sys.base_prefix, sys.executable, sep="\\n")
"""


def find_pythons(given: str | None, folder: Path) -> dict[str, Path]:
    """By their minors, the preferred first. No one Python has both ends of PyTorch's releases.

    They are the one given; else the first on PATH that is not conda's, which would bring libraries
    that a user of pip may lack; the driver's own; and one that goes into `folder` when needed.
    """
    if given is not None:
        if found := _describe(os.path.expanduser(given)):
            return found
        raise InputError(
            f'--python "{given}" is no Python {OLDEST_PYTHON} or later. Give the path of one.'
        )
    on_path = (_describe(f"{one}/python3", may_be_conda=False) for one in os.get_exec_path())
    pythons = next(filter(None, on_path), {})
    spare = {SPARE_PYTHON: folder / f"python{SPARE_PYTHON}" / "bin" / "python"}
    for minor, path in [*_describe(sys.executable).items(), *spare.items()]:
        pythons.setdefault(minor, path)
    return pythons


def _describe(program: str, may_be_conda: bool = True) -> dict[str, Path]:
    with suppress(OSError, ValueError):
        minor, prefix, path = ask([program, "-I", "-c", DESCRIBE]).stdout.splitlines()
        is_allowed = may_be_conda or not Path(prefix, "conda-meta").is_dir()
        if is_allowed and Version(minor) >= Version(OLDEST_PYTHON):
            return {minor: Path(path)}
    return {}


@dataclass(frozen=True)
class Torches:
    folder: Path
    pythons: Mapping[str, Path]
    solver: Solver

    def venv(self, torch: Torch) -> Path:
        path = self.pythons[torch.python]
        place = path if path.is_relative_to(self.folder) else path.resolve()
        origin = fingerprint([str(place), torch.index, TEST_TOOLS])[:8]
        return self.folder / f"torch-{torch.version}-py{torch.python}-{origin}"

    def install(self, torch: Torch, log: Path) -> None:
        """First removes half-made venvs, and the oldest of the others."""
        self.folder.mkdir(exist_ok=True)
        stamps = sorted(self.folder.glob(f"torch-*/{STAMP}"), key=os.path.getmtime, reverse=True)
        for venv in set(self.folder.glob("torch-*")) - {one.parent for one in stamps[: KEPT - 1]}:
            (venv / STAMP).unlink(missing_ok=True)
            shutil.rmtree(venv)
        python = self.pythons[torch.python]
        # Apart, since an index of PyTorch's need not have the others. Early releases of
        # torch.compile import setuptools, torch.distributed imports NumPy, and neither requires it.
        lists = torch.arguments, [*TEST_TOOLS, *["numpy<2"] * (torch.version < Version("2.3"))]
        pip = Pip(self.solver.network)
        try:
            if python.is_relative_to(self.folder) and not is_made(python.parents[1]):
                records = self.solver.solve([f"python {torch.python}.*"], self.solver.machine)
                provide(python.parents[1], [CondaInstall(self.solver, records)], log)
            provide(self.venv(torch), [Venv(python), *(PipInstall(pip, a) for a in lists)], log)
        except UnavailableError as error:
            raise SuiteError(f"torch {torch.version} does not install: {error}") from error
