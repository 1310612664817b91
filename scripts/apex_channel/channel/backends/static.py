"""A channel that is only files, in a folder or a bucket, and so is indexed by its publishers.

A change counts from the moment that it is in the catalog. Whoever writes next completes it.

A bucket has no lock. Each file is read before the catalog that its next contents come from, and
is replaced only if it is still the same, so no publisher can undo the work of another.
"""

import json
import random
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import zstandard

from apex_channel.channel import packages, page, simple
from apex_channel.channel.catalog import CATALOG, Catalog, Hidden, with_stranded
from apex_channel.channel.channels import Channel, Decision, Note, Publication, Staged
from apex_channel.channel.packages import INDEX, NOARCH, SECTIONS, SUBDIRS, Records
from apex_channel.channel.wheels import Wheels, folder_of
from apex_channel.util.errors import PublishError
from apex_channel.util.files import scratch_folder

MAX_RACES = 200
BINARY = "application/octet-stream"
TYPES = {".json": "application/json", ".html": "text/html; charset=utf-8"}
# Clients prefer these to the plain index, so one left by another tool would hide ours.
OTHER_FORMS = (
    f"{INDEX}.bz2",
    "repodata_shards.msgpack.zst",
    *(f"current_{INDEX}{compression}" for compression in ("", ".zst", ".bz2")),
)
# How many packages that the index lacks are copied for reading at one time.
BATCH = 50


class Stale(Exception):
    """Another publisher has changed the file since it was read."""


@dataclass(frozen=True)
class Document:
    """A file that is rewritten, as it was when it was read."""

    name: str
    data: bytes | None  # None if there was none.
    version: str = ""


