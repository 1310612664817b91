"""rattler-build, which renders and builds recipe.yaml."""

import json
import os
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from apex_channel.channel.variant import Variant
from apex_channel.net.cache_turn import cache_turn_until
from apex_channel.net.network import Network
from apex_channel.net.solver import cache_folder
from apex_channel.net.tools import Command, Tools
from apex_channel.util.errors import InputError
from apex_channel.util.files import scratch_folder

# These change how fast a build runs, not what it makes. No digest may depend on them.
HIDDEN_FROM_RENDERING = ("CCACHE_DIR", "CPU_COUNT")
# It logs this once both environments are whole, even if they are empty.
IS_INSTALLED = b"Successfully updated the host environment"


class RattlerBuild:
    FORM = "recipe.yaml"

    def __init__(self, tools: Tools, network: Network) -> None:
        self._tools = tools
        self._network = network

    def render(self, recipes: Path, variant: Variant, env: Mapping[str, str]) -> list[Any]:
        variables = {**self._variables(), **env}
        with scratch_folder() as scratch:
            config = scratch / "variant.yaml"
            config.write_text(variant.config(), encoding="utf-8")
            command = self._command(config, scratch / "out")
            result = subprocess.run(
                [*command, "--render-only", "--recipe-dir", recipes, "-q"],
                env={k: v for k, v in variables.items() if k not in HIDDEN_FROM_RENDERING},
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

    def prepare(
        self, recipe: Path, config: Path, channels: Sequence[str], output: Path, scratch: Path
    ) -> tuple[Command, dict[str, str]]:
        """The command that builds the recipe, and its variables."""
        settings = scratch / "config.toml"
        self._network.rattler_config().save(settings)
        command = self._command(config, output)
        command += [f"--config-file={settings}", f"--recipe={recipe / self.FORM}", "--test=skip"]
        command += [f"--channel={url}" for url in [*channels, self._network.channel]]
        return command, self._variables() | self._network.variables()

    def turn(self, log: Path) -> AbstractContextManager[None]:
        """Builds take turns at the package cache, and compile side by side."""
        return cache_turn_until(cache_folder(), log, IS_INSTALLED)

    def _command(self, config: Path, output: Path) -> Command:
        return [
            self._tools.rattler_build(),
            "build",
            f"--variant-config={config}",
            f"--output-dir={output}",
            "--experimental",  # For load_from_file.
            "--package-format=conda",
            "--log-style=simple",
            "--color=never",
            "--wrap-log-lines=false",
        ]

    def _variables(self) -> dict[str, str]:
        # It calls patchelf, which is installed beside it.
        folders = [*os.get_exec_path(), str(self._tools.rattler_build().parent)]
        return {**os.environ, "PATH": os.pathsep.join(folders)}
