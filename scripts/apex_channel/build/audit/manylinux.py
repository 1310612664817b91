"""A wheel's platform tag: the oldest glibc that its libraries load on (PEP 600)."""

import platform
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from rattler import Version

from apex_channel.build.audit.elf import Binary, Damaged, is_elf, read_binary
from apex_channel.build.audit.symbol_too_new import first_release

# What the wheels of PyTorch 2.1 need, and what those of current releases do.
OLDEST, NEWEST = Version("2.17"), Version("2.28")


def glibc_needs(binary: Binary) -> Iterator[tuple[Version, str]]:
    """Each symbol version that it asks of glibc, after the release that brought it."""
    for versions in binary.versions.values():
        for version in versions:
            if version.startswith("GLIBC_") and (release := first_release(version)):
                yield release, version


def least_glibc(folder: Path) -> str:
    releases = [OLDEST]
    for path in filter(is_elf, folder.iterdir()):
        with suppress(Damaged):  # The audit reports it.
            if binary := read_binary(folder, path.name, exports=False, gpu_code=False):
                releases += [release for release, _ in glibc_needs(binary)]
    return str(max(releases))


def platforms(glibc: str) -> list[str]:
    """The pip that came with Python 3.9.0 knows only the earlier name of 2.17."""
    names = [f"manylinux_{glibc.replace('.', '_')}"]
    if Version(glibc) == OLDEST:
        names.insert(0, "manylinux2014")
    return [f"{name}_{platform.machine()}" for name in names]
