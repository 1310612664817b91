"""Renders the recipes and hashes their inputs, each once for the same content."""

import json
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from apex_channel import __version__
from apex_channel.channel.variant import Variant
from apex_channel.net.tools import RATTLER_BUILD, Tools
from apex_channel.plan.inputs import Inputs, hash_inputs
from apex_channel.util.errors import InputError
from apex_channel.util.files import scratch_folder, sha256
from apex_channel.util.layout import Project
from apex_channel.util.memo import Memo, fingerprint
from apex_channel.util.processes import ask

# These change how fast a build runs, not what it makes. No digest may depend on them.
HIDDEN_FROM_RENDERING = ("CCACHE_DIR", "CPU_COUNT")
VARIABLE_USES = re.compile(r"""\benv\s*\.\s*\w+\s*\(\s*["']([^"']+)""")
# A file that a recipe loads as it renders. The path is empty unless it is written out.
LOADS = re.compile(r"""load_from_file\s*\(\s*(?:["']([^"']+)["']\s*\))?""")


class Renderer:
    """rattler-build renders recipe.yaml for the plan, whichever builder is to build."""

    def __init__(
        self, project: Project, tools: Tools, memo: Memo, builder: str = RATTLER_BUILD
    ) -> None:
        self.project, self.tools, self.builder = project, tools, builder
        self._memo = memo
        self._hashes = Memo()
        texts = {p.parent: p.read_text("utf-8", errors="replace") for p in project.recipe_files()}
        names = set(VARIABLE_USES.findall("".join(texts.values()))) - set(HIDDEN_FROM_RENDERING)
        variables = {name: os.environ.get(name) for name in names}
        program = shutil.which(RATTLER_BUILD)
        release = program and [os.stat(program).st_size, os.stat(program).st_mtime]
        loads = {recipe: LOADS.findall(text) for recipe, text in texts.items()}
        self._loaded = {
            recipe: {path: sha256(recipe / path) for path in paths if (recipe / path).is_file()}
            for recipe, paths in loads.items()
        }
        # A file whose path is computed would lie outside this key.
        self._is_cacheable = all(map(all, loads.values()))
        contents = [hash_inputs(project.recipes, []), list(self._loaded.values())]
        self._key = fingerprint([__version__, release, variables, contents])

    def render(self, variant: Variant, env: Mapping[str, str]) -> list[Any]:
        """The recipes, less those that skip this variant."""
        memo = self._memo if self._is_cacheable else self._hashes
        key = [self._key, variant.values, dict(env)]
        return memo.recall(key, lambda: self._render(variant, env))

    def inputs(self, recipe: Path, sources: Sequence[str]) -> Inputs:
        return self._hashes.recall([str(recipe), sources], lambda: hash_inputs(recipe, sources))

    def loaded(self, recipe: Path) -> Inputs:
        """The files that it reads as it renders. They reach a digest by the rendered text alone."""
        return self._loaded[recipe]

    def _render(self, variant: Variant, env: Mapping[str, str]) -> list[Any]:
        with scratch_folder() as scratch:
            (config := scratch / "variant.yaml").write_text(variant.config(), encoding="utf-8")
            command, variables = self.tools.rattler_build(config, scratch / "out")
            command += ["--render-only", "--recipe-dir", self.project.recipes, "-q"]
            command += [f"--target-platform={variant.platform}"]
            shown = {k: v for k, v in variables.items() if k not in HIDDEN_FROM_RENDERING}
            result = ask(command, {**shown, **env})
        if result.returncode != 0:
            raise InputError(
                f"the recipes do not render for {variant.id}. Correct the recipe, or add the key "
                f"that it needs to the variant file.\n{result.stderr.rstrip()}"
            )
        return [output["recipe"] for output in json.loads(result.stdout)]
