"""Adds the results of later tests to a channel's catalog and page."""

from collections.abc import Sequence

from apex_channel.channel.backends import open_channel
from apex_channel.channel.backends.static import StaticChannel
from apex_channel.channel.catalog import Catalog, Trial, make_entry, top
from apex_channel.channel.packages import Dependencies, Hashes, by_platform
from apex_channel.channel.targets import Target
from apex_channel.util.errors import InputError, PublishError
from apex_channel.util.platforms import NATIVE


def recording_channel(target: Target) -> StaticChannel:
    """Raises if results cannot be added there, so it is worth calling before the tests."""
    channel = open_channel(target)
    if not isinstance(channel, StaticChannel):
        raise InputError(f"{target.name} keeps no results: only a folder or an S3 channel does.")
    channel.check()
    return channel


def add_results(target: Target, results: Sequence[tuple[str, str, Trial]]) -> None:
    """Each result is a variant's id, its package, and the trial."""
    channel = recording_channel(target)

    def packages(file: str, catalog: Catalog) -> Hashes:
        records = by_platform(channel.records_with_yanked(catalog)).get(NATIVE, {})
        if file not in records:
            raise PublishError(f"{target.name} no longer has {file}, so no result was added.")
        known = [one["packages"] for one in catalog.live(records) if top(one) == file]
        closure = Dependencies(records).closure(file)
        return known[-1] if known else {one: records[one]["sha256"] for one in closure}

    def add(catalog: Catalog) -> None:
        for variant, file, trial in results:
            catalog.add(make_entry(variant, packages(file, catalog), [trial]))

    if results:
        channel.amend(add)
