"""Finds the builders' programs, and installs those that are missing."""

import json
import os
import shutil
import sys
from pathlib import Path

from packaging.version import InvalidVersion, Version

from apex_channel import SOURCES
from apex_channel.net.mirror import redact
from apex_channel.net.solver import Solver, cache_folder, cache_turn
from apex_channel.util.errors import UnavailableError
from apex_channel.util.files import is_made, locked, remade, scratch_folder
from apex_channel.util.layout import tools_folder
from apex_channel.util.memo import Memo
from apex_channel.util.platforms import NATIVE, X86
from apex_channel.util.processes import Command, ask

# As in pixi.toml. A newer rattler-build is accepted from PATH.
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
        if name == RATTLER_BUILD:
            on_path = shutil.which(name)
            if on_path and _is_recent(on_path):
                return Path(on_path).absolute()
            return self._fetch(name) / "bin" / name
        is_checkout = all((SOURCES / file).is_file() for file in ("scripts/pixi", "pixi.toml"))
        # pixi.toml has one platform, and pixi cannot take a folder as a mirror.
        can_ask = is_checkout and NATIVE == X86 and self.solver.network.mirrors[0].scheme != "file"
        return (self._ask_pixi(name) if can_ask else self._fetch(name)) / "bin"

    def _ask_pixi(self, name: str) -> Path:
        network = self.solver.network
        pixi = os.environ.get("PIXI_EXE") or SOURCES / "scripts/pixi"
        if not (SOURCES / ".pixi" / "envs" / name).exists():
            print(f"Installing {name} into its pixi environment", file=sys.stderr)
        # pixi has no option that names a configuration file, but it reads one in its home.
        with scratch_folder() as home, cache_turn(cache_folder()):
            network.rattler_config().save(home / "config.toml")
            result = ask(
                [pixi, "shell-hook", "--json", f"--manifest-path={SOURCES}/pixi.toml", "-e", name],
                {**os.environ, **network.variables(), "PIXI_HOME": str(home)},
            )
        if result.returncode != 0:
            raise UnavailableError(
                f"pixi cannot install {name}:\n{redact(result.stderr.rstrip())}\n"
                "Check the network and the free disk space, then run again."
            )
        return Path(json.loads(result.stdout)["environment_variables"]["CONDA_PREFIX"])

    def _fetch(self, name: str) -> Path:
        version = VERSIONS[name]
        prefix = tools_folder() / f"{name}-{version}"
        with locked(prefix.parent):
            if not is_made(prefix):
                print(f"Installing {name} {version} into {prefix}", file=sys.stderr)
                with remade(prefix):
                    records = self.solver.solve([f"{name} {version}.*"], self.solver.machine)
                    self.solver.install(records, prefix)
        return prefix


def _is_recent(rattler_build: str) -> bool:
    try:
        answer = ask([rattler_build, "--version"]).stdout.removeprefix(RATTLER_BUILD)
        return Version(answer) >= Version(VERSIONS[RATTLER_BUILD])
    except (OSError, InvalidVersion):
        return False
