"""Writes packages into a channel folder, which readers may be using at that moment."""

import asyncio
import filecmp
import os
import threading
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from rattler import Platform
from rattler.index import index_fs

from apex_channel.errors import PublishError
from apex_channel.files import copy_atomically, display, locked

# Each package's path within the channel, and the file that holds it. Dependencies come first.
Packages = Mapping[str, Path]

_UMASK_LOCK = threading.Lock()  # All threads share one umask.


def publish(packages: Packages, channel: Path) -> None:
    """Adds the packages and then indexes them. Running it again completes an interrupted call."""
    try:
        with _UMASK_LOCK, _readable_by_all(), locked(channel):
            for name in _missing(packages, channel):
                copy_atomically(packages[name], channel / name)
            # noarch packages depend on compiled ones, so their index must not run ahead.
            for subdir in (Platform.current(), Platform("noarch")):
                _index(channel, subdir)
    except OSError as error:
        raise PublishError(
            f"cannot write to {display(channel)}: {error}. Check the folder's permissions and "
            "free space, then run again."
        ) from error


def _missing(packages: Packages, channel: Path) -> list[str]:
    missing = []
    for name, file in packages.items():
        if not (channel / name).exists():
            missing.append(name)
        elif not filecmp.cmp(file, channel / name, shallow=False):
            raise PublishError(
                f"{display(channel / name)} is already published with other contents, and is "
                "never overwritten. Raise the recipe's build number, or choose another --to."
            )
    return missing


def _index(channel: Path, subdir: Platform) -> None:
    folder = channel / str(subdir)
    folder.mkdir(exist_ok=True)
    try:
        asyncio.run(index_fs(channel, subdir, write_zst=True, write_shards=False))
    except Exception as error:  # py-rattler exports no type for the indexer's errors.
        torn = [file.name for file in folder.glob("*.conda") if not zipfile.is_zipfile(file)]
        raise PublishError(
            f"cannot index {display(folder)}: {error}\n"
            f"Move {', '.join(torn) or 'any damaged package'} out of that folder, then run again."
        ) from error


@contextmanager
def _readable_by_all() -> Iterator[None]:
    previous = os.umask(0o022)
    os.umask(previous & 0o022)
    try:
        yield
    finally:
        os.umask(previous)
