"""Finds the wheels that have passed in output/wheels, and holds them to their records."""

import shutil
import tarfile
import zipfile
import zlib
from email import message_from_bytes
from pathlib import Path

from apex_channel.channel import simple
from apex_channel.channel.catalog import load_document
from apex_channel.channel.upload import WheelOffer
from apex_channel.channel.wheels import (
    WHEELS,
    Wheel,
    Wheels,
    is_wheel,
    is_wheel_file,
    release_of,
    toolkit_of,
    version_of,
)
from apex_channel.util.errors import InputError, PublishError
from apex_channel.util.files import display, replacing, sha256


def record_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.json")


def path_of(file: str, folder: Path) -> Path:
    return folder / file.removeprefix(f"{WHEELS}/")


def recorded(folder: Path) -> Wheels:
    """What the records say, with no look at the files. An sdist needs a wheel of its version."""
    wheels: Wheels = {}
    for record in sorted([*folder.glob("*/[!.]*.whl.json"), *folder.glob("[!.]*.tar.gz.json")]):
        file = f"{WHEELS}/{record.relative_to(folder)}".removesuffix(".json")
        if not is_wheel_file(file):
            raise InputError(
                f"{display(path_of(file, folder))} is not named apex-VERSION+TOOLKIT-TAGS.whl. "
                "Remove it with its record, and run wheels again."
            )
        content = load_document(record.read_bytes(), display(record))
        sha, tests = content.get("sha256", 0), content.get("tests", [])
        wheel = Wheel(sha256=sha, requires_python="", tests=tests, yanked=None)
        toolkit = toolkit_of(file)
        is_wheels_own = not toolkit or (tests and content.get("toolkit") == toolkit)
        if not is_wheel(file, wheel) or not is_wheels_own:
            raise InputError(f"{display(record)} is damaged. Remove it, and run wheels again.")
        wheels[file] = wheel
    releases = {release_of(file) for file in wheels if toolkit_of(file)}
    return {file: wheel for file, wheel in wheels.items() if release_of(file) in releases}


def offer_wheel(folder: Path, file: str, wheel: Wheel) -> WheelOffer:
    """Completes a record from its file, which must have the bytes that were tested."""
    path = path_of(file, folder)
    if not _is_intact(path, wheel):
        raise PublishError(
            f"{display(path)} is not the file that was tested: it is missing, truncated or "
            f"altered. Copy it again, or remove {record_path(path).name} and run wheels."
        )
    metadata = message_from_bytes(_metadata(path, version_of(file)))
    if (metadata["Name"], metadata["Version"]) != ("apex", version_of(file)):
        raise PublishError(f"{display(path)} is not the package that its name says. Run wheels.")
    complete: Wheel = {**wheel, "requires_python": metadata["Requires-Python"] or ""}
    return WheelOffer(file, complete, display(folder), lambda _, to: shutil.copyfile(path, to))


def _is_intact(path: Path, wheel: Wheel) -> bool:
    return path.is_file() and sha256(path) == wheel["sha256"]


def _metadata(path: Path, version: str) -> bytes:
    try:
        if path.suffix == ".whl":
            with zipfile.ZipFile(path) as wheel:
                return wheel.read(f"apex-{version}.dist-info/METADATA")
        with tarfile.open(path) as sdist:
            member = sdist.extractfile(f"apex-{version}/PKG-INFO")
            return member.read() if member else b""
    except (KeyError, EOFError, zipfile.BadZipFile, tarfile.TarError, zlib.error):
        return b""


def write_index(folder: Path) -> None:
    """Lets pip install from the folder. It lists the wheels that have passed, and are unaltered."""
    known = recorded(folder)
    intact = (file for file in known if _is_intact(path_of(file, folder), known[file]))
    wheels = {file: offer_wheel(folder, file, known[file]).wheel for file in intact}
    pages = {path_of(name, folder) / "index.html": name for name in simple.page_folders(wheels)}
    for path, name in pages.items():
        with replacing(path) as file:
            file.write(simple.render(name, wheels))
    for path in {*folder.glob("*/index.html"), *folder.glob("*/apex/index.html")} - pages.keys():
        path.unlink()
