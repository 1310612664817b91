"""Keeps each built package under its digest, so that nothing is built twice."""

import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from apex_channel.channel.backends.folder import Packages
from apex_channel.channel.channels import Channel
from apex_channel.plan.recipes import Build
from apex_channel.util.files import copy_atomically, scratch_folder


@dataclass(frozen=True)
class Store:
    folder: Path

    def path(self, build: Build) -> Path:
        return self.folder / build.digest / build.file

    def packages(self, builds: Iterable[Build]) -> Packages:
        return {build.file: self.path(build) for build in builds}

    def add(self, build: Build, package: Path) -> None:
        copy_atomically(package, self.path(build))

    def has(self, build: Build) -> bool:
        """Whether the package is here and whole. A damaged one counts as never built."""
        return _is_whole(self.path(build))

    def find(self, build: Build, channel: Channel) -> bool:
        """Whether the package is built already. One that is published is taken from there.

        Building the same inputs twice gives other bytes, which the channel would refuse. Only
        a name that holds the digest proves that the inputs were the same.
        """
        if self.has(build):
            return True
        if build.digest in build.string:
            with scratch_folder() as scratch:
                if channel.fetch(build.file, scratch / "package"):
                    self.add(build, scratch / "package")
        return self.has(build)


def _is_whole(package: Path) -> bool:
    """A .conda file is a zip archive, which ends with its directory and has a CRC per member."""
    try:
        with zipfile.ZipFile(package) as archive:
            return archive.testzip() is None
    except (FileNotFoundError, zipfile.BadZipFile, EOFError):
        return False
