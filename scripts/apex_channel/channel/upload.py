"""Publishes tested variants, from output folders or from another channel."""

import fnmatch
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from apex_channel.channel.catalog import Entry
from apex_channel.channel.channels import Channel, Note, absent, in_order
from apex_channel.channel.gpu_users import moves, require_no_loss
from apex_channel.channel.packages import Hashes, Package, name_parts, read_records, untested_error
from apex_channel.channel.reverts import Timestamps, outranked, winning_timestamps
from apex_channel.channel.send_wheels import WheelOffer, choose_wheels, stage_wheels
from apex_channel.util.errors import InputError, PublishError, did_you_mean
from apex_channel.util.files import scratch_folder, sha256


@dataclass(frozen=True)
class Offer:
    entry: Entry
    origin: str
    fetch: Callable[[str, Path], bool]
    # The packages whose names prove their inputs, so that two builds of one are equivalent.
    named_by_inputs: frozenset[str] = frozenset()
    timestamps: Mapping[str, int] = field(default_factory=dict)  # In the index that it comes from.


@dataclass(frozen=True)
class Receipt:
    published: list[Entry]
    yanked: list[Entry]  # These were left out.
    sent: list[str]
    wheels: list[str]  # Those that are published, whether sent or there already.


def matching(ids: Iterable[str], patterns: Sequence[str]) -> set[str]:
    """Those that a glob of --only matches by id or by toolkit; all of them if there is none."""
    known = sorted(set(ids))

    def matches(pattern: str) -> list[str]:
        return [one for one in known if fnmatch.filter([one, one.partition("-")[0]], pattern)]

    for pattern in patterns:
        if not matches(pattern):
            raise InputError(
                f'--only "{pattern}" matches no tested variant.{did_you_mean(pattern, known)} '
                f"There are: {', '.join(known)}"
            )
    return {one for pattern in patterns or ["*"] for one in matches(pattern)}


def upload(
    offers: Sequence[Offer],
    channel: Channel,
    note: Note,
    dry_run: bool = False,
    wheels: Sequence[WheelOffer] = (),
    force: bool = False,
) -> Receipt:
    """Nothing is written before every package is known to be whole, and its name to be free.

    `force` lets it take the GPU from some users.
    """
    try:
        return _upload(offers, wheels, channel, note, dry_run, force)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise PublishError(
            f"cannot publish to {channel.name}: {error}. Check the permissions, and the free "
            "space in $TMPDIR, then run again."
        ) from error


def _upload(
    offers: Sequence[Offer],
    wheel_offers: Sequence[WheelOffer],
    channel: Channel,
    note: Note,
    dry_run: bool,
    force: bool,
) -> Receipt:
    wheels = choose_wheels(wheel_offers, channel, note, alone=not offers)
    hidden = channel.hidden()
    yanked = [one.entry for one in offers if hidden.keys() & one.entry["packages"].keys()]
    for entry in yanked:
        file = next(file for file in entry["packages"] if file in hidden)
        note(f"leave out {entry['id']}: {file} is yanked")
    offers = [one for one in offers if one.entry not in yanked]
    entries = _merge(offers, channel, note)
    hashes = in_order(entries) | {file: one["sha256"] for file, one in wheels.items()}
    missing = absent(hashes, channel)
    for file in hashes:
        if file not in missing:
            note(f"skip {file}: it is there already")
        elif dry_run:
            note(f"would send {file}")
    with scratch_folder() as scratch:
        new = _stage({f: hashes[f] for f in missing if f not in wheels}, offers, scratch)
        timestamps = _foresee(entries, new, offers, channel, note, force) if entries else {}
        if not dry_run:
            new_wheels = stage_wheels([f for f in missing if f in wheels], wheel_offers, scratch)
            if entries:
                channel.publish(entries, new, note)
            if timestamps:
                channel.set_timestamps(timestamps)
            if wheels:
                channel.publish_wheels(wheels, new_wheels, note)
    return Receipt(entries, yanked, missing, list(wheels))


def _foresee(
    entries: Sequence[Entry],
    new: Mapping[str, Package],
    offers: Sequence[Offer],
    channel: Channel,
    note: Note,
    force: bool,
) -> Timestamps:
    """Raises if users would lose their GPU. Returns what makes solvers take these builds."""
    hashes, before = in_order(entries), channel.index()
    known = channel.records() | {file: one.record for file, one in new.items()}
    with scratch_folder() as scratch:  # An upload that broke off has left these unlisted.
        unlisted = _stage({f: sha for f, sha in hashes.items() if f not in known}, offers, scratch)
    after = before | {f: known[f] if f in known else unlisted[f].record for f in hashes}
    moved = moves(before, after)
    if not force:
        require_no_loss(moved, channel.name, "Publish this version's GPU variants with it")
    for move in moved:
        if not (move.after and move.user.runs(move.after)):
            note(str(move))
    at_source = {file: time for one in offers for file, time in one.timestamps.items()}
    rivals = outranked(hashes, after, at_source)
    channel.check_revert(rivals)
    for file, some in rivals.items():
        note(f"prefer {file} to {', '.join(some)}")
    return winning_timestamps(rivals, after)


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


def _stage(hashes: Hashes, offers: Sequence[Offer], scratch: Path) -> dict[str, Package]:
    """Private copies, which nothing can change between their check and their sending."""
    sources = {pair: one for one in offers for pair in one.entry["packages"].items()}
    for file, sha in hashes.items():
        source = sources[file, sha]
        (scratch / file).parent.mkdir(exist_ok=True)
        if not source.fetch(file, scratch / file) or sha256(scratch / file) != sha:
            raise untested_error(file, source.origin)
    records = read_records(scratch, "the upload") if hashes else {}
    for file in hashes:
        record = records.get(file, {})
        if tuple(map(record.get, ("name", "version", "build"))) != name_parts(file):
            raise PublishError(f"{file} is not the package that its name says. Build it again.")
    return {file: Package(file, scratch / file, records[file]) for file in hashes}
