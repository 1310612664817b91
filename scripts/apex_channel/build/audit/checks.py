"""The checks, each named for the mistake that it finds. symbol_too_new has a module of its own."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from importlib.metadata import Distribution

from apex_channel.build.audit.elf import Binary
from apex_channel.build.audit.package import Environment, Package
from apex_channel.channel.packages import spec_name
from apex_channel.util.platforms import ARM, MACHINES

SHOWN = 5
ARM_PAGE = 65536  # NVIDIA recommends a kernel with these for Grace.
GPU_REMEDY = (
    "Pass exactly the promised architectures to the compiler for every source file, "
    "or correct extra.audit.gpu_code."
)
# Without libcrypt and libnsl, which distributions no longer ship with glibc.
GLIBC = re.compile(
    r"(ld-linux[-\w]*|ld64|lib(c|m|mvec|dl|rt|pthread|util|resolv|anl|BrokenLocale))\.so\.\d"
)
HOST_REMEDY = "If the loading process brings it, list it in extra.audit.provided_by_host."


def wrong_machine(package: Package) -> Iterator[str]:
    """A binary would not load on the platform's machines. qemu does not show their page size."""
    for binary in package.binaries:
        if binary.machine != (wanted := MACHINES.get(package.subdir, binary.machine)):
            yield f"{binary.path} is for {binary.machine}, not {wanted}. Use $CC and $CXX."
        elif package.subdir == ARM and binary.page_size < ARM_PAGE:
            yield (
                f"{binary.path} does not load on a kernel with pages of 64 KiB. Link it with "
                f"-Wl,-z,max-page-size={ARM_PAGE}."
            )


def wrong_gpu_code(package: Package) -> Iterator[str]:
    """A compilation unit holds other GPU code than the recipe promises."""
    promised = package.promises.gpu_code
    if promised is None:
        return
    if promised and not any(binary.gpu_units for binary in package.binaries):
        yield f"{package.name} holds no GPU code, but promises {_listed(promised)}. {GPU_REMEDY}"
    native = frozenset(code for code in promised if not code.startswith("compute_"))
    for binary in package.binaries:
        # A device link drops the PTX. That is no loss where other units carry it.
        has_others = not all(unit.device_linked for unit in binary.gpu_units)
        differences = Counter(
            (
                (native if unit.device_linked and has_others else promised) - unit.code,
                unit.code - promised,
            )
            for unit in binary.gpu_units
        )
        for (missing, extra), count in differences.items():
            causes = [f"lacks {_listed(missing)}"] if missing else []
            causes += [f"has the unpromised {_listed(extra)}"] if extra else []
            if causes:
                yield (
                    f"{binary.path} {' and '.join(causes)} in {count} of its "
                    f"{len(binary.gpu_units)} compilation units. {GPU_REMEDY}"
                )


def _listed(code: Iterable[str]) -> str:
    ordered = sorted(code, key=lambda name: (len(name), name))
    return ", ".join(f"{name} (PTX)" if name.startswith("compute_") else name for name in ordered)


def outside_path(package: Package) -> Iterator[str]:
    """A needed library, a search path or a symbolic link leads out of the environment."""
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


def undeclared_library(package: Package) -> Iterator[str]:
    """A needed library comes from no declared dependency, or the loader would not find it there."""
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


def leaked_symbol(package: Package) -> Iterator[str]:
    """A library exports a symbol that the recipe does not promise."""
    for binary in package.binaries:
        if leaked := _unpromised(binary.exports, package.promises.exports):
            yield (
                f"{binary.path} exports the unpromised {leaked}. "
                "Hide symbols with a linker version script, or add them to extra.audit.exports."
            )


def foreign_symbol(package: Package) -> Iterator[str]:
    """A binary leaves a symbol undefined that is neither glibc's nor promised."""
    for binary in package.binaries:
        if foreign := _unpromised(binary.imports, package.promises.imports):
            yield (
                f"{binary.path} imports the unpromised {foreign}. Link their library "
                "statically, or add them to extra.audit.imports."
            )


def unwanted_requirement(package: Package) -> Iterator[str]:
    """By conda's or pip's metadata, the package requires one that the recipe does not promise."""
    globs, environment = package.promises.requires, package.environment
    if globs is None:
        return
    if unwanted := _unpromised(map(spec_name, environment.record(package.name).depends), globs):
        yield (
            f"{package.name} requires the unpromised {unwanted}. Remove them from "
            "requirements.run, list them in ignore_run_exports, or add them to "
            "extra.audit.requires."
        )
    for file in environment.files(package.name):
        if file.endswith(".dist-info/METADATA"):
            specs = Distribution.at((environment.prefix / file).parent).requires or []
            names = (spec_name(spec) for spec in specs if "extra ==" not in spec)
            if unwanted := _unpromised(names, globs):
                yield (
                    f"{file} requires the unpromised {unwanted}. Remove them from the Python "
                    "project's dependencies, or add them to extra.audit.requires."
                )


def _unpromised(names: Iterable[str], globs: tuple[str, ...] | None) -> str:
    """The first few names that no glob matches, as a message lists them."""
    if globs is None:
        return ""
    found = sorted({name for name in names if not any(fnmatchcase(name, g) for g in globs)})
    more = f" and {len(found) - SHOWN} more" if len(found) > SHOWN else ""
    return ", ".join(found[:SHOWN]) + more
