"""What the commands ask of a channel, whatever its kind."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from apex_channel.channel.backends.storage import Storage
from apex_channel.channel.catalog import Catalog, Entry
from apex_channel.channel.gpu_users import sending_order
from apex_channel.channel.packages import Hashes, Package, Records, overwrite_error
from apex_channel.channel.reverts import Timestamps
from apex_channel.channel.wheels import Wheels
from apex_channel.util.errors import InputError, PublishError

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

    def records(self) -> Records:
        """Of all the packages that it could offer without their being sent."""
        return self.index()

    def check_revert(self, rivals: Mapping[str, list[str]]) -> None:
        """Raises unless `set_timestamps` can put each of these files before its rivals."""
        if rivals:
            later = sorted({file for some in rivals.values() for file in some})
            raise PublishError(
                f"{self.name} has later builds of the same version, which solvers would go on "
                f"taking, so nothing was published. Yank or delete {', '.join(later)}, or raise "
                "the version, then run again."
            )

    def set_timestamps(self, timestamps: Timestamps) -> None:
        raise NotImplementedError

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
    """Dependencies first, and the GPU variants before the CPU ones.

    A server offers each file as it arrives, and an upload may break off at any of them.
    """
    depths: dict[str, int] = {}
    turns: dict[str, tuple[bool, int]] = {}
    for entry in sorted(entries, key=lambda entry: sending_order(entry["id"])):
        for depth, file in enumerate(reversed(entry["packages"])):
            depths[file] = max(depth, depths.get(file, 0))
            turns.setdefault(file, sending_order(entry["id"]))
    hashes = {file: sha for one in entries for file, sha in one["packages"].items()}
    return dict(sorted(hashes.items(), key=lambda pair: (turns[pair[0]], -depths[pair[0]])))
