"""Installs a wheel as a user would: into a venv, beside pip's PyTorch."""

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from apex_channel.net.pip import Pip, Torch
from apex_channel.net.solver import Solver
from apex_channel.testing.runner import Runner, install_logged, plain_variables
from apex_channel.util.errors import InputError, SuiteError, UnavailableError
from apex_channel.util.memo import fingerprint
from apex_channel.util.processes import run_logged
from apex_channel.util.versions import numbers

OLDEST_PYTHON = "3.10"  # That pip itself runs on.
SPARE_PYTHON = "3.11"  # The newest that PyTorch 2.1 has wheels for.
KEPT = 2  # A CUDA build of PyTorch takes 6 GB.
COMPLETE = "complete"
DESCRIBE = """\
import sys
print("%d.%d" % sys.version_info[:2], sys.base_prefix, sys.executable, sep="\\n")
"""


@dataclass(frozen=True)
class Python:
    path: Path
    minor: str
    is_conda: bool  # Such a one brings libraries that a user of pip may lack.

    @staticmethod
    def at(program: str) -> "Python | None":
        with suppress(OSError, ValueError, subprocess.CalledProcessError):
            answer = subprocess.run(
                [program, "-I", "-c", DESCRIBE],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                check=True,
            )
            minor, prefix, path = os.fsdecode(answer.stdout).splitlines()
            if numbers(minor) >= numbers(OLDEST_PYTHON):
                return Python(Path(path), minor, Path(prefix, "conda-meta").is_dir())
        return None

    def make_venv(self, folder: Path, log: Path) -> Path:
        """Returns its site-packages. Debian's Python has no ensurepip, so it gets no pip."""
        command: list[str | Path] = [self.path, "-m", "venv", "--without-pip", folder]
        if run_logged(command, log, folder.parent, plain_variables()):
            raise SuiteError(f"{self.path} cannot make a venv. Give another --python.")
        return self.site_packages(folder)

    def site_packages(self, venv: Path) -> Path:
        return next(venv.glob("lib/python*/site-packages"))


def find_pythons(given: str | None, folder: Path) -> dict[str, Python]:
    """By their minors, the preferred first. No one Python has both ends of PyTorch's releases.

    They are the one given; else the first on PATH that is not conda's, the driver's own, and one
    from conda-forge for the oldest PyTorch, which is put into `folder` when it is needed.
    """
    if given is not None:
        if python := Python.at(os.path.expanduser(given)):
            return {python.minor: python}
        raise InputError(
            f'--python "{given}" is no Python {OLDEST_PYTHON} or later. Give the path of one.'
        )
    on_path = (Python.at(os.path.join(one, "python3")) for one in dict.fromkeys(os.get_exec_path()))
    system = next((python for python in on_path if python and not python.is_conda), None)
    spare = Python(folder / f"python{SPARE_PYTHON}" / "bin" / "python", SPARE_PYTHON, True)
    pythons: dict[str, Python] = {}
    for python in filter(None, (system, Python.at(sys.executable), spare)):
        pythons.setdefault(python.minor, python)
    return pythons


@dataclass(frozen=True)
class Venvs:
    """PyTorch is installed once, in a venv that no wheel enters. Each test's venv refers to it."""

    folder: Path
    pythons: Mapping[str, Python]
    pip: Pip
    solver: Solver

    def base(self, torch: Torch) -> Path:
        path = self.pythons[torch.python].path
        place = path if path.is_relative_to(self.folder) else path.resolve()
        origin = fingerprint([str(place), torch.index])[:8]
        return self.folder / f"torch-{torch.version}-py{torch.python}-{origin}"

    def has(self, torch: Torch) -> bool:
        return (self.base(torch) / COMPLETE).exists()

    def install(self, torch: Torch, log: Path) -> None:
        """First removes half-made venvs, and the oldest of the others."""
        base = self.base(torch)
        self.folder.mkdir(exist_ok=True)
        stamps = sorted(self.folder.glob(f"torch-*/{COMPLETE}"), key=os.path.getmtime, reverse=True)
        for venv in set(self.folder.glob("torch-*")) - {one.parent for one in stamps[: KEPT - 1]}:
            (venv / COMPLETE).unlink(missing_ok=True)
            shutil.rmtree(venv)
        try:
            self._provide(torch.python, log).make_venv(base, log)
            # Apart, since an index of PyTorch's need not have the others. Early releases of
            # torch.compile import setuptools, and do not require it.
            self.pip.install(base, torch.arguments, log)
            self.pip.install(base, ["pytest", "hypothesis", "setuptools"], log)
            (base / COMPLETE).touch()
        except UnavailableError as error:
            raise SuiteError(f"torch {torch.version} does not install: {error}") from error
        finally:
            if not self.has(torch):
                shutil.rmtree(base, ignore_errors=True)

    def make(self, wheel: Path, torch: Torch, runner: Runner) -> None:
        """Makes the runner's environment, and installs the wheel there."""
        python = self.pythons[torch.python]
        site = python.make_venv(runner.prefix, runner.log)
        base = str(python.site_packages(self.base(torch)))
        (site / "torch.pth").write_text(f"import site; site.addsitedir({base!a})\n")
        try:
            self.pip.install(runner.prefix, ["--no-index", str(wheel)], runner.log)
        except UnavailableError as error:
            raise SuiteError(f"the wheel does not install: {error}") from error

    def _provide(self, minor: str, log: Path) -> Python:
        python = self.pythons[minor]
        prefix = python.path.parents[1]
        if prefix.parent == self.folder and not (prefix / COMPLETE).exists():
            shutil.rmtree(prefix, ignore_errors=True)
            records = self.solver.solve([f"python {minor}.*"], self.solver.machine)
            install_logged(records, prefix, self.solver, log)
            (prefix / COMPLETE).touch()
        return python
