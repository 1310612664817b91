"""Takes packages out of a channel's index, and puts them back."""

import fnmatch
from collections.abc import Collection, Mapping, Sequence

from apex_channel.channel.backends.static import StaticChannel
from apex_channel.channel.catalog import YANKED, Catalog, with_stranded
from apex_channel.channel.channels import Channel, Hidden
from apex_channel.channel.gpu_users import Move, moves, require_no_loss
from apex_channel.channel.packages import Records, is_package, name_parts
from apex_channel.channel.wheels import REPLACED, toolkit_of, version_of
from apex_channel.util.errors import InputError, did_you_mean


def yank(
    channel: Channel, patterns: Sequence[str], undo: bool, reason: str, dry_run: bool, force: bool
) -> tuple[Hidden, Hidden, list[Move]]:
    """Returns what was yanked or stranded before, what is now, and what that does to GPU users."""
    wheels = channel.catalog().wheels if channel.holds_wheels else {}
    hits = {one: {f for f in wheels if fnmatch.filter(_names(f), one)} for one in patterns}
    before, after, moved = _yank_packages(channel, hits, undo, reason, dry_run, force)
    were = {file for file, wheel in wheels.items() if wheel["yanked"] is not None}
    are = were.difference(*hits.values()) if undo else were.union(*hits.values())

    # A wheel that a revert has replaced would return with its sources, unless it is yanked itself.
    changed = (were ^ are) | {
        f for one in hits.values() for f in one if wheels[f]["yanked"] == REPLACED
    }

    def mark(catalog: Catalog) -> None:
        for file in changed:
            catalog.wheels[file]["yanked"] = None if undo else reason

    if changed and not dry_run and isinstance(channel, StaticChannel):
        channel.amend(mark)
    return before | dict.fromkeys(were, YANKED), after | dict.fromkeys(are, YANKED), moved


def _names(wheel: str) -> list[str]:
    """An sdist has no short name, since apex-0.1.0 would seem to mean all of that version."""
    short = [f"apex-{version_of(wheel)}"] if toolkit_of(wheel) else []
    return [wheel, wheel.rpartition("/")[2], *short]


def _yank_packages(
    channel: Channel,
    patterns: Mapping[str, set[str]],
    undo: bool,
    reason: str,
    dry_run: bool,
    force: bool,
) -> tuple[Hidden, Hidden, list[Move]]:
    """A pattern that has matched some wheels need match no package."""
    states: list[tuple[Hidden, Hidden, list[Move]]] = []

    def decide(records: Records, before: Hidden) -> Hidden:
        named = [_named(one, records, channel.name, not hits) for one, hits in patterns.items()]
        yanked = {file for file, state in before.items() if state == YANKED}
        after = with_stranded(yanked.difference(*named) if undo else yanked.union(*named), records)
        for files in named:
            if undo and files and files <= after.keys() and not files & yanked:
                raise InputError(
                    f"{min(files)} needs a package that is still yanked. Undo that yank; these "
                    f"are yanked: {', '.join(sorted(yanked))}"
                )
        moved = moves(*({f: records[f] for f in records.keys() - one} for one in (before, after)))
        if not force:
            first = "Restore the GPU builds too" if undo else "Yank the release's other builds too"
            require_no_loss(moved, channel.name, f"{first}, publish a mended build first")
        states.append((before, after, moved))
        return after

    channel.hide(decide, reason, dry_run)
    return states[0][0], states[-1][1], states[-1][2]


def _named(pattern: str, files: Collection[str], channel: str, is_required: bool) -> set[str]:
    """By its path, its file's name, or that less the extension."""
    stems = {file: "-".join(name_parts(file)) for file in files if is_package(file)}
    found = {
        file
        for file, stem in stems.items()
        if fnmatch.filter([file, file.partition("/")[2], stem], pattern)
    }
    if is_required and not found:
        wider = fnmatch.filter(stems.values(), f"{pattern}*")
        hint = f' Did you mean "{pattern}*"?' if wider else did_you_mean(pattern, stems.values())
        raise InputError(
            f'{channel} has no package "{pattern}".{hint} Give name-version-build, or a glob.'
        )
    return found
