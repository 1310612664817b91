"""The three builders, behind one interface."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from apex_channel.build.meta_yaml import CondaBuild
from apex_channel.build.recipe_yaml import RattlerBuild
from apex_channel.channel.variant import Variant
from apex_channel.net.solver import Solver
from apex_channel.net.tools import Tools
from apex_channel.util.errors import BuildError, InputError, did_you_mean
from apex_channel.util.files import display
from apex_channel.util.processes import run_logged

BUILDERS = ("rattler-build", "conda-build", "boa")
ALWAYS_VERIFIES = (
    ". It checks a channel's certificate even where checking is turned off. If a request failed, "
    "name the certificate's authority in SSL_CERT_FILE."
)


class Builder:
    """Installs and runs nothing until it is used. Threads may share it."""

    def __init__(self, solver: Solver, name: str = BUILDERS[0]) -> None:
        if name not in BUILDERS:
            remedy = did_you_mean(name, BUILDERS) or f" Choose from {', '.join(BUILDERS)}."
            raise InputError(f'"{name}" is no builder.{remedy}')
        self.name = name
        self._network = solver.network
        tools = Tools(solver)
        self._renderer = RattlerBuild(tools, solver.network)
        self._program = (
            self._renderer if name == BUILDERS[0] else CondaBuild(name, tools, solver.network)
        )

    def check(self, recipe: Path) -> None:
        """Raises InputError if the recipe's folder lacks the form that this builder needs."""
        form = recipe / self._program.FORM
        if not form.is_file():
            raise InputError(
                f"{display(form)} is missing, and {self.name} builds no other form of recipe. "
                "Write it, or choose another --builder."
            )

    def render(self, recipes: Path, variant: Variant, env: Mapping[str, str]) -> list[Any]:
        """The rendered recipe.yaml files of a folder, less those that skip this variant."""
        return self._renderer.render(recipes, variant, env)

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
        self.check(recipe)
        config, output = scratch / "variant.yaml", scratch / "out"
        # Not the user's own file: each builder reads YAML in a way of its own.
        config.write_text(variant.config(), encoding="utf-8")
        urls = [folder.as_uri() for folder in channels]
        command, variables = self._program.prepare(recipe, config, urls, output, scratch)
        # The variant's driver and not this machine's, so that a CUDA PyTorch can be a host
        # requirement anywhere.
        driver = {"CONDA_OVERRIDE_CUDA": variant.cuda or ""}
        with self._program.turn(log):
            status = run_logged(command, log, scratch, {**variables, **driver, **env})
        if status != 0:
            is_stricter = self._program is self._renderer and not self._network.verifies
            hint = ALWAYS_VERIFIES if is_stricter else ""
            raise BuildError(f"{self.name} ended with status {status}{hint}")
        return output
