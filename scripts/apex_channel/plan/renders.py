"""Renders the recipes and hashes their inputs, each once for the same content."""

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from apex_channel import __version__
from apex_channel.build.builders import BUILDERS, Builder
from apex_channel.build.recipe_yaml import HIDDEN_FROM_RENDERING
from apex_channel.channel.variant import Variant
from apex_channel.plan.inputs import Inputs, hash_inputs
from apex_channel.util.files import sha256
from apex_channel.util.layout import Project
from apex_channel.util.memo import Memo, fingerprint

VARIABLE_USES = re.compile(r"""\benv\s*\.\s*\w+\s*\(\s*["']([^"']+)""")
# A file that a recipe loads as it renders. The path is empty unless it is written out.
LOADS = re.compile(r"""load_from_file\s*\(\s*(?:["']([^"']+)["']\s*\))?""")


class Renderer:
    def __init__(self, project: Project, builder: Builder, memo: Memo) -> None:
        self.project = project
        self.builder = builder
        self._memo = memo
        self._hashes = Memo()
        texts = {p.parent: p.read_text("utf-8", errors="replace") for p in project.recipe_files()}
        names = set(VARIABLE_USES.findall("".join(texts.values()))) - set(HIDDEN_FROM_RENDERING)
        variables = {name: os.environ.get(name) for name in names}
        program = shutil.which(BUILDERS[0])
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
        return (self._memo if self._is_cacheable else self._hashes).recall(
            [self._key, variant.values, dict(env)],
            lambda: self.builder.render(self.project.recipes, variant, env),
        )

    def inputs(self, recipe: Path, sources: Sequence[str]) -> Inputs:
        return self._hashes.recall([str(recipe), sources], lambda: hash_inputs(recipe, sources))

    def loaded(self, recipe: Path) -> Inputs:
        """The files that it reads as it renders. They reach a digest by the rendered text alone."""
        return self._loaded[recipe]
