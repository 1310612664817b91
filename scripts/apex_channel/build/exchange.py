"""The folder through which shards hand each other the packages that they build."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from apex_channel.build.store import Store
from apex_channel.plan.recipes import Build
from apex_channel.util.files import locked


@dataclass(frozen=True)
class Exchange:
    """Whoever needs a package first builds it, so shards may run in any order, or all at once."""

    folder: Path | None  # None for a run that shares nothing.

    @contextmanager
    def turn(self, build: Build, own: Store) -> Iterator[bool]:
        """Yields whether `own` has the package. Until the caller has built it, the others wait."""
        if self.folder is None:
            yield False
            return
        common = Store(self.folder)
        with locked(self.folder / build.digest):
            if not own.has(build) and common.has(build):
                own.add(build, common.path(build))
            yield own.has(build)
            if not common.has(build) and own.has(build):
                common.add(build, own.path(build))

    def offer(self, build: Build, own: Store) -> None:
        """Hands on a package from an earlier run."""
        with self.turn(build, own):
            pass
