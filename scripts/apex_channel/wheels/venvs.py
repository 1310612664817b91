"""Installs a wheel as a user would: into a venv of the system's Python, beside pip's PyTorch."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from apex_channel.errors import InputError, SuiteError, UnavailableError
from apex_channel.memo import fingerprint
from apex_channel.processes import run_logged
from apex_channel.suite import Runner, plain_variables
from apex_channel.versions import numbers
from apex_channel.wheels.pip import Pip, Torch

OLDEST_PYTHON = "3.10"  # That pip itself runs on.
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


def find_python(given: str | None) -> Python:
    """The one given; else the first on PATH that is not conda's; else the driver's own."""
    if given is not None:
        if python := Python.at(os.path.expanduser(given)):
            return python
        raise InputError(
            f'--python "{given}" is no Python {OLDEST_PYTHON} or later. Give the path of one.'
        )
    for folder in dict.fromkeys(os.get_exec_path()):
        if (python := Python.at(os.path.join(folder, "python3"))) and not python.is_conda:
            return python
    python = Python.at(sys.executable)
    assert python is not None
    return python


@dataclass(frozen=True)
class Venvs:
    """PyTorch is installed once, in a venv that no wheel enters. Each test's venv refers to it."""

    folder: Path
    python: Python
    pip: Pip

    def base(self, torch: Torch) -> Path:
        origin = fingerprint([str(self.python.path.resolve()), torch.index])[:8]
        return self.folder / f"torch-{torch.version}-py{self.python.minor}-{origin}"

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
            self.python.make_venv(base, log)
            # Apart, since an index of PyTorch's need not have the others.
            self.pip.install(base, torch.arguments, log)
            self.pip.install(base, ["pytest", "hypothesis"], log)
            (base / COMPLETE).touch()
        except UnavailableError as error:
            raise SuiteError(f"torch {torch.version} does not install: {error}") from error
        finally:
            if not self.has(torch):
                shutil.rmtree(base, ignore_errors=True)

    def make(self, wheel: Path, torch: Torch, runner: Runner) -> None:
        """Makes the runner's environment, and installs the wheel there."""
        site = self.python.make_venv(runner.prefix, runner.log)
        base = str(self.python.site_packages(self.base(torch)))
        (site / "torch.pth").write_text(f"import site; site.addsitedir({base!a})\n")
        try:
            self.pip.install(runner.prefix, ["--no-index", str(wheel)], runner.log)
        except UnavailableError as error:
            raise SuiteError(f"the wheel does not install: {error}") from error
