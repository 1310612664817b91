"""Where the driver reads and writes."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from apex_channel import SOURCES
from apex_channel.util.errors import InputError
from apex_channel.util.files import emptied, locked, scratch_folder
from apex_channel.util.platforms import NATIVE, SUFFIXES

CHANNEL_NAME, DEFAULT_OUTPUT = "apex-channel", "output"


class Project:
    """A folder that holds variants/ and recipes/."""

    def __init__(self, root: Path) -> None:
        self.root, self.variants, self.recipes = root, root / "variants", root / "recipes"

    def recipe_files(self) -> list[Path]:
        return sorted(self.recipes.glob("*/recipe.yaml"))


def find_project(given: Path | None) -> Project:
    """The folder given; else the current one, the wheel's own copy, or the checkout."""
    roots = [given] if given else [Path.cwd(), SOURCES]
    for root in roots:
        project = Project(root.resolve())
        if project.variants.is_dir() and project.recipe_files():
            return project
    raise InputError(
        f"{roots[0]} is not a project. Give --project a folder that holds variants/ and "
        "recipes/<package>/recipe.yaml."
    )


class Output:
    """The output folder."""

    def __init__(self, root: Path) -> None:
        self.root, self.channel, self.passes = root, root / CHANNEL_NAME, root / "passed"
        self.packages, self.wheels = root / "packages", root / "wheels"
        self.report, self.wheels_report = root / "report.json", root / "wheels.json"
        self.verification, self.work = root / "verify", root / ".work"
        self.package_cache, self.compiler_cache = root / "package-cache", root / "compiler-cache"
        self.torch_cache, self.clients = root / "torch-cache", root / "clients"
        self.caches = [self.package_cache, self.compiler_cache, self.torch_cache, self.clients]
        self.disposable = [self.packages, *self.caches, self.work]  # The driver may empty these.

    @property
    def is_used(self) -> bool:
        """Whether a run has claimed this folder."""
        traces = [self.work, self.report, self.verification, self.root / "logs"]
        traces += [self.wheels_report, self.clients / ".lock"]
        return (self.root / ".lock").exists() and any(trace.exists() for trace in traces)

    def log(self, identifier: str) -> Path:
        return self.root / "logs" / f"{identifier}.log"

    @contextmanager
    def claim(self) -> Iterator[Path]:
        """Locks the folder for one run, and yields a scratch folder that ends with the run."""
        with locked(self.root), emptied(self.work) as work:
            # conda's compilers put their prefix into CFLAGS unquoted.
            is_plain = re.fullmatch(r"[\w./+-]+", str(work), re.ASCII)
            with scratch_folder(work if is_plain else None) as scratch:
                yield scratch


def memo_folder() -> Path:
    """Where rendered recipes and the solver's answers are kept."""
    return _user_cache() / "plans"


def exchange_folder() -> Path:
    """Where shards hand on packages unless told otherwise. A cluster's nodes share the home."""
    return _user_cache() / "exchange"


def _user_cache() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache) / "apex-channel"


def tools_folder() -> Path:
    """Where fetched programs are kept. scripts/pixi uses the same place."""
    data = os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share"
    return Path(data) / f"apex-channel{SUFFIXES.get(NATIVE, '')}"  # Platforms may share a home.
