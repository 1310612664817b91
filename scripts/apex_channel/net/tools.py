"""Finds the builders' programs, and installs those that are missing."""

import os
import shutil
import sys
from pathlib import Path

from packaging.version import InvalidVersion, Version

from apex_channel.net.solver import Solver
from apex_channel.util.files import is_made, locked, remade
from apex_channel.util.layout import tools_folder
from apex_channel.util.memo import Memo
from apex_channel.util.processes import Command, ask

# Each gets an environment of its own, since boa holds conda-build back at 24.5. A rattler-build of
# this version or a newer one, such as pixi.toml's, is taken from PATH instead.
VERSIONS = {"rattler-build": "0.63", "conda-build": "26.3", "boa": "0.17"}
BUILDERS = tuple(VERSIONS)
RATTLER_BUILD = BUILDERS[0]


class Tools:
    """Installs nothing until it is asked. Threads may share it."""

    def __init__(self, solver: Solver) -> None:
        self.solver = solver
        self._found = Memo()

    def program(self, name: str) -> Path:
        """rattler-build itself, or the bin/ of another builder's environment."""
        return self._found.recall(name, lambda: self._find(name))

    def rattler_build(self, config: Path, output: Path) -> tuple[Command, dict[str, str]]:
        """The start of a command that renders or builds, and its variables."""
        program = self.program(RATTLER_BUILD)
        command: Command = [program, "build", f"--variant-config={config}"]
        command += [f"--output-dir={output}", "--package-format=conda"]
        command += ["--log-style=simple", "--color=never", "--wrap-log-lines=false"]
        command += ["--experimental"]  # For load_from_file.
        # It calls patchelf, which is installed beside it.
        path = os.pathsep.join([*os.get_exec_path(), str(program.parent)])
        return command, {**os.environ, "PATH": path}

    def _find(self, name: str) -> Path:
        if name != RATTLER_BUILD:
            return self._fetch(name)
        on_path = shutil.which(name)
        if on_path and _is_recent(on_path):
            return Path(on_path).absolute()
        return self._fetch(name) / name

    def _fetch(self, name: str) -> Path:
        version = VERSIONS[name]
        prefix = tools_folder() / f"{name}-{version}"
        with locked(prefix.parent):
            if not is_made(prefix):
                print(f"Installing {name} {version} into {prefix}", file=sys.stderr)
                with remade(prefix):
                    records = self.solver.solve([f"{name} {version}.*"], self.solver.machine)
                    self.solver.install(records, prefix)
        return prefix / "bin"


def _is_recent(rattler_build: str) -> bool:
    try:
        answer = ask([rattler_build, "--version"]).stdout.removeprefix(RATTLER_BUILD)
        return Version(answer) >= Version(VERSIONS[RATTLER_BUILD])
    except (OSError, InvalidVersion):
        return False
