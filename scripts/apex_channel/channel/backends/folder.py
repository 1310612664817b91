"""A channel in a folder, which several users may write to while others read it."""

import os
import shutil
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from apex_channel.channel.backends.static import Document, StaticChannel
from apex_channel.channel.channels import Staged
from apex_channel.channel.packages import SUBDIRS
from apex_channel.channel.wheels import WHEELS
from apex_channel.util.errors import PublishError
from apex_channel.util.files import copy_atomically, display, locked, replacing, sha256

_UMASK_LOCK = threading.Lock()  # All threads share one umask.


class Folder(StaticChannel):
    adopts_strays = True
    page_names = ("index.html",)

    def __init__(self, root: Path) -> None:
        self.root = root
        self.name = display(root)
        self.urls = [root.absolute().as_uri()]

    def check(self) -> None:
        for folder in filter(os.path.exists, [self._nearest(), *self._folders()]):
            if not folder.is_dir():
                raise PublishError(
                    f"{display(folder)} is a file, where the channel needs a folder. Move it "
                    "away, or choose another channel."
                )
            if not os.access(folder, os.W_OK | os.X_OK):
                raise PublishError(
                    f"cannot write to {display(folder)}: permission denied. Have its owner run "
                    "chmod g+ws on it, or choose another channel."
                )
        super().check()

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            with _UMASK_LOCK, _readable_by_all(self._is_shared()), locked(self.root):
                for folder in (self.root, *self._folders()):
                    self._prepare(folder)
                yield
        except OSError as error:
            raise PublishError(
                f"cannot write to {self.name}: {error}. Check the folder's permissions and "
                "free space, then run again."
            ) from error

    def read(self, name: str) -> Document:
        try:
            return Document(name, (self.root / name).read_bytes())
        except FileNotFoundError:
            return Document(name, None)

    def replace(self, old: Document, data: bytes) -> Document:
        self._make_way(old.name)
        with replacing(self.root / old.name) as file:
            file.write(data)
        self._flush(old.name)
        return Document(old.name, data)

    def remove(self, name: str) -> None:
        (self.root / name).unlink(missing_ok=True)

    def files(self, subdir: str) -> set[str]:
        names = os.listdir(self.root / subdir) if (self.root / subdir).is_dir() else []
        return {f"{subdir}/{name}" for name in names}

    def digest(self, file: str) -> str | None:
        return sha256(self.root / file) if (self.root / file).exists() else None

    def fetch(self, file: str, path: Path) -> bool:
        if not (self.root / file).is_file():
            return False
        shutil.copyfile(self.root / file, path)
        return True

    def add(self, staged: Staged) -> None:
        """The caller holds the lock, and has seen that the name is free."""
        self._make_way(staged.file)
        copy_atomically(staged.path, self.root / staged.file)
        self._flush(staged.file)

    def _folders(self) -> list[Path]:
        wheels = (Path(folder) for folder, _, _ in os.walk(self.root / WHEELS))
        return [*(self.root / subdir for subdir in SUBDIRS), *wheels]

    def _make_way(self, name: str) -> None:
        for folder in reversed(Path(name).parents):
            if not (self.root / folder).is_dir():
                self._prepare(self.root / folder)

    def _nearest(self) -> Path:
        return next(one for one in (self.root, *self.root.parents) if os.path.exists(one))

    def _is_shared(self) -> bool:
        """Above the channel only a group's own folder counts, which rules out /tmp."""
        nearest = self._nearest()
        wanted = stat.S_IWGRP if nearest == self.root else stat.S_IWGRP | stat.S_ISGID
        return nearest.stat().st_mode & wanted == wanted

    def _prepare(self, folder: Path) -> None:
        if not folder.is_dir():
            folder.mkdir()
            if self._is_shared():
                with suppress(PermissionError):
                    os.chown(folder, -1, self.root.stat().st_gid)
        for name in os.listdir(folder):
            if name.startswith(".") and name.endswith(".partial"):  # Of a killed run.
                with suppress(PermissionError):
                    (folder / name).unlink()

    def _flush(self, name: str) -> None:
        """After a power cut, no later rename may be on the disk without this one."""
        descriptor = os.open((self.root / name).parent, os.O_RDONLY)
        with suppress(OSError):  # Some network file systems cannot, and need not.
            os.fsync(descriptor)
        os.close(descriptor)


@contextmanager
def _readable_by_all(is_shared: bool) -> Iterator[None]:
    previous = os.umask(0o022)
    os.umask(previous & (0o002 if is_shared else 0o022))
    try:
        yield
    finally:
        os.umask(previous)