class StaticChannel(Channel):
    """A subclass provides files that appear whole, or not at all."""

    holds_wheels = True
    # Whether a package that nothing lists was put there by hand, and is not on its way up.
    adopts_strays: bool
    # The names, after a folder's and a slash, that a page needs in order to be found at that URL.
    page_names: tuple[str, ...]
    urls: list[str]  # Where clients read the channel, the most widely understood first.

    @abstractmethod
    def writing(self) -> AbstractContextManager[None]:
        """Encloses every change."""

    @abstractmethod
    def read(self, name: str) -> Document: ...

    @abstractmethod
    def replace(self, old: Document, data: bytes) -> Document:
        """Raises Stale."""

    @abstractmethod
    def remove(self, name: str) -> None: ...

    @abstractmethod
    def files(self, subdir: str) -> set[str]:
        """Their paths within the channel."""

    @abstractmethod
    def add(self, staged: Staged) -> None:
        """Never overwrites."""

    def index(self) -> Records:
        records: Records = {}
        for subdir in reversed(SUBDIRS):
            data = self.read(f"{subdir}/{INDEX}").data
            records |= packages.records_of(packages.parse_index(data or b"") or {}, subdir)
        return records

    def records_with_yanked(self, catalog: Catalog) -> Records:
        return {file: yank["record"] for file, yank in catalog.yanks.items()} | self.index()

    def check(self) -> None:
        self.hidden()  # Raises for a catalog that cannot be read.

    def catalog(self) -> Catalog:
        return self._catalog(self.read(CATALOG), self.index)

    def hidden(self) -> Hidden:
        return self._catalog(self.read(CATALOG), dict).hidden()

    def publish(self, publication: Publication, note: Note) -> None:
        new = publication.new
        added = {file: one.record for file, one in new.items() if one.record}

        def add(catalog: Catalog) -> None:
            for entry in publication.entries:
                catalog.add(entry)
            catalog.add_wheels(publication.wheels)
            catalog.timestamps.update(publication.timestamps)
            if catalog.hidden().keys() & publication.hashes.keys():  # By a yank during this upload.
                records = self.records_with_yanked(catalog) | added
                catalog.hide(with_stranded(catalog.hidden(), records), records, "")

        with self.writing():
            for file in self.absent({file: one.sha256 for file, one in new.items()}):
                self.add(new[file])
                note(f"sent {file}")
            self._commit(add, added)

    def hide(self, decide: Decision, reason: str, dry_run: bool) -> None:
        def change(catalog: Catalog) -> None:
            records = self.records_with_yanked(catalog)
            catalog.hide(decide(records, catalog.hidden()), records, reason)

        def change_all(catalog: Catalog) -> None:
            self.refresh({})  # An unfinished upload may need what is being yanked.
            change(catalog)

        change(self.catalog())  # A mistaken name is refused before anything is written.
        if not dry_run:
            self.amend(change_all)

    def amend(self, change: Callable[[Catalog], None]) -> None:
        with self.writing():
            self._commit(change, {})

    def refresh(self, added: Records) -> None:
        """Brings the indexes and the pages up to date with the files and the catalog.

        No package is read that an index lists already, or whose record is in `added`.
        """
        self.until_current(partial(self._refresh, dict(added)))

    def until_current(self, attempt: Callable[[], None]) -> None:
        """Repeats a change, from its reading on, for as long as other publishers get in first."""
        for races in range(MAX_RACES):
            try:
                return attempt()
            except Stale:
                time.sleep(random.uniform(0, min(2, 0.05 * 2**races)))
        raise PublishError(f"other publishers keep changing {self.name}. Run again later.")

    def _commit(self, change: Callable[[Catalog], None], added: Records) -> None:
        def attempt() -> None:
            document = self.read(CATALOG)
            catalog = self._catalog(document, self.index)
            change(catalog)
            if (data := catalog.encode()) != document.data:
                self.replace(document, data)

        self.until_current(attempt)
        self.refresh(added)

    def _catalog(self, document: Document, index: Callable[[], Records]) -> Catalog:
        if document.data is None:
            return Catalog.infer(index())
        return Catalog.parse(document.data, self.name)

    def _refresh(self, learnt: Records) -> None:
        indexes = {subdir: _Index(self, subdir) for subdir in reversed(SUBDIRS)}
        old_page = self.read(page.PAGE)
        document = self.read(CATALOG)
        catalog = self._catalog(document, dict)
        present = {file for subdir in SUBDIRS for file in self.files(subdir)}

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
            if self.adopts_strays or file in listed or file in known
        }
        unread = sorted(wanted - listed.keys() - learnt.keys())
        for file, record in self._read_records(unread).items():
            if file in known and (file, record["sha256"]) not in vouched:
                raise PublishError(
                    f"{self.name}/{file} has been altered since it was published. Restore it, or "
                    "move it out of the channel, then run again."
                )
            learnt[file] = record
        indexed = {file: one.get("sha256") for file, one in listed.items()}
        changed = {file: one for file, one in learnt.items() if indexed.get(file) != one["sha256"]}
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
        wheels = self._index_wheels(catalog, document)
        if document.data is not None and page.may_replace(old_page.data):
            new_page = page.render(catalog, records, self.urls, wheels)
            if new_page != old_page.data:
                self.replace(old_page, new_page)
        # A publisher that came later may have found nothing to change, just before these writes.
        if self.read(CATALOG) != document:
            raise Stale

    def _index_wheels(self, catalog: Catalog, source: Document) -> Wheels:
        """Returns those whose files are there."""
        folders = simple.page_folders(catalog.wheels)
        old = [(one, self.read(f"{one}/{name}")) for one in folders for name in self.page_names]
        # Only the catalog could say which pages to read, so it is checked again after them.
        if old and self.read(CATALOG) != source:
            raise Stale
        present = {file for one in set(map(folder_of, catalog.wheels)) for file in self.files(one)}
        wheels = {file: wheel for file, wheel in catalog.wheels.items() if file in present}
        for folder, document in old:
            if (data := simple.render(folder, wheels)) != document.data:
                self.replace(document, data)
        return wheels

    def _read_records(self, files: list[str]) -> Records:
        records: Records = {}
        for start in range(0, len(files), BATCH):
            with scratch_folder() as scratch:
                for file in files[start : start + BATCH]:
                    (scratch / file).parent.mkdir(exist_ok=True)
                    self.fetch(file, scratch / file)
                records |= packages.read_records(scratch, self.name)
        return records


class _Index:
    """One subdir's, in both of its forms."""

    def __init__(self, channel: StaticChannel, subdir: str) -> None:
        self._channel, self._subdir = channel, subdir
        self._plain = channel.read(f"{subdir}/{INDEX}")
        self._compressed = channel.read(f"{subdir}/{INDEX}.zst")
        self._content: dict[str, Any] = packages.parse_index(self._plain.data or b"") or {}
        self.records = packages.records_of(self._content, subdir)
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
            self._plain, self._content = self._channel.replace(self._plain, plain), content
        # Without the compressed form, mamba warns that it failed to load the channel.
        if _decompress(self._compressed.data) != plain:
            self._compressed = self._channel.replace(self._compressed, zstandard.compress(plain))
        for name in present & {f"{self._subdir}/{form}" for form in OTHER_FORMS}:
            self._channel.remove(name)

    def _names(self, files: Iterable[str]) -> list[str]:
        start = f"{self._subdir}/"
        return sorted(file.removeprefix(start) for file in files if file.startswith(start))


def content_type(name: str) -> str:
    return TYPES.get(".html" if name.endswith("/") else Path(name).suffix, BINARY)


def _decompress(data: bytes | None) -> bytes | None:
    try:
        return data and zstandard.decompress(data)
    except zstandard.ZstdError:
        return None
