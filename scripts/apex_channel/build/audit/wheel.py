"""Holds a wheel to the files of its conda packages, to manylinux, and to its recipes' promises."""

import json
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from email import message_from_bytes
from pathlib import Path

from rattler import Version

from apex_channel.build.audit import checks
from apex_channel.build.audit.elf import Binary, Damaged, is_elf, read_binary
from apex_channel.build.audit.package import Environment, Package
from apex_channel.build.audit.symbol_too_new import first_release
from apex_channel.plan.promises import read_promises
from apex_channel.plan.wheels import HOST, KERNELS, WheelPlan
from apex_channel.util.files import sha256
from apex_channel.util.platforms import MACHINES

LIBRARIES = "apex/lib"
GPU_LIBRARY = f"{LIBRARIES}/libapex.so.1"
HOST_LIBRARIES = (f"{LIBRARIES}/libapex-cpu.so.1", f"{LIBRARIES}/libapex-binding.so")
# The glibc that the wheels of PyTorch 2.1 need, and that of current releases.
OLDEST, NEWEST = Version("2.17"), Version("2.28")
CHECKS = (checks.wrong_gpu_code, checks.outside_path, checks.leaked_symbol, checks.foreign_symbol)
# Where the folders of a conda package go.
PLACES = {"site-packages/": "", "lib/": f"{LIBRARIES}/"}


def audit_wheel(wheel: Path, plan: WheelPlan, packages: Sequence[Path], scratch: Path) -> list[str]:
    """The faults, each with its cause and remedy. `packages` are the plan's, unpacked."""
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(scratch)
        names = archive.namelist()
    found = [name for name in names if is_elf(scratch / name)]
    parts = {GPU_LIBRARY: KERNELS} | dict.fromkeys(HOST_LIBRARIES, HOST)
    expected = {name: part.promises for name, one in parts.items() if (part := plan.part(one))}
    faults = [
        f"{name} is missing, so the loader would not find it. Check what its recipe installs."
        for name in expected
        if name not in found
    ]
    faults += differences(scratch, names, packages)
    for metadata in scratch.glob("*.dist-info/METADATA"):
        faults += [
            f"the wheel requires {one}, so pip could change an environment to meet it. Remove "
            "it from python/pyproject.toml."
            for one in message_from_bytes(metadata.read_bytes()).get_all("Requires-Dist", [])
            if "extra ==" not in one
        ]
    for name in found:
        faults += check_library(scratch, name, expected.get(name, {}), plan.variant.platform)
    return faults


def differences(root: Path, names: Sequence[str], packages: Sequence[Path]) -> Iterator[str]:
    """Between a wheel and what conda installs, going by the packages' own lists of files.

    With none, the suite's pass in a variant is a pass of the wheel's code.
    """
    listed = {}
    for package in packages:
        for entry in json.loads((package / "info" / "paths.json").read_bytes())["paths"]:
            for folder, place in PLACES.items():
                if entry["_path"].startswith(folder):
                    listed[place + entry["_path"].removeprefix(folder)] = entry
    for name in sorted(filter(_is_code, {*names, *listed})):
        if name not in names:
            yield f"{name} is in a conda package only. Remove it in that package's recipe."
        elif name not in listed or listed[name].get("sha256") != sha256(root / name):
            yield f"{name} is not a file that its conda packages list. Run `clean`, and run again."
        elif listed[name].get("prefix_placeholder"):
            yield (
                f"{name} holds the path of the build, which conda replaces and pip does not. "
                "Keep $PREFIX out of it."
            )


def _is_code(name: str) -> bool:
    """The rest says how apex was packaged, or is made by the installer."""
    return not (".dist-info/" in name or name == "apex/build.json" or name.endswith(".pyc"))


def check_library(
    root: Path, name: str, stated: Mapping[str, object], platform: str
) -> Iterator[str]:
    promises = read_promises(stated)
    try:
        binary = read_binary(root, name, promises)
    except Damaged as error:
        yield f"{error} Run `clean`, then build again."
        return
    if binary:
        package = Package(Environment(root), name, [binary], promises, platform)
        for check in (checks.wrong_machine, *CHECKS):
            yield from check(package)
        yield from _beyond_manylinux(binary)


def _beyond_manylinux(binary: Binary) -> Iterator[str]:
    for library in binary.needed:
        if not checks.GLIBC.fullmatch(library):
            yield (
                f"{binary.path} needs {library}, but a wheel may count only on glibc. "
                "Link it statically, or not at all."
            )
    for release, version in glibc_needs(binary):
        if release > NEWEST:
            yield (
                f"{binary.path} needs {version}, which is more than PyTorch's wheels do. Build "
                f"with a sysroot (c_stdlib_version) of {NEWEST} or older."
            )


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
            if binary := read_binary(folder, path.name, read_promises({})):
                releases += [release for release, _ in glibc_needs(binary)]
    return str(max(releases))


def platforms(glibc: str, platform: str) -> list[str]:
    """By PEP 600. The pip that came with Python 3.9.0 knows only the earlier name of 2.17."""
    names = [f"manylinux_{glibc.replace('.', '_')}"]
    if Version(glibc) == OLDEST:
        names.insert(0, "manylinux2014")
    return [f"{name}_{MACHINES[platform]}" for name in names]
