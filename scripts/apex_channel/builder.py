"""rattler-build: finds or fetches it, and has it render and build recipes."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from apex_channel.environments import UPSTREAM_CHANNEL, Solver
from apex_channel.errors import BuildError, InputError
from apex_channel.files import locked, scratch_folder
from apex_channel.layout import tools_folder
from apex_channel.processes import run_logged
from apex_channel.variants import Variant

BUILDERS = ("rattler-build", "conda-build", "boa")
PROGRAM = "rattler-build"
VERSION = (0, 63)  # The oldest that is accepted from PATH, and the one that is fetched.


class Builder:
    def __init__(self, solver: Solver, name: str = BUILDERS[0]) -> None:
        self.name = name
        self._solver = solver
        self._lock = threading.Lock()
        self._found: Path | None = None

    @property
    def _program(self) -> Path:
        with self._lock:
            if self._found is None:
                found = shutil.which(PROGRAM)
                is_usable = found and _version(found) >= VERSION
                self._found = (
                    Path(found).absolute() if found and is_usable else _fetch(self._solver)
                )
            return self._found

    @property
    def _environment(self) -> dict[str, str]:
        # It calls patchelf, which is installed beside it.
        path = os.pathsep.join([*os.get_exec_path(), str(self._program.parent)])
        return {**os.environ, "PATH": path}

    def check(self, recipe: Path) -> None:
        """Raises InputError if the recipe's folder lacks the form that this builder needs."""
        form = recipe / ("recipe.yaml" if self.name == PROGRAM else "meta.yaml")
        if not form.is_file():
            raise InputError(f"{self.name} needs {form}. Write it, or use --builder {PROGRAM}.")

    def render(self, recipes: Path, variant: Variant, env: Mapping[str, str]) -> list[Any]:
        """The rendered recipes of a folder, less those that skip this variant."""
        with scratch_folder() as scratch:
            result = subprocess.run(
                [*self._command(variant, scratch), "--render-only", "--recipe-dir", recipes, "-q"],
                env={**self._environment, **env},
                capture_output=True,
                encoding="utf-8",
                errors="replace",
            )
        if result.returncode != 0:
            raise InputError(
                f"the recipes do not render for {variant.id}. Correct the recipe, or add the key "
                f"that it needs to the variant file.\n{result.stderr.rstrip()}"
            )
        return [output["recipe"] for output in json.loads(result.stdout)]

    def build(
        self,
        recipe: Path,
        variant: Variant,
        env: Mapping[str, str],
        channels: Sequence[Path],
        scratch: Path,
        log: Path,
    ) -> Path:
        """Builds in `scratch`, and returns the folder that holds the result by subdir."""
        command = [*self._command(variant, scratch), "--recipe", recipe, "--test", "skip"]
        for channel in [*(folder.as_uri() for folder in channels), UPSTREAM_CHANNEL]:
            command += ["--channel", channel]
        status = run_logged(command, log, scratch, {**self._environment, **env})
        if status != 0:
            raise BuildError(f"{PROGRAM} ended with status {status}")
        return scratch / "out"

    def _command(self, variant: Variant, scratch: Path) -> list[str | Path]:
        config = scratch / "variant.yaml"
        config.write_text(variant.config(), encoding="utf-8")
        return [
            self._program,
            "build",
            f"--variant-config={config}",
            f"--output-dir={scratch / 'out'}",
            "--package-format=conda",
            "--log-style=simple",
            "--color=never",
            "--wrap-log-lines=false",
        ]


def _version(program: str) -> tuple[int, ...]:
    """Empty for a program that does not run."""
    try:
        answer = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    except OSError:
        return ()
    return tuple(int(number) for number in re.findall(r"\d+", answer)[:2])


def _fetch(solver: Solver) -> Path:
    version = ".".join(map(str, VERSION))
    prefix = tools_folder() / f"{PROGRAM}-{version}"
    is_whole = prefix / ".installed"
    with locked(prefix.parent):
        if not is_whole.exists():
            print(f"Installing {PROGRAM} {version} into {prefix}", file=sys.stderr)
            shutil.rmtree(prefix, ignore_errors=True)
            solver.install(solver.solve([f"{PROGRAM} {version}.*"], solver.machine), prefix)
            is_whole.touch()
    return prefix / "bin" / PROGRAM
