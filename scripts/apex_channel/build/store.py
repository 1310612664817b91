"""Keeps each artifact under what it was made from, so that nothing is made twice."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from apex_channel import PACKAGE, __version__
from apex_channel.channel import passed_wheels
from apex_channel.channel.channels import Channel
from apex_channel.channel.packages import Hashes
from apex_channel.plan.recipes import Build
from apex_channel.plan.wheels import WheelPlan
from apex_channel.util.files import copy_atomically, locked, scratch_folder, sha256, write_json
from apex_channel.util.layout import Output
from apex_channel.util.memo import Memo, fingerprint
from apex_channel.util.platforms import platform_in

RECORD_FORMAT = 1
WHEEL_LAYOUT = 4  # Raised when the same packages would give another wheel.


@dataclass(frozen=True)
class Artifact:
    """A conda package or a wheel."""

    path: Path
    sha256: str
    packages: Hashes = field(default_factory=dict)  # Those that a wheel's files are from.


@dataclass(frozen=True)
class Store:
    """Conda packages, by their digests."""

    folder: Path
    _artifacts: Memo = field(default_factory=Memo)

    def path(self, build: Build) -> Path:
        return self.folder / build.digest / build.file

    def artifact(self, build: Build) -> Artifact:
        path = self.path(build)
        return self._artifacts.recall(build.id, lambda: Artifact(path, sha256(path)))

    def add(self, build: Build, package: Path) -> None:
        copy_atomically(package, self.path(build))

    def has(self, build: Build) -> bool:
        """A damaged package counts as never built. It is a zip archive, with a CRC per member."""
        try:
            with zipfile.ZipFile(self.path(build)) as archive:
                return archive.testzip() is None
        except (FileNotFoundError, zipfile.BadZipFile, EOFError):
            return False

    def find(self, build: Build, channel: Channel) -> bool:
        """Whether the package is built already. One that is published is taken from there.

        Building the same inputs twice gives other bytes, which the channel would refuse. Only
        a name that holds the digest proves that the inputs were the same.
        """
        if self.has(build):
            return True
        if build.digest in build.string:
            with scratch_folder() as scratch:
                if channel.fetch(build.file, scratch / "package"):
                    self.add(build, scratch / "package")
        return self.has(build)

    @contextmanager
    def sharing(self, build: Build, exchange: Path | None) -> Iterator[None]:
        """Takes the package from the shards' common folder, or hands it on after the block.

        Whoever needs it first builds it while the others wait, so shards may run in any order.
        """
        if exchange is None:
            yield
            return
        common = Store(exchange)
        with locked(exchange / build.digest):
            if not self.has(build) and common.has(build):
                self.add(build, common.path(build))
            yield
            if not common.has(build) and self.has(build):
                common.add(build, self.path(build))


class WheelStore:
    """output/wheels, which holds the latest wheel of each toolkit and platform that has passed."""

    def __init__(self, output: Output) -> None:
        self._folder, self._memo = output.wheels, Memo(output.passes)

    def find(self, plan: WheelPlan) -> Artifact | None:
        """The wheel of these builds, if it is there, unaltered, and of the tested bytes."""
        if known := self._memo.get(_key(plan)):
            path = self._folder / plan.variant.toolkit / known["file"]
            is_tested = plan.tested is None or known["packages"].items() <= plan.tested.items()
            if is_tested and path.is_file() and sha256(path) == known["sha256"]:
                return Artifact(path, known["sha256"], known["packages"])
        return None

    def add(self, plan: WheelPlan, wheel: Artifact, tests: list[Any]) -> Artifact:
        target = self._folder / plan.variant.toolkit / wheel.path.name
        if target != wheel.path:
            copy_atomically(wheel.path, target)
        origin = {"sha256": wheel.sha256, "packages": wheel.packages}
        record = {"format": RECORD_FORMAT, **origin, "toolkit": plan.variant.toolkit}
        write_json(passed_wheels.record_path(target), record | {"tests": tests})
        self._memo.put(_key(plan), {"file": target.name, **origin})
        for earlier in set(self._wheels(plan)) - {target}:
            passed_wheels.record_path(earlier).unlink(missing_ok=True)
            earlier.unlink()
        return replace(wheel, path=target)

    def withdraw(self, plan: WheelPlan) -> None:
        """Without its record, an earlier wheel is not uploaded in place of one that failed."""
        for wheel in self._wheels(plan):
            passed_wheels.record_path(wheel).unlink(missing_ok=True)

    def _wheels(self, plan: WheelPlan) -> list[Path]:
        found = self._folder.glob(f"{plan.variant.toolkit}/apex-*+{plan.variant.toolkit}-*.whl")
        return [one for one in found if platform_in(one.name) == plan.variant.platform]


def _key(plan: WheelPlan) -> object:
    parts = [[build.id, build.digest] for build in plan.parts]
    return ["wheel", __version__, WHEEL_LAYOUT, audit_digest(), plan.id, parts]


@cache
def audit_digest() -> str:
    """Changes with the audit's code, so that what an earlier audit passed is checked again."""
    files = [*PACKAGE.glob("build/audit/*.py"), PACKAGE / "plan/promises.py"]
    return fingerprint({str(file.relative_to(PACKAGE)): sha256(file) for file in files})
