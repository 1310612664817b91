"""Takes packages and wheels out of a channel's indexes, and puts them back."""

import fnmatch
from collections.abc import Sequence
from itertools import chain

from apex_channel.channel.catalog import YANKED, Hidden, with_stranded
from apex_channel.channel.channels import Channel
from apex_channel.channel.forecast import Move, moves, require_no_loss
from apex_channel.channel.packages import Records, is_package, name_parts
from apex_channel.channel.wheels import Wheels, toolkit_of, version_of
from apex_channel.util.errors import InputError, did_you_mean


def yank(
    channel: Channel, patterns: Sequence[str], undo: bool, reason: str, dry_run: bool, force: bool
) -> tuple[Hidden, Hidden, list[Move]]:
    """Returns what was hidden before, what is now, and what that does to GPU users."""
    wheels = channel.catalog().wheels if channel.holds_wheels else {}
    attempts: list[tuple[Hidden, Hidden, list[Move]]] = []

    def decide(records: Records, before: Hidden) -> Hidden:
        named = [_named(pattern, records, wheels, channel.name) for pattern in patterns]
        chosen = dict.fromkeys(chain(*named), YANKED)
        others = {file: state for file, state in before.items() if file not in chosen}
        after = with_stranded(others if undo else others | chosen, records)
        yanked = {file for file in records if before.get(file) == YANKED}
        for files in (one & records.keys() for one in named):
            if undo and files and files <= after.keys() and not files & yanked:
                raise InputError(
                    f"{min(files)} needs a package that is still yanked. Undo that yank; these "
                    f"are yanked: {', '.join(sorted(yanked))}"
                )
        moved = moves(*({f: records[f] for f in records.keys() - one} for one in (before, after)))
        if not force:
            first = "Restore the GPU builds too" if undo else "Yank the release's other builds too"
            require_no_loss(moved, channel.name, f"{first}, publish a mended build first")
        attempts.append((before, after, moved))
        return after

    channel.hide(decide, reason, dry_run)
    return attempts[0][0], *attempts[-1][1:]


def _named(pattern: str, records: Records, wheels: Wheels, channel: str) -> set[str]:
    """By its path, its file's name, or its short name."""
    short = {file: "-".join(name_parts(file)) for file in records if is_package(file)}
    # An sdist has none, since apex-0.1.0 would seem to mean all of that version.
    short |= {file: f"apex-{version_of(file)}" if toolkit_of(file) else file for file in wheels}
    found = {f for f in short if fnmatch.filter([f, f.rpartition("/")[2], short[f]], pattern)}
    if not found:
        wider = fnmatch.filter(short.values(), f"{pattern}*")
        hint = f' Did you mean "{pattern}*"?' if wider else did_you_mean(pattern, short.values())
        raise InputError(
            f'{channel} has no package "{pattern}".{hint} Give name-version-build, or a glob.'
        )
    return found
