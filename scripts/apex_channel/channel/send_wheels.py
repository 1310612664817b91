"""Chooses and checks the wheels of an upload, before anything is written."""

import hashlib
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from apex_channel.channel import passed_wheels
from apex_channel.channel.channels import Channel, Note
from apex_channel.channel.packages import Package, overwrite_error, untested_error
from apex_channel.channel.wheels import REPLACED, Wheel, Wheels, toolkit_of
from apex_channel.util.errors import InputError, PublishError
from apex_channel.util.files import display, sha256


@dataclass(frozen=True)
class WheelOffer:
    file: str
    wheel: Wheel
    origin: str
    fetch: Callable[[str, Path], bool]


def offer_wheel(folder: Path, file: str, wheel: Wheel) -> WheelOffer:
    """From an output folder's wheels/. Raises unless it has the bytes that were tested."""
    return WheelOffer(
        file,
        passed_wheels.checked(file, wheel, folder),
        display(folder),
        lambda file, path: bool(shutil.copyfile(passed_wheels.path_of(file, folder), path)),
    )


def choose_wheels(
    offers: Sequence[WheelOffer], channel: Channel, note: Note, alone: bool
) -> Wheels:
    """Those that the channel can take. `alone` is whether nothing else is being published."""
    if not offers:
        return {}
    if not channel.holds_wheels:
        why = f"{channel.name} holds only conda packages. Publish wheels to a folder or to S3."
        if alone:
            raise InputError(why)
        note(f"leave out the wheels and the sdist: {why}")
        return {}
    first: dict[str, WheelOffer] = {}
    # Of rivals for the same names, the one that loses then does so at its first file.
    for one in sorted(offers, key=lambda one: (not toolkit_of(one.file), one.file)):
        if first.setdefault(one.file, one).wheel["sha256"] != one.wheel["sha256"]:
            raise PublishError(
                f"{first[one.file].origin} and {one.origin} hold different builds of {one.file}. "
                "Leave one out."
            )
    is_one = len(first) == 1
    for file, held in channel.catalog().wheels.items():
        if file in first and held["yanked"] not in (None, REPLACED):
            note(f"leave out {first.pop(file).file}: it is yanked")
        elif file in first and held["sha256"] != first[file].wheel["sha256"]:
            if toolkit_of(file) or is_one:
                raise overwrite_error(file, channel.name)  # Even if its file was deleted.
            # Packages and wheels of changed sources get new names, but an sdist's is its version.
            del first[file]
            note(f"leave out {file}: an sdist of other sources is published. Raise the version.")
    wheels = {file: one.wheel.copy() for file, one in first.items()}
    for one in offers:  # Each shard has tested the same wheel in its own way.
        if wheel := wheels.get(one.file):
            wheel["tests"] = wheel["tests"] + [
                t for t in one.wheel["tests"] if t not in wheel["tests"]
            ]
    return wheels


def stage_wheels(
    files: Sequence[str], offers: Sequence[WheelOffer], scratch: Path
) -> dict[str, Package]:
    """Private copies, which nothing can change between their check and their sending."""
    sources = {one.file: one for one in offers}
    staged = {}
    for file in files:
        source, path = sources[file], scratch / file
        path.parent.mkdir(parents=True, exist_ok=True)
        if not source.fetch(file, path) or sha256(path) != source.wheel["sha256"]:
            raise untested_error(file, source.origin)
        md5 = hashlib.md5(path.read_bytes(), usedforsecurity=False).hexdigest()
        record = {"sha256": source.wheel["sha256"], "md5": md5, "size": path.stat().st_size}
        staged[file] = Package(file, path, record)
    return staged
