"""Package files, their index records, and which of them need which."""

import asyncio
import json
import re
import zipfile
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from rattler import MatchSpec, PackageRecord, Version
from rattler.index import index_fs

from apex_channel.channel.variant import variant_of
from apex_channel.util.errors import PublishError
from apex_channel.util.platforms import MACHINES, X86

INDEX = "repodata.json"
NOARCH = "noarch"
# noarch packages depend on compiled ones, so they come last.
SUBDIRS = (*MACHINES, NOARCH)
SECTIONS = {".conda": "packages.conda", ".tar.bz2": "packages"}
FILE = re.compile(r"([\w-]+)/(\w[\w.+-]*)-([\w.+!]+)-([\w.+]+)(\.conda|\.tar\.bz2)", re.ASCII)

Record = dict[str, Any]
Records = dict[str, Record]  # By the package's path within a channel, which is called its file.
Hashes = dict[str, str]  # SHA-256, likewise.


def is_package(file: object) -> bool:
    """Whether it is safe to use as a path and in a URL."""
    return isinstance(file, str) and bool(FILE.fullmatch(file)) and file.split("/")[0] in SUBDIRS


def name_parts(file: str) -> tuple[str, str, str]:
    """The name, the version and the build string."""
    found = FILE.fullmatch(file)
    assert found, file
    return found[2], found[3], found[4]


def rank(record: Record) -> tuple[Version, int, int]:
    """Higher for the build that a solver prefers."""
    return Version(record["version"]), record.get("build_number", 0), record.get("timestamp") or 0


def parse_index(data: bytes) -> dict[str, Any] | None:
    """None if it is damaged."""
    try:
        content = json.loads(data)
        records = records_of(content, NOARCH).values()
        is_sound = all(one.keys() >= {"name", "version", "build"} for one in records)
    except (ValueError, TypeError, AttributeError):
        return None
    return content if is_sound else None


def records_of(index: Mapping[str, Any], subdir: str) -> Records:
    sections = (index.get(section) or {} for section in SECTIONS.values())
    return {f"{subdir}/{name}": record for one in sections for name, record in one.items()}


def read_records(folder: Path, place: str) -> Records:
    """Has py-rattler index a scratch folder. `place` is where its packages came from."""
    try:
        asyncio.run(index_fs(folder, write_zst=False, write_shards=False))
    except Exception as error:  # py-rattler exports no type for the indexer's errors.
        torn = [file.name for file in folder.glob("*/*.conda") if not zipfile.is_zipfile(file)]
        raise PublishError(
            f"cannot index {place}: {error}\n"
            f"Move {', '.join(torn) or 'any damaged package'} out of it, then run again."
        ) from error
    records: Records = {}
    for index in folder.glob(f"*/{INDEX}"):
        records |= records_of(json.loads(index.read_bytes()), index.parent.name)
    return records


class Dependencies:
    """Matches requirements against a channel's own packages."""

    def __init__(self, records: Records) -> None:
        self._records = records
        self._by_name: dict[str, list[str]] = defaultdict(list)
        for file, record in records.items():
            self._by_name[record["name"]].append(file)
        self._parsed: dict[str, PackageRecord] = {}
        self._matches: dict[str, list[str]] = {}

    def specs(self, file: str) -> list[str]:
        return self._records[file].get("depends") or []

    def match(self, spec: str) -> list[str]:
        """The packages that meet it, the best first."""
        if spec not in self._matches:
            files = self._by_name.get(spec_name(spec), [])
            found = files and filter(partial(self._meets, MatchSpec(spec)), files)
            self._matches[spec] = sorted(found, key=lambda f: rank(self._records[f]), reverse=True)
        return self._matches[spec]

    def of(self, file: str) -> Iterator[list[str]]:
        """For each requirement that some of these packages meet, those that do."""
        return filter(None, map(self.match, self.specs(file)))

    def roots(self) -> list[str]:
        """The packages of the names that no other requires, and each variant's own.

        The package of a variant in one release may have a name that a later release requires.
        """
        names = {spec_name(spec) for file in self._records for spec in self.specs(file)}
        required = {one for file in self._records for choices in self.of(file) for one in choices}
        return [
            file
            for file, one in self._records.items()
            if one["name"] not in names or (variant_of(one["build"]) and file not in required)
        ]

    def add_ons(self) -> dict[str, list[str]]:
        """The optional packages, the best last, each with the variants' packages that it fits.

        An add-on names no variant and nothing requires it, but its constraints admit those, or
        a package that they require.
        """
        found = {}
        variants = (file for file, one in self._records.items() if variant_of(one["build"]))
        closures = {file: set(self.closure(file)) for file in variants}
        for file in sorted(self.roots(), key=lambda file: rank(self._records[file])):
            specs = () if file in closures else self._records[file].get("constrains") or ()
            admitted = {one for spec in specs for one in self.match(spec)}
            if fits := [one for one, closure in closures.items() if admitted & closure]:
                found[file] = fits
        return found

    def closure(self, file: str) -> list[str]:
        """The package, after the best match for each requirement of it and of those.

        A match comes with its alternatives, whose names differ only in the build number.
        """
        seen: set[str] = set()

        def visit(one: str) -> Iterator[str]:
            if one not in seen:
                seen.add(one)
                for choices in self.of(one):
                    for choice in reversed(choices):
                        if _less_number(choice) == _less_number(choices[0]):
                            yield from visit(choice)
                yield one

        return list(visit(file))

    def stranded(self, gone: set[str]) -> set[str]:
        """The packages that cannot be installed without those that are gone."""
        lost = set(gone)
        while more := {
            file
            for file in self._records.keys() - lost
            if lost and any(lost.issuperset(choices) for choices in self.of(file))
        }:
            lost |= more
        return lost - gone

    def _meets(self, spec: MatchSpec, file: str) -> bool:
        if file not in self._parsed:
            one, subdir = self._records[file], file.split("/")[0]
            fields = one["name"], one["version"], one["build"], one.get("build_number", 0)
            self._parsed[file] = PackageRecord(*fields, subdir)
        return spec.matches(self._parsed[file])


def by_platform(records: Records) -> dict[str, Records]:
    """What each platform's users can install. A noarch package may pin one platform's build."""
    views, graph = {}, Dependencies(records)
    for platform in MACHINES:
        if platform == X86 or any(file.startswith(f"{platform}/") for file in records):
            gone = {file for file in records if file.partition("/")[0] not in (platform, NOARCH)}
            gone |= graph.stranded(gone)
            views[platform] = {file: one for file, one in records.items() if file not in gone}
    return views


def best_add_ons(files: Collection[str], add_ons: Mapping[str, list[str]]) -> list[str]:
    """Of each name, the best add-on that fits one of these packages."""
    fitting = (one for one, fits in add_ons.items() if any(file in fits for file in files))
    return list({name_parts(one)[0]: one for one in fitting}.values())


def _less_number(file: str) -> str:
    """Only a name that holds a digest tells an alternative from an earlier build."""
    return re.sub(r"(h[0-9a-f]{8})_[0-9]+(?=\.conda$)", r"\1", file)


def spec_name(spec: str) -> str:
    """Parsing each spec in full would take most of the time on a large channel."""
    return re.split(r"[^\w.+-]", spec.rpartition("::")[2], maxsplit=1)[0].lower()
