"""Where the driver reads and writes."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from apex_channel import SOURCES
from apex_channel.util.errors import InputError
from apex_channel.util.files import emptied, locked, scratch_folder

CHANNEL_NAME = "apex-channel"


@dataclass(frozen=True)
class Project:
    """A folder that holds variants/ and recipes/."""

    root: Path

    @property
    def variants(self) -> Path:
        return self.root / "variants"

    @property
    def recipes(self) -> Path:
        return self.root / "recipes"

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


@dataclass(frozen=True)
class Output:
    """The output folder."""

    root: Path

    @property
    def channel(self) -> Path:
        return self.root / CHANNEL_NAME

    @property
    def packages(self) -> Path:
        return self.root / "packages"

    @property
    def passes(self) -> Path:
        return self.root / "passed"

    @property
    def package_cache(self) -> Path:
        return self.root / "package-cache"

    @property
    def compiler_cache(self) -> Path:
        return self.root / "compiler-cache"

    @property
    def torch_cache(self) -> Path:
        return self.root / "torch-cache"

    @property
    def clients(self) -> Path:
        return self.root / "clients"

    @property
    def wheels(self) -> Path:
        return self.root / "wheels"

    @property
    def wheels_report(self) -> Path:
        return self.root / "wheels.json"

    @property
    def caches(self) -> list[Path]:
        return [self.package_cache, self.compiler_cache, self.torch_cache, self.clients]

    @property
    def work(self) -> Path:
        return self.root / ".work"

    @property
    def disposable(self) -> list[Path]:
        """The folders whose contents the driver may delete."""
        return [self.packages, *self.caches, self.work]

    @property
    def report(self) -> Path:
        return self.root / "report.json"

    @property
    def verification(self) -> Path:
        return self.root / "verify"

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
    return Path(data) / "apex-channel"
