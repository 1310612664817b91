"""A needed library comes from no declared dependency, or the loader would not find it there."""

import os
import re
from collections.abc import Iterator

from apex_channel.build.audit.elf import Binary
from apex_channel.build.audit.package import Package

# Without libcrypt and libnsl, which distributions no longer ship with glibc.
GLIBC = re.compile(
    r"(ld-linux[-\w]*|ld64|lib(c|m|mvec|dl|rt|pthread|util|resolv|anl|BrokenLocale))\.so\.\d"
)
HOST_REMEDY = "If the loading process brings it, list it in extra.audit.provided_by_host."


def check(package: Package) -> Iterator[str]:
    for binary in package.binaries:
        for needed in binary.needed:
            library = os.path.basename(needed)
            if GLIBC.fullmatch(library) or library in package.promises.provided_by_host:
                continue
            if not package.providers(library, package.declared):
                others = package.providers(library, package.environment.names)
                yield (
                    f"{binary.path} needs {library}, which no declared dependency provides. "
                    f"Add {' or '.join(others) or 'its package'} to requirements.run. {HOST_REMEDY}"
                )
            elif not _is_found(package, binary, needed):
                yield (
                    f"{binary.path} needs {library}, which is in the environment but not on its "
                    "search path, so the loader would look on the system. "
                    f"Add its folder to the RPATH, from $ORIGIN. {HOST_REMEDY}"
                )


def _is_found(package: Package, binary: Binary, needed: str) -> bool:
    if "/" in needed:
        return True  # The loader does not search, and outside_path judges the path.
    # The loader ignores RPATH where there is a RUNPATH.
    runpath = [folder for kind, folder in binary.search_paths if kind == "RUNPATH"]
    folders = runpath or [folder for _, folder in binary.search_paths]
    paths = (package.environment.locate(binary, folder) / needed for folder in folders)
    return any(os.path.isfile(path) and package.environment.holds(path) for path in paths)
