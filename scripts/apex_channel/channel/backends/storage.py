"""What a folder and a bucket both provide: files that appear whole, or not at all."""

import random
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

from apex_channel.channel.packages import Package
from apex_channel.util.errors import PublishError

MAX_RACES = 200
BINARY = "application/octet-stream"
TYPES = {".json": "application/json", ".html": "text/html; charset=utf-8"}
T = TypeVar("T")


class Stale(Exception):
    """Another publisher has changed the file since it was read."""


@dataclass(frozen=True)
class Document:
    """A file that is rewritten, as it was when it was read."""

    name: str
    data: bytes | None  # None if there was none.
    version: str = ""


class Storage(Protocol):
    name: str
    # Whether a package that nothing lists was put there by hand, and is not on its way up.
    adopts_strays: bool
    # The names, after a folder's and a slash, that a page needs in order to be found at that URL.
    page_names: tuple[str, ...]

    def urls(self) -> list[str]:
        """Where clients read the channel, the most widely understood first."""

    def check(self) -> None:
        """Raises if it is plain already that writing would fail."""

    def writing(self) -> AbstractContextManager[None]:
        """Encloses every change."""

    def read(self, name: str) -> Document: ...

    def replace(self, old: Document, data: bytes) -> Document:
        """Raises Stale."""

    def remove(self, name: str) -> None: ...

    def files(self, subdir: str) -> set[str]:
        """Their paths within the channel."""

    def digest(self, file: str) -> str | None:
        """The SHA-256 of a package, if there is one."""

    def fetch(self, file: str, path: Path) -> bool:
        """Returns whether there is such a package."""

    def add(self, package: Package) -> None:
        """Never overwrites."""


def content_type(name: str) -> str:
    return TYPES.get(".html" if name.endswith("/") else Path(name).suffix, BINARY)


def until_current(attempt: Callable[[], T], storage: Storage) -> T:
    """Repeats a change, from its reading on, for as long as other publishers get in first."""
    for races in range(MAX_RACES):
        try:
            return attempt()
        except Stale:
            time.sleep(random.uniform(0, min(2, 0.05 * 2**races)))
    raise PublishError(f"other publishers keep changing {storage.name}. Run again later.")
