"""A binary leaves a symbol undefined that is neither glibc's nor promised."""

from collections.abc import Iterator

from apex_channel.build.audit.package import Package
from apex_channel.plan.promises import unpromised


def check(package: Package) -> Iterator[str]:
    globs = package.promises.imports
    if globs is None:
        return
    for binary in package.binaries:
        if foreign := unpromised(binary.imports, globs):
            yield (
                f"{binary.path} imports the unpromised {foreign}. Link their library "
                "statically, or add them to extra.audit.imports."
            )
