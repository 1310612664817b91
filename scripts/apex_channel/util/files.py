"""File operations that stay correct when a run is killed or meets another run."""

import fcntl
import hashlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

WORLD_READABLE, OWNER_ONLY = 0o644, 0o600
STAMP = "complete"


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def disk_usage(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.lstat(os.path.join(parent, name)).st_blocks * 512
    return total


def display(path: Path) -> str:
    """The path as a message shows it: relative, if it lies below the current folder."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


@contextmanager
def replacing(path: Path, mode: int = WORLD_READABLE) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(dir=path.parent, prefix=".", suffix=".partial")
    try:
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fchmod(descriptor, mode)
            os.fsync(descriptor)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)


def copy_atomically(source: Path, target: Path) -> None:
    with source.open("rb") as reader, replacing(target) as writer:
        shutil.copyfileobj(reader, writer)


@contextmanager
def locked(folder: Path, is_quiet: bool = False) -> Iterator[None]:
    """Keeps other runs out of a folder. The kernel frees the lock however its holder ends."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = folder / ".lock"
    # In a shared folder it may be another user's, and a local disk locks it for a reader too.
    is_foreign = lock.exists() and not os.access(lock, os.W_OK)
    with lock.open("r" if is_foreign else "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if not is_quiet:
                print(f"Waiting for another run that is using {display(folder)}", file=sys.stderr)
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True) as folder:
        yield Path(folder)


@contextmanager
def emptied(folder: Path) -> Iterator[Path]:
    """A scratch folder with a fixed name, so that what a killed run left is removed too."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(exist_ok=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def write_json(path: Path, content: object) -> None:
    """Leaves a file alone that holds this already."""
    data = json.dumps(content, indent=2).encode() + b"\n"
    if not path.is_file() or path.read_bytes() != data:
        with replacing(path) as file:
            file.write(data)


def is_made(folder: Path, key: str = "") -> bool:
    return (folder / STAMP).is_file() and (folder / STAMP).read_text() == key


@contextmanager
def remade(folder: Path, key: str = "") -> Iterator[None]:
    """Empties a folder for the block to fill. One that is left half made is not `is_made`."""
    (folder / STAMP).unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
    try:
        yield
        (folder / STAMP).write_text(key)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
