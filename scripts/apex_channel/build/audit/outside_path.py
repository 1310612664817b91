"""A needed library, a search path or a symbolic link leads out of the environment."""

import os
from collections.abc import Iterator

from apex_channel.build.audit.elf import Binary
from apex_channel.build.audit.package import Environment, Package


def check(package: Package) -> Iterator[str]:
    environment = package.environment
    for binary in package.binaries:
        for library in binary.needed:
            if "/" in library and (where := _escape(environment, binary, library)):
                yield (
                    f'{binary.path} needs "{library}", which is {where}. '
                    "Link with -l against a library that has a SONAME."
                )
        for kind, folder in binary.search_paths:
            if where := _escape(environment, binary, folder):
                yield (
                    f'{binary.path} has "{folder}" in its {kind}, which is {where}. '
                    "Remove the entry, or name a folder of the environment from $ORIGIN."
                )
    for file in environment.files(package.name):
        link = environment.prefix / file
        if link.is_symlink() and not environment.holds(link):
            yield (
                f'{file} is a link to "{os.readlink(link)}", which leads outside the environment. '
                "Ship the file itself, or make a relative link to a file of a dependency."
            )


def _escape(environment: Environment, binary: Binary, entry: str) -> str | None:
    path = environment.locate(binary, entry)
    if not path.is_absolute():
        return "relative to the working directory"
    return None if environment.holds(path) else "outside the environment"
