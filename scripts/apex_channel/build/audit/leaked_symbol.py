"""A library exports a symbol that the recipe does not promise."""

from collections.abc import Iterator

from apex_channel.build.audit.package import Package
from apex_channel.plan.promises import unpromised


def check(package: Package) -> Iterator[str]:
    globs = package.promises.exports
    if globs is None:
        return
    for binary in package.binaries:
        if leaked := unpromised(binary.exports, globs):
            yield (
                f"{binary.path} exports the unpromised {leaked}. "
                "Hide symbols with a linker version script, or add them to extra.audit.exports."
            )
