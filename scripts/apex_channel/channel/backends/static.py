"""A channel that is only files, in a folder or a bucket, and so is indexed by its publishers.

A change counts from the moment that it is in the catalog. Whoever writes next completes it.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from apex_channel.channel.backends.storage import Document, Storage, until_current
from apex_channel.channel.catalog import CATALOG, YANKED, Catalog, Entry, with_stranded
from apex_channel.channel.channels import Channel, Decision, Hidden, Note, absent, in_order
from apex_channel.channel.indexing import refresh
from apex_channel.channel.packages import INDEX, SUBDIRS, Package, Records, parse_index, records_of
from apex_channel.channel.reverts import Timestamps
from apex_channel.channel.wheels import Wheels


class StaticChannel(Channel):
    holds_wheels = True

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.name = storage.name

    def index(self) -> Records:
        records: Records = {}
        for subdir in reversed(SUBDIRS):
            data = self.storage.read(f"{subdir}/{INDEX}").data
            records |= records_of(parse_index(data or b"") or {}, subdir)
        return records

    def digest(self, file: str) -> str | None:
        return self.storage.digest(file)

    def fetch(self, file: str, path: Path) -> bool:
        return self.storage.fetch(file, path)

    def check(self) -> None:
        self.storage.check()
        self.hidden()

    def catalog(self) -> Catalog:
        return self._catalog(self.storage.read(CATALOG))

    def hidden(self) -> Hidden:
        data = self.storage.read(CATALOG).data
        return {} if data is None else Catalog.parse(data, self.name).hidden()

    def publish(self, entries: Sequence[Entry], new: Mapping[str, Package], note: Note) -> None:
        added = {file: package.record for file, package in new.items()}

        def add(catalog: Catalog) -> None:
            for entry in entries:
                catalog.add(entry)
            hidden = catalog.hidden()
            if hidden.keys() & in_order(entries).keys():  # By a yank during this upload.
                records = self.index() | catalog.yanked_records() | added
                yanked = {file for file, state in hidden.items() if state == YANKED}
                catalog.hide(with_stranded(yanked, records), records, "")

        with self.storage.writing():
            self._send(new, note)
            self._commit(add)
            refresh(self.storage, added)

    def check_revert(self, rivals: Mapping[str, list[str]]) -> None:
        """Its index is ours to write."""

    def set_timestamps(self, timestamps: Timestamps) -> None:
        self.amend(lambda catalog: catalog.set_timestamps(timestamps))

    def publish_wheels(self, wheels: Wheels, new: Mapping[str, Package], note: Note) -> None:
        with self.storage.writing():
            self._send(new, note)
            self._commit(lambda catalog: catalog.add_wheels(wheels))
            refresh(self.storage, {})

    def hide(self, decide: Decision, reason: str, dry_run: bool) -> None:
        def change(catalog: Catalog) -> None:
            once_yanked = {file: one["record"] for file, one in catalog.yanks.items()}
            records = once_yanked | self.index()
            catalog.hide(decide(records, catalog.hidden()), records, reason)

        def change_all(catalog: Catalog) -> None:
            refresh(self.storage, {})  # An unfinished upload may need what is being yanked.
            change(catalog)

        change(self.catalog())  # A mistaken name is refused before anything is written.
        if not dry_run:
            self.amend(change_all)

    def amend(self, change: Callable[[Catalog], None]) -> None:
        with self.storage.writing():
            self._commit(change)
            refresh(self.storage, {})

    def _send(self, new: Mapping[str, Package], note: Note) -> None:
        for file in absent({file: one.sha256 for file, one in new.items()}, self):
            self.storage.add(new[file])
            note(f"sent {file}")

    def _commit(self, change: Callable[[Catalog], None]) -> None:
        def attempt() -> None:
            document = self.storage.read(CATALOG)
            catalog = self._catalog(document)
            change(catalog)
            if (data := catalog.encode()) != document.data:
                self.storage.replace(document, data)

        until_current(attempt, self.storage)

    def _catalog(self, document: Document) -> Catalog:
        if document.data is None:
            return Catalog.infer(self.index())
        return Catalog.parse(document.data, self.name)
