"""Brings a channel folder's indexes up to date with its packages."""

import asyncio
import json
import shutil
import zipfile
from pathlib import Path

import zstandard
from rattler import Platform
from rattler.index import index_fs

from apex_channel.errors import PublishError
from apex_channel.files import display, emptied, replacing

INDEX = "repodata.json"
# Clients prefer these to the plain index, so one left by another tool would hide ours.
OTHER_FORMS = (f"{INDEX}.bz2", "repodata_shards.msgpack.zst")


def update_indexes(channel: Path) -> None:
    """The caller holds the lock. Indexing is done in a mirror, which readers never see."""
    # noarch packages depend on compiled ones, so their index must not run ahead.
    subdirs = [str(Platform.current()), "noarch"]
    with emptied(channel / ".indexing") as mirror:
        for subdir in subdirs:
            _mirror(channel / subdir, mirror / subdir)
        try:
            asyncio.run(index_fs(mirror, write_zst=False, write_shards=False))
        except Exception as error:  # py-rattler exports no type for the indexer's errors.
            torn = [file.name for file in mirror.glob("*/*.conda") if not zipfile.is_zipfile(file)]
            raise PublishError(
                f"cannot index {display(channel)}: {error}\n"
                f"Move {', '.join(torn) or 'any damaged package'} out of it, then run again."
            ) from error
        for subdir in subdirs:
            _install(mirror / subdir / INDEX, channel / subdir)


def _mirror(folder: Path, mirror: Path) -> None:
    mirror.mkdir()
    for package in [*folder.glob("*.conda"), *folder.glob("*.tar.bz2")]:
        try:
            (mirror / package.name).hardlink_to(package.resolve())  # py-rattler skips symlinks.
        except OSError:
            shutil.copy2(package, mirror)
    if (folder / INDEX).exists():  # It saves reading the packages that it lists.
        shutil.copyfile(folder / INDEX, mirror / INDEX)


def _install(index: Path, folder: Path) -> None:
    content = json.loads(index.read_bytes())
    # Optional statistics, in a form that makes pixi 0.69 reject the whole index.
    content["info"].pop("repodata_revisions", None)
    plain = json.dumps(content).encode()
    # Without the compressed form, mamba warns that it failed to load the channel.
    for name, data in ((INDEX, plain), (f"{INDEX}.zst", zstandard.compress(plain))):
        with replacing(folder / name) as file:
            file.write(data)
    for name in OTHER_FORMS:
        (folder / name).unlink(missing_ok=True)
