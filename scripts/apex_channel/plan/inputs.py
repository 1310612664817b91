"""The files that a build reads, with their hashes."""

import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from apex_channel.util.errors import InputError
from apex_channel.util.files import display, sha256

# Tools leave these among the sources, and no package should hold them.
LITTER = {".git", ".hypothesis", ".mypy_cache", ".pytest_cache", ".ruff_cache", "__pycache__"}

# Each path is relative to the recipe's folder, as the recipe names it.
Inputs = dict[str, str]


def hash_inputs(recipe: Path, sources: Iterable[str]) -> Inputs:
    """Hashes the recipe's own folder, and the files and folders that it lists as sources."""
    inputs: Inputs = {}
    for source in [".", *sources]:
        top = recipe / source
        if not top.exists():
            raise InputError(
                f'{display(recipe / "recipe.yaml")}: the source "{source}" does not exist. '
                "Give its path from the recipe's folder."
            )
        for file in source_files(top):
            inputs[str(source / file.relative_to(top))] = sha256(file)
    return inputs


def snapshot(recipe: Path, inputs: Inputs, folder: Path) -> Path:
    """Copies the inputs, so that a later edit cannot slip into a package named for them.

    Returns the copy of the recipe's folder.
    """
    copy = folder / recipe.relative_to(recipe.anchor)
    for name, expected in inputs.items():
        if os.path.isabs(name):  # The recipe names it by that path, so it is read in place.
            continue
        target = copy / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if not target.exists():
            shutil.copy(recipe / name, target)
        if sha256(target) != expected:
            raise InputError(f"{(recipe / name).resolve()} changed as the run began. Run again.")
    return copy


def source_files(top: Path) -> Iterator[Path]:
    if top.is_file():
        yield top
    for folder, subfolders, names in os.walk(top, followlinks=True):
        subfolders[:] = set(subfolders) - LITTER
        # An editor's lock file is a link to nowhere.
        yield from filter(Path.is_file, (Path(folder, name) for name in names))
