"""Publishes tested variants and wheels, from output folders or from another channel."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from apex_channel.channel.backends.static import StaticChannel
from apex_channel.channel.catalog import Entry, Timestamps, latest, top
from apex_channel.channel.channels import Channel, Note, Publication, Staged
from apex_channel.channel.forecast import in_order, moves, outranked, require_no_loss
from apex_channel.channel.only import matching
from apex_channel.channel.packages import Hashes, Records, is_package, name_parts, read_records
from apex_channel.channel.wheels import REPLACED, Wheel, id_of, preferred, release_of, toolkit_of
from apex_channel.util.errors import InputError, PublishError
from apex_channel.util.files import scratch_folder, sha256


@dataclass(frozen=True)
class Offer:
    entry: Entry
    origin: str
    fetch: Callable[[str, Path], object]
    # The packages whose names prove their inputs, so that two builds of one are equivalent.
    named_by_inputs: Set[str] = frozenset()
    timestamps: Timestamps = field(default_factory=dict)  # In the index that it comes from.


@dataclass(frozen=True)
class WheelOffer:
    file: str
    wheel: Wheel
    origin: str
    fetch: Callable[[str, Path], object]


@dataclass(frozen=True)
class Receipt:
    published: list[Entry]
    sent: list[str]
    wheels: list[str]  # Those that are published, whether sent or there already.


def promotable(
    source: Channel, patterns: Sequence[str], version: str | None, note: Note
) -> tuple[list[Offer], list[WheelOffer]]:
    """The latest build of each variant, unless its tests have failed since, and of each wheel."""
    index, catalog = source.index(), source.catalog()
    live = catalog.live(index)
    wheels = {file: one for file, one in catalog.wheels.items() if one["yanked"] is None}
    if not live and not wheels:
        raise InputError(f"{source.name} holds no tested variant. Check --from.")
    for file in sorted(index.keys() - {file for entry in live for file in entry["packages"]}):
        note(f"leave out {file}: it belongs to no tested variant in the index")
    versions = [name_parts(top(entry))[1] for entry in live]
    known = sorted({*versions, *map(release_of, wheels)})
    if version and version not in known:
        raise InputError(f"{source.name} has no version {version}. There are: {', '.join(known)}")
    live = [entry for entry, one in zip(live, versions, strict=True) if version in (None, one)]
    wheels = {file: one for file, one in wheels.items() if version in (None, release_of(file))}
    wheels = preferred(wheels)
    ids = matching([*(entry["id"] for entry in live), *map(id_of, wheels)], patterns)
    chosen = [entry for entry in latest(live, index) if entry["id"] in ids]
    for entry in chosen:
        for trial in entry["trials"]:
            if not trial["passed"]:
                raise PublishError(
                    f"{entry['id']} failed {trial['by']} with Python {trial['python']} on "
                    f"{trial['gpu'] or 'no GPU'}, so nothing was promoted. Yank it, leave it out "
                    "with --only, or record a pass of the same test."
                )
        if not entry["trials"]:
            note(f"{entry['id']}: {source.name} has no record of its tests")
    times = catalog.timestamps
    offers = [Offer(entry, source.name, source.fetch, timestamps=times) for entry in chosen]
    files = (file for file in wheels if id_of(file) in ids)
    return offers, [WheelOffer(file, wheels[file], source.name, source.fetch) for file in files]


def upload(
    offers: Sequence[Offer],
    channel: Channel,
    note: Note,
    dry_run: bool = False,
    wheels: Sequence[WheelOffer] = (),
    force: bool = False,
) -> Receipt:
    """Nothing is written before every file is known to be whole, and its name to be free.

    `force` lets it take the GPU from some users.
    """
    with _reporting(channel), scratch_folder() as scratch:
        wheels = _choose_wheels(wheels, channel, note, alone=not offers)
        offers = list(_not_yanked(offers, channel, note))
        entries = _merge(offers, channel, note)
        packages = in_order(entries)
        hashes = packages | {one.file: one.wheel["sha256"] for one in wheels}
        missing = channel.absent(hashes)
        for file in hashes:
            if file not in missing:
                note(f"skip {file}: it is there already")
            elif dry_run:
                note(f"would send {file}")
        known = channel.records()
        # An upload that broke off has left packages that no index lists.
        needed = {f: hashes[f] for f in (*missing, *(packages.keys() - known.keys()))}
        staged = stage(needed, offers, wheels, scratch)
        records = {f: staged[f].record if f in staged else known[f] for f in packages}
        timestamps = _foresee(records, offers, channel, note, force) if entries else {}
        if hashes and not dry_run:
            pairs, new = [(one.file, one.wheel) for one in wheels], {f: staged[f] for f in missing}
            channel.publish(Publication(entries, pairs, hashes, new, timestamps), note)
    return Receipt(entries, missing, [file for file in hashes if file not in packages])


def stage(
    hashes: Hashes, offers: Sequence[Offer], wheels: Sequence[WheelOffer], scratch: Path
) -> dict[str, Staged]:
    sources: dict[tuple[str, str], Offer | WheelOffer]
    sources = {pair: one for one in offers for pair in one.entry["packages"].items()}
    sources |= {(one.file, one.wheel["sha256"]): one for one in wheels}
    for file, sha in hashes.items():
        source = sources[file, sha]
        (scratch / file).parent.mkdir(parents=True, exist_ok=True)
        if not source.fetch(file, scratch / file) or sha256(scratch / file) != sha:
            raise PublishError(
                f"{file} in {source.origin} is not the file that was tested: it is missing, "
                "truncated or altered, and nothing was published. Restore it, then run again."
            )
    records = read_records(scratch, "the upload") if any(map(is_package, hashes)) else {}
    for file in filter(is_package, hashes):
        if tuple(map(records.get(file, {}).get, ("name", "version", "build"))) != name_parts(file):
            raise PublishError(f"{file} is not the package that its name says. Build it again.")
    return {f: Staged(f, scratch / f, sha, records.get(f, {})) for f, sha in hashes.items()}


@contextmanager
def _reporting(channel: Channel) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise PublishError(
            f"cannot publish to {channel.name}: {error}. Check the permissions, and the free "
            "space in $TMPDIR, then run again."
        ) from error


def _not_yanked(offers: Sequence[Offer], channel: Channel, note: Note) -> Iterator[Offer]:
    hidden = channel.hidden()
    for one in offers:
        if file := next((file for file in one.entry["packages"] if file in hidden), None):
            note(f"leave out {one.entry['id']}: {file} is yanked")
        else:
            yield one


def _foresee(
    records: Records, offers: Sequence[Offer], channel: Channel, note: Note, force: bool
) -> Timestamps:
    """Raises if users would lose their GPU. Returns what makes solvers take these builds."""
    before = channel.index()
    moved = moves(before, before | records)
    if not force:
        require_no_loss(moved, channel.name, "Publish this version's GPU variants with it")
    for move in moved:
        if not (move.after and move.user.runs(move.after)):
            note(str(move))
    at_source = {file: time for one in offers for file, time in one.timestamps.items()}
    rivals = outranked(records.keys(), before | records, at_source)
    if rivals and not isinstance(channel, StaticChannel):  # Its index is not ours to write.
        raise PublishError(
            f"{channel.name} has later builds of the same version, which solvers would go on "
            f"taking, so nothing was published. Yank or delete "
            f"{', '.join(sorted(chain(*rivals.values())))}, or raise the version, then run again."
        )
    for file, times in rivals.items():
        note(f"prefer {file} to {', '.join(times)}")
    # Only just later than the rivals', so that any build that is yet to be made is later still.
    return {file: max(times.values()) + 1 for file, times in rivals.items()}


def _choose_wheels(
    offers: Sequence[WheelOffer], channel: Channel, note: Note, alone: bool
) -> list[WheelOffer]:
    """Those that the channel can take. `alone` is whether nothing else is being published."""
    if offers and not channel.holds_wheels:
        why = f"{channel.name} holds only conda packages. Publish wheels to a folder or to S3."
        if alone:
            raise InputError(why)
        note(f"leave out the wheels and the sdist: {why}")
        return []
    # Of two publishers of the same names, the one that loses then does so at its first file.
    offers = sorted(offers, key=lambda one: (not toolkit_of(one.file), one.file))
    first: dict[str, WheelOffer] = {}
    for one in offers:
        if first.setdefault(one.file, one).wheel["sha256"] != one.wheel["sha256"]:
            raise PublishError(
                f"{first[one.file].origin} and {one.origin} hold different builds of {one.file}. "
                "Leave one out."
            )
    is_one = len(first) == 1
    for file, held in channel.catalog().wheels.items() if offers else ():
        if file in first and held["yanked"] not in (None, REPLACED):
            note(f"leave out {first.pop(file).file}: it is yanked")
        elif file in first and held["sha256"] != first[file].wheel["sha256"]:
            if toolkit_of(file) or is_one:
                raise channel.overwrite_error(file)  # Even if its file was deleted.
            # Packages and wheels of changed sources get new names, but an sdist's is its version.
            del first[file]
            note(f"leave out {file}: an sdist of other sources is published. Raise the version.")
    return [one for one in offers if one.file in first]


def _merge(offers: Sequence[Offer], channel: Channel, note: Note) -> list[Entry]:
    """Settles on one build of each package, and says of each variant which it was tested with."""
    chosen = _choose(offers, channel)
    exact = [one.entry for one in offers if one.entry["packages"].items() <= chosen.items()]
    entries = list(exact)
    for one in offers:
        tested = one.entry["packages"]
        if any(entry["packages"].keys() == tested.keys() for entry in entries):
            continue
        entries.append(entry := one.entry.copy())
        entry["packages"] = {file: chosen[file] for file in tested}
        entry["tested_with"] = {file: sha for file, sha in tested.items() if sha != chosen[file]}
        for file in entry["tested_with"]:
            note(f"{entry['id']} was tested with another build of {file}, of the same inputs")
    return entries


def _choose(offers: Sequence[Offer], channel: Channel) -> Hashes:
    """The channel's build, else that of the best tested variant, in any order of the offers."""
    uses = Counter(pair for one in offers for pair in one.entry["packages"].items())
    rivals = Counter(file for file, _ in uses)
    chosen: Hashes = {}
    for file in (file for file, count in rivals.items() if count > 1):
        holders = [one for one in offers if file in one.entry["packages"]]
        if not all(file in one.named_by_inputs for one in holders):
            raise PublishError(
                f"{' and '.join(dict.fromkeys(one.origin for one in holders))} hold different "
                f"builds of {file}, and nothing shows that their inputs were the same. Leave one "
                "out, or put the recipe's digest in its build string."
            )
        if (held := channel.digest(file)) and (file, held) in uses:
            chosen[file] = held

    def merit(entry: Entry) -> tuple[object, ...]:
        on_gpu = sum(trial["gpu_tests"]["passed"] for trial in entry["trials"])
        pairs = list(entry["packages"].items())
        return on_gpu, sum(uses[pair] for pair in pairs), pairs

    for entry in sorted((one.entry for one in offers), key=merit, reverse=True):
        chosen = entry["packages"] | chosen
    return chosen
