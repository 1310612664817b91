"""An installed package as the checks see it: its files, its binaries and what it declares."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import rattler

from apex_channel.build.audit.elf import Binary
from apex_channel.channel.packages import spec_name
from apex_channel.plan.promises import Promises

ORIGIN = re.compile(r"\$ORIGIN\b|\$\{ORIGIN\}")
# Files that leave a package a metapackage.
PAPERWORK = ("etc/conda/", "share/doc/", "share/licenses/")


class Environment:
    """The records in conda-meta, each read when it is first asked for."""

    def __init__(self, prefix: Path) -> None:
        self.prefix = prefix.resolve()
        records = sorted(self.prefix.glob("conda-meta/*.json"))
        paths = {path.name.rsplit("-", 2)[0]: path for path in records}
        self.names = list(paths)
        self.record = cache(lambda name: rattler.PrefixRecord.from_path(paths[name]))

    def files(self, name: str) -> list[str]:
        """Empty for a library of an unpacked wheel, which has no record, and no links either."""
        return sorted(map(str, self.record(name).files)) if name in self.names else []

    def dependencies(self, name: str) -> list[str]:
        """The installed ones, which leaves out virtual packages."""
        names = (spec_name(spec) for spec in self.record(name).depends)
        return [name for name in names if name in self.names]

    def is_metapackage(self, name: str) -> bool:
        files = self.files(name)
        return all(f.startswith(PAPERWORK) or (self.prefix / f).is_symlink() for f in files)

    def holds(self, path: Path) -> bool:
        """Whether a path is still inside once its links are followed."""
        return Path(os.path.realpath(path)).is_relative_to(self.prefix)

    def locate(self, binary: Binary, entry: str) -> Path:
        """An entry of a binary's dynamic section, with $ORIGIN filled in."""
        origin = str((self.prefix / binary.path).parent)
        return Path(ORIGIN.sub(lambda _: origin, entry))


@dataclass(frozen=True)
class Package:
    environment: Environment
    name: str
    binaries: list[Binary]
    promises: Promises
    subdir: str

    @cached_property
    def declared(self) -> list[str]:
        """The package, its direct dependencies, and what the metapackages among them bring."""
        names = [self.name]
        for name in names:
            if name == self.name or self.environment.is_metapackage(name):
                names += [n for n in self.environment.dependencies(name) if n not in names]
        return names

    def providers(self, library: str, among: Iterable[str]) -> list[str]:
        """The packages that install a file of that name."""
        return [
            name
            for name in among
            if any(f.rpartition("/")[2] == library for f in self.environment.files(name))
        ]
