"""What the commands ask of a channel, whatever its kind."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from apex_channel.channel.catalog import Catalog, Entry, Hidden, Timestamps
from apex_channel.channel.packages import Hashes, Record, Records
from apex_channel.channel.wheels import Wheel, is_wheel_file
from apex_channel.util.errors import InputError, PublishError
from apex_channel.util.files import scratch_folder, sha256

Note = Callable[[str], None]
# From all packages and what is hidden, what is to be hidden.
Decision = Callable[[Records, Hidden], Hidden]


@dataclass(frozen=True)
class Staged:
    """A private copy of a file, which nothing can change between its check and its sending."""

    file: str
    path: Path
    sha256: str
    record: Record  # For the index. A wheel's is empty.


@dataclass(frozen=True)
class Publication:
    entries: Sequence[Entry]
    wheels: Sequence[tuple[str, Wheel]]
    hashes: Hashes  # Of all their files, in the order of sending.
    new: Mapping[str, Staged]  # Those that the channel lacked.
    timestamps: Timestamps  # What the index must say, so that solvers take these builds.


class Channel(ABC):
    name: str
    holds_wheels = False

    @abstractmethod
    def index(self) -> Records: ...

    @abstractmethod
    def fetch(self, file: str, path: Path) -> bool:
        """Returns whether there is such a file."""

    @abstractmethod
    def check(self) -> None:
        """Raises if it is plain already that publishing would fail. Writes nothing."""

    @abstractmethod
    def publish(self, publication: Publication, note: Note) -> None: ...

    def digest(self, file: str) -> str | None:
        """The SHA-256 of a file that the channel holds, in its index or not."""
        with scratch_folder() as scratch:
            return sha256(scratch / "file") if self.fetch(file, scratch / "file") else None

    def absent(self, hashes: Hashes) -> list[str]:
        """The files that are yet to be sent. Raises if a name is taken by other bytes."""
        held = {file: self.digest(file) for file in hashes}
        for file, sha in held.items():
            if sha not in (None, hashes[file]):
                raise self.overwrite_error(file)
        return [file for file, sha in held.items() if sha is None]

    def overwrite_error(self, file: str) -> PublishError:
        remedy = (
            "Raise the recipe's build number, or choose another --to. If its sources are "
            "unchanged, run build-all with this --to in an empty output folder: that reuses what "
            "is published."
        )
        if is_wheel_file(file):
            remedy = "Raise apex's version, or leave it out: --only '*-pytorch*' takes no wheel."
        cause = "is already published with other contents, and is never overwritten"
        return PublishError(f"{self.name}/{file} {cause}. {remedy}")

    def records(self) -> Records:
        """Of all the packages that it could offer without their being sent."""
        return self.index()

    def catalog(self) -> Catalog:
        return Catalog.infer(self.index())

    def hidden(self) -> Hidden:
        return {}

    def hide(self, decide: Decision, reason: str, dry_run: bool) -> None:
        raise InputError(
            f"{self.name} has no way to yank that this program can use. Yank or delete the "
            "package in the server's own interface."
        )
