"""Brings a channel's indexes and its page up to date with its packages and its catalog.

A bucket has no lock. Each file is read before the catalog that its next contents come from, and
is replaced only if it is still the same, so no publisher can undo the work of another.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import zstandard

from apex_channel.channel import page, simple
from apex_channel.channel.backends.folder import Folder
from apex_channel.channel.backends.storage import Document, Stale, Storage, until_current
from apex_channel.channel.catalog import CATALOG, Catalog
from apex_channel.channel.packages import (
    INDEX,
    NOARCH,
    SECTIONS,
    SUBDIRS,
    Records,
    parse_index,
    read_records,
    records_of,
)
from apex_channel.channel.wheels import Wheels, folder_of
from apex_channel.util.errors import PublishError
from apex_channel.util.files import scratch_folder

# Clients prefer these to the plain index, so one left by another tool would hide ours.
OTHER_FORMS = (
    f"{INDEX}.bz2",
    "repodata_shards.msgpack.zst",
    *(f"current_{INDEX}{compression}" for compression in ("", ".zst", ".bz2")),
)
# How many packages that the index lacks are copied for reading at one time.
BATCH = 50


def update_indexes(channel: Path) -> None:
    """The caller holds the lock."""
    refresh(Folder(channel), {})


def refresh(storage: Storage, added: Records) -> None:
    """No package is read that an index lists already, or whose record is in `added`."""
    learnt = dict(added)
    until_current(lambda: _refresh(storage, learnt), storage)


class _Index:
    """One subdir's, in both of its forms."""

    def __init__(self, storage: Storage, subdir: str) -> None:
        self._storage, self._subdir = storage, subdir
        self._plain = storage.read(f"{subdir}/{INDEX}")
        self._compressed = storage.read(f"{subdir}/{INDEX}.zst")
        self._content: dict[str, Any] = parse_index(self._plain.data or b"") or {}
        self.records = records_of(self._content, subdir)
        self.removed = {f"{subdir}/{name}" for name in self._content.get("removed") or ()}

    def write(self, records: Records, removed: Iterable[str], present: set[str]) -> None:
        info = {**(self._content.get("info") or {}), "subdir": self._subdir}
        # Optional statistics, in a form that makes pixi 0.69 reject the whole index.
        info.pop("repodata_revisions", None)
        # Version 2 only adds base_url, and conda 22.9 refuses it.
        version = 2 if info.get("base_url") else 1
        content = {**self._content, "info": info, "repodata_version": version}
        names = self._names(records)
        for extension, section in SECTIONS.items():
            chosen = (name for name in names if name.endswith(extension))
            content[section] = {name: records[f"{self._subdir}/{name}"] for name in chosen}
        content["removed"] = self._names(removed)
        plain = self._plain.data
        if plain is None or content != self._content:
            plain = json.dumps(content).encode()
            self._plain, self._content = self._storage.replace(self._plain, plain), content
        # Without the compressed form, mamba warns that it failed to load the channel.
        if _decompress(self._compressed.data) != plain:
            self._compressed = self._storage.replace(self._compressed, zstandard.compress(plain))
        for name in present & {f"{self._subdir}/{form}" for form in OTHER_FORMS}:
            self._storage.remove(name)

    def _names(self, files: Iterable[str]) -> list[str]:
        start = f"{self._subdir}/"
        return sorted(file.removeprefix(start) for file in files if file.startswith(start))


def _refresh(storage: Storage, learnt: Records) -> None:
    indexes = {subdir: _Index(storage, subdir) for subdir in reversed(SUBDIRS)}
    old_page = storage.read(page.PAGE)
    document = storage.read(CATALOG)
    catalog = Catalog.infer({})
    if document.data is not None:
        catalog = Catalog.parse(document.data, storage.name)
    present = {file for subdir in SUBDIRS for file in storage.files(subdir)}

    hidden = catalog.hidden().keys()
    vouched = {(f, sha) for entry in catalog.entries for f, sha in entry["packages"].items()}
    vouched |= {(file, one["record"].get("sha256", "")) for file, one in catalog.yanks.items()}
    known = {file for file, _ in vouched}
    listed = {file: one for index in indexes.values() for file, one in index.records.items()}
    removed = {file for index in indexes.values() for file in index.removed} - known
    removed = (removed - listed.keys() | hidden) & present
    wanted = {
        file
        for file in present - removed
        if file.endswith(tuple(SECTIONS)) and not file.partition("/")[2].startswith(".")
        if storage.adopts_strays or file in listed or file in known
    }
    for file, record in _read(storage, sorted(wanted - listed.keys() - learnt.keys())).items():
        if file in known and (file, record["sha256"]) not in vouched:
            raise PublishError(
                f"{storage.name}/{file} has been altered since it was published. Restore it, or "
                "move it out of the channel, then run again."
            )
        learnt[file] = record
    changed = {f: r for f, r in learnt.items() if listed.get(f, {}).get("sha256") != r["sha256"]}
    records = {file: one for file, one in (listed | changed).items() if file in wanted}
    for file in catalog.timestamps.keys() & records.keys():
        records[file] = records[file] | {"timestamp": catalog.timestamps[file]}

    # A package leaves the index before those that it needs, and enters it after them.
    noarch = indexes[NOARCH]
    staying = {file: one for file, one in noarch.records.items() if file in records}
    if hidden or len(staying) < len(noarch.records):
        noarch.write(staying, removed, present)
    for subdir in SUBDIRS:
        indexes[subdir].write(records, removed, present)
    wheels = _index_wheels(storage, catalog, document)
    if document.data is not None and page.may_replace(old_page.data):
        new_page = page.render(catalog, records, storage.urls(), wheels)
        if new_page != old_page.data:
            storage.replace(old_page, new_page)
    # A publisher that came later may have found nothing to change, just before these writes.
    if storage.read(CATALOG) != document:
        raise Stale


def _index_wheels(storage: Storage, catalog: Catalog, source: Document) -> Wheels:
    """Returns those whose files are there."""
    folders = simple.page_folders(catalog.wheels)
    old = [(one, storage.read(f"{one}/{name}")) for one in folders for name in storage.page_names]
    # Only the catalog could say which pages to read, so it is checked again after them.
    if old and storage.read(CATALOG) != source:
        raise Stale
    present = {file for one in set(map(folder_of, catalog.wheels)) for file in storage.files(one)}
    wheels = {file: wheel for file, wheel in catalog.wheels.items() if file in present}
    for folder, document in old:
        if (data := simple.render(folder, wheels)) != document.data:
            storage.replace(document, data)
    return wheels


def _read(storage: Storage, files: list[str]) -> Records:
    records: Records = {}
    for start in range(0, len(files), BATCH):
        with scratch_folder() as scratch:
            for file in files[start : start + BATCH]:
                (scratch / file).parent.mkdir(exist_ok=True)
                storage.fetch(file, scratch / file)
            records |= read_records(scratch, storage.name)
    return records


def _decompress(data: bytes | None) -> bytes | None:
    try:
        return data and zstandard.decompress(data)
    except zstandard.ZstdError:
        return None
