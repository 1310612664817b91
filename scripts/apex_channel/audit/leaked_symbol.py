"""A library exports a symbol that the recipe does not promise."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from apex_channel.audit.package import Package

SHOWN = 5


def check(package: Package) -> Iterator[str]:
    globs = package.promises.exports
    if globs is None:
        return
    for binary in package.binaries:
        leaked = sorted({s for s in binary.exports if not any(fnmatchcase(s, g) for g in globs)})
        if leaked:
            more = f" and {len(leaked) - SHOWN} more" if len(leaked) > SHOWN else ""
            yield (
                f"{binary.path} exports the unpromised {', '.join(leaked[:SHOWN])}{more}. "
                "Hide symbols with a linker version script, or add them to extra.audit.exports."
            )
