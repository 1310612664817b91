"""What the commands ask of a channel, whatever its kind."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from apex_channel.errors import InputError
from apex_channel.publish.catalog import Catalog, Entry
from apex_channel.publish.packages import Hashes, Package, Records, overwrite_error
from apex_channel.publish.storage import Storage
from apex_channel.publish.wheels import Wheels

Note = Callable[[str], None]
# The state of each package that is out of the index: YANKED or STRANDED.
Hidden = dict[str, str]
# From all packages and the hidden ones, those that are to be hidden.
Decision = Callable[[Records, Hidden], Hidden]


class Channel(ABC):
    name: str
    holds_wheels = False

    @abstractmethod
    def index(self) -> Records: ...

    @abstractmethod
    def digest(self, file: str) -> str | None:
        """The SHA-256 of a package that the channel holds, in its index or not."""

    @abstractmethod
    def fetch(self, file: str, path: Path) -> bool:
        """Returns whether there is such a package."""

    @abstractmethod
    def check(self) -> None:
        """Raises if it is plain already that publishing would fail. Writes nothing."""

    @abstractmethod
    def publish(self, entries: Sequence[Entry], new: Mapping[str, Package], note: Note) -> None:
        """Offers the entries' packages to clients. `new` has those that the channel lacked."""

    def publish_wheels(self, wheels: Wheels, new: Mapping[str, Package], note: Note) -> None:
        """Likewise, if it `holds_wheels`."""
        raise NotImplementedError

    def catalog(self) -> Catalog:
        return Catalog.infer(self.index())

    def hidden(self) -> Hidden:
        return {}

    def hide(self, decide: Decision, reason: str, dry_run: bool) -> None:
        raise InputError(
            f"{self.name} has no way to yank that this program can use. Yank or delete the "
            "package in the server's own interface."
        )


def absent(hashes: Hashes, channel: Channel | Storage) -> list[str]:
    """The packages that are yet to be sent. Raises if a name is taken by other bytes."""
    held = {file: channel.digest(file) for file in hashes}
    for file, sha in held.items():
        if sha not in (None, hashes[file]):
            raise overwrite_error(file, channel.name)
    return [file for file, sha in held.items() if sha is None]


def in_order(entries: Sequence[Entry]) -> Hashes:
    """Dependencies first, and like packages of all the variants close together.

    A server offers each file as it arrives, and nobody should get a CPU build whose CUDA twin is
    far behind.
    """
    depths: dict[str, int] = {}
    for entry in entries:
        for depth, file in enumerate(reversed(entry["packages"])):
            depths[file] = max(depth, depths.get(file, 0))
    hashes = {file: sha for one in entries for file, sha in one["packages"].items()}
    return dict(sorted(hashes.items(), key=lambda pair: -depths[pair[0]]))
