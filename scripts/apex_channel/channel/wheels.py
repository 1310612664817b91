"""Wheels and the sdist as a channel holds them. Here "wheel" stands for both."""

import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any, TypedDict

from packaging.utils import parse_sdist_filename, parse_wheel_filename
from rattler import Version

from apex_channel.util.platforms import SUFFIXES, platform_in

WHEELS = "wheels"
SDIST = "sdist"  # Its id, for --only.
REPLACED = "an earlier build was published again"  # As the reason for a yank.
# A wheel needs a local version: no file on PyPI has one, so asking for it rules out their apex.
WHEEL_FILE = re.compile(
    rf"{WHEELS}/([a-z][a-z0-9]*)/apex-([\w.]+\+[\w.]+)(-\d[\w.]*)?(-[\w.]+){{3}}\.whl", re.A
)
SDIST_FILE = re.compile(rf"{WHEELS}/()apex-([\w.]+)\.tar\.gz", re.A)


class Wheel(TypedDict):
    sha256: str
    requires_python: str
    tests: list[dict[str, Any]]  # As its record in output/wheels has them. An sdist has none.
    yanked: str | None  # The reason.


Wheels = dict[str, Wheel]  # By the path within a channel.


def is_wheel_file(file: str) -> bool:
    """Whether it is safe to use as a path and in a URL."""
    return bool(WHEEL_FILE.fullmatch(file) or SDIST_FILE.fullmatch(file))


def is_wheel(file: str, value: object) -> bool:
    match value:
        case {"sha256": str(), "requires_python": str(), "yanked": str() | None, "tests": [*runs]}:
            return is_wheel_file(file) and all(isinstance(run, dict) for run in runs)
    return False


def toolkit_of(file: str) -> str:
    """Empty for an sdist."""
    return _parts(file)[1]


def version_of(file: str) -> str:
    return _parts(file)[2]


def release_of(file: str) -> str:
    """The version less its local part."""
    return version_of(file).partition("+")[0]


def id_of(file: str) -> str:
    return f"{toolkit_of(file)}-wheel{SUFFIXES[platform_in(file)]}" if toolkit_of(file) else SDIST


def folder_of(file: str) -> str:
    return str(PurePosixPath(file).parent)


def preferred(wheels: Mapping[str, Wheel]) -> Wheels:
    """Of each id, the file that is not yanked and that pip prefers."""
    live = sorted((file for file, one in wheels.items() if one["yanked"] is None), key=_order)
    return {file: wheels[file] for file in {id_of(file): file for file in live}.values()}


def later_builds(file: str, wheels: Mapping[str, Wheel]) -> set[str]:
    """Those of its id and version that pip prefers to it."""
    alike = (f for f in wheels if id_of(f) == id_of(file) and version_of(f) == version_of(file))
    return {one for one in alike if wheels[one]["yanked"] is None and _order(one) > _order(file)}


def _order(file: str) -> tuple[object, ...]:
    """By platform and toolkit, with the sdist last, then as pip does: by version and build tag."""
    name, toolkit = PurePosixPath(file).name, toolkit_of(file)
    if not toolkit:
        return True, parse_sdist_filename(name)[1]
    kind = platform_in(file), toolkit != "cpu", Version(toolkit)
    return False, kind, parse_wheel_filename(name)[1:3]


def _parts(file: str) -> re.Match[str]:
    found = WHEEL_FILE.fullmatch(file) or SDIST_FILE.fullmatch(file)
    assert found, file
    return found
