"""The ways to put packages into an environment, behind one interface."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from rattler import RepoDataRecord

from apex_channel.build.queue import BuildQueue
from apex_channel.channel.variant import Variant
from apex_channel.net.pip import Pip
from apex_channel.net.solver import Solver, with_cuda_driver
from apex_channel.plan.recipes import Build, installed
from apex_channel.util.errors import UnavailableError
from apex_channel.util.files import is_made, remade
from apex_channel.util.processes import Command, plain_variables, run_logged


class Installer(Protocol):
    def install(self, prefix: Path, log: Path) -> None:
        """Makes the environment, or adds to it. Raises UnavailableError."""


@dataclass(frozen=True)
class CondaInstall:
    """Packages that a solver has chosen."""

    solver: Solver
    records: list[RepoDataRecord]

    def install(self, prefix: Path, log: Path) -> None:
        with log.open("a", encoding="utf-8") as file:
            file.writelines(f"{name}\n" for name in sorted(r.file_name for r in self.records))
            print(f"Installing {len(self.records)} packages", file=file)
        self.solver.install(self.records, prefix)


@dataclass(frozen=True)
class CondaSolve:
    """Conda packages, solved as a user would, with our builds in a channel of their own."""

    queue: BuildQueue
    variant: Variant
    specs: Sequence[str]
    builds: Sequence[Build] = ()

    def install(self, prefix: Path, log: Path) -> None:
        solver, builds, platform = self.queue.run.solver, list(self.builds), self.variant.platform
        first = [self.queue.stage(builds, prefix.parent)] if builds else []
        # A CUDA variant is tested without a driver too. Its GPU tests then skip themselves.
        machine = with_cuda_driver(solver.machine, self.variant.cuda)
        chosen = {build.name: build.spec for build in installed(builds)}
        for other in builds:  # An alternative must solve too.
            if chosen.get(other.name, other.spec) != other.spec:
                solver.solve((chosen | {other.name: other.spec}).values(), machine, first, platform)
        records = solver.solve([*chosen.values(), *self.specs], machine, first, platform)
        CondaInstall(solver, records).install(prefix, log)


@dataclass(frozen=True)
class PipInstall:
    pip: Pip
    arguments: Sequence[str]

    def install(self, prefix: Path, log: Path) -> None:
        self.pip.install(prefix, self.arguments, log)


@dataclass(frozen=True)
class Venv:
    """An empty one. Debian's Python has no ensurepip, so it gets no pip."""

    python: Path
    base: Path | None = None  # Another venv, whose packages it is to see.

    def install(self, prefix: Path, log: Path) -> None:
        command: Command = [self.python, "-m", "venv", "--without-pip", prefix]
        if run_logged(command, log, prefix.parent, plain_variables()):
            raise UnavailableError(f"{self.python} cannot make a venv. Give another --python.")
        if self.base:
            own, base = (next(v.glob("lib/python*/site-packages")) for v in (prefix, self.base))
            (own / "base.pth").write_text(f"import site; site.addsitedir({str(base)!a})\n")


def provide(prefix: Path, installers: Sequence[Installer], log: Path, key: str = "") -> None:
    """An environment that is kept between runs, and made again when `key` changes."""
    if not is_made(prefix, key):
        with remade(prefix, key):
            for installer in installers:
                installer.install(prefix, log)
