"""Finds the builders' programs, and installs those that are missing."""

import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

from apex_channel import SOURCES
from apex_channel.net.cache_turn import cache_turn
from apex_channel.net.mirror import redact
from apex_channel.net.solver import Solver, cache_folder
from apex_channel.util.errors import UnavailableError
from apex_channel.util.files import locked, scratch_folder
from apex_channel.util.layout import tools_folder
from apex_channel.util.versions import Version, numbers

Command = list[str | Path]

# As in pixi.toml. A newer rattler-build is accepted from PATH.
VERSIONS = {"rattler-build": "0.63", "conda-build": "26.3", "boa": "0.17"}


class Tools:
    def __init__(self, solver: Solver) -> None:
        self._solver = solver
        self._lock = threading.Lock()
        self._found: dict[str, Path] = {}

    def rattler_build(self) -> Path:
        name = "rattler-build"
        with self._lock:
            if name not in self._found:
                on_path = shutil.which(name)
                if on_path and _version(on_path) >= numbers(VERSIONS[name]):
                    self._found[name] = Path(on_path).absolute()
                else:
                    self._found[name] = self._fetch(name) / "bin" / name
            return self._found[name]

    def environment(self, name: str) -> Path:
        """The prefix of the checkout's pixi environment of that name, or of one like it."""
        with self._lock:
            if name not in self._found:
                pixi = SOURCES / "scripts" / "pixi"
                is_checkout = pixi.is_file() and (SOURCES / "pixi.toml").is_file()
                # pixi cannot take a folder as a mirror.
                can_ask = is_checkout and self._solver.network.mirrors[0].scheme != "file"
                self._found[name] = self._ask_pixi(pixi, name) if can_ask else self._fetch(name)
            return self._found[name]

    def _ask_pixi(self, launcher: Path, name: str) -> Path:
        network = self._solver.network
        pixi = os.environ.get("PIXI_EXE") or launcher
        manifest = SOURCES / "pixi.toml"
        if not (SOURCES / ".pixi" / "envs" / name).exists():
            print(f"Installing {name} into its pixi environment", file=sys.stderr)
        # pixi has no option that names a configuration file, but it reads one in its home.
        with scratch_folder() as home, cache_turn(cache_folder()):
            network.rattler_config().save(home / "config.toml")
            result = subprocess.run(
                [pixi, "shell-hook", "--json", f"--manifest-path={manifest}", "-e", name],
                env={**os.environ, **network.variables(), "PIXI_HOME": str(home)},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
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
        is_whole = prefix / ".installed"
        with locked(prefix.parent):
            if not is_whole.exists():
                print(f"Installing {name} {version} into {prefix}", file=sys.stderr)
                shutil.rmtree(prefix, ignore_errors=True)
                records = self._solver.solve([f"{name} {version}.*"], self._solver.machine)
                self._solver.install(records, prefix)
                is_whole.touch()
        return prefix


def _version(program: str) -> Version:
    """Empty for a program that does not run."""
    try:
        answer = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    except OSError:
        return ()
    return numbers(answer)
